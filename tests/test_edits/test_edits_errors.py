"""Each error says what to do, and doing so works."""

import jax
import numpy as np
import pytest
import zoo
from advice import rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


HALF, MATRIX = TWO.astype("float16"), np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.l2_norm([ONE, MATRIX.T], batch_dims=1),
            "Select only the leaves that are stacked",
            lambda: vp.l2_norm([ONE, MATRIX.T], where="0", batch_dims=1),
            ONE,
        )
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)


PARAMS = zoo.params()


NORMAL = jax.nn.initializers.normal


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: vp.reset(PARAMS, PARAMS, "head"), "the tree comes first, then `where`"),
        (lambda: vp.reinit(PARAMS, "head", NORMAL, jax.random.key(0)), r"normal\(0.02\)"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
