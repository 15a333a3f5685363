"""The mistakes that a new user makes each lead to the fix."""

import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

PARAMS = zoo.params()
VIEW = vp.FlatView(PARAMS)
NORMAL = jax.nn.initializers.normal


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: vp.select(PARAMS, "*/kernel"), "glob.*try 'kernel'"),
        (lambda: vp.get(PARAMS, "head.kernel"), "Did you mean /head/kernel"),
        (lambda: vp.get(PARAMS, ("head", "kernel")), "join_path"),
        (lambda: vp.reset(PARAMS, PARAMS, "head"), "the tree comes first, then `where`"),
        (lambda: vp.mask(PARAMS, lambda path: True), r"two arguments, \(path, leaf\)"),
        (lambda: vp.group_norms(PARAMS, True), "groups is"),
        (lambda: vp.from_json("metrics.json"), "use read_json"),
        (lambda: vp.from_json(io.StringIO("{}")), "use read_json"),
        (lambda: vp.from_json('["1", null]', [0.0, ""]), "(?s)the text '1' does.*expected text"),
        (lambda: VIEW.unflatten(PARAMS, jnp.ones(VIEW.size)), "a vector of numbers first"),
        (lambda: VIEW.flatten(jnp.ones(VIEW.size)), "a single leaf, not a tree"),
        (lambda: vp.transfer(PARAMS, "model.safetensors"), "a single leaf, not a tree"),
        (lambda: vp.reinit(PARAMS, "head", NORMAL, jax.random.key(0)), r"normal\(0.02\)"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()


def test_a_predicates_own_error_shows_the_order_of_its_arguments():
    with pytest.raises(AttributeError, match=r"called as predicate\('/body/bias', leaf\)"):
        vp.mask(PARAMS, lambda leaf, path: leaf.ndim > 1)


@dataclasses.dataclass
class Unregistered:
    kernel: jax.Array


@pytest.mark.parametrize("model", [zoo.MLP(), Unregistered(jnp.ones(2))])
@pytest.mark.parametrize(
    "measure",
    [vp.l2_norm, vp.size, vp.summarize, vp.destructure, lambda tree: vp.group_norms(tree, 1)],
)
def test_an_object_that_is_no_pytree_does_not_measure_zero(model, measure):
    with pytest.raises(vp.FormatError, match="is not a pytree"):
        measure(model)


@pytest.mark.parametrize("measure", [vp.l2_norm, vp.size, vp.summarize, vp.FlatView])
def test_a_leaf_that_only_looks_like_an_array_does_not_measure_zero(measure):
    tree = {"ref": jax.new_ref(jnp.ones(2)), "rest": [jnp.ones(2), np.float32, np.str_("text")]}
    with pytest.raises(vp.FormatError, match=r"arrays:\n  /ref: a value of type Ref\nConvert"):
        measure(tree)
    assert measure(tree, where="rest")
