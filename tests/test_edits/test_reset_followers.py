"""What a reset takes along: slots, running statistics, and a count that serves nothing else."""

import re
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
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


@pytest.mark.parametrize("where", ["/params/head", "head", vp.weights & "head"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_fresh_tree_with_no_optimizer_is_refused_and_the_advice_works(where, is_bare):
    state, whole = used_and_fresh()
    fresh = whole.params if is_bare else {"params": whole.params}
    with pytest.raises(
        vp.MismatchError, match=r"lacks state.*mu/head/bias.*\n.*\.create"
    ) as caught:
        vp.reset(state, where, fresh)
    call = re.search(r"use (transfer.*)\.$", str(caught.value))[1]
    result = eval(call, vars(vp) | {"tree": state, "fresh": fresh})
    zoo.assert_same(result, state.replace(params=state.params | {"head": whole.params["head"]}))


def test_a_slot_follows_though_another_of_its_weight_is_named():
    state, fresh = used_and_fresh()
    result = vp.reset(state, ["/params/head", "mu/head"], fresh)
    zoo.assert_same(result.opt_state[0].nu["head"], fresh.opt_state[0].nu["head"])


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
    with pytest.raises(vp.MismatchError, match="optimizers="):
        vp.reset(agent, "critic", fresh)
    named = vp.reset(agent, "critic", fresh, optimizers={"/a": "/actor", "/c": "/critic"})
    assert vp.diff(agent, named).value == ("/c/0/count", "/c/0/mu/w", "/c/0/nu/w", "/critic/w")
    unrelated = vp.reset(agent, "critic", fresh, optimizers={"/a": None, "/c": None})
    assert vp.diff(agent, unrelated).value == ("/critic/w",)


@pytest.mark.parametrize("tx", [ADAM, optax.contrib.schedule_free_sgd(0.1)])
def test_a_target_network_is_told_from_its_model_only_by_optimizers(tx):
    q = {"w": jnp.ones(2)}
    fresh = {"q": q, "target_q": q, "opt": tx.init(q)}
    agent = jax.tree.map(lambda x: x + 1, fresh)
    with pytest.raises(vp.MismatchError, match="(?s)any of /q, /target_q.*optimizers="):
        vp.reset(agent, "q", fresh)
    result = vp.reset(agent, "q", fresh, optimizers={"/opt": "/q"})
    assert vp.diff(result, fresh, where="w").value == ("/target_q/w",)
    result = vp.reset(agent, "target_q", fresh, optimizers={"/opt": "/q"})
    assert vp.diff(agent, result).value == ("/target_q/w",)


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
    zoo.assert_same(vp.reset((model, used), vp.weights & "bn", fresh)[1], state)
    with pytest.raises(vp.MismatchError, match="lacks state"):
        vp.reset((model, used), "bn", [model])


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


def normed(seed, *batch):
    """Two linen layers with statistics. Every value shows which tree it came from."""
    ones = jnp.full((*batch, 3), float(seed))
    return {
        "params": {name: {"bias": ones, "scale": ones} for name in ("body", "norm")},
        "batch_stats": {name: {"mean": ones, "var": ones} for name in ("body", "norm", "plain")},
    }


def changed_statistics(used, result):
    return vp.diff(used, result, where="mean").value


@MODES
@pytest.mark.parametrize(
    "where", ["/params/norm", ~vp.Selector("body") & vp.weights, "norm/(bias|scale)"]
)
def test_statistics_follow_a_layer_whose_weights_are_all_reset(where, under):
    reset = under(lambda used, fresh: vp.reset(used, where, fresh))
    assert changed_statistics(normed(1), reset(normed(1), normed(0))) == ("/batch_stats/norm/mean",)


def test_nnxs_statistics_follow_too():
    used = vp.tree_map(lambda x: x + 3, zoo.Net(), where=nnx.BatchStat)
    result = vp.reset(used, vp.weights & "norm", zoo.Net(1))
    assert (result.norm.mean[...].tolist(), result.norm.var[...].tolist()) == ([0] * 4, [1] * 4)
    assert not changed_statistics(used, vp.reset(used, ["head", "norm/scale"], zoo.Net(1)))
    with pytest.raises(vp.MismatchError, match="lacks state.*/norm/mean"):
        vp.reset(used, vp.weights & "norm", nnx.state(zoo.Net(1), nnx.Param))


@pytest.mark.parametrize(
    ("batch", "where"),
    [
        ((), "norm/scale"),
        ((), vp.along([1], {"/params/norm": 0})),
        ((3,), vp.along([1], {"/params/norm": 1})),
        ((3,), vp.along([0], {"norm/bias": 0}) | vp.along([1], {"norm/scale": 0})),
    ],
)
def test_statistics_stay_while_some_of_the_layer_does(batch, where):
    used = normed(1, *batch)
    assert not changed_statistics(used, vp.reset(used, where, normed(0, *batch)))


@MODES
@pytest.mark.parametrize(
    "reset",
    [
        lambda a, b, flags: vp.reset(a, "/params/norm", b, when=flags),
        lambda a, b, flags: vp.reset(a, vp.along(flags, {"/params/norm": 0}), b),
        lambda a, b, flags: vp.reset(a, ["norm/bias", vp.along(flags, {"norm/scale": 0})], b),
        lambda a, b, flags: vp.reset(
            a, [vp.along(flags, {"/params/norm": 0}), vp.along([0], {"/params/norm": 1})], b
        ),
    ],
)
def test_statistics_follow_one_member_or_stacked_layer(reset, under):
    result = under(reset)(normed(1, 3), normed(0, 3), jnp.array([False, True, False]))
    assert result["batch_stats"]["norm"]["var"].tolist() == [[1] * 3, [0] * 3, [1] * 3]
    assert (result["batch_stats"]["body"]["var"] == 1).all()


def late(tx):
    """A state at step 5,000."""
    state = zoo.train_state(tx=tx)
    return vp.tree_map(lambda count: count + 4999, state, where=["count", "step"])


@pytest.mark.parametrize(
    ("wrap", "where"),
    [(lambda tx: tx, vp.weights), (lambda tx: branches(tx, optax.set_to_zero()), "/params/head")],
)
def test_adams_count_follows_all_its_moments_and_the_schedule_goes_on(wrap, where):
    tx = wrap(optax.adam(optax.linear_schedule(0.2, 0.1, 5000)))
    state = vp.reset(late(tx), where, zoo.train_state(1, tx, steps=0))
    assert [int(n) for _, n in vp.flatten_with_paths(state, ["step", "count"])] == [5000, 0, 5000]
    after = state.apply_gradients(grads=state.params)
    steps = abs(after.params["head"]["kernel"] - state.params["head"]["kernel"])
    np.testing.assert_allclose(steps, 0.1, rtol=1e-3)


def test_the_count_stays_while_a_moment_does():
    state, fresh = used_and_fresh()
    some_of_each = vp.along([0], {"/params/body": -1}) | vp.along([0], {"/params/head": -1})
    for where in ("/params/head", some_of_each):
        assert vp.reset(state, where, fresh).opt_state[0].count == 1


def test_a_stack_as_long_as_when_keeps_its_one_count():
    params = {"blocks": jnp.ones((3, 2))}
    fresh = (params, ADAM.init(params))
    used = jax.tree.map(lambda x: x + 1, fresh)
    assert vp.reset(used, "/0", fresh, when=[True, False, True])[1][0].count == 1
    assert vp.reset(used, "/0", fresh, when=[True, True, True])[1][0].count == 0


@MODES
@pytest.mark.parametrize("tx", [optax.adam(SCHEDULE), optax.sgd(0.1, 0.9), optax.sgd(0.1)])
def test_everything_follows_the_members_that_when_chooses(tx, under):
    fresh = jax.vmap(lambda _: zoo.train_state(tx=tx, steps=0))(jnp.arange(3))
    used = jax.tree.map(lambda x: x + 3, fresh)
    reset = under(lambda when: vp.reset(used, "/params", fresh, when=when))
    expected = jax.tree.map(lambda old, new: new.at[1].set(old[1]), used, fresh)
    assert not vp.diff(reset(jnp.array([True, False, True])), expected)
    assert vp.reset(used, "head", fresh, when=[True, False, True]).step.tolist() == [3, 3, 3]


@MODES
def test_a_fresh_slot_is_widened_and_nothing_else(under):
    whole = zoo.train_state(1, ADAM, steps=0)
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), whole.params)
    fresh = whole.replace(params=half, opt_state=ADAM.init(half))
    state = fresh.replace(opt_state=zoo.train_state().opt_state)  # With float32 moments.
    reset = under(lambda fresh: vp.reset(state, "/params/head", fresh))
    zoo.assert_same(reset(fresh).opt_state[0].nu["head"], whole.opt_state[0].nu["head"])

    with pytest.raises(vp.MismatchError, match=r"transfer\(tree, fresh, cast=True, allow_missing"):
        reset(whole)
    converted = vp.transfer(state, whole, cast=True, allow_missing=True)
    zoo.assert_same(reset(converted), reset(fresh))
