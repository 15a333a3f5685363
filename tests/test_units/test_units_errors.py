"""Each error says what to do, and doing so works."""

import functools

import numpy as np
import optax
import pytest
from advice import follow, rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


ADAM = optax.adam(0.1).init({"w": ONE})


AGENT = {"a": {"w": ONE}, "b": {"w": TWO}, "opt": ADAM}


def call(function, *args):
    return functools.partial(function, *args)


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [
        (
            lambda **more: vp.size(vp.take(AGENT, [0], {"/a": 0}, **more)),
            "optimizers=",
            {"optimizers": {"/opt": "/a"}},
            6,
        ),
        (
            lambda **more: vp.size(vp.take(AGENT, [0], {"/a": 0}, **more)),
            "None for the parameters' path",
            {"optimizers": {"/opt": None}},
            8,
        ),
    ],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.take([ONE, np.arange(4)], [1], {None: 0}),
            "Axis(axis, outer=..., inner=...)",
            lambda: vp.take([ONE, np.arange(4)], [1], {"0": 0, "1": vp.Axis(0, inner=2)}),
            [ONE[:1], np.array([2, 3])],
        )
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)
