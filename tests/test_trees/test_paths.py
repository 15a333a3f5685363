import collections
import enum

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp


def paths(tree, **options):
    return [path for path, _ in vp.flatten_with_paths(tree, **options)]


class Color(enum.StrEnum):
    RED = "red"


class Mode(str, enum.Enum):  # noqa: UP042  # Its str() is "Mode.EVAL".
    EVAL = "eval"


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({"a/b": 1, "a": {"b": 2}}, ["/a/b", "/a~1b"]),
        ({"~1": 1, "/": 2, "": {"": 3}}, ["//", "/~1", "/~01"]),
        ({"a": None, "b": 1, "c": {}, "d": ()}, ["/b"]),
        (zoo.Keyless(1, None, [2]), ["/0", "/2/0"]),
        (zoo.Pair(1, 2), ["/head", "/body"]),
        (zoo.Struct(1, 2), ["/head", "/body"]),
        (zoo.ChexPair(head=1, body=2), ["/body", "/head"]),
        (collections.OrderedDict([(1, 0), ("a", 0)]), ["/1", "/a"]),
        ({10: 0, 2: 0}, ["/2", "/10"]),
        ({(True, 2.0): 0}, ["/(1, 2)"]),
        ({0.5: 0}, ["/0.5"]),
        ({Mode.EVAL: 0, Color.RED: 0, np.str_("x"): 0}, ["/eval", "/red", "/x"]),
        (1.5, [""]),
        (None, []),
    ],
)
def test_spelling(tree, expected):
    assert paths(tree) == expected
    assert all(type(path) is str for path in expected)


@pytest.mark.parametrize("key", [True, 1.0, 1, np.int8(1), np.float32(1), np.True_])
def test_equal_keys_spell_the_same(key):
    assert paths({key: 0}) == [vp.join_path(key)] == ["/1"]


def test_leaves_come_in_jax_order_and_get_finds_them(tree):
    pairs = vp.flatten_with_paths(tree)
    assert [id(leaf) for _, leaf in pairs] == [id(leaf) for leaf in jax.tree.leaves(tree)]
    assert all(vp.get(tree, path) is leaf for path, leaf in pairs)
    assert jax.tree.leaves(vp.path_tree(tree)) == [path for path, _ in pairs]
    assert jax.tree.structure(vp.path_tree(tree)) == jax.tree.structure(tree)


def test_a_model_its_state_and_its_pure_dict_spell_alike():
    model = zoo.make("nnx_module")
    state = nnx.state(model)
    assert paths(model) == paths(state) == paths(nnx.to_pure_dict(state))
    assert {"/head/kernel", "/layers/0/bias", "/norm/mean"} < set(paths(model))


def test_boxes_are_told_by_type_not_by_the_key_value():
    boxed = zoo.make("partitioned")
    assert paths(boxed) == paths(nn.unbox(boxed))
    assert "/head/params/value/kernel" in paths(boxed)


def test_is_leaf_stops_the_descent():
    tree = {"a": (1, 2), "b": [3]}
    is_tuple = lambda node: isinstance(node, tuple)  # noqa: E731
    assert vp.flatten_with_paths(tree, is_leaf=is_tuple) == [("/a", (1, 2)), ("/b/0", 3)]
    assert vp.path_tree(tree, is_leaf=is_tuple) == {"a": "/a", "b": ["/b/0"]}
    assert paths(tree) == ["/a/0", "/a/1", "/b/0"]


def test_leaves_that_a_node_makes_afresh_are_found():
    class Fresh:
        pass

    jax.tree_util.register_pytree_node(
        Fresh, lambda _: ([np.ones(1), [2]], None), lambda *_: Fresh()
    )
    assert paths({"x": Fresh()}) == ["/x/0", "/x/1/0"]


def test_two_keys_with_one_path_are_refused():
    with pytest.raises(vp.VarpathError, match=r"/m has keys that spell the same path: \[1, '1'\]"):
        paths({"m": collections.OrderedDict([(1, 0), ("1", 0)])})


@pytest.mark.parametrize(
    "kind", [dict, flax.core.FrozenDict, lambda d: collections.defaultdict(int, d)]
)
@pytest.mark.parametrize("call", [paths, vp.size, vp.l2_norm, vp.FlatView])
def test_mixed_keys_name_their_dict(kind, call):
    with pytest.raises(
        vp.FormatError, match=r"/eval/f1 has keys that JAX cannot sort \(int and str"
    ):
        call({"eval": {"f1": kind({0: 0.9, "macro": 0.8})}})


def test_a_cyclic_tree_is_refused():
    loop = {"a": []}
    loop["a"].append(loop)
    with pytest.raises(vp.FormatError, match=r"contains itself.*/a/0/a/0"):
        paths(loop)


def test_a_nodes_own_error_is_left_as_it_is():
    class Broken:
        pass

    jax.tree_util.register_pytree_node(Broken, lambda _: int("boom"), lambda *_: None)
    with pytest.raises(ValueError, match="boom"):
        paths([Broken()])


def test_get_returns_sub_trees_in_their_own_containers():
    frozen = zoo.make("frozen")
    assert isinstance(vp.get(frozen, "/params/head"), flax.core.FrozenDict)
    assert isinstance(vp.get(zoo.make("nnx_state"), "/head"), nnx.State)
    assert vp.get(zoo.make("nnx_module"), "/layers/0") is zoo.make("nnx_module").layers[0]
    assert vp.get(frozen, "") is frozen
    assert vp.get({"a": None, "b": 1}, "/a") is None
    assert vp.get({"v": nnx.Variable({"a/b": (1, 2)})}, "/v/a~1b") == (1, 2)


@pytest.mark.parametrize(
    "typo",
    ["/params/haed/kernel", "params.head.kernel", "params/head/kernel", "['head']['kernel']"],
)
def test_get_suggests_the_path_that_was_meant(typo):
    with pytest.raises(vp.NoMatchError, match=r"Did you mean /params/head/kernel"):
        vp.get(zoo.make("dict"), typo)


def test_get_explains_wildcards_and_swapped_arguments():
    with pytest.raises(LookupError, match="no wildcards"):
        vp.get(zoo.make("dict"), "/params/*/kernel")
    with pytest.raises(vp.VarpathError, match=r"get\(tree, path\)"):
        vp.get("/params", zoo.make("dict"))


def test_update_keeps_boxes_and_leaves_its_argument_alone():
    model = zoo.Net()
    changed = vp.update(model, {"/head/bias": jnp.ones(9)})
    assert isinstance(changed.head.bias, nnx.Param)
    assert (changed.head.bias.shape, model.head.bias.shape) == ((9,), (2,))


def test_update_lists_every_bad_path():
    with pytest.raises(vp.NoMatchError) as caught:
        vp.update(zoo.params(), {"/head": 0, "/body/bais": 0, "/head/bias": 0})
    assert "'/head' is a sub-tree, not a leaf. Its leaves: /head/bias" in str(caught.value)
    assert "'/body/bais' is not in the tree. Did you mean /body/bias" in str(caught.value)
    with pytest.raises(vp.VarpathError, match="takes {path: value}"):
        vp.update(zoo.params(), "/head")


def test_a_message_lists_twenty_faults_then_counts():
    with pytest.raises(vp.NoMatchError, match=r"and 80 more") as caught:
        vp.update({"a": 1}, {f"/x{i}": 0 for i in range(100)})
    assert len(str(caught.value).splitlines()) == 22


@pytest.mark.parametrize("bad", ["a/b", "/a~2", "/~", 3])
def test_split_path_refuses_what_is_not_a_pointer(bad):
    with pytest.raises(vp.FormatError, match="is not a path"):
        vp.split_path(bad)


@given(st.lists(zoo.KEYS, max_size=4))
def test_split_undoes_join(keys):
    assert vp.split_path(vp.join_path(*keys)) == tuple(keys)


@given(zoo.trees(st.builds(object)))
def test_paths_of_random_trees_are_unique_and_lead_to_their_leaves(tree):
    pairs = vp.flatten_with_paths(tree)
    assert len(dict(pairs)) == len(jax.tree.leaves(tree))
    assert all(vp.get(tree, path) is leaf for path, leaf in pairs)


@pytest.mark.parametrize("call", [vp.size, vp.l2_norm, vp.to_dict, vp.flatten_with_paths])
def test_where_may_be_given_by_position(call):
    tree = {"a": 1.0, "b": 2.0}
    assert call(tree, "a") == call({"a": 1.0}) != call(tree)
