"""`weights`, beside each framework's own idea of a parameter."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import zoo
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

import varpath as vp


def paths(tree, where=None):
    return [path for path, _ in vp.flatten_with_paths(tree, where=where)]


def test_linens_statistics_caches_and_slots_are_no_weights():
    params = {"cache": {"kernel": jnp.ones(2)}, "rate": 0.5, "steps": jnp.arange(2)}
    stats = {"norm": {"var": jnp.ones(2)}}
    tree = {
        "params": params,
        "batch_stats": stats,
        "cache": stats,
        "adam": optax.adam(1).init(stats),
    }
    assert paths(tree, vp.weights) == ["/params/cache/kernel", "/params/rate"]
    assert paths(params, vp.weights) == ["/cache/kernel", "/rate"]
    assert paths({"cache": stats}, vp.weights) == []


@pytest.mark.parametrize(
    "form", [lambda model: model, nnx.state, lambda m: nnx.eval_shape(lambda: m)]
)
def test_nnxs_weights_are_its_params(form):
    model = zoo.Net()
    assert paths(form(model), vp.weights) == paths(nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    assert paths([form(model), optimizer], vp.weights) == paths([nnx.state(model, nnx.Param)])


class Layers(eqx.Module):
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    slope: eqx.nn.PReLU
    scale: "float | None" = 2.0

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(2, "batch", mode="ema")
        self.drop, self.slope = eqx.nn.Dropout(0.1), eqx.nn.PReLU()


@pytest.mark.parametrize("under", [lambda f, x: f(x), lambda f, x: jax.jit(f)(x), jax.eval_shape])
def test_equinoxs_settings_and_state_are_no_weights(under):
    seen = []
    tree = vp.select(eqx.nn.make_with_state(Layers)(), ~vp.Selector(str))
    under(lambda tree: seen.extend(paths(tree, vp.weights)), tree)
    assert seen == ["/0/norm/weight", "/0/norm/bias", "/0/slope/negative_slope"]


def test_weights_prints_and_pickles_by_name():
    assert repr(vp.weights & "head") == "(weights & 'head')"
    assert pickle.loads(pickle.dumps(vp.weights)) is vp.weights


@pytest.mark.parametrize(
    "key", ["batch_stats", "cache", "intermediates", "perturbations", "_overwrite_with_gradient"]
)
def test_linens_collections_are_state_wherever_they_lie_beside_params(key):
    variables = {"params": {key: {"kernel": jnp.ones(2)}}, key: {"norm": {"x": jnp.ones(2)}}}
    assert paths(variables, vp.weights) == [f"/params/{key}/kernel"]
    state = TrainState.create(apply_fn=None, params=variables, tx=optax.adam(0.1))
    assert paths(state, vp.weights) == [f"/params/params/{key}/kernel"]


def test_a_loss_scale_is_no_weight():
    assert vp.l2_norm({"w": jnp.full(4, 2.0), "scale": DynamicScale()}, vp.weights) == 4
