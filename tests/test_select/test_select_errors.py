"""Each error says what to do, and doing so works."""

import re

import equinox as eqx
import jax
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


MLP = eqx.nn.MLP(3, 2, 4, 2, key=jax.random.key(0))


def selected(tree, where):
    return [path for path, _ in vp.flatten_with_paths(tree, where=where)]


def advised(call, pattern):
    """Return the value of the code that an error suggests."""
    with pytest.raises(vp.VarpathError) as caught:
        call()
    assert "optional" not in str(caught.value)
    return eval(re.search(pattern, str(caught.value))[1], vars(vp).copy())


@pytest.mark.parametrize(
    ("tree", "pattern", "expected"),
    [
        (MLP, "layers/-1", ["/layers/2/weight", "/layers/2/bias"]),
        (MLP, "layers[-3].bias", ["/layers/0/bias"]),
        ({"block_0": 1, "block_1": 1, "block-1": 1}, "block_-1", ["/block_1"]),
        *((PARAMS, f"{no}head", ["/body/bias", "/body/kernel"]) for no in ("~", "!", "-", "not ")),
        (PARAMS, "head & kernel", ["/head/kernel"]),
        (PARAMS, "head/bias, body/bias", ["/body/bias", "/head/bias"]),
    ],
)
def test_a_pattern_with_pythons_operators_gets_the_selector_that_it_means(tree, pattern, expected):
    assert selected(tree, advised(lambda: vp.select(tree, pattern), r"write (.*)\.$")) == expected


@pytest.mark.parametrize(
    "mistake", [lambda: vp.select(MLP, "layers/7"), lambda: vp.get(MLP, "/layers/-1")]
)
def test_another_layer_is_not_suggested_as_a_near_spelling(mistake):
    with pytest.raises(vp.NoMatchError, match="from /?layers/0 to /?layers/2") as caught:
        mistake()
    assert "Did you mean" not in str(caught.value)


def test_swapped_groups_are_shown_in_their_order():
    swapped = {"head": "train", "body/bias": "train"}
    groups = advised(lambda: vp.labels(PARAMS, swapped), r"\{label: where\}.*Swap them: (.*)\.")
    labels = vp.labels(PARAMS, groups, default="frozen")
    assert jax.tree.leaves(labels) == ["train", "frozen", "train", "train"]
    groups = advised(lambda: vp.group_norms(PARAMS, {"head": "top"}), r"Swap them: (.*)\.")
    assert vp.group_norms(PARAMS, groups) == {"top": pytest.approx(zoo.norm64(PARAMS["head"]))}
    with pytest.raises(vp.NoMatchError, match="Did you mean 'head'"):
        vp.group_norms(PARAMS, {"head": "haed"})


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (lambda m: m.layers[0], ["/layers/0/weight", "/layers/0/bias"]),
        (lambda m: m.layers[-1].bias, ["/layers/2/bias"]),
        (lambda m: [layer.bias for layer in m.layers[:2]], ["/layers/0/bias", "/layers/1/bias"]),
    ],
)
def test_a_function_that_picks_a_part_is_told_its_path(pick, expected):
    assert selected(MLP, advised(lambda: vp.select(MLP, pick), r"part: (.*)\.$")) == expected


def test_a_test_of_a_leaf_is_told_to_take_the_path_too():
    with pytest.raises(vp.VarpathError, match=r"eqx.is_array, pass `lambda path, leaf: f\(leaf\)`"):
        vp.select(MLP, eqx.is_array)
    zoo.assert_same(vp.select(MLP, lambda path, leaf: eqx.is_array(leaf)), zoo.arrays_only(MLP))
