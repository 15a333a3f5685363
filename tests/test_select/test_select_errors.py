"""Each error says what to do, and doing so works."""

import pytest
import zoo
from advice import rewrite
from flax import nnx

import varpath as vp


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.size([1], where="a"),
            "optional('a')",
            lambda: vp.size([1], where=vp.optional("a")),
            0,
        ),
        (
            lambda: nnx.state(zoo.Net(), vp.Selector("head")),
            "nnx_filter(model, where)",
            lambda: list(nnx.state(zoo.Net(), vp.nnx_filter(zoo.Net(), "head"))),
            ["head"],
        ),
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)


PARAMS = zoo.params()


def test_a_predicates_own_error_shows_the_order_of_its_arguments():
    with pytest.raises(AttributeError, match=r"called as predicate\('/body/bias', leaf\)"):
        vp.mask(PARAMS, lambda leaf, path: leaf.ndim > 1)


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: vp.select(PARAMS, "*/kernel"), "glob.*try 'kernel'"),
        (lambda: vp.mask(PARAMS, lambda path: True), r"two arguments, \(path, leaf\)"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
