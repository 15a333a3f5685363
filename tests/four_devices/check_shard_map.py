"""Sets, cuts and activations under `shard_map`, on four simulated devices."""

import functools

import jax
import jax.numpy as jnp
import networks
import numpy as np
import programs
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from networks import ROWS, assert_close

import varpath as vp

MESH = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)


def sharded(f, in_specs, out_specs, **options):
    return jax.shard_map(f, mesh=MESH, in_specs=in_specs, out_specs=out_specs, **options)


def hidden(p, x):
    return jax.nn.relu(x @ p["up"] + p["bias"])


def by_batch(p, x):
    return jax.nn.standardize(hidden(p, x)) @ p["down"]


def by_width(p, x):
    h = hidden(p, x)
    mean = lax.psum(h.sum(-1, keepdims=True), "model") / (2 * h.shape[-1])
    return lax.psum((h - mean) @ p["down"], "model")


def gathering(p, x):
    h = lax.all_gather(hidden(p, x), "model", axis=1, tiled=True)
    return lax.pmean(h @ lax.all_gather(p["down"], "model", tiled=True), "model")


SPLIT = {"up": P(None, "model"), "bias": P("model"), "down": P("model")}
MODELS = {
    "batch": (by_batch, P(), 6),
    "width": (by_width, SPLIT, 3),
    "gathering": (gathering, SPLIT, 3),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_units_are_found_cut_and_watched(name, check_vma):
    local, specs, size = MODELS[name]
    fn = sharded(local, (specs, P("data")), P("data"), check_vma=check_vma)
    params, x = networks.members(), networks.inputs(4, 4)
    (units,) = networks.check_guarantee(fn, params, x).values()
    assert (units.size, units.outgoing.paths) == (size, ("/down",))

    smaller = vp.take(params, [2, 0], units)
    results = [
        jax.jit(jax.value_and_grad(lambda p, f=f: jnp.sin(f(p, x)).sum()))(smaller)
        for f in (vp.take_fn(fn, params, [2, 0], units, recount=True), fn)
    ]
    assert_close(*results)

    actual, h = vp.unit_activations(fn, params, units, x), hidden(params, x)
    if name == "batch":
        assert_close(actual, jax.nn.standardize(h).T)
    if name == "width":
        by_unit = (h - h.mean(-1, keepdims=True)).reshape(8, 3).T
        assert_close(np.sort(actual), np.sort(by_unit))


def test_shards_keep_their_places():
    def fn(p, x):
        scaled = sharded(
            lambda h: h * (1 + lax.axis_index("model")), P(None, "model"), P(None, "model")
        )
        return scaled(hidden(p, x)) @ p["down"]

    assert [u.size for u in networks.check_guarantee(fn, networks.members(), ROWS).values()] == [3]


@pytest.mark.parametrize("seed", range(8))
def test_generated_programs_with_shard_map(seed):
    fn, params, x = programs.generated(seed, functools.partial(programs.Sharded, MESH))
    networks.check_guarantee(fn, params, x)


def test_a_cut_keeps_its_sharding_constraints():
    sharding = NamedSharding(MESH, P("data", "model"))

    def fn(p, x):
        return lax.with_sharding_constraint(hidden(p, x), sharding)

    params = networks.members()
    (units,) = vp.find_units(networks.two_layers, params, ROWS).values()
    h = vp.take_fn(fn, params, range(4), units)(vp.take(params, range(4), units), ROWS)
    assert h.sharding.shard_shape(h.shape) == (1, 2)
