import pickle

import jax
import numpy as np
import pytest
import zoo

import varpath as vp

W = np.arange(12, dtype="float32").reshape(3, 4)


RULES = [("transformer.h.{layer}.w", "/w"), ("head.w", "/head")]


TREE = {"w": W, "head": W[0]}


def named(prefix, head_prefix=""):
    return {f"{prefix}h.{i}.w": W[i] for i in range(3)} | {f"{head_prefix}head.w": W[0]}


@pytest.mark.parametrize(
    "prefixes", [("", ""), ("transformer.", ""), ("module.transformer.", "module.")]
)
def test_names_are_compared_without_their_optional_prefixes(prefixes):
    conversion = vp.Conversion(RULES, optional_prefix=("transformer.", "module."))
    conversion = pickle.loads(pickle.dumps(conversion))
    source = named(*prefixes)
    zoo.assert_same(conversion.load(jax.tree.map(np.zeros_like, TREE), source), TREE)
    zoo.assert_same(conversion.export(TREE), named("transformer."))
    plan = conversion.plan(TREE, source | {"module.step": 1})
    assert plan.unused == ("module.step",)
    assert f" {prefixes[0]}h.0.w and 2 more" in str(plan)
    assert repr(conversion).endswith("optional_prefix=('transformer.', 'module.'))")


def test_two_tensors_that_differ_only_in_the_prefix_are_an_error():
    with pytest.raises(vp.MismatchError, match="transformer.h.0.w: is the same name as h.0.w"):
        vp.Conversion(RULES, optional_prefix="transformer.").load(
            TREE, named("") | named("transformer.")
        )
    with pytest.raises(vp.VarpathError, match="literal text"):
        vp.Conversion(RULES, optional_prefix="")
