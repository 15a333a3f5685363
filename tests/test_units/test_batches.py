"""A choice of units for each layer, member or expert."""

import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

MLP = {"up": -1, "down/kernel": 1}


def stacked(layers=3, width=4, hidden=6):
    shapes = {
        "up": {"bias": (hidden,), "kernel": (width, hidden)},
        "down": {"kernel": (hidden, width)},
    }
    seeds = itertools.count()
    return jax.tree.map(
        lambda shape: zoo.normal(next(seeds), layers, *shape),
        shapes,
        is_leaf=lambda x: type(x) is tuple,
    )


def by_layer(leaf, indices, axis):
    return np.stack(
        [np.take(x, own, axis - 1) for x, own in zip(np.asarray(leaf), indices, strict=True)]
    )


def test_each_layer_of_a_stacked_gpt2_keeps_its_strongest_units():
    params = stacked(12, 8, 3072)  # GPT-2's layers and MLP units, on a narrow stream.
    adam = optax.adam(0.1)
    state = {"params": params, "opt_state": adam.update(params, adam.init(params))[1]}
    scores = vp.l2_norm(params, keep=MLP, batch_dims=1)
    keep = jnp.argsort(-scores)[:, :2304]
    cut = vp.take(state, keep, MLP, batch_dims=1)

    up, down = (np.asarray(params[name]["kernel"], np.float64) for name in ("up", "down"))
    squares = (up**2).sum(1) + (down**2).sum(2) + np.asarray(params["up"]["bias"]) ** 2
    np.testing.assert_allclose(scores**2, squares, rtol=1e-5)
    for old, new in ((params, cut["params"]), (state["opt_state"][0].nu, cut["opt_state"][0].nu)):
        np.testing.assert_array_equal(new["up"]["bias"], by_layer(old["up"]["bias"], keep, 1))
        np.testing.assert_array_equal(new["up"]["kernel"], by_layer(old["up"]["kernel"], keep, 2))
        np.testing.assert_array_equal(
            new["down"]["kernel"], by_layer(old["down"]["kernel"], keep, 1)
        )


@pytest.mark.parametrize("kind", ["jax", "numpy", "traced", "abstract"])
def test_two_batch_axes_on_every_kind_of_leaf(kind):
    w = np.asarray(zoo.normal(0, 2, 3, 5, 9, 4))
    mask = np.random.default_rng(0).permuted(np.tile(np.arange(4) < 2, (2, 3, 1)), axis=-1)
    axes = {None: (vp.Axis(3, inner=2, start=1), 4)}
    expected = np.empty((2, 3, 5, 5, 2), "float32")
    for index in np.ndindex(2, 3):
        expected[index] = w[index][:, [True, *mask[index].repeat(2)]][..., mask[index]]

    def cut(leaf):
        return vp.take(leaf, mask, axes, batch_dims=2)

    if kind == "abstract":
        assert cut(jax.ShapeDtypeStruct(w.shape, w.dtype)).shape == expected.shape
    else:
        result = {"jax": cut, "numpy": cut, "traced": jax.jit(cut)}[kind](
            w if kind == "numpy" else jnp.array(w)
        )
        zoo.assert_same(result, expected if kind == "numpy" else jnp.array(expected))


def test_each_critic_recycles_its_own_units_inside_jit():
    def new_params(seed):
        critics = {
            "first": {"bias": zoo.normal(seed, 3, 8), "kernel": zoo.normal(seed + 1, 3, 5 + 2, 8)},
            "last": zoo.normal(seed + 2, 3, 8, 1),
        }
        return {"encoder": zoo.normal(seed + 3, 4, 5), "critics": critics}

    adam, params = optax.adam(0.1), new_params(0)
    state = {"params": params, "opt_state": adam.update(params, adam.init(params))[1]}
    fresh = {"params": new_params(10), "opt_state": adam.init(params)}

    @jax.jit
    def recycle(state, dormant, features):
        units = vp.along(
            dormant, {"/params/critics/first": -1, "/params/critics/last": 1}, batch_dims=1
        )
        inputs = {"/params/encoder": 1, "/params/critics/first/kernel": vp.Axis(1, stop=5)}
        return vp.reset(state, vp.with_slots(units | vp.along(features, inputs)), fresh)

    dormant, features = np.random.default_rng(0).random((3, 8)) < 0.4, np.arange(5) == 3
    result = recycle(state, dormant, features)
    in_kernel = dormant[:, None, :] | (np.arange(7) == 3)[:, None]
    first = {"bias": dormant, "kernel": in_kernel}
    masks = {"encoder": features, "critics": {"first": first, "last": dormant[..., None]}}
    for part in (lambda s: s["params"], lambda s: s["opt_state"][0].mu):
        vp.assert_close(
            part(result), jax.tree.map(np.where, masks, part(fresh), part(state)), rtol=0, atol=0
        )
    assert result["opt_state"][0].count == 1


def test_ints_select_in_each_layer_and_the_selector_is_a_value():
    where = vp.along([[0, 5], [1, 1], [2, 3]], MLP, batch_dims=1)
    assert vp.size(stacked(), where=where) == 5 * 9
    assert vp.mask(stacked(), where)["down"]["kernel"][1, :, 0].tolist() == [0, 1, 0, 0, 0, 0]
    assert pickle.loads(pickle.dumps(where)) == where == eval(repr(where), vars(vp))
    view = vp.FlatView(stacked())
    np.testing.assert_allclose(
        np.linalg.norm(view.flatten(stacked())[view.indices(where)]),
        vp.l2_norm(stacked(), where=where),
        rtol=1e-6,
    )


def test_vmapped_nnx_and_equinox_models_with_their_optimizers():
    keys, keep = jax.random.split(jax.random.key(0), 2), np.array([[0, 1], [3, 2]])
    mlps = eqx.filter_vmap(lambda key: eqx.nn.MLP(3, 2, 4, 1, key=key))(keys)
    adam = jax.vmap(optax.adam(0.1).init)(zoo.arrays_only(mlps))
    cut, slots = vp.take((mlps, adam), keep, {"layers/0": 1, "layers/1/weight": 2}, batch_dims=1)
    np.testing.assert_array_equal(cut.layers[1].weight, by_layer(mlps.layers[1].weight, keep, 2))
    assert (slots[0].mu.layers[0].bias.shape, slots[0].count.shape) == ((2, 2), (2,))

    layers = jax.vmap(lambda key: nnx.Linear(3, 4, rngs=nnx.Rngs(key)))(keys)
    optimizer = nnx.Optimizer(layers, optax.adam(0.1), wrt=nnx.Param)
    cut, slots = vp.take((layers, optimizer), keep, {"/0": -1}, batch_dims=1)
    np.testing.assert_array_equal(cut.kernel[...], by_layer(layers.kernel[...], keep, 2))
    assert vp.get(slots, "/opt_state/0/nu/kernel").shape == (2, 3, 2)


@pytest.mark.parametrize(
    ("indices", "axes", "message"),
    [
        (np.ones((2, 6), bool), MLP, r"/up/bias: expected the indices' leading axes \(2,\)"),
        (np.tri(3, 6, dtype=bool), MLP, "/up/bias: .*keep from 1 to 3"),
        ([[0], [0, 1], [2]], MLP, "/down/kernel.* unequal lengths"),
        ([[0], [6], [2]], MLP, "/up/bias: .*index 6 is out of range"),
        ([[0], [1], [2]], {"up/bias": 0}, "/up/bias: axis 0 is one of the batch_dims=1"),
        (np.eye(3, 6, dtype=int).tolist(), MLP, "For a mask, pass bools"),
        ([0, 1], MLP, "leave batch_dims out"),
    ],
)
def test_a_choice_that_does_not_fit(indices, axes, message):
    with pytest.raises(vp.VarpathError, match=message):
        vp.take(stacked(), indices, axes, batch_dims=1)


def test_indices_of_two_dimensions_suggest_batch_dims():
    mask = np.eye(3, 6, dtype=bool)
    for call in (
        lambda **more: vp.size(vp.take(stacked(), mask, MLP, **more)),
        lambda **more: vp.size(stacked(), where=vp.along(mask, MLP, **more)),
        lambda **more: jax.jit(
            lambda m: vp.mask(stacked(), vp.along(m, MLP, **more))["up"]["bias"].sum() * 9
        )(mask),
    ):
        with pytest.raises(vp.VarpathError, match="pass batch_dims=1"):
            call()
        assert call(batch_dims=1) == 27
