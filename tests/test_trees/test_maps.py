import re

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp


def test_tree_map_changes_the_selected_and_keeps_the_rest(tree):
    result = vp.tree_map(lambda leaf: "new", tree, where="head")
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    for (path, before), after in zip(
        vp.flatten_with_paths(tree), jax.tree.leaves(result), strict=True
    ):
        assert after == "new" if "head" in path.split("/") else after is before


def test_tree_map_works_under_jit_grad_and_vmap():
    def total(tree):
        return sum(x.sum() for x in jax.tree.leaves(vp.tree_map(lambda x: 3 * x, tree, where="a")))

    batch = {"a": jnp.ones(4), "b": jnp.ones(4)}
    slopes = jax.jit(jax.vmap(jax.grad(total)))(batch)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(slopes)) == {"a": [3] * 4, "b": [1] * 4}


def test_other_trees_are_matched_by_path():
    pair = zoo.Pair(head=1, body=2)  # Its order is not the dict's.
    assert vp.tree_map(lambda x, y: (x, y), {"body": 20, "head": 10}, pair) == {
        "body": (20, 2),
        "head": (10, 1),
    }
    holes = {"body": None, "head": 5}
    assert vp.tree_map_with_path(lambda *a: a, pair, holes, where="head") == (("/head", 1, 5), 2)
    a, b = zoo.train_state(steps=0), zoo.train_state(steps=0)
    assert float(vp.l2_norm(vp.tree_map(jnp.subtract, a, b))) == 0


def test_trees_that_disagree_are_refused_with_every_path():
    with pytest.raises(vp.MismatchError, match=r"(?s)tree 3 .*/b: missing.*/c: extra"):
        vp.tree_map(max, {"a": 1, "b": 1}, {"a": 1, "b": 1}, {"a": 1, "c": 1})


def test_misplaced_arguments_are_explained():
    with pytest.raises(vp.VarpathError, match="function comes first"):
        vp.tree_map({"a": 1}, abs)
    with pytest.raises(vp.MismatchError, match="by keyword, as where="):
        vp.tree_map(abs, {"a": 1}, "a")
    with pytest.raises(vp.VarpathError, match="takes {label: where}"):
        vp.labels({"a": 1}, ["a"])
    with pytest.raises(vp.VarpathError, match="at least one part"):
        vp.combine()


def test_partition_gives_each_leaf_to_its_first_match():
    parts = vp.partition({"a": {"w": 1, "b": 2}, "c": {"w": 3, "b": 4}}, "a", "w")
    assert [jax.tree.leaves(part) for part in parts] == [[2, 1], [3], [4]]


def test_combine_undoes_partition(tree):
    head, rest = vp.partition(tree, "head")
    zoo.assert_same(head, vp.select(tree, "head"))
    zoo.assert_same(vp.combine(head, rest), tree)
    zoo.assert_same(vp.combine(rest, vp.to_dict(head)), tree)


@given(zoo.trees(st.integers()))
def test_combine_undoes_partition_on_random_trees(tree):
    parts = vp.partition(tree, lambda _, x: x % 2 == 0, vp.optional(lambda _, x: x % 3 == 0))
    zoo.assert_same(vp.combine(*parts), tree)


def test_combine_refuses_two_values_and_strangers():
    with pytest.raises(vp.MismatchError, match=r"(?s)/a: part 2 has a second value.*/c: extra"):
        vp.combine({"a": 1, "b": 2}, {"a": 1, "c": 3})


def test_to_dict_is_plain_and_keeps_keys():
    state = zoo.make("nnx_state")
    zoo.assert_same(vp.to_dict(zoo.make("nnx_module")), nnx.to_pure_dict(state))
    assert vp.to_dict(zoo.Pair([1, None, {}], {"a/b": 2})) == {"head": {0: 1}, "body": {"a/b": 2}}
    assert (vp.to_dict(3), vp.to_dict({"a": 1}, where=[])) == (3, {})


def test_nnx_update_through_to_dict_touches_only_the_selection():
    model, other = zoo.Net(0), zoo.Net(1)
    nnx.update(model, vp.to_dict(other, where="head"))
    zoo.assert_same(vp.to_dict(model), vp.to_dict(vp.reset(zoo.Net(0), "head", other)))


def test_a_mask_keeps_the_container_type():
    frozen = zoo.make("frozen")
    mask = vp.mask(frozen, "kernel")
    assert isinstance(mask, flax.core.FrozenDict)
    assert [type(x) for x in jax.tree.leaves(mask)] == [bool] * 4
    tx = optax.add_decayed_weights(1.0, mask)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, frozen), tx.init(frozen), frozen)
    zoo.assert_same(vp.select(updates, "kernel"), vp.select(frozen, "kernel"))
    assert float(vp.l2_norm(updates, where="bias")) == 0


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "multi_transform"])
def test_weight_decay_really_happens_under_nnx_optimizer(optimizer, as_function):
    model = zoo.Net()
    before = vp.to_dict(model, where=nnx.Param)
    state = nnx.state(model, nnx.Param)
    if optimizer == "adamw":
        mask = lambda params: vp.mask(params, "kernel")  # noqa: E731
        tx = optax.adamw(0.5, weight_decay=1.0, mask=mask if as_function else mask(state))
    else:
        labels = lambda params: vp.labels(params, {"decay": "kernel"}, default="plain")  # noqa: E731
        tx = optax.multi_transform(
            {"decay": optax.adamw(0.5, weight_decay=1.0), "plain": optax.adam(0.5)},
            labels if as_function else labels(state),
        )
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, jax.tree.map(jnp.zeros_like, state))
    for path, old in vp.flatten_with_paths(before):
        np.testing.assert_array_equal(vp.get(model, path), old / 2 if "kernel" in path else old)


def test_a_mask_replaces_whole_boxes():
    assert vp.mask(zoo.make("partitioned"), "kernel")["head"]["params"]["value"] == {
        "bias": False,
        "kernel": True,
    }
    boxes = {"empty": nnx.Param(None), "pair": nnx.Variable((1, 2)), "x": 3}
    assert vp.mask(boxes, "pair")["pair"] is True
    with pytest.raises(vp.MismatchError, match="/pair/0: shares a box"):
        vp.mask(boxes, "pair/0")


def test_labels_list_every_uncovered_leaf():
    with pytest.raises(vp.MismatchError, match=r"(?s)/body/bias\n  /body/kernel.*default="):
        vp.labels(zoo.params(), {"train": "head"})
    assert vp.labels({"a": 0, "b": 0}, {0: "a", 1: None}) == {"a": 0, "b": 1}


def test_the_freezing_recipe_leaves_an_equinox_models_body_bit_identical():
    model = zoo.arrays_only(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)))
    tx = optax.multi_transform(
        {"train": optax.adamw(0.1), "frozen": optax.set_to_zero()},
        lambda params: vp.labels(params, {"train": "layers/1"}, default="frozen"),
    )
    updates, _ = tx.update(model, tx.init(model), model)
    changed = vp.diff(model, optax.apply_updates(model, updates))
    assert changed.value == ("/layers/1/weight", "/layers/1/bias")


def test_an_error_of_the_function_names_the_leaf():
    model = {"backbone": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))}
    with pytest.raises(TypeError) as caught:
        vp.tree_map(lambda w: w / 2, model, where="backbone")
    assert re.search("/backbone/activation.*vp.weights", caught.value.__notes__[0])
    halved = vp.tree_map(lambda w: w / 2, model, where=vp.weights & "backbone")
    assert zoo.norm64(halved) == pytest.approx(zoo.norm64(model) / 2)
