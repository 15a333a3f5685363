"""Each error says what to do, and doing so works."""

import functools

import numpy as np
import pytest
from advice import follow, rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


HALF, MATRIX = TWO.astype("float16"), np.float32([[1, 2, 3], [4, 5, 6]])


def call(function, *args):
    return functools.partial(function, *args)


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [(call(vp.assert_close, TWO, HALF), "check_dtype=False", {"check_dtype": False}, None)],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.assert_close(ONE, TWO, where=lambda *_: False),
            "optional()",
            lambda: vp.assert_close(ONE, TWO, where=vp.optional(lambda *_: False)),
            None,
        )
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)
