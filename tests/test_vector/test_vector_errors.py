"""Each error says what to do, and doing so works."""

import functools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from advice import follow, rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


HALF, MATRIX = TWO.astype("float16"), np.float32([[1, 2, 3], [4, 5, 6]])


def flattened(template, tree=None, **options):
    return vp.FlatView(template, **options).flatten(template if tree is None else tree).tolist()


def call(function, *args):
    return functools.partial(function, *args)


def test_the_arguments_of_a_view():
    state = zoo.train_state()
    view = pickle.loads(pickle.dumps(vp.FlatView(state)))
    follow(functools.partial(view.unflatten, view.flatten(state)), "base=", state, base=state)


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [
        (call(flattened, [np.ones(1)]), "dtype=jnp.float32", {"dtype": jnp.float32}, [1.0]),
        (call(flattened, [HALF], [TWO]), "a wider dtype=", {"dtype": jnp.float32}, [2.0, 2.0]),
        (
            lambda **more: flattened([TWO, TWO + 1j], dtype="float32", **more),
            "where=",
            {"where": "0"},
            [2.0, 2.0],
        ),
    ],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: flattened({"a": TWO}, {"a": TWO, "b": ONE}),
            "from all of it, with where=",
            lambda: flattened({"a": TWO, "b": ONE}, where="a"),
            [2.0, 2.0],
        ),
        (
            lambda: flattened({"a": TWO, "n": 1}, {"a": TWO, "n": ONE[0]}),
            "where=floating",
            lambda: flattened({"a": TWO, "n": 1}, {"a": TWO, "n": ONE[0]}, where=vp.floating),
            [2.0, 2.0],
        ),
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)


PARAMS = zoo.params()


VIEW = vp.FlatView(PARAMS)


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: VIEW.unflatten(PARAMS, jnp.ones(VIEW.size)), "a vector of numbers first"),
        (lambda: VIEW.flatten(jnp.ones(VIEW.size)), "a single leaf, not a tree"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
