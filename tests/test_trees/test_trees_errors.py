"""Each error says what to do, and doing so works."""

import functools

import numpy as np
import pytest
import zoo
from advice import follow, rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


def call(function, *args):
    return functools.partial(function, *args)


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [
        (
            call(vp.labels, {"a": 1, "b": 2}, {"x": "a"}),
            "default=",
            {"default": "y"},
            {"a": "x", "b": "y"},
        ),
        (
            call(vp.tree_map, np.add, {"a": ONE, "b": ONE}, {"a": ONE}),
            "where=",
            {"where": "a"},
            {"a": TWO, "b": ONE},
        ),
    ],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.assign({"a": 0, "b": 0, "c": 0}, {"a|b": 1, "a": 2}, default=3),
            "optional()",
            lambda: vp.assign({"a": 0, "b": 0, "c": 0}, {"a|b": 1, vp.optional("a"): 2}, default=3),
            {"a": 1, "b": 1, "c": 3},
        ),
        (
            lambda: vp.tree_map(np.negative, {"a": ONE}, "a"),
            "where=",
            lambda: vp.tree_map(np.negative, {"a": ONE}, where="a"),
            {"a": -ONE},
        ),
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)


PARAMS = zoo.params()


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: vp.get(PARAMS, "head.kernel"), "Did you mean /head/kernel"),
        (lambda: vp.get(PARAMS, ("head", "kernel")), "join_path"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
