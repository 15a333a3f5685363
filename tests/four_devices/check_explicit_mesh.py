"""Cut models whose units are sharded on an explicit mesh, on four simulated devices."""

import contextlib

import jax
import jax.numpy as jnp
import networks
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from networks import assert_close

import varpath as vp

MESH = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
SPECS = {"up": P(None, "model"), "bias": P("model"), "down": P("model", None)}
KEEP = [5, 0, 3, 6]


def placed(array, spec):
    return jax.device_put(array, NamedSharding(MESH, spec))


def masked_mean(h):
    mask = jnp.ones_like(h)
    return h * (h * mask).sum() / mask.sum()


BETWEEN = {
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "where": lambda h: jnp.where(h > 0, h, 0.5),
    "zeros_like": lambda h: jnp.maximum(h, jnp.zeros_like(h)),
    "carry": lambda h: lax.scan(lambda c, _: (jnp.sin(c + h), None), jnp.zeros_like(h), length=2)[
        0
    ],
    "branch": lambda h: lax.cond(h.sum() > 0, jnp.sin, jnp.ones_like, h),
    "standardize": jax.nn.standardize,
    "softmax": jax.nn.softmax,
    "mask": masked_mean,
    "checkpoint": jax.checkpoint(jax.nn.relu),
    "dropout": lambda h: h * jax.random.bernoulli(networks.KEY, 0.5, h.shape),
    "one_hot": lambda h: h * jax.nn.one_hot(h.argmax(-1), h.shape[-1]),
}


@pytest.mark.parametrize("has_context", [True, False])
@pytest.mark.parametrize("name", BETWEEN)
def test_training_with_sharded_units(name, has_context):
    def loss(p, x):
        h = BETWEEN[name](x @ p["up"] + p["bias"])
        return jnp.sin(jnp.dot(h, p["down"], out_sharding=NamedSharding(MESH, P("data")))).mean()

    def step(state, x):
        grads = jax.grad(loss)(state["params"], x)
        return optax.adam(0.1, eps=1).update(grads, state["opt_state"])

    host = networks.weights(up=(4, 8), bias=(8,), down=(8, 2))
    params, x = jax.tree.map(placed, host, SPECS), placed(networks.inputs(4, 4), P("data"))
    with jax.set_mesh(MESH) if has_context else contextlib.nullcontext():
        state = {"params": params, "opt_state": optax.adam(0.1).init(params)}
        hidden = vp.find_units(lambda s, x: loss(s["params"], x), state, x).find("/params/bias", 0)
        cut = vp.take(state, KEEP, hidden)
        small_loss = vp.take_fn(lambda s, x: loss(s["params"], x), state, KEEP, hidden)
        outside = jax.grad(lambda p: small_loss(cut | {"params": p}, x))
        inside = vp.take_fn(step, state, KEEP, hidden)
        ours = jax.jit(outside)(cut["params"]), jax.jit(inside)(cut, x)
        theirs = jax.jit(jax.grad(loss))(cut["params"], x), jax.jit(step)(cut, x)
        assert_close((ours, small_loss(cut, x)), (theirs, jax.jit(loss)(cut["params"], x)))
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
