"""One jitted step resets a layer, measures each layer, and logs through a crash."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import zoo
from flax.training import train_state

import varpath as vp


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(False, name="norm")(nn.Dense(6, name="body")(x))
        return nn.Dense(2, name="head")(nn.relu(x))


class State(train_state.TrainState):
    batch_stats: dict


X, TX = zoo.normal(0, 8, 3), optax.adam(0.1)


def new_state(seed):
    return State.create(apply_fn=None, tx=TX, **Net().init(jax.random.key(seed), X))


@jax.jit
def step(state, fresh):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        y, changed = Net().apply(variables, X, mutable="batch_stats")
        return ((y - 1) ** 2).mean(), changed

    (value, changed), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads, **changed)
    state = vp.reset(state, "head", fresh, when=state.step % 3 == 0)
    norms = vp.group_norms(state, ["body", "norm", "head"], where=vp.weights)
    return state, {"step": state.step, "loss": value, "norms": norms}


def test_the_three_jobs_in_one_step(tmp_path):
    log, fresh, states = tmp_path / "log.jsonl", new_state(1), [new_state(0)]
    for _ in range(5):
        state, metrics = step(states[-1], fresh)
        states.append(state)
        vp.append_jsonl(log, metrics)
    zoo.assert_same(states[3].params["head"], fresh.params["head"])
    assert zoo.norm64(states[3].opt_state[0].mu["head"]) == 0
    assert zoo.norm64(states[3].opt_state[0].mu["body"]) > 0
    assert states[3].opt_state[0].count == 3

    with log.open("a") as file:
        file.write('{"step":6,"lo')
    resumed, metrics = step(states[2], new_state(2))
    with pytest.warns(vp.VarpathWarning, match='"step":6'):  # About the crash, and nothing else.
        vp.append_jsonl(log, metrics)
    columns = vp.read_columns(log, by="step", rewind=True)
    assert columns["step"].tolist() == [1, 2, 3]
    for layer in ("body", "norm", "head"):
        expected = [zoo.norm64(state.params[layer]) for state in (*states[1:3], resumed)]
        np.testing.assert_allclose(columns[f"norms/{layer}"], expected, rtol=1e-5)
