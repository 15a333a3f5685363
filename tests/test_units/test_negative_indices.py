"""Indices that count from the end."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo

import varpath as vp

STACK = {"w": np.arange(12.0).reshape(4, 3)}
BLOCK = r"block_(\d+)"


def blocks(numbers):
    return {f"block_{number}": {"w": jnp.ones(2)} for number in numbers}


@pytest.mark.parametrize("indices", [[-2, -1], (-1, 0), range(-3, 0), [-4, 3]])
def test_a_stack_is_indexed_as_in_numpy(indices):
    expected = STACK["w"][list(indices)]
    np.testing.assert_array_equal(vp.take(STACK, indices, {"w": 0})["w"], expected)
    selector = vp.along(indices, {"w": 0})
    for where in (selector, pickle.loads(pickle.dumps(selector))):
        assert vp.l2_norm(STACK, where) == pytest.approx(np.linalg.norm(expected))


def test_each_layer_counts_from_its_own_end():
    taken = vp.take(STACK, [[-1], [0], [-2], [-3]], {"w": 1}, batch_dims=1)
    assert taken["w"].tolist() == [[2], [3], [7], [9]]


@pytest.mark.parametrize("numbers", [range(12), range(1, 4)])
def test_numbered_layers_count_from_the_last(numbers):
    paths = vp.flatten_with_paths(blocks(numbers), where=vp.along([-2, -1], BLOCK))
    assert set(dict(paths)) == {f"/block_{number}/w" for number in numbers[-2:]}
    with pytest.raises(vp.MismatchError, match="out of range"):
        vp.flatten_with_paths(blocks(numbers), where=vp.along([-len(numbers) - 1], BLOCK))


def test_an_optimizer_for_some_layers_and_a_target_network_are_no_other_stacks():
    params = blocks(range(3))
    tx = optax.masked(optax.adam(0.1), vp.mask(params, "block_2"))
    state = {"params": params, "target": params, "opt_state": tx.init(params)}
    assert vp.mask(state, vp.along([-1], BLOCK)) == vp.mask(state, "block_2")


@pytest.mark.parametrize(
    ("tree", "absent"),
    [
        (blocks([0, 1, 3]), "/block_2"),
        ({"encoder": blocks(range(4)), "decoder": blocks(range(2))}, "/decoder/block_2"),
    ],
)
def test_a_gap_or_a_shorter_stack_leaves_the_end_unclear(tree, absent):
    with pytest.raises(vp.MismatchError, match=f"there is no {absent}"):
        vp.flatten_with_paths(tree, where=vp.along([-1], BLOCK))


@pytest.mark.parametrize("axes", [{"w": 0}, BLOCK])
def test_in_an_array_a_negative_index_may_be_a_fill_value(axes):
    tree = STACK if axes != BLOCK else blocks(range(4))
    (padded,) = jnp.nonzero(jnp.array([0, 1, 0, 0]), size=2, fill_value=-1)
    expected = vp.mask(tree, vp.along([1, 3], axes))
    zoo.assert_same(vp.mask(tree, vp.along(padded.tolist(), axes)), expected)
    for indices in (padded, list(padded), list(np.asarray(padded))):
        selector = pickle.loads(pickle.dumps(vp.along(indices, axes)))
        with pytest.raises(vp.MismatchError, match=r"fill value.*tolist"):
            vp.mask(tree, selector)
