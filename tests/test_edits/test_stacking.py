import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

NUMBERED = r"block_(\d+)"
UNROLLED = {f"block_{i}": {"w": zoo.normal(i, 2, 3), "act": abs} for i in range(12)} | {"head": 1.0}


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unstack_undoes_stack(axis):
    stacked = vp.stack(UNROLLED, NUMBERED, "blocks", axis=axis)
    w = jnp.stack([UNROLLED[f"block_{i}"]["w"] for i in range(12)], axis)
    zoo.assert_same(stacked, {"blocks": {"w": w, "act": abs}, "head": 1.0})
    for where in ("blocks", vp.exact("/blocks")):
        zoo.assert_same(vp.unstack(stacked, where, "block_{}", axis=axis), UNROLLED)


def test_abstract_trees_and_optimizer_slots():
    params = vp.to_dict(UNROLLED, where="w")
    state = jax.eval_shape(lambda: {"params": params, "opt": optax.adam(0.1).init(params)})
    stacked = vp.stack(state, NUMBERED, "blocks")
    assert stacked["opt"][0]["nu"] == stacked["params"]
    assert stacked["params"]["blocks"]["w"].shape == (12, 2, 3)
    assert vp.unstack(stacked, "blocks", "block_{}") == vp.to_dict(state)


def test_a_list_of_nnx_layers():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(3)))
    stacked = vp.stack(model, r"layers/(\d+)", "blocks")
    assert jax.tree.map(np.shape, stacked) == {"blocks": {"bias": (3, 2), "kernel": (3, 2, 2)}}
    unrolled = vp.unstack(stacked, "blocks", "layers/{}")
    assert list(unrolled["layers"]) == [0, 1, 2]
    assert not vp.diff(unrolled, model)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"block_0": 1, "block_2": 1}, "up to 2, but not 1"),
        ({"block_0": {"a": 1}, "block_1": {"b": 1}}, r"(?s)/block_0/a: .*layer 1.*/block_1/b"),
        ({"block_0": np.ones(2), "block_1": np.ones(3)}, r"/block_1: expected float64 \(2,\)"),
        ({"block_0": abs, "block_1": max}, "differs from layer 0"),
        ({"block_0": {"w": 1}, "blocks": 1}, "/blocks: would hold two"),
        ({"block_0": {"w": 1}, "blocks": {"v": 1}}, "/blocks: would hold two"),
        ({"block_0": 1, "block_00": 1}, "/block_00: has the number of /block_0"),
        ({"other": 1}, "matches none"),
    ],
)
def test_stack_refuses(tree, message):
    with pytest.raises(vp.VarpathError, match=message):
        vp.stack(tree, NUMBERED, "blocks")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.stack(UNROLLED, NUMBERED, "b", axis=3), "cannot get an axis 3"),
        (lambda: vp.stack(UNROLLED, {"b": 0}, "b"), "takes a regex"),
        (
            lambda: vp.unstack({"b": [np.ones(2), np.ones(3)]}, "b", "b{}"),
            "/b/1: expected 2 layers",
        ),
        (lambda: vp.unstack({"b": 1.0}, "b", "b{}"), "expected layers along axis 0"),
        (lambda: vp.unstack({"b": np.ones(2), "b1": 0}, "b", "b{}"), "/b1: would hold two"),
        (lambda: vp.unstack({"b": np.ones(2)}, "b", "block"), "one {} for the number"),
        (lambda: vp.unstack({"a": 1, "b": 1, "c": 1}, ["a", "b"], "b{}"), "all of one sub-tree"),
    ],
)
def test_other_refusals(call, message):
    with pytest.raises(vp.VarpathError, match=message):
        call()


A, B = np.float32([1, 2]), np.float32([3, 4])


@pytest.mark.parametrize(
    ("unrolled", "layers", "name", "stacked", "each"),
    [
        (
            {"mlp/~/linear_0": {"w": A}, "mlp/~/linear_1": {"w": B}},
            r"linear_(\d+)",
            "linear",
            {"mlp/~/linear": {"w": np.stack([A, B])}},
            "linear_{}",
        ),
        (
            {"block_0/w": A, "block_1/w": B, "head/w": A},
            r"block_(\d+)",
            "blocks",
            {"blocks/w": np.stack([A, B]), "head/w": A},
            "block_{}",
        ),
        (
            {"p": {"h/0/w": A, "h/1/w": B}},
            r"h/(\d+)",
            "all",
            {"p": {"all/w": np.stack([A, B])}},
            "h/{}",
        ),
    ],
)
def test_keys_with_slashes_stack_and_unstack(unrolled, layers, name, stacked, each):
    zoo.assert_same(vp.stack(unrolled, layers, name), stacked)
    zoo.assert_same(vp.unstack(stacked, name, each), unrolled)


def test_keys_with_slashes_form_groups_and_can_clash():
    flat = {"block_0/b": 3.0, "block_0/w": 4.0, "block_1/w": 1.0}
    assert vp.group_norms(flat, r"block_\d") == {"/block_0": 5, "/block_1": 1}
    with pytest.raises(vp.MismatchError, match="would hold two things"):
        vp.unstack({"blocks/w": A, "block_0/w": A}, "blocks", "block_{}")
