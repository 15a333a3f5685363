import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from jax.sharding import PartitionSpec as P

import varpath as vp

HEAD = {"head": {"kernel": 1.0}, "body": {"bias": 1.0}}


@pytest.mark.parametrize(
    "call",
    [
        lambda where: vp.labels(HEAD, {"decay": "kernel", "frozen": where}, default="rest"),
        lambda where: vp.partition(HEAD, "kernel", where),
    ],
)
def test_a_rule_that_wins_no_leaf_is_an_error(call):
    with pytest.raises(
        vp.MismatchError, match=r"(?s)'head': earlier rules take /head/kernel.*optional"
    ):
        call("head")
    assert call(vp.optional("head")) == call(vp.optional("absent"))


def test_in_a_tree_of_one_leaf_a_name_is_no_catch_all():
    tree = {"head": {"kernel": 1.0}}
    with pytest.raises(vp.MismatchError, match="'head': earlier rules take /head/kernel"):
        vp.labels(tree, {"decay": "kernel", "frozen": "head"})
    for rest in (".*", None, vp.floating):
        assert vp.labels(tree, {"decay": "kernel", "frozen": rest}) == {"head": {"kernel": "decay"}}


def test_a_catch_all_that_is_left_with_nothing_is_fine():
    assert vp.labels(HEAD, {"a": "kernel", "b": "bias", "c": ".*"})["head"] == {"kernel": "a"}
    assert vp.assign(HEAD, [("kernel", 1), ("bias", 2), (None, 3)])["body"] == {"bias": 2}


def test_assign_places_values_as_labels_does(tree):
    expected = vp.labels(tree, {"a": "head"}, default="b")
    for rules in ([("head", "a")], {"head": "a"}):
        zoo.assert_same(vp.assign(tree, rules, default="b"), expected)


def test_assign_takes_any_value_and_the_first_match():
    result = vp.assign(HEAD, [("kernel", (1, 2)), (".*", None)])
    assert result == {"head": {"kernel": (1, 2)}, "body": {"bias": None}}
    assert vp.assign({"v": nnx.Param([1.0, 2.0])}, [], default=P()) == {"v": P()}


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"kernel": 1}, vp.MismatchError, r"(?s)no rule covers.*/body/bias.*default="),
        ([("kernel", 1), ("head", 2), (None, 3)], vp.MismatchError, "'head': earlier rules"),
        ([(lambda *_: False, 1), (None, 3)], vp.MismatchError, "selects none"),
        ({"kernle": 1}, vp.NoMatchError, "Did you mean 'kernel'"),
        ({None: P("x")}, vp.MismatchError, r"/body/bias: .* names 1 axes, but the shape is \(\)"),
        (("kernel", 1), vp.VarpathError, r"list of \(where, value\)"),
    ],
)
def test_assign_refuses(rules, error, message):
    with pytest.raises(error, match=message):
        vp.assign(HEAD, rules)


def test_layer_numbers_broadcast_against_stacked_leaves():
    tree = {"a": jnp.ones((3, 2)), "b": jax.ShapeDtypeStruct((5, 6), "float32"), "c": 1.0}
    numbers = vp.layer_numbers(tree, {"a": 0, "b": vp.Axis(1, inner=2)}, default=-1)
    assert jax.tree.map(lambda x: np.asarray(x).tolist(), numbers) == {
        "a": [[0], [1], [2]],
        "b": [[0, 0, 1, 1, 2, 2]],
        "c": -1,
    }
    assert (jnp.ones((3, 2), "bfloat16") * 0.5 ** numbers["a"]).dtype == "bfloat16"
    with pytest.raises(vp.MismatchError, match=r"(?s)no layer covers.*/b.*/c.*default="):
        vp.layer_numbers(tree, {"a": 0})
    with pytest.raises(vp.MismatchError, match="several axes"):
        vp.layer_numbers([jnp.ones((2, 2))], {None: (0, 1)})
    with pytest.raises(vp.NoMatchError):
        vp.layer_numbers(tree, r"block_(\d+)", default=0)
