"""Real jobs on layers and units, each on linen, NNX and Equinox."""

from typing import NamedTuple

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.training.train_state import TrainState

import varpath as vp

DEPTH, X = 12, zoo.normal(0, 8, 4)
BIASES = nn.initializers.normal(0.1)
KEY = jax.random.key(0)
frameworks = pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])


def call(framework, params, layer, x):
    """Apply one sub-module of a model. Widths come from the arrays, so they may have been cut."""
    if framework == "linen":
        own = params[layer]
        return nn.Dense(own["bias"].shape[-1]).apply({"params": own}, x)
    return params[layer](x) if framework == "nnx" else jax.vmap(params[layer])(x)


def dense(framework, key, inputs, outputs):
    if framework == "linen":
        layer = nn.Dense(outputs, bias_init=BIASES)
        return layer.init(key, jnp.ones(inputs))["params"]
    if framework == "nnx":
        return nnx.Linear(inputs, outputs, bias_init=BIASES, rngs=nnx.Rngs(key))
    return eqx.nn.Linear(inputs, outputs, key=key)


def axes_of(framework):
    """The axes of a layer's outputs, and of the next one's inputs. Equinox's are transposed."""
    return (0, 1) if framework == "equinox" else (-1, 0)


def train(params, loss, tx, steps=3, opt_state=None):
    @jax.jit
    def step(params, opt_state):
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    opt_state = tx.init(params) if opt_state is None else opt_state
    for _ in range(steps):
        params, opt_state = step(params, opt_state)
    return params, opt_state


class Deep(NamedTuple):
    """One model in two layouts, with the loss of each."""

    stacked: dict
    unrolled: dict
    stacked_loss: object
    unrolled_loss: object


def deep(framework):
    keys = jax.random.split(KEY, DEPTH)
    blocks = jax.vmap(lambda key: dense(framework, key, 4, 4))(keys)
    head = {"head": dense(framework, KEY, 4, 1)}
    layers = {f"block_{i}": jax.tree.map(lambda x, i=i: x[i], blocks) for i in range(DEPTH)}

    def block(x, layer):
        return x + 0.3 * jnp.tanh(call(framework, [layer], 0, x)), None

    def stacked_loss(params):
        x, _ = jax.lax.scan(block, X, params["blocks"])
        return jnp.mean(call(framework, params, "head", x) ** 2)

    def unrolled_loss(params):
        x = X
        for i in range(DEPTH):
            x, _ = block(x, params[f"block_{i}"])
        return jnp.mean(call(framework, params, "head", x) ** 2)

    return Deep({"blocks": blocks} | head, layers | head, stacked_loss, unrolled_loss)


@frameworks
def test_freezing_the_first_layers_of_a_scanned_model(framework):
    model, adamw = deep(framework), optax.adamw(0.01, weight_decay=0.1)
    first_four = vp.along(range(4), {"blocks": 0})
    freeze = optax.stateless(
        lambda updates, _: vp.tree_map(jnp.zeros_like, updates, where=first_four)
    )
    stacked, _ = train(model.stacked, model.stacked_loss, optax.chain(adamw, freeze))

    labels = vp.labels(
        model.unrolled, {"frozen": vp.along(range(4), r"block_(\d+)")}, default="trained"
    )
    tx = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": adamw}, labels)
    unrolled, _ = train(model.unrolled, model.unrolled_loss, tx)

    for old, new in zip(
        *(jax.tree.leaves(p["blocks"]) for p in (model.stacked, stacked)), strict=True
    ):
        assert np.asarray(old[:4]).tobytes() == np.asarray(new[:4]).tobytes()
        assert (old[4:] != new[4:]).all()
    vp.assert_close(vp.unstack(stacked, "blocks", "block_{}"), unrolled, atol=1e-4)


def test_freezing_layers_of_linens_own_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4)(x), None

    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params, first = model.init(KEY, X, None), vp.along([0], {"params": 0})
    freeze = optax.stateless(lambda updates, _: vp.tree_map(jnp.zeros_like, updates, where=first))
    trained, _ = train(
        params, lambda p: model.apply(p, X, None)[0].var(), optax.chain(optax.adamw(0.1), freeze)
    )
    assert not vp.diff(trained, params, where=first)
    assert vp.diff(trained, params, where=~first)


@frameworks
def test_layer_wise_decay_is_the_same_stacked_or_unrolled(framework):
    model = deep(framework)

    def updates(params, loss, axes):
        numbers = vp.layer_numbers(params, axes, default=DEPTH)
        return vp.tree_map(
            lambda u, n: u * 0.8 ** (DEPTH - n), jax.jit(jax.grad(loss))(params), numbers
        )

    stacked = updates(model.stacked, model.stacked_loss, {"blocks": 0})
    unrolled = updates(model.unrolled, model.unrolled_loss, r"block_(\d+)")
    vp.assert_close(vp.stack(unrolled, r"block_(\d+)", "blocks"), stacked, atol=1e-6)
    slopes = jax.jit(jax.grad(model.unrolled_loss))(model.unrolled)["block_10"]
    chex.assert_trees_all_close(unrolled["block_10"], jax.tree.map(lambda x: 0.64 * x, slopes))


def mlp(framework, key, width=6):
    first, second = jax.random.split(key)
    return {"hidden": dense(framework, first, 4, width), "out": dense(framework, second, width, 2)}


def predict(framework, params):
    return call(framework, params, "out", jax.nn.relu(call(framework, params, "hidden", X)))


def unit_axes(framework):
    outputs, inputs = axes_of(framework)
    return {"/params/hidden": outputs}, {"/params/out/(kernel|weight)": inputs}


@frameworks
def test_recycling_dormant_units_inside_jit_vmap_and_scan(framework):
    incoming, outgoing = unit_axes(framework)
    tx, dead = optax.adam(0.01), np.array([[1, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0]], bool)

    def new_state(key):
        params = mlp(framework, key)
        return {"params": params, "opt_state": tx.init(params)}

    def used_state(key, dead):
        state = vp.tree_map(lambda x: x + 1, new_state(key), where=["mu|nu", "/params/hidden/bias"])
        biases = vp.along(dead, incoming) & "bias"
        return vp.tree_map(lambda x: jnp.full_like(x, -100), state, where=biases)

    def recycle(state, key):
        dormant = jax.nn.relu(call(framework, state["params"], "hidden", X)).max(0) == 0
        state = vp.reset(state, vp.with_slots(vp.along(dormant, incoming)), new_state(key))
        return vp.tree_map(
            jnp.zeros_like, state, where=vp.with_slots(vp.along(dormant, outgoing))
        ), dormant

    traces = []

    @jax.jit
    @jax.vmap
    def run(state, key):
        traces.append(state)
        return jax.lax.scan(recycle, state, key[None])

    keys, fresh_keys = jax.random.split(KEY, (2, 2))
    run(jax.vmap(used_state)(keys, ~dead), fresh_keys)
    before = jax.vmap(used_state)(keys, dead)
    after, found = run(before, fresh_keys)
    assert len(traces) == 1
    np.testing.assert_array_equal(found[:, 0], dead)
    for i in range(2):
        old, new = (jax.tree.map(lambda x, i=i: x[i], state) for state in (before, after))
        ins, outs = vp.along(dead[i], incoming), vp.along(dead[i], outgoing)
        vp.assert_close(new, new_state(fresh_keys[i]), where=ins)
        moments = vp.with_slots(ins | outs) & "opt_state"
        assert vp.size(new, where=moments) == 2 * 7 * dead[i].sum()
        assert vp.l2_norm(new, where=moments | outs) == 0
        assert not vp.diff(new, old, where=~vp.with_slots(ins | outs))
        np.testing.assert_array_equal(
            predict(framework, new["params"]), predict(framework, old["params"])
        )


@frameworks
def test_pruning_heads_of_a_fused_kernel(framework):
    size, tx = 3, optax.adam(0.01)
    outputs, inputs = axes_of(framework)
    mixed = {"mix/(kernel|weight)": vp.Axis(inputs, inner=size)}
    heads = {"qkv": vp.Axis(outputs, outer=3, inner=size)} | mixed

    def attend(params):
        q, k, v = call(framework, params, "qkv", X).reshape(8, 3, -1, size).swapaxes(0, 1)
        return call(framework, params, "mix", jax.nn.dot_product_attention(q, k, v).reshape(8, -1))

    loss = lambda params: jnp.mean(attend(params) ** 2)  # noqa: E731
    start = {
        "qkv": dense(framework, KEY, 4, 3 * 4 * size),
        "mix": dense(framework, KEY, 4 * size, 2),
    }
    params, opt_state = train(start, loss, tx)
    scores = vp.l2_norm(params, keep=heads)
    strong = scores >= jnp.median(scores)
    small, small_state = vp.take((params, opt_state), strong, heads)
    assert vp.size(small, where="qkv") == 5 * 3 * 2 * size
    zeroed = vp.tree_map(jnp.zeros_like, params, where=vp.along(~strong, mixed))
    np.testing.assert_allclose(attend(small), attend(zeroed), atol=1e-6)
    assert loss(train(small, loss, tx, opt_state=small_state)[0]) < loss(small)


IMAGES = zoo.normal(1, 5, 4, 4, 2)


class LinenConv(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(True, name="norm")(
            nn.Conv(self.width, (2, 2), padding="VALID", name="conv")(x)
        )
        return nn.Dense(2, name="out")(nn.relu(x).reshape(len(x), -1))


class NnxConv(nnx.Module):
    def __init__(self, width):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(2, width, (2, 2), padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)
        self.out = nnx.Linear(9 * width, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.relu(self.norm(self.conv(x))).reshape(len(x), -1))


class EquinoxConv(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    out: eqx.nn.Linear

    def __init__(self, width):
        self.conv = eqx.nn.Conv2d(2, width, 2, key=KEY)
        self.norm = eqx.nn.BatchNorm(width, "batch", inference=True, mode="ema")
        self.out = eqx.nn.Linear(9 * width, 2, key=KEY)

    def __call__(self, x, state):
        return self.out(jax.nn.relu(self.norm(self.conv(x.transpose(2, 0, 1)), state)[0]).ravel())


@frameworks
def test_pruning_channels_through_batch_norm_and_a_flatten(framework):
    if framework == "equinox":  # Channels come first, so each has nine neighbouring inputs.
        build = eqx.nn.make_with_state(EquinoxConv)
        flat = {"out/weight": vp.Axis(1, inner=9)}
        channels = {vp.Selector(["conv", "norm", eqx.nn.State]) & vp.floating: 0} | flat
    else:
        build = NnxConv if framework == "nnx" else lambda n: LinenConv(n).init(KEY, IMAGES)
        flat = {"out/kernel": vp.Axis(0, outer=9)}
        channels = {"conv|norm": -1} | flat

    def run(model, width):
        if framework == "equinox":
            return jax.vmap(model[0], (0, None), axis_name="batch")(IMAGES, model[1])
        return model(IMAGES) if framework == "nnx" else LinenConv(width).apply(model, IMAGES)

    wide = vp.tree_map(
        lambda x: abs(zoo.normal(x.size, *x.shape)) + 0.5,
        build(6),
        where=vp.Selector(jax.Array) & vp.floating,
    )
    strong = np.isin(np.arange(6), np.argsort(vp.l2_norm(wide, keep=flat))[-4:])
    narrow = vp.transfer(build(4), vp.take(wide, strong, channels))
    zeroed = vp.tree_map(jnp.zeros_like, wide, where=vp.along(~strong, flat))
    np.testing.assert_allclose(run(narrow, 4), run(zeroed, 6), rtol=1e-5)
    weights, rest = vp.partition(narrow, "conv|out")
    loss = lambda weights: jnp.mean(run(vp.combine(rest, weights), 4) ** 2)  # noqa: E731
    assert loss(train(weights, loss, optax.adam(0.01))[0]) < loss(weights)


@frameworks
def test_widening_a_layer_keeps_its_function(framework):
    incoming, outgoing = unit_axes(framework)
    state, copies = {"params": mlp(framework, KEY)}, np.array([0, 1, 2, 3, 4, 5, 1, 4])
    halved = vp.tree_map(lambda x: x / 2, state, where=vp.along([1, 4], outgoing))
    wide = vp.take(halved, copies, incoming | outgoing)
    assert vp.size(wide, where="hidden") == 5 * 8
    np.testing.assert_allclose(*(predict(framework, s["params"]) for s in (wide, state)), atol=1e-6)


@frameworks
def test_growing_a_vocabulary_in_a_train_state(framework):
    def new_state(words, seed):
        key = jax.random.key(seed)
        embed = {
            "linen": lambda: nn.Embed(words, 4).init(key, 0 * np.arange(1))["params"],
            "nnx": lambda: nnx.Embed(words, 4, rngs=nnx.Rngs(key)),
            "equinox": lambda: eqx.nn.Embedding(words, 4, key=key),
        }[framework]()
        params = {"embed": embed, "out": dense(framework, key, 4, 2)}
        return TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))

    old, fresh = new_state(5, 0), new_state(8, 1)
    old = old.apply_gradients(grads=old.params)
    grown = vp.transfer(fresh, old, resize="embed")
    assert not vp.diff(vp.take(grown, range(5), {"embed": 0}), old)
    assert not vp.diff(grown, fresh, where=vp.along(range(5, 8), {"embed": 0}))
    assert grown.apply_gradients(grads=grown.params).step == 2
