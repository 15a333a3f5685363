"""Values that must come through a call unchanged, or be reported."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import varpath as vp


class Tied(nnx.Module):
    def __init__(self):
        self.a = nnx.Param(jnp.arange(6.0).reshape(2, 3))
        self.b = self.a


def test_a_shared_variable_counts_once():
    model, squares = Tied(), np.arange(6.0).reshape(2, 3) ** 2
    assert vp.size(model) == vp.size(nnx.state(model)) == vp.size(model, where="b") == 6
    assert vp.summarize(model) == vp.summarize(nnx.state(model))
    assert vp.l2_norm(model, squared=True) == 55
    assert vp.group_norms(model, 1, squared=True) == {"/a": 55, "/b": 55}
    assert vp.group_stats(model, 0, "zeros")[""]["zeros"] == 1
    assert vp.l2_norm(model, squared=True, keep={...: 0}).tolist() == squares.sum(1).tolist()
    assert vp.size(model, where=vp.along([0], {"a": 0}) | vp.along([0], {"b": 1})) == 4
    assert vp.size(model, where=vp.along([0], {"a": 0}) | "b") == 6


def test_a_rules_functions_compute_in_the_wider_dtype():
    conversion = vp.Conversion([vp.Rule("w", "/w", functions=(lambda w: w - 1, lambda w: w + 1))])
    template = {"w": jnp.zeros(1, "bfloat16")}
    loaded = conversion.load(template, {"w": np.float32([1.003])}, cast=True)
    assert loaded["w"] == jnp.bfloat16(0.003)
    np.testing.assert_allclose(conversion.export(loaded, dtype="float32")["w"], 1.003, rtol=2e-5)
    assert conversion.load(template, {"w": np.int32([257])}, cast=True)["w"] == 256
    assert (
        conversion.load({"w": jnp.zeros(1, "int8")}, {"w": np.int32([128])}, cast=True)["w"] == 127
    )


@pytest.mark.parametrize("value", [jnp.bfloat16(4096), np.float16(65504), jnp.float32(123456792)])
def test_a_whole_number_reads_back_without_a_template(tmp_path, value):
    vp.append_jsonl(tmp_path / "log", {"tokens": value})
    assert vp.read_jsonl(tmp_path / "log") == [{"tokens": float(value)}]


@pytest.mark.parametrize("text", ["{}", "[0.3, {}]"])
@pytest.mark.parametrize(("n", "dtype"), [(257, "bfloat16"), (2**24 + 1, "float32")])
def test_an_integer_rounds_only_with_cast(text, n, dtype):
    like = jnp.zeros(np.shape(json.loads(text.format(0))), dtype)
    with pytest.raises(vp.MismatchError, match=f"integer {n} would become {n - 1}.*cast=True"):
        vp.from_json(text.format(n), like)
    assert float(vp.from_json(text.format(n), like, cast=True).max()) == n - 1
    for exact in (n - 1, float(n)):
        assert float(vp.from_json(text.format(exact), like).max()) == n - 1


@pytest.mark.parametrize(
    "load",
    [
        lambda like, source, **options: vp.from_json(vp.to_json(source), like, **options),
        vp.transfer,
        vp.Conversion([("n", "/n")]).load,
    ],
)
def test_an_array_of_integers_rounds_only_with_cast(load):
    like, source = {"n": jnp.zeros(1, "bfloat16")}, {"n": np.array([257])}
    with pytest.raises(vp.MismatchError, match="cast=True"):
        load(like, source)
    assert load(like, source, cast=True)["n"].tolist() == [256]


def test_an_integer_that_a_python_float_cannot_hold_is_an_error():
    with pytest.raises(vp.MismatchError, match="the integer 9007199254740993"):
        vp.from_json(str(2**53 + 1), 0.0)


@pytest.mark.parametrize(
    "measure",
    [
        lambda t, w: vp.l2_norm(t, where=w, batch_dims=1),
        lambda t, w: vp.l2_norm(t, where=~~w, keep={...: 0}),
        lambda t, w: vp.group_norms(t, {"g": w}, batch_dims=1),
        lambda t, w: vp.group_stats(t, {"g": w}, ["norm", "max"], keep={...: 0}),
        lambda t, w: vp.group_cosines(t, t, {"g": w}, keep={...: 0}),
    ],
)
@pytest.mark.parametrize("mask", [[False, False], [True, False]])
def test_a_measure_has_one_shape_for_every_mask(measure, mask):
    tree = {"b_0": jnp.ones((5, 2)), "b_1": jnp.ones((5, 3))}
    call = lambda mask: measure(tree, vp.along(mask, r"b_(\d+)"))  # noqa: E731
    vp.assert_close(call(np.array(mask)), jax.jit(call)(np.array(mask)))
    assert {x.shape for x in jax.tree.leaves(call(mask))} == {(5,)}


def test_a_traced_mask_does_not_narrow_a_numpy_leaf():
    def clear(leaf, mask):
        return vp.tree_map(np.zeros_like, {"n": leaf}, where=vp.along(mask, {"n": 0}))["n"]

    big, mask = np.array([2**40, 2]), np.array([False, True])
    with pytest.raises(vp.MismatchError, match="/n: JAX would narrow int64.*outside jit"):
        jax.jit(lambda mask: clear(big, mask))(mask)
    assert clear(big, mask).tolist() == [2**40, 0]
    assert jax.jit(lambda mask: clear(np.array([7, 2]), mask))(mask).tolist() == [7, 0]


@pytest.mark.parametrize("use", [vp.take, lambda t, i, axes: vp.mask(t, vp.along(i, axes))])
def test_masks_that_are_not_one_bool_for_each_unit(use):
    tree, mask = {"w": jnp.ones(4)}, jnp.arange(4) > 1
    with pytest.raises(vp.MismatchError, match="has 4 units, but the mask has 0"):
        use(tree, np.zeros(0, bool), {"w": 0})
    with pytest.raises(vp.VarpathError, match="Pass the mask itself"):
        use(tree, jnp.where(mask), {"w": 0})
    assert use(tree, mask, {"w": 0})["w"].sum() == 2
    assert use(tree, [], {"w": 0})["w"].sum() == 0
