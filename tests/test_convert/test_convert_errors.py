"""Each error says what to do, and doing so works."""

import functools

import jax
import numpy as np
import pytest
import zoo
from advice import follow, rewrite

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")


HALF, MATRIX = TWO.astype("float16"), np.float32([[1, 2, 3], [4, 5, 6]])


SAME = vp.Conversion([("{x}", "/{x}")])


FILLERS = {
    "transfer": vp.transfer,
    "load": SAME.load,
    "from_json": lambda template, source, **more: vp.from_json(
        vp.to_json(source), template, **more
    ),
}


@pytest.mark.parametrize("name", FILLERS)
def test_the_options_of_a_load(name):
    def fill(template, source):
        return functools.partial(FILLERS[name], template, source)

    both = {"a": TWO, "b": ONE}
    follow(fill({"a": ONE, "b": ONE}, {"a": TWO}), "allow_missing=True", both, allow_missing=True)
    follow(fill({"a": ONE}, both), "allow_extra=True", {"a": TWO}, allow_extra=True)
    follow(fill({"a": ONE}, {"a": HALF}), "cast=True", {"a": TWO}, cast=True)


@pytest.mark.parametrize("name", FILLERS)
def test_an_abstract_leaf_is_not_told_to_keep_its_value(name):
    template = jax.eval_shape(lambda: {"a": ONE, "b": ONE})
    with pytest.raises(vp.MismatchError, match="b: missing") as caught:
        FILLERS[name](template, {"a": TWO})
    assert "To keep the template's value" not in str(caught.value)


def sized(**sizes):
    rule = vp.Rule("w", "/w", "a b -> (b a)", **sizes)
    return vp.Conversion([rule]).load({"w": np.zeros(6, "float32")}, {"w": MATRIX})["w"].tolist()


def joined(**split):
    rule = vp.Rule(["a", "b"], "/w", **split)
    template = {"w": np.zeros(4, "float32")}
    return vp.Conversion([rule]).load(template, {"a": ONE, "b": TWO})["w"].tolist()


def call(function, *args):
    return functools.partial(function, *args)


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [
        (
            call(vp.transfer, {"a": ONE}, {"b": TWO}),
            "rename=",
            {"rename": [("b", "a")]},
            {"a": TWO},
        ),
        (
            call(vp.transfer, {"a": 0 * MATRIX.T}, {"a": MATRIX}),
            "transform=",
            {"transform": {"a": np.transpose}},
            {"a": MATRIX.T},
        ),
        (
            call(vp.transfer, {"a": ONE}, {"a": MATRIX[1]}),
            "resize=",
            {"resize": "a"},
            {"a": MATRIX[1, :2]},
        ),
        (
            call(vp.Conversion([("a", "/a")]).export, {"a": ONE, "b": TWO}),
            "where=",
            {"where": "a"},
            {"a": ONE},
        ),
        (sized, "sizes={'b': ...}", {"sizes": {"b": 3}}, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
        (joined, "split=(axis, 2 lengths)", {"split": (0, [2, 2])}, [1.0, 1.0, 2.0, 2.0]),
    ],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"),
    [
        (
            lambda: vp.reset({"a": ONE}, "a", {"a": HALF}),
            "transfer(tree, fresh, cast=True, allow_missing=True) as `fresh`",
            lambda: vp.reset(
                {"a": ONE}, "a", vp.transfer({"a": ONE}, {"a": HALF}, cast=True, allow_missing=True)
            ),
            {"a": TWO},
        )
    ],
)
def test_a_call_that_is_advised_works(wrong, advice, right, expected):
    rewrite(wrong, advice, right, expected)


PARAMS = zoo.params()


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [(lambda: vp.transfer(PARAMS, "model.safetensors"), "a single leaf, not a tree")],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()
