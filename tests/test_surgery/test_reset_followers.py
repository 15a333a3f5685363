"""What a reset takes along: slots, Equinox's statistics, and never shared state."""

import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

ADAM = optax.adam(0.1)
MODES = pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["eager", "jit"])


def used_and_fresh(tx=ADAM):
    return zoo.train_state(tx=tx), zoo.train_state(1, tx=tx, steps=0)


@MODES
@pytest.mark.parametrize(
    "where",
    [
        "/params/head",
        vp.exact("/params/head"),
        vp.weights & "head",
        lambda p, _: p.startswith("/params/h"),
    ],
)
def test_slots_follow_any_selector(where, under):
    state, fresh = used_and_fresh()
    result = under(lambda state, fresh: vp.reset(state, where, fresh))(state, fresh)
    assert not vp.diff(result, vp.transfer(state, fresh, where="head"))
    assert vp.l2_norm(result.opt_state, where="head") == 0


def test_slots_follow_a_class_and_a_part():
    def pair(seed):
        model = zoo.Net(seed)
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    used = vp.tree_map(lambda x: x + 1, pair(0), where="mu|nu")
    assert not vp.diff(
        vp.reset(used, nnx.BatchNorm, pair(1)), vp.transfer(used, pair(1), where="norm")
    )
    result = vp.reset(used, vp.along([1], {"/0/head/bias": 0}), pair(1))
    assert vp.get(result, "/1/opt_state/0/nu/head/bias").tolist() == [1, 0]


def test_a_fresh_tree_with_no_optimizer_replaces_only_the_selection():
    state, fresh = used_and_fresh()
    result = vp.reset(state, "/params/head", {"params": fresh.params})
    assert vp.diff(state, result).value == ("/params/head/bias", "/params/head/kernel")
    with pytest.raises(vp.MismatchError, match="mu/head/bias: missing"):
        vp.reset(state, "head", {"params": fresh.params})


def test_a_flattened_optimizer_is_refused_and_the_advice_works():
    state, fresh = used_and_fresh(optax.flatten(ADAM))
    with pytest.raises(vp.MismatchError, match=r"(?s)not laid out like.*transfer\(tree"):
        vp.reset(state, "head", fresh)
    assert not vp.diff(vp.transfer(state, fresh, where="head"), state, where="opt_state")
    assert not vp.diff(vp.reset(state, ["head", "opt_state"], fresh), fresh, where="opt_state")


def test_selected_slots_are_obeyed_where_their_owner_or_layout_is_unclear():
    state, fresh = used_and_fresh(optax.sm3(0.1))
    assert not vp.diff(vp.reset(state, "head", fresh), vp.transfer(state, fresh, where="head"))
    with pytest.raises(vp.MismatchError, match="not laid out like"):
        vp.reset(state, "/params/head", fresh)

    params = {"w": jnp.ones(2)}
    fresh = {"actor": params, "critic": params, "a": ADAM.init(params), "c": ADAM.init(params)}
    agent = jax.tree.map(lambda x: x + 1, fresh)
    assert not vp.diff(vp.reset(agent, ["critic", "c"], fresh), fresh, where=["critic", "c"])
    with pytest.raises(vp.MismatchError, match=r"with_slots\(where, optimizers="):
        vp.reset(agent, "critic", fresh)
    named = vp.with_slots("critic", optimizers={"/a": "/actor", "/c": "/critic"})
    assert vp.diff(agent, vp.reset(agent, named, fresh)).value == (
        "/c/0/mu/w",
        "/c/0/nu/w",
        "/critic/w",
    )
    unrelated = vp.with_slots("critic", optimizers={"/a": None, "/c": None})
    assert vp.diff(agent, vp.reset(agent, unrelated, fresh)).value == ("/critic/w",)


SCHEDULE = optax.linear_schedule(0.1, 0, 9)


def branches(head, body):
    return optax.multi_transform(
        {"head": head, "body": body},
        lambda params: vp.labels(params, {"head": "head"}, default="body"),
    )


@MODES
@pytest.mark.parametrize(
    "tx",
    [ADAM, optax.adam(SCHEDULE), optax.sgd(SCHEDULE), optax.inject_hyperparams(optax.adam)(0.1)],
)
@pytest.mark.parametrize(
    "form", [lambda state: state, lambda state: (state.params, state.opt_state)]
)
def test_a_count_is_not_reset_for_some_layers_only(tx, form, under):
    state, fresh = map(form, used_and_fresh(tx))
    where = ~vp.Selector("body")
    with pytest.raises(vp.MismatchError, match=r"(?s)count: also serves \S*/body/bias.*& weights"):
        under(lambda state: vp.reset(state, where, fresh))(state)
    assert not vp.diff(vp.reset(state, where & vp.weights, fresh), vp.reset(state, "head", fresh))
    assert not vp.diff(vp.reset(state, "count", fresh), fresh, where="count")
    assert not vp.diff(vp.reset(state, None, fresh), fresh)


def test_a_count_may_go_with_all_the_slots_and_a_step_may_not_go_with_some():
    state, fresh = used_and_fresh(optax.adam(SCHEDULE))
    assert not vp.diff(vp.reset(state, ["head", "opt_state"], fresh), fresh, where="opt_state")
    with pytest.raises(vp.MismatchError, match="/step: also serves"):
        vp.reset(state, ["head", "step"], fresh)


@pytest.mark.parametrize("head", [optax.adam(SCHEDULE), optax.sgd(SCHEDULE)])
@pytest.mark.parametrize("body", [optax.adam(SCHEDULE), optax.set_to_zero()])
def test_each_branch_is_an_optimizer_of_its_own(head, body):
    state, fresh = used_and_fresh(branches(head, body))
    result = vp.reset(state, "head", fresh)
    assert not vp.diff(result, vp.transfer(state, fresh, where="head"))


class TwoNorms(eqx.Module):
    bn: eqx.nn.BatchNorm
    other: eqx.nn.BatchNorm

    def __init__(self):
        self.bn, self.other = (eqx.nn.BatchNorm(2, "batch", mode="ema") for _ in range(2))


@pytest.mark.parametrize("under", [lambda f: f, eqx.filter_jit])
def test_equinoxs_statistics_follow_their_layer(under):
    model, start = fresh = eqx.nn.make_with_state(TwoNorms)()
    used = vp.tree_map(lambda x: x + 1, start, where=vp.floating)
    _, state = under(lambda tree: vp.reset(tree, "bn", fresh))((model, used))
    zoo.assert_same(state.get(model.bn.ema_state_index), start.get(model.bn.ema_state_index))
    zoo.assert_same(state.get(model.other.ema_state_index), used.get(model.other.ema_state_index))
    assert not vp.diff(vp.reset((model, used), "bn/weight", fresh)[1], used)
    assert not vp.diff(vp.reset((model, used), "bn", [model])[1], used)


def test_a_layer_takes_the_nearest_state_or_is_refused():
    model, start = fresh = eqx.nn.make_with_state(TwoNorms)()
    used = vp.tree_map(lambda x: x + 1, start, where=vp.floating)
    first, second = vp.reset([(model, used), (model, used)], "/1/0", [fresh, fresh])
    assert not vp.diff([first[1], second[1]], [used, start])
    with pytest.raises(vp.MismatchError, match="could be any of /1/"):
        vp.reset([model, used, used], "bn", [model, start, start])


class Best(typing.NamedTuple):
    loss: float
    params: dict


@pytest.mark.parametrize("tx", [ADAM, optax.sgd(0.1)])
def test_the_best_weights_beside_a_train_state_are_no_optimizer(tx):
    state, fresh = used_and_fresh(tx)
    best = Best(0.5, state.params)
    result = vp.reset([state, best], "/0/params/head", [fresh, best])
    zoo.assert_same(result, [vp.transfer(state, fresh, where="head"), best])
