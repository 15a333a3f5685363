"""The resets and norms that a researcher writes first, on states built as public code builds them.

Each expected value is put together by hand, with no selector.
"""

from typing import Any

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

import varpath as vp

X = zoo.normal(0, 4, 3)
ADAM = optax.adam(0.01)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(0.1, 0, 9)))


def aged(tree):
    """Stand in for training: every number differs from a fresh state's."""
    return jax.tree.map(lambda leaf: leaf + 3 if eqx.is_array_like(leaf) else leaf, tree)


def with_layer(adam, fresh, name):
    """Return Adam's state with the moments of one layer from another."""
    mu, nu = ({**adam[i], name: fresh[i][name]} for i in (1, 2))
    return adam._replace(mu=mu, nu=nu)


def assert_equal(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


def assert_norms(actual, trees):
    assert actual == pytest.approx({name: zoo.norm64(tree) for name, tree in trees.items()})


class CriticState(TrainState):
    target_params: Any


@flax.struct.dataclass
class Agent:
    actor: TrainState
    critics: CriticState
    log_alpha: jax.Array
    alpha_opt: optax.OptState


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(nn.relu(nn.Dense(4, name="body")(x)))


TWINS = nn.vmap(Critic, {"params": 0}, {"params": True}, in_axes=None, axis_size=2)()


def sac(seed):
    actor_key, critic_key = jax.random.split(jax.random.key(seed))
    actor = Critic().init(actor_key, X)["params"]
    critics = TWINS.init(critic_key, X)["params"]
    log_alpha = jnp.zeros(1)  # As long as the actor's last bias.
    return Agent(
        TrainState.create(apply_fn=None, params=actor, tx=ADAM),
        CriticState.create(apply_fn=None, params=critics, target_params=critics, tx=ADAM),
        log_alpha,
        ADAM.init(log_alpha),
    )


def test_sac():
    agent, fresh = aged(sac(0)), sac(1)
    assert_equal(vp.reset(agent, "critics", fresh), agent.replace(critics=fresh.critics))
    temperature = agent.replace(log_alpha=fresh.log_alpha, alpha_opt=fresh.alpha_opt)
    assert_equal(vp.reset(agent, "log_alpha", fresh), temperature)

    def with_head(state, fresh, *fields):
        new = {name: {**getattr(state, name), "head": fresh.params["head"]} for name in fields}
        adam = with_layer(state.opt_state[0], fresh.opt_state[0], "head")
        return state.replace(opt_state=(adam, state.opt_state[1]), **new)

    heads = agent.replace(
        actor=with_head(agent.actor, fresh.actor, "params"),
        critics=with_head(agent.critics, fresh.critics, "params", "target_params"),
    )
    assert_equal(vp.reset(agent, "head", fresh), heads)

    networks = {"/actor/params": agent.actor.params, "/critics/params": agent.critics.params}
    assert_norms(vp.group_norms(agent, list(networks)), networks)
    twins = [jax.tree.map(lambda leaf, i=i: leaf[i], agent.critics.params) for i in range(2)]
    norms = vp.l2_norm(agent.critics.params, batch_dims=1)
    np.testing.assert_allclose(norms, [zoo.norm64(twin) for twin in twins], rtol=1e-6)


def ppo(key):
    params = Critic().init(key, X)
    return TrainState.create(apply_fn=None, params=params, tx=CLIPPED)


def test_ppo_with_vmapped_seeds():
    runs, fresh = (jax.vmap(ppo)(jax.random.split(jax.random.key(seed), 3)) for seed in (0, 1))
    runs = aged(runs)
    second = jax.tree.map(lambda old, new: old.at[1].set(new[1]), runs, fresh)
    chosen = jnp.array([False, True, False])
    assert_equal(vp.reset(runs, "/params", fresh, when=chosen), second)
    assert_equal(vp.reset(runs, vp.along([1], {"/params": 0}), fresh), second)

    heads = jax.vmap(lambda run, fresh: vp.reset(run, "head", fresh))(runs, fresh)
    layers = {**runs.params["params"], "head": fresh.params["params"]["head"]}
    assert_equal(heads.params, layers)
    adam = heads.opt_state[1][0]
    assert zoo.norm64(adam.mu["params"]["head"]) == 0 < zoo.norm64(adam.mu["params"]["body"])
    assert adam.count.tolist() == heads.step.tolist() == [3, 3, 3]

    norms = vp.group_norms(runs.params, ["body", "head"], batch_dims=1)
    for seed in range(3):
        layers = jax.tree.map(lambda leaf, seed=seed: leaf[seed], runs.params["params"])
        assert_norms({name: norm[seed] for name, norm in norms.items()}, layers)


class ImageState(TrainState):
    batch_stats: Any
    dynamic_scale: DynamicScale


class ImageModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(False, name="norm")(nn.Conv(4, (3, 3), use_bias=False, name="conv")(x))
        return nn.Dense(2, name="head")(x.mean((1, 2)))


def image_state(seed):
    variables = ImageModel().init(jax.random.key(seed), jnp.ones((1, 4, 4, 3)))
    tx = optax.sgd(0.1, momentum=0.9, nesterov=True)
    return ImageState.create(apply_fn=None, tx=tx, dynamic_scale=DynamicScale(), **variables)


def test_an_image_model_with_batch_norm_and_a_loss_scale():
    state, fresh = aged(image_state(0)), image_state(1)
    momentum, rest = state.opt_state
    momentum = momentum._replace(trace={**momentum.trace, "norm": fresh.opt_state[0].trace["norm"]})
    expected = state.replace(
        params={**state.params, "norm": fresh.params["norm"]},
        batch_stats=fresh.batch_stats,
        opt_state=(momentum, rest),
    )
    for where in ("norm", "/params/norm"):
        assert_equal(vp.reset(state, where, fresh), expected)
    all_but_the_clocks = fresh.replace(step=state.step, dynamic_scale=state.dynamic_scale)
    assert_equal(vp.reset(state, vp.weights, fresh), all_but_the_clocks)
    assert vp.l2_norm(state, vp.weights) == pytest.approx(zoo.norm64(state.params))
    assert_norms(vp.group_norms(state, list(state.params), where=vp.weights), state.params)


def lora(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(*(nnx.LoRALinear(3, 3, lora_rank=2, rngs=rngs) for _ in range(2)))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam)


def test_lora_in_nnx():
    (model, optimizer), fresh = aged(lora(0)), lora(1)
    adapters, base = nnx.state(model, nnx.LoRAParam, ...)
    new_model, new_optimizer = vp.reset((model, optimizer), nnx.LoRAParam, fresh)
    assert_equal(
        nnx.state(new_model, nnx.LoRAParam, ...), (nnx.state(fresh[0], nnx.LoRAParam), base)
    )
    assert_equal(new_optimizer.opt_state, fresh[1].opt_state)
    assert new_optimizer.step[...] == 3
    assert vp.l2_norm(model, nnx.LoRAParam) == pytest.approx(zoo.norm64(adapters))
    layers = {f"/layers/{i}": layer.lora for i, layer in enumerate(model.layers)}
    assert_norms(vp.group_norms(model, r"layers/\d+", where=nnx.LoRAParam), layers)


def equinox(seed):
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed))
    return model, ADAM.init(eqx.filter(model, eqx.is_array))


def test_an_equinox_model():
    both, fresh = aged(equinox(0)), equinox(1)

    def last_layer(both):
        model, (adam, _) = both
        return [tree.layers[1] for tree in (model, adam.mu, adam.nu)]

    expected = eqx.tree_at(last_layer, both, last_layer(fresh))
    assert_equal(vp.reset(both, "layers/1", fresh), expected)
    layers = {f"/layers/{i}": layer for i, layer in enumerate(both[0].layers)}
    assert_norms(vp.group_norms(both[0], r"layers/\d+"), layers)


def sac_step(agent, seed):
    def loss(params):
        return jnp.mean((TWINS.apply({"params": params}, X) - 1) ** 2)

    critics = agent.critics.apply_gradients(grads=jax.grad(loss)(agent.critics.params))
    targets = optax.incremental_update(critics.params, critics.target_params, 0.1)
    actor = agent.actor.replace(step=agent.actor.step + 1)
    agent = agent.replace(actor=actor, critics=critics.replace(target_params=targets))
    agent = vp.reset(
        agent, "critics", lambda: sac(100 * seed + actor.step), when=actor.step % 4 == 0
    )
    return agent, vp.group_norms(agent.critics.params, ["body", "head"])


def test_a_sac_run_resets_logs_crashes_and_resumes(tmp_path):
    log, checkpoint = tmp_path / "log.jsonl", tmp_path / "agent.json"
    step, expected = jax.jit(sac_step), {}

    def train(agent, seed, stop):
        while agent.actor.step < stop:
            agent, norms = step(agent, seed)
            count = int(agent.actor.step)
            vp.append_jsonl(log, {"seed": seed, "step": count, **norms})
            expected[seed, count] = [zoo.norm64(agent.critics.params[name]) for name in norms]
            assert agent.critics.step == agent.critics.opt_state[0].count == count % 4
            if count == 5:
                vp.write_json(checkpoint, agent)
        return agent

    for seed in range(3):
        train(sac(seed), seed, 7)
        with log.open("a") as file:
            file.write('{"seed": 0, "st')  # The crash.
        with pytest.warns(vp.VarpathWarning):
            agent = train(vp.read_json(checkpoint, sac(9)), seed, 8)
        vp.assert_close(agent.critics, sac(100 * seed + 8).critics)

    columns = vp.read_columns(log, by=("seed", "step"), rewind=True)
    assert list(zip(columns["seed"], columns["step"], strict=True)) == list(expected)
    logged = np.stack([columns["body"], columns["head"]], 1)
    np.testing.assert_allclose(logged, list(expected.values()), rtol=1e-5)
