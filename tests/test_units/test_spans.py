"""Runs of an axis, as after a concatenation."""

import pickle

import numpy as np
import optax
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp


@given(st.data())
def test_runs_against_numpy(data):
    units = data.draw(st.integers(1, 4))
    numbers, axes = [], []
    for _ in range(data.draw(st.integers(1, 3))):
        gap, outer, inner = (data.draw(st.integers(low, 2)) for low in (0, 1, 1))
        numbers += [-1] * gap
        start = len(numbers)
        numbers += np.tile(np.arange(units).repeat(inner), outer).tolist()
        axes.append(vp.Axis(1, outer=outer, inner=inner, start=start, stop=len(numbers)))
    numbers = np.array(numbers + [-1] * data.draw(st.integers(0, 2)))
    w = np.arange(2.0 * len(numbers), dtype="float32").reshape(2, -1)
    kept = tuple(data.draw(st.lists(st.integers(0, units - 1), max_size=5)))
    named = {"w": tuple(axes)}

    pieces, stop = [], 0
    for axis in axes:
        blocks = w[:, axis.start : axis.stop].reshape(2, axis.outer, units, axis.inner)
        pieces += [w[:, stop : axis.start], blocks[:, :, list(kept)].reshape(2, -1)]
        stop = axis.stop
    np.testing.assert_array_equal(
        vp.take({"w": w}, kept, named)["w"], np.hstack([*pieces, w[:, stop:]])
    )
    np.testing.assert_array_equal(
        vp.mask({"w": w}, vp.along(kept, named))["w"][0], np.isin(numbers, kept)
    )
    norms = [np.linalg.norm(w[:, numbers == unit]) for unit in range(units)]
    np.testing.assert_allclose(vp.l2_norm({"w": w}, keep=named), norms, rtol=1e-5)
    np.testing.assert_array_equal(vp.layer_numbers({"w": w}, named, default=-1)["w"][0], numbers)


def test_negative_ends_count_from_the_end():
    assert vp.take(np.arange(6), [1], {None: vp.Axis(0, start=-4, stop=-1)}).tolist() == [
        0,
        1,
        3,
        5,
    ]


def test_one_layer_of_a_densenet_in_one_call():
    def apply(params, x):
        for name in ("a", "b", "c"):
            x = np.concatenate([x, np.tanh(x @ params[name])], -1)
        return x @ params["head"]

    shapes = {"a": (3, 4), "b": (7, 4), "c": (11, 4), "head": (15, 2)}
    params = {name: np.asarray(zoo.normal(i, *shapes[name])) for i, name in enumerate(shapes)}
    state = {"params": params, "opt_state": optax.adam(0.1).init(params)}
    axes = {"/params/b": 1, "/params/(c|head)": vp.Axis(0, start=7, stop=11)}
    cut = vp.take(state, [0, 3], axes)
    masked = params | {"b": params["b"] * np.float32([1, 0, 0, 1])}
    x = np.asarray(zoo.normal(9, 5, 3))
    np.testing.assert_allclose(apply(cut["params"], x), apply(masked, x), atol=1e-5)
    assert cut["opt_state"][0].nu["head"].shape == (13, 2)


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ((vp.Axis(0, stop=4), vp.Axis(0, start=3, stop=7)), "overlap"),
        (vp.Axis(0, start=6, stop=10), "has no span from 6 to 10"),
        (vp.Axis(0, start=-9), "has no span from -9"),
        (vp.Axis(0, start=4, stop=4), "has no span from 4 to 4"),
        (vp.Axis(0, start=1, inner=2), "does not divide"),
    ],
)
def test_a_wrong_run_names_its_leaf(axis, message):
    tree, axes = {"w": np.ones(8)}, {"w": axis}
    for call in (
        lambda: vp.take(tree, [0], axes),
        lambda: vp.mask(tree, vp.along([0], axes)),
        lambda: vp.l2_norm(tree, keep=axes),
    ):
        with pytest.raises(vp.MismatchError, match=f"/w: .*{message}"):
            call()


def test_positions_in_no_layer_need_a_default():
    with pytest.raises(vp.MismatchError, match="(?s)/w: has positions in no layer.*default="):
        vp.layer_numbers({"w": np.ones(3)}, {"w": vp.Axis(0, start=1)})


def test_an_axis_prints_and_pickles_with_its_run():
    axis = vp.Axis(0, start=2)
    assert eval(repr(axis), vars(vp)) == axis == pickle.loads(pickle.dumps(axis))
