"""Optimizers that are vmapped, or that keep a copy of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax.training.train_state import TrainState

import varpath as vp

INJECTED = optax.inject_hyperparams(optax.adam)
OPTIMIZERS = {
    "injected": lambda rate: INJECTED(rate),
    "schedule": lambda rate: optax.adam(optax.linear_schedule(0.1, 0, 9)),
    "muon": lambda rate: optax.contrib.muon(0.1),
    "novograd": lambda rate: optax.novograd(0.1),
    "adafactor": lambda rate: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "flatten": lambda rate: optax.flatten(optax.adam(0.1)),
    "multi_steps": lambda rate: optax.MultiSteps(optax.sgd(0.1, 0.9), 2),
}


def population(name="injected", key="opt_state", seed=0):
    """Three members, in which every leaf differs from member to member."""

    def member(rate):
        params = {"b1": jnp.ones(4), "t": jnp.ones(()), "w": jnp.ones((2, 4))}
        return {"params": params, key: OPTIMIZERS[name](rate).init(params)}

    def vary(x):
        return x + np.arange(seed, seed + 3, dtype=x.dtype).reshape(3, *[1] * (x.ndim - 1))

    return jax.tree.map(vary, jax.vmap(member)(jnp.array([0.1, 0.2, 0.3])))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("key", ["opt_state", "optimizer"])
@pytest.mark.parametrize("axes", [{...: 0}, {"/params": 0}, {"/params": 0, "count|mini_step": 0}])
@pytest.mark.parametrize("members", [(2, 2, 0), (0, 2)])
def test_taking_members_is_plain_indexing(name, key, axes, members):
    pop = population(name, key)
    zoo.assert_same(vp.take(pop, members, axes), jax.tree.map(lambda x: x[members, ...], pop))


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.sgd(0.1, 0.9), optax.sgd(0.1)])
def test_a_train_states_step_follows_its_members(tx):
    def member(step):
        state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)
        return state.replace(step=step)

    assert vp.take(jax.vmap(member)(jnp.arange(3)), [2, 0], {"/params": 0}).step.tolist() == [2, 0]


def test_settings_follow_neither_units_nor_a_part_of_the_parameters():
    pop = population()
    for axes in ({"b1|w": -1}, {"/params/w": 0}):
        taken = vp.take(pop, [2, 1, 0], axes)["opt_state"]
        zoo.assert_same(taken.hyperparams, pop["opt_state"].hyperparams)
        zoo.assert_same(taken.count, pop["opt_state"].count)


def test_the_coefficients_of_one_shared_muon_are_no_members():
    params = {"w": jnp.ones((3, 4))}
    state = {"params": params, "opt_state": optax.contrib.muon(0.1).init(params)}
    taken = vp.take(state, [2, 0], {...: 0})
    assert not vp.diff(taken, state, where="ns_coeffs")
    assert taken["params"]["w"].shape == (2, 4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resetting_a_member_resets_all_of_its_optimizer(name):
    pop, fresh = population(name), population(name, seed=7)
    expected = jax.tree.map(lambda old, new: old.at[1].set(new[1]), pop, fresh)
    zoo.assert_same(vp.reset(pop, vp.along([1], {...: 0}), fresh), expected)
    zoo.assert_same(vp.reset(pop, vp.with_slots(vp.along([1], {"/params": 0})), fresh), expected)


def test_with_slots_reaches_a_members_scalar_statistics():
    pop = population("novograd")
    member = vp.with_slots(vp.along([1], {"/params/w": 0}))
    assert vp.tree_map(jnp.zeros_like, pop, where=member)["opt_state"][0].nu["w"].tolist() == [
        0,
        0,
        2,
    ]


@pytest.mark.parametrize(
    "measure",
    [
        lambda state, keep: vp.l2_norm(state, keep=keep),
        lambda state, keep: vp.group_norms(state, {"w": list(keep)}, keep=keep)["w"],
        lambda state, keep: vp.group_stats(state, {"w": list(keep)}, keep=keep)["w"]["norm"],
    ],
)
def test_a_score_that_mixes_weights_and_slots_is_refused(measure):
    params = {"w": jnp.array([[0.9, 2.0]])}
    state = {"params": params, "opt_state": optax.adagrad(0.1).init(params)}
    with pytest.raises(vp.MismatchError, match="sum_of_squares/w.*'/params/hidden'"):
        measure(state, {"w": 1})
    np.testing.assert_allclose(measure(state, {"/params/w": 1}), [0.9, 2.0], rtol=1e-6)
    np.testing.assert_allclose(measure(state, {"sum_of_squares": 1}), [0.1, 0.1], rtol=1e-6)


COPYING = {
    "schedule_free": optax.contrib.schedule_free_adamw(0.01),
    "cocob": optax.contrib.cocob(),
    "madgrad": optax.contrib.madgrad(0.01),
}
FIVE = {"params": {"w": jnp.full(2, 5.0)}}


def new_state(tx, params):
    return TrainState.create(apply_fn=None, params=params, tx=tx)


@pytest.mark.parametrize("name", COPYING)
@pytest.mark.parametrize(
    "replace",
    [
        lambda state: vp.transfer(state, FIVE, where="/params"),
        lambda state: vp.from_json(vp.to_json(FIVE), state, allow_missing=True),
        lambda state: vp.reinit(state, "/params", jax.nn.initializers.ones, jax.random.key(0)),
        lambda state: vp.Conversion([("w", "/params/w")]).load(
            state, FIVE["params"], where="/params"
        ),
    ],
)
def test_replacing_parameters_beside_their_copy_is_refused(name, replace):
    with pytest.raises(vp.MismatchError, match=r"own copy.*tx\.init\(params\).*reset"):
        replace(new_state(COPYING[name], {"w": jnp.zeros(2)}))
    replace(new_state(optax.adam(0.1), {"w": jnp.zeros(2)}))


@pytest.mark.parametrize("name", COPYING)
def test_the_advice_on_a_copy_of_the_parameters_works(name):
    tx, grads = COPYING[name], {"w": jnp.ones(2)}
    state = new_state(tx, {"w": jnp.zeros(2)}).apply_gradients(grads=grads)
    params = vp.transfer(state.params, FIVE["params"])
    restarted = state.replace(params=params, opt_state=tx.init(params))
    for fixed in (restarted, vp.reset(state, "/params", new_state(tx, params))):
        np.testing.assert_allclose(fixed.apply_gradients(grads=grads).params["w"], 5, atol=0.1)


def test_lookaheads_slow_parameters_are_such_a_copy():
    params = optax.LookaheadParams.init_synced({"w": jnp.zeros(2)})
    with pytest.raises(vp.MismatchError, match="/slow/w"):
        vp.reset(params, "fast", params)
    vp.reset(params, "w", params)


@pytest.mark.parametrize("optimizers", [None, {"/opt_state": "/params"}])
def test_a_flattened_optimizer_gets_only_the_advice_that_works(optimizers):
    tx, axes = optax.flatten(optax.adam(0.1)), {"body": -1, "head/kernel": 0}
    state = zoo.train_state(tx=tx)
    with pytest.raises(vp.MismatchError, match="initialise this optimizer again") as caught:
        vp.take(state, [0, 1], axes, optimizers=optimizers)
    assert "optimizers=" not in str(caught.value)
    small = new_state(tx, vp.take(state.params, [0, 1], axes))
    assert small.apply_gradients(grads=small.params).params["body"]["bias"].shape == (2,)


@pytest.mark.skipif(not hasattr(optax.contrib, "galore"), reason="This optax has no GaLore.")
def test_galore_is_refused_for_a_square_kernel_too():
    params = {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}
    state = {"params": params, "opt_state": optax.contrib.galore(0.1, rank=4).init(params)}
    with pytest.raises(vp.MismatchError, match="(?s)projection of /params/w.*initialise this"):
        vp.take(state, [3, 2, 1, 0], {"/params/w": 1})


def test_running_statistics_follow_the_members_that_are_taken():
    rows = jnp.arange(9.0).reshape(3, 3)
    pop = {"params": {"norm": {"scale": rows}}, "batch_stats": {"norm": {"var": rows}}}
    zoo.assert_same(
        vp.take(pop, [2, 2, 0], {"/params": 0}), jax.tree.map(lambda x: x[(2, 2, 0), :], pop)
    )
    assert not vp.diff(vp.take(pop, [2, 2, 0], {"/params": 1}), pop, where="batch_stats")
