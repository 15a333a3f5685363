"""The manual's recipes hold when the step donates its state, and with other optimizers."""

import functools
import json

import jax
import jax.numpy as jnp
import optax
import pytest
import zoo
from optax import contrib

import varpath as vp

OPTIMIZERS = {
    "adam": optax.adam(0.01),
    "adagrad": optax.adagrad(0.1),
    "rprop": optax.rprop(0.01),
    "momentum": optax.sgd(0.01, momentum=0.9),
    "lion": optax.lion(0.01),
    "schedule_free": contrib.schedule_free_adamw(0.01),
}
X = zoo.normal(5, 16, 7)


@functools.partial(jax.jit, donate_argnums=0)
def step(state):
    def loss(params):
        hidden = jnp.tanh(X @ params["body"]["kernel"] / 4 + params["body"]["bias"])
        return jnp.mean((hidden @ params["head"]["kernel"] + params["head"]["bias"]) ** 2)

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def new_state(params, tx):
    state = zoo.TrainState.create(apply_fn=None, params=params, tx=tx)
    return jax.tree.map(jnp.array, state)  # Some optimizers start with the parameters' buffers.


@pytest.fixture(params=OPTIMIZERS)
def tx(request):
    return OPTIMIZERS[request.param]


def test_a_periodic_reset(tx):
    state, fresh = new_state(zoo.params(0), tx), new_state(zoo.params(1), tx)
    for _ in range(3):
        state = vp.reset(step(step(state)), vp.with_slots("/params/head"), fresh)
        vp.assert_close(state, fresh, where="head", rtol=0, atol=0)
    vp.assert_close(step(state).params, zoo.params(1), where="head", atol=0.3)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_recycled_unit_trains_again(tx, wrap):
    @wrap
    def recycle(state, dormant):
        incoming = vp.along(dormant, {"/params/body": -1})
        outgoing = vp.along(dormant, {"/params/head/kernel": 0})
        params = vp.tree_map(jnp.zeros_like, {"params": zoo.params(1)}, where=outgoing)["params"]
        return vp.reset(state, vp.with_slots(incoming | outgoing), new_state(params, tx))

    state = recycle(step(new_state(zoo.params(0), tx)), jnp.arange(13) == 2)
    assert not state.params["head"]["kernel"][2].any()
    for _ in range(6):
        state = step(state)
    assert 0 < abs(state.params["head"]["kernel"][2]).max() < 0.7
    moved = abs(state.params["body"]["kernel"] - zoo.params(1)["body"]["kernel"])[:, 2]
    assert 0 < moved.max() < 0.7


def test_a_pruned_state_trains_on(tx):
    state = step(new_state(zoo.params(0), tx))
    same = step(
        vp.take(jax.tree.map(jnp.copy, state), range(12, -1, -1), {"body": -1, "head/kernel": 0})
    )
    vp.assert_close(
        same.params["body"]["bias"][::-1], step(state).params["body"]["bias"], atol=1e-4
    )


def test_what_the_readme_says_goes_wrong_by_hand():
    tree = {"Dense_1": jnp.full(4, 150, "float16"), "Dense_10": jnp.array([jnp.nan], "float16")}
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    assert ["Dense_1" in path for path in paths] == [True, True]
    assert jnp.sqrt(jnp.sum(tree["Dense_1"] ** 2)) == jnp.inf
    assert vp.l2_norm(tree, "Dense_1") == 300
    assert json.dumps(tree["Dense_10"].tolist()) == "[NaN]"
    json.loads(vp.to_json(tree), parse_constant=pytest.fail)
