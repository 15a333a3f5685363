"""Checks on four simulated devices, which must be asked for before JAX starts."""

import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import varpath as vp

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

explicit = sys.argv[1] == "explicit"
mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit if explicit else AxisType.Auto,) * 2)
specs = {"a": P("x", "y"), "b": P("y", None), "c": P(None, ("x", "y")), "d": P()}
rng = np.random.default_rng(0)
host = {key: rng.normal(size=(8, 8)).astype("float32") for key in specs}
tree = {key: jax.device_put(host[key], NamedSharding(mesh, specs[key])) for key in specs}
vector = np.concatenate([leaf.ravel() for leaf in host.values()])
zeros = {key: np.zeros((8, 8), "float32") for key in specs}


def check(result, values=host):
    for key, leaf in result.items():
        assert leaf.sharding.is_equivalent_to(tree[key].sharding, 2), (key, leaf.sharding)
        np.testing.assert_array_equal(leaf, values[key])


def everything():
    for wrap in (lambda f: f, jax.jit):
        check(wrap(lambda t: vp.tree_map(lambda x: x * 1, t, where="a|c"))(tree))
        norms = wrap(lambda t: vp.group_norms(t, 1))(tree)
        np.testing.assert_allclose(norms["/c"], np.linalg.norm(host["c"]), rtol=1e-6)
        rows = wrap(lambda t: vp.l2_norm(t, where="a|c|d", batch_dims=1))(tree)
        wide = np.hstack([host[key] for key in "acd"])
        np.testing.assert_allclose(rows, np.linalg.norm(wide, axis=1), rtol=1e-6)
        check(wrap(lambda t, fresh: vp.reset(t, "a|b", fresh))(tree, tree))
        view = vp.FlatView(tree)
        np.testing.assert_array_equal(wrap(view.flatten)(tree), vector)
        check(wrap(view.unflatten)(vector))
        check(wrap(view.unflatten)(view.flatten(tree)))
        check(wrap(view.unflatten)(jax.device_put(vector, NamedSharding(mesh, P("x")))))
        check(wrap(lambda v, restructure: restructure(v))(*vp.destructure(tree, "a|c")))
        batch = wrap(view.unflatten)(np.stack([vector] * 3))
        assert batch["a"].sharding.shard_shape((3, 8, 8)) == (3, 4, 4)
        np.testing.assert_array_equal(wrap(view.flatten)(batch), [vector] * 3)

    program = jax.jit(vp.l2_norm).lower(tree).compile().as_text()
    assert "all-reduce" in program
    assert not re.search("all-gather|all-to-all|collective-permute", program)

    check(vp.reset(tree, None, zeros), zeros)
    check(vp.reinit(tree, None, jax.nn.initializers.zeros, jax.random.key(0)), zeros)
    check(vp.from_json(vp.to_json(tree), vp.reset(tree, None, zeros)))
    described = {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for k, x in tree.items()
    }
    check(vp.transfer(described, host))
    check(vp.FlatView(described).unflatten(vector))
    check(pickle.loads(pickle.dumps(view)).unflatten(vector, tree))
    assert not vp.diff(tree, host)
    check(vp.take(tree, [0, 2, 4, 6], {None: 1}), {k: x[:, ::2] for k, x in host.items()})
    with pytest.raises(vp.MismatchError, match="/c: .*do not divide evenly"):
        vp.take(tree, [0, 1], {None: 1})

    many = [tree["a"]] * 40  # Enough for the shared kernels.
    many_vector, restructure = vp.destructure(many)
    check({"a": restructure(many_vector)[-1]})


everything()
if explicit:
    with pytest.raises(vp.VarpathError, match="jax.set_mesh"):
        vp.transfer(jax.eval_shape(lambda t: t, tree), host)
with jax.set_mesh(mesh):
    everything()
    slope = jax.grad(lambda t: vp.l2_norm(t, squared=True) / 2)(tree)
    check(slope)
    if explicit:  # Here a trace sees shardings, so they survive even when only it sees the tree.
        check(vp.transfer(jax.eval_shape(lambda t: t, tree), host))
        check(jax.jit(lambda t: vp.reset(t, None, zeros))(tree), zeros)
        check(jax.jit(lambda t: vp.FlatView(t).unflatten(vector))(tree))

elsewhere = jax.device_put({"w": jnp.ones(2**16)}, jax.devices()[3])
moved, restructure = vp.destructure(elsewhere)
for leaf in (
    moved,
    restructure(np.ones(2**16))["w"],
    vp.reset(elsewhere, "w", {"w": jnp.ones(2**16)})["w"],
):
    assert leaf.devices() == {jax.devices()[3]}
assert jax.jit(restructure)(moved)["w"].devices() == {jax.devices()[3]}
print("ok")
