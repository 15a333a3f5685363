"""A whole training step, cut by `take_fn`, against the step of the rebuilt model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
import pytest
import zoo
from networks import assert_close

import varpath as vp

ADAMW = optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.25, eps=0.1, weight_decay=0.2))


def step_of(fn, tx):
    def step(state, *args):
        def loss(params):
            outputs = fn(eqx.combine(params, state["params"]), *args)
            return sum(jnp.sin(x).mean() for x in zoo.floats(outputs))

        params = eqx.filter(state["params"], eqx.is_inexact_array)
        grads = jax.grad(loss)(params)
        updates, opt_state = tx.update(grads, state["opt_state"], params)
        return updates, opt_state

    return step


def compare_steps(build, widths, tx=ADAMW):
    fn, tree, *args = build()
    state = {"params": tree, "opt_state": tx.init(eqx.filter(tree, eqx.is_inexact_array))}
    table = vp.find_units(lambda state, *args: fn(state["params"], *args), state, *args)
    choice = {
        name: np.arange(widths[units.size]) % units.size
        for name, units in table.items()
        if units.size in widths
    }
    assert choice
    cut = vp.take(state, choice, table)
    with jax.default_matmul_precision("highest"):
        actual = eqx.filter_jit(vp.take_fn(step_of(fn, tx), state, choice, table))(cut, *args)
        with networks.rebuilt_with(widths):
            fn, tree, *_ = build()
            state = {"params": tree, "opt_state": tx.init(eqx.filter(tree, eqx.is_inexact_array))}
            expected = eqx.filter_jit(step_of(fn, tx))(vp.transfer(state, cut), *args)
    flat = [np.concatenate([np.ravel(x) for x in zoo.floats(y)]) for y in (actual, expected)]
    assert list(map(np.shape, zoo.floats(actual))) == list(map(np.shape, zoo.floats(expected)))
    assert_close(*flat)


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("depthwise_with_squeeze_and_excite", {6: 3}),
        ("depthwise_with_squeeze_and_excite", {6: 1, 4: 5}),
        ("grouped_convolution", {2: 3, 3: 2, 5: 4}),
    ],
)
def test_a_step_with_clipping_and_adamw(name, widths):
    compare_steps(networks.NETWORKS[name][0], widths)
