"""A call that selects nothing is an error, wherever it would otherwise pass for a result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import without_nnx
import zoo
from flax import nnx

import varpath as vp

KEY = jax.random.key(0)
CALLS = {
    "reset": lambda tree, where: vp.reset(tree, where, tree),
    "reinit": lambda tree, where: vp.reinit(tree, where, jax.random.normal, KEY),
    "transfer": lambda tree, where: vp.transfer(tree, tree, where=where),
    "transform": lambda tree, where: vp.transfer(tree, tree, transform={where: abs}),
    "diff": lambda tree, where: vp.diff(tree, tree, where=where),
    "l2_norm": lambda tree, where: vp.l2_norm(tree, where=where),
    "a group": lambda tree, where: vp.group_norms(tree, {"g": where}),
    "all groups": lambda tree, where: vp.group_stats(tree, 1, where=where),
    "group_cosines": lambda tree, where: vp.group_cosines(tree, tree, {"g": where}),
    "FlatView": vp.FlatView,
    "labels": lambda tree, where: vp.labels(tree, {"frozen": where}, default="train"),
    "nnx_filter": lambda *args: without_nnx.skip_if_absent() or vp.nnx_filter(*args),
    "keep": lambda tree, where: vp.l2_norm(tree, keep={"head/bias": 0, where: 0}),
}
EMPTY = {
    "for names": lambda path, _: path == "head",
    "an intersection": vp.Selector("head") & ~vp.Selector("head"),
}
MODELS = {
    "linen": zoo.params,
    "nnx": lambda: nnx.state(zoo.Net(), nnx.Param),
    "equinox": lambda: {"head": eqx.nn.Linear(2, 3, key=KEY)},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("where", EMPTY.values(), ids=EMPTY)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_selecting_nothing_is_an_error_that_shows_a_path(call, where, model):
    tree = MODELS[model]()
    with pytest.raises(vp.NoMatchError, match=r"(?s)selects none.*/head/bias.*optional"):
        call(tree, where)
    with pytest.raises(vp.NoMatchError, match="selects none"):
        jax.jit(lambda tree: call(tree, where))(tree)
    call(tree, vp.optional(where))


def test_an_empty_key_of_axes_does_not_leave_a_leaf_uncut():
    axes = {"body": -1, (lambda path, _: path == "head/kernel"): 0}
    with pytest.raises(vp.NoMatchError, match="selects none"):
        vp.take(zoo.params(), [0], axes)


@pytest.mark.parametrize(
    "where",
    [
        [],
        vp.exact(),
        vp.optional("absent") & vp.floating,
        [vp.optional("absent"), vp.optional("other")],
        vp.along([False, False], r"block_(\d)"),
        ~vp.along([0, 1], r"block_(\d)"),
        vp.along([False, False], {"block_0": 0}),
    ],
    ids=repr,
)
def test_what_is_written_to_allow_nothing_does(where):
    tree = {"block_0": jnp.ones(2), "block_1": jnp.ones(2)}
    zoo.assert_same(vp.reset(tree, where, jax.tree.map(jnp.zeros_like, tree)), tree)
    assert vp.l2_norm(tree, where=where) == 0


@pytest.mark.parametrize("where", EMPTY.values(), ids=EMPTY)
def test_plain_tree_operations_may_select_nothing(where):
    tree = zoo.params()
    zoo.assert_same(vp.tree_map(jnp.zeros_like, tree, where=where), tree)
    zoo.assert_same(vp.partition(tree, where)[1], tree)
    assert not any(jax.tree.leaves(vp.mask(tree, where)))
    assert jax.tree.leaves(vp.select(tree, where)) == []
    assert (vp.to_dict(tree, where=where), vp.size(tree, where=where)) == ({}, 0)


def test_a_view_of_no_floats_is_an_error():
    with pytest.raises(vp.NoMatchError, match="none is among /step"):
        vp.FlatView({"step": 3, "w": 1.0}, "step")
    assert vp.FlatView({"step": 3, "w": 1.0}, vp.optional("step")).size == 0
