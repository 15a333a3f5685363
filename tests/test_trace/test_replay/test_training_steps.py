"""A whole training step, cut by `take_fn`, against the step of the rebuilt model."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
import optimizers
import pytest
import zoo
from networks import KEY, assert_close, w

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
        ("group_norm", {2: 3, 3: 2}),
        ("equinox_convolutions", {2: 3, 3: 2}),
        ("diffusion_unet_of_2_groups", {4: 3}),
        ("resnet_in_training_mode", {4: 3, 5: 2, 6: 7}),
        ("lstm", {6: 4}),
        ("transformer", {8: 6, 2: 1, 3: 2, 5: 3, 6: 4, 7: 5}),
        ("transformer_under_scan_and_remat", {8: 6, 2: 1, 3: 2, 5: 3, 6: 4, 7: 5}),
        ("top_k_experts_by_mask", {3: 2, 6: 4}),
    ],
)
def test_a_step_with_clipping_and_adamw(name, widths):
    compare_steps(networks.NETWORKS[name][0], widths)


LAYERS = {
    "LayerNorm": nn.LayerNorm,
    "LayerNorm in two passes": lambda: nn.LayerNorm(use_fast_variance=False),
    "masked LayerNorm": lambda: functools.partial(nn.LayerNorm(), mask=np.ones((10, 1, 1), bool)),
    "RMSNorm": nn.RMSNorm,
    "InstanceNorm": nn.InstanceNorm,
    "GroupNorm": lambda: nn.GroupNorm(1),
    "WeightNorm": lambda: nn.WeightNorm(nn.Dense(w(10))),
    "attention": lambda: nn.MultiHeadAttention(1, qkv_features=4, normalize_qk=True),
    "PReLU": nn.PReLU,
    "softmax": lambda: nn.softmax,
}


@pytest.mark.parametrize("name", LAYERS)
def test_flaxs_layers_need_no_option_though_the_batch_and_adams_numbers_equal_the_width(name):
    def body(x):
        return nn.Dense(1)(LAYERS[name]()(nn.Dense(w(10))(x)))

    compare_steps(lambda: networks.linen(body, networks.inputs(10, 3, 4)), {10: 6})


@pytest.mark.parametrize("layer", [eqx.nn.LayerNorm, eqx.nn.RMSNorm])
def test_nor_do_equinoxs(layer):
    def build():
        first, last = eqx.nn.Linear(4, w(10), key=KEY), eqx.nn.Linear(w(10), 1, key=KEY)
        model = eqx.nn.Sequential([first, layer(w(10)), last])
        return lambda model, x: jax.vmap(model)(x), model, networks.inputs(10, 4)

    compare_steps(build, {10: 6})


# These need other parameters, other gradients or a second function.
NO_PLAIN_STEP = {
    "differentially_private_aggregate",
    "dpsgd",
    "lookahead",
    "sam",
    "scale_by_muon",
    "sophia",
}


@pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")
@pytest.mark.parametrize("name", sorted(optimizers.FACTORIES.keys() - NO_PLAIN_STEP))
def test_every_optimizers_step_inside_equals_its_step_outside_or_raises(name):
    tx = optax.with_extra_args_support(optimizers.build(name, optimizers.FACTORIES[name]))
    params = networks.weights(up=(4, 10), bias=(10,), down=(10, 7))  # 1 / 10 is a common setting.

    def loss(params):
        return (networks.two_layers(params, networks.ROWS) ** 2).mean()

    def step(state, loss=loss):
        value, grads = jax.value_and_grad(loss)(state["params"])
        extra = {"value": value, "grad": grads, "value_fn": loss}
        return tx.update(grads, state["opt_state"], state["params"], **extra)[0]

    state, keep = {"params": params, "opt_state": tx.init(params)}, [0, 3, 4]
    hidden = vp.find_units(lambda state: loss(state["params"]), state).find("/params/bias", 0)
    if re.search("adafactor|flatten|lbfgs|distance_over|sm3|galore", name):
        with pytest.raises(vp.MismatchError):
            vp.take(state, keep, hidden)
        return
    cut, inside = vp.take(state, keep, hidden), jax.jit(vp.take_fn(step, state, keep, hidden))
    if name == "muon":
        with pytest.raises(vp.VarpathError, match="call the optimizer outside"):
            inside(cut)
        on_cut = vp.take_fn(lambda state: loss(state["params"]), state, keep, hidden)
        inside = functools.partial(step, loss=lambda params: on_cut(cut | {"params": params}))
    assert_close(inside(cut), jax.jit(step)(cut))
