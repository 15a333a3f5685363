"""`reinit` gives a kernel the scale that its layer would, or asks for the layout."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import zoo
from flax import nnx

import varpath as vp

KEY = jax.random.key(0)
LECUN, GLOROT = nn.initializers.lecun_normal(), nn.initializers.glorot_uniform()
QUERY, OUT = "attention's query, key or value", "attention's out"


def opaque(initializer):
    return lambda key, shape, dtype: initializer(key, shape, dtype)


def linen(layer, *shape):
    return layer.init(KEY, jnp.ones(shape))


def stacked(layer, *shape):
    return jax.vmap(lambda key: layer.init(key, jnp.ones(shape)))(jax.random.split(KEY, 6))


def stacked_nnx():
    return nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 12))


def deviation(tree, where):
    ((_, kernel),) = vp.flatten_with_paths(tree, where=where)
    return float(kernel.std())


def follow_the_advice(tree, where, initializer, layer):
    """Return the deviation that the suggestion for one kind of layer gives."""
    with pytest.raises(vp.MismatchError) as caught:
        jax.jit(lambda key: vp.reinit(tree, where, initializer, key))(KEY)
    message = str(caught.value)
    assert message.index("reset(") < message.index("batch_dims")
    call, batch_dims = re.search(f"for {layer}: (?:(.*) with )?batch_dims=(.)", message).groups()
    advised = eval(call, vars(nn.initializers).copy()) if call else initializer
    return deviation(vp.reinit(tree, where, advised, KEY, batch_dims=int(batch_dims)), where)


def attention(**options):
    return nn.MultiHeadAttention(4, **options)


@pytest.mark.parametrize("initializer", [LECUN, GLOROT], ids=["lecun", "glorot"])
@pytest.mark.parametrize(
    ("build", "layer", "shape", "where", "name"),
    [
        (stacked, attention, (1, 64), "query/kernel", f"{QUERY}, stacked"),
        (stacked, attention, (1, 64), "out/kernel", f"{OUT}, stacked"),
        (linen, attention, (1, 64), "query/kernel", QUERY),
        (linen, attention, (1, 64), "out/kernel", OUT),
        (linen, lambda **kw: nn.Conv(256, (5,), **kw), (8, 8), "kernel", "a 1D convolution"),
        (linen, lambda **kw: nn.Conv(64, (3, 3), **kw), (4, 4, 8), "kernel", "a 2D convolution"),
        (
            stacked,
            lambda **kw: nn.Conv(16, (3, 3), **kw),
            (4, 4, 8),
            "kernel",
            "a 2D convolution, stacked",
        ),
        (stacked, lambda **kw: nn.Dense(16, **kw), (64,), "kernel", "a dense layer, stacked"),
    ],
)
def test_without_a_bias_the_suggestion_for_the_layer_gives_its_own_scale(
    build, layer, shape, where, name, initializer
):
    tree = build(layer(use_bias=False, kernel_init=initializer), *shape)
    drawn = follow_the_advice(tree, where, initializer, name)
    assert drawn == pytest.approx(deviation(tree, where), 0.05)


@pytest.mark.parametrize("wrap", [opaque, lambda initializer: initializer])
@pytest.mark.parametrize(
    ("make", "where", "name", "inputs"),
    [
        (lambda: {"w": jnp.zeros((12, 64, 64))}, "w", "a dense layer, stacked", 64),
        (lambda: stacked(nn.Dense(32), 64), "kernel", "a dense layer, stacked", 64),
        (stacked_nnx, "kernel", "a dense layer, stacked", 64),
        (lambda: linen(attention(), 1, 64), "query/kernel", QUERY, 64),
        (lambda: nnx.LinearGeneral(256, (8, 32), rngs=nnx.Rngs(0)), "kernel", QUERY, 256),
        (lambda: eqx.nn.Linear(512, 8, key=KEY), "weight", "this layer", 512),
        (lambda: eqx.nn.Conv2d(32, 16, 3, key=KEY), "weight", "this layer", 288),
        (lambda: eqx.nn.Conv2d(128, 32, 1, key=KEY), "weight", "this layer", 128),
    ],
)
def test_a_misread_layout_is_refused_and_the_advice_is_right(make, where, name, inputs, wrap):
    tree = make()
    assert follow_the_advice(tree, where, wrap(LECUN), name) == pytest.approx(inputs**-0.5, 0.05)
    for ignores_the_shape in (nn.initializers.normal(1.0), nn.initializers.zeros):
        vp.reinit(tree, where, ignores_the_shape, KEY)


def test_a_bias_does_not_tell_attentions_out_from_a_convolution():
    tree = linen(attention(kernel_init=GLOROT), 1, 64)
    drawn = follow_the_advice(tree, "out/kernel", GLOROT, OUT)
    assert drawn == pytest.approx(deviation(tree, "out/kernel"), 0.05)


@pytest.mark.parametrize("window", [(3,), (3, 3)])
def test_a_scanned_convolution_is_drawn_with_batch_dims(window):
    tree = stacked(nn.Conv(32, window, kernel_init=GLOROT), *window, 8)
    drawn = vp.reinit(tree, "kernel", GLOROT, KEY, batch_dims=1)
    assert deviation(drawn, "kernel") == pytest.approx(deviation(tree, "kernel"), 0.05)


def test_fan_out_on_equinox_needs_equinoxs_axes():
    layer = eqx.nn.Linear(512, 8, key=KEY)
    scaling = 2.0, "fan_out", "normal"
    right = nn.initializers.variance_scaling(*scaling, in_axis=-1, out_axis=-2)
    assert vp.reinit(layer, "weight", right, KEY).weight.std() == pytest.approx(0.5, 0.05)
    wrong = nn.initializers.variance_scaling(*scaling)
    assert follow_the_advice(layer, "weight", wrong, "this layer") == pytest.approx(0.5, 0.05)


@pytest.mark.parametrize(
    ("make", "where", "initializer"),
    [
        (lambda: linen(nn.Conv(4, (3,)), 5, 2), "kernel", nn.initializers.he_normal()),
        (lambda: linen(nn.Conv(4, (3, 3)), 5, 5, 2), "kernel", nn.initializers.glorot_normal()),
        (lambda: linen(nn.Conv(4, (3,)), 5, 2), "kernel", nn.initializers.orthogonal()),
        (lambda: [jnp.ones((3, 4, 5))], "0", nn.initializers.he_normal((0, 1), 2)),
        (lambda: [jnp.ones((3, 4, 5))], "0", opaque(nn.initializers.he_normal(0, (1, 2)))),
        (
            lambda: nnx.Conv(2, 4, 3, use_bias=False, rngs=nnx.Rngs(0)),
            "kernel",
            nn.initializers.he_normal(),
        ),
        (lambda: linen(nn.MultiHeadAttention(2), 1, 8), "out/kernel", nn.initializers.he_normal()),
        (lambda: eqx.nn.Linear(8, 8, key=KEY), "weight", nn.initializers.he_normal()),
        (lambda: eqx.nn.Linear(8, 2, key=KEY), "weight", nn.initializers.glorot_normal()),
        (lambda: eqx.nn.Linear(8, 2, key=KEY), "weight", nn.initializers.orthogonal()),
        (lambda: eqx.nn.Linear(8, 2, key=KEY), "weight", nn.initializers.he_normal(-1, -2)),
        (lambda: [jnp.ones((3, 4, 5))], "0", nn.initializers.he_normal(batch_axis=0)),
    ],
)
def test_an_initializer_that_suits_the_layout_is_accepted(make, where, initializer):
    tree = make()
    zoo.assert_same(
        vp.select(vp.reinit(tree, where, initializer, KEY), where),
        vp.select(vp.reinit(tree, where, initializer, KEY, batch_dims=0), where),
    )
