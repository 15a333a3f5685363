"""Checks on four simulated devices. `test_sharding.py` runs them in a process of their own."""

import contextlib
import gc
import pickle
import re
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import large
import numpy as np
import pytest
import zoo
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import varpath as vp

specs = {"a": P("x", "y"), "b": P("y", None), "c": P(None, ("x", "y")), "d": P()}
rng = np.random.default_rng(0)
host = {key: rng.normal(size=(8, 8)).astype("float32") for key in specs}
vector = np.concatenate([leaf.ravel() for leaf in host.values()])
zeros = {key: np.zeros((8, 8), "float32") for key in specs}


@pytest.fixture(params=[False, True], ids=["automatic", "explicit"])
def explicit(request):
    return request.param


@pytest.fixture
def mesh(explicit):
    return jax.make_mesh(
        (2, 2), ("x", "y"), (AxisType.Explicit if explicit else AxisType.Auto,) * 2
    )


@pytest.fixture
def tree(mesh):
    return {key: jax.device_put(host[key], NamedSharding(mesh, specs[key])) for key in specs}


@pytest.fixture
def check(tree):
    def check(result, values=host):
        for key, leaf in result.items():
            assert leaf.sharding.is_equivalent_to(tree[key].sharding, 2), (key, leaf.sharding)
            np.testing.assert_array_equal(leaf, values[key])

    return check


@pytest.fixture(params=[False, True], ids=["no_context", "set_mesh"])
def _context(request, mesh):
    with jax.set_mesh(mesh) if request.param else contextlib.nullcontext():
        yield


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


@pytest.mark.usefixtures("_context")
def test_parts_of_leaves(tree, check, mesh, explicit):
    flags = np.arange(8) % 3 == 0
    cleared = {key: np.where(flags, 0, x) for key, x in host.items()}

    def use(tree, flags):
        where = vp.along(flags, {None: 1})
        groups = {"all": None, "some": where}
        stats = vp.group_stats(tree, groups, ["norm", "std", "max", "zeros"])
        cosines = vp.group_cosines(tree, tree, groups)
        return vp.tree_map(jnp.zeros_like, tree, where=where), stats, cosines

    on_mesh = jax.device_put(flags, NamedSharding(mesh, P("x")))
    for wrap, given in ((lambda f: f, flags), (jax.jit, flags), (jax.jit, on_mesh)):
        result, stats, cosines = wrap(use)(tree, given)
        if explicit or wrap is not jax.jit:  # Otherwise XLA chooses, as for any `jnp.where`.
            check(result, cleared)
        assert not vp.diff(result, cleared)
        some = np.stack([x[:, flags] for x in host.values()])
        np.testing.assert_allclose(stats["some"]["std"], some.std(), rtol=1e-5)
        np.testing.assert_allclose(cosines["all"], 1, rtol=1e-6)
    program = jax.jit(use).lower(tree, flags).compile().as_text()
    gathered = re.findall(r"= (\S+) (?:all-gather|all-to-all)\(", program)
    assert all(shape.startswith("pred") for shape in gathered)  # Masks, and never a leaf.


@pytest.mark.usefixtures("_context")
def test_units_are_scored_reset_and_resized(tree, check):
    flags = np.arange(8) % 3 == 0
    cleared = {key: np.where(flags, 0, x) for key, x in host.items()}
    heads = {None: vp.Axis(1, inner=2)}
    kept = vp.group_stats(tree, 0, ["norm", "std"], keep=heads)[""]
    by_head = vector.reshape(-1, 4, 2).swapaxes(0, 1).reshape(4, -1)
    np.testing.assert_allclose(kept["std"], by_head.std(1), rtol=1e-5)
    np.testing.assert_allclose(vp.l2_norm(tree, keep=heads), kept["norm"], rtol=1e-6)
    check(vp.reset(tree, vp.along(flags, {None: 1}), zeros), cleared)
    zero = jax.nn.initializers.zeros
    check(vp.reinit(tree, vp.along(flags, {None: 1}), zero, jax.random.key(0)), cleared)
    small = vp.take(tree, [0, 1], heads)
    grown = {key: np.hstack([x[:, :4], np.zeros((8, 4))]) for key, x in host.items()}
    check(vp.transfer(vp.reset(tree, None, zeros), small, resize=".*"), grown)
    assert "nonfinite" in vp.summarize(tree, stats=True)


@pytest.mark.usefixtures("_context")
def test_assign_checks_shardings(tree, mesh):
    rules = [("a", NamedSharding(mesh, specs["a"])), (".*", NamedSharding(mesh, P()))]
    assert jax.device_put(host, vp.assign(host, rules))["a"].sharding == tree["a"].sharding
    with pytest.raises(vp.MismatchError, match="/v: .*names 2 axes"):
        vp.assign({"v": np.ones(8)}, {".*": rules[0][1]})
    with pytest.raises(vp.MismatchError, match="/v: .*does not divide axis 1"):
        vp.assign({"v": np.ones((8, 3))}, {".*": rules[0][1]})
    with jax.set_mesh(mesh), pytest.raises(vp.MismatchError, match="among 4 shards"):
        vp.assign({"v": np.ones((8, 6))}, {".*": specs["c"]})


@pytest.mark.usefixtures("_context")
def test_conversion(tree, check):
    rows = vp.Conversion([("{key}.{row}", "/{key}", "(a b) -> b row a")])
    by_row = vp.Conversion([("{key}.{column}", "/{key}", "i -> i column")])
    tensors = by_row.export(tree)
    np.testing.assert_array_equal(tensors["c.5"], host["c"][:, 5])
    check(by_row.load(tree, tensors))
    uneven = jax.ShapeDtypeStruct((3, 1, 2), "float32", sharding=tree["b"].sharding)
    for load in (
        lambda: rows.load({"u": uneven}, {"u.0": np.ones(6, "float32")}),
        lambda: vp.transfer({"u": uneven}, {"u": np.ones((3, 1, 2), "float32")}),
    ):
        with pytest.raises(vp.MismatchError, match="/u: .*does not divide"):
            load()
    template = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree
    )
    top = {"a": host["a"][:3]}
    options = {"where": "a", "resize": "a", "init": lambda: jax.tree.map(jnp.asarray, host)}
    check(vp.Conversion([("a", "/a")]).load(template, top, **options))
    check(vp.transfer(template, top, **options))


@pytest.mark.usefixtures("_context")
def test_stack_and_unstack(tree, check):
    stacked = vp.stack({"l0": tree, "l1": tree}, r"l(\d)", "l")
    assert stacked["l"]["a"].sharding.shard_shape((2, 8, 8)) == (2, 4, 4)
    check(vp.unstack(stacked, "l", "l{}")["l1"])
    np.testing.assert_array_equal(vp.unstack(tree, "a", "a{}")["a5"], host["a"][5])


@pytest.mark.usefixtures("_context")
def test_maps_norms_and_resets(tree, check, wrap):
    check(wrap(lambda t: vp.tree_map(lambda x: x * 1, t, where="a|c"))(tree))
    norms = wrap(lambda t: vp.group_norms(t, 1))(tree)
    np.testing.assert_allclose(norms["/c"], np.linalg.norm(host["c"]), rtol=1e-6)
    rows = wrap(lambda t: vp.l2_norm(t, where="a|c|d", batch_dims=1))(tree)
    wide = np.hstack([host[key] for key in "acd"])
    np.testing.assert_allclose(rows, np.linalg.norm(wide, axis=1), rtol=1e-6)
    check(wrap(lambda t, fresh: vp.reset(t, "a|b", fresh))(tree, tree))


@pytest.mark.usefixtures("_context")
def test_the_flat_view(tree, check, mesh, wrap):
    view = vp.FlatView(tree)
    np.testing.assert_array_equal(wrap(view.flatten)(tree), vector)
    check(wrap(view.unflatten)(vector))
    check(wrap(view.unflatten)(view.flatten(tree)))
    check(wrap(view.unflatten)(jax.device_put(vector, NamedSharding(mesh, P("x")))))
    check(wrap(lambda v, restructure: restructure(v))(*vp.destructure(tree, "a|c")))
    batch = wrap(view.unflatten)(np.stack([vector] * 3))
    assert batch["a"].sharding.shard_shape((3, 8, 8)) == (3, 4, 4)
    np.testing.assert_array_equal(wrap(view.flatten)(batch), [vector] * 3)


@pytest.mark.usefixtures("_context")
def test_vmap_and_derivatives(tree, wrap):
    view = vp.FlatView(tree)
    for mapped in (
        wrap(jax.vmap(view.unflatten))(np.stack([vector] * 4)),
        wrap(jax.vmap(lambda x: vp.reset(tree, "a", {"a": x})))(np.stack([host["a"]] * 4)),
    ):
        assert mapped["a"].sharding.shard_shape((4, 8, 8)) == (4, 4, 4)
    slopes = wrap(jax.jacfwd(vp.FlatView(tree, "a").unflatten))(host["a"].ravel())
    assert slopes["a"].sharding.shard_shape((8, 8, 64)) == (4, 4, 64)


@pytest.mark.usefixtures("_context")
def test_a_norm_gathers_no_leaf(tree):
    program = jax.jit(vp.l2_norm).lower(tree).compile().as_text()
    assert "all-reduce" in program
    assert not re.search("all-gather|all-to-all|collective-permute", program)


@pytest.mark.usefixtures("_context")
def test_templates_give_their_shardings(tree, check):
    view = vp.FlatView(tree)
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


@pytest.mark.usefixtures("_context")
def test_take(tree, check):
    check(vp.take(tree, [0, 2, 4, 6], {None: 1}), {k: x[:, ::2] for k, x in host.items()})
    with pytest.raises(vp.MismatchError, match="/c: .*do not divide evenly"):
        vp.take(tree, [0, 1], {None: 1})


@pytest.mark.usefixtures("_context")
def test_kernels_that_are_shared(tree, check):
    many = [tree["a"]] * 40  # Enough for the shared kernels.
    many_vector, restructure = vp.destructure(many)
    check({"a": restructure(many_vector)[-1]})


def test_large_leaves(tree):
    for value in large.VALUES:
        large.check_measures((400, 512), value, lambda x: jax.device_put(x, tree["a"].sharding))


@pytest.mark.usefixtures("_context")
def test_moves_keep_every_bit(tree, explicit):
    signed = jax.device_put(-np.zeros((8, 8), "float32"), tree["a"].sharding)
    for wrap in (lambda f: f, jax.jit) if explicit else (lambda f: f,):
        assert np.signbit(wrap(lambda x: vp.take(x, [7, 0, 3, 4], {...: (0, 1)}))(signed)).all()
        assert np.signbit(wrap(lambda x: vp.unstack({"w": x}, "w", "w{}"))(signed)["w5"]).all()
    assert vp.take(signed, [], {...: 0}).shape == (0, 8)


def test_nnx_templates(check, mesh, explicit):
    if explicit:
        pytest.skip("The oldest Flax cannot build this model on an explicit mesh.")
    with jax.set_mesh(mesh):

        def build():
            init = nnx.with_partitioning(nnx.initializers.ones, ("x", "y"))
            return nnx.Linear(8, 8, kernel_init=init, use_bias=False, rngs=nnx.Rngs(0))

        template, source = nnx.eval_shape(build), {"kernel": host["a"]}
        for model in (
            vp.transfer(template, source),
            vp.reset(template, "kernel", source),
            vp.Conversion([("kernel", "/kernel")]).load(template, source),
            vp.from_json(vp.to_json(source), template),
            vp.reinit(template, "kernel", lambda *_: host["a"], jax.random.key(0)),
        ):
            assert model.kernel[...].sharding.is_equivalent_to(build().kernel[...].sharding, 2)
            check({"a": model.kernel[...]})


@pytest.mark.usefixtures("_context")
def test_each_layer_its_own_units(tree, check):
    keep = np.random.default_rng(0).permuted(np.tile(np.arange(8), (8, 1)), axis=1)[:, :4]
    flags = (keep[:, :, None] == np.arange(8)).any(1)
    axes = {None: 1}
    taken = {key: np.take_along_axis(x, keep, 1) for key, x in host.items()}
    with zoo.compilations() as compiled:
        result = vp.take(tree, keep, axes, batch_dims=1)
    assert len(compiled) <= 1
    check(result, taken)
    assert not vp.diff(jax.jit(lambda t: vp.take(t, keep, axes, batch_dims=1))(tree), taken)

    stacked = np.stack(list(host.values()), -1)
    np.testing.assert_array_equal(vp.unit_matrix(tree, axes, batch_dims=1), stacked)
    stats = vp.group_stats(tree, 0, "std", batch_dims=1, where="a|c|d")[""]
    np.testing.assert_allclose(stats["std"], stacked[..., [0, 2, 3]].std((1, 2)), rtol=1e-5)

    def clear(tree, flags):
        return vp.tree_map(jnp.zeros_like, tree, where=vp.along(flags, axes, batch_dims=1))

    cleared = {key: np.where(flags, 0, x) for key, x in host.items()}
    check(clear(tree, flags), cleared)
    assert not vp.diff(jax.jit(clear)(tree, jax.device_put(flags, tree["a"].sharding)), cleared)


def test_no_host_copy_stays(tree):
    model = {"w": jax.device_put(np.ones((1024, 1024), "float32"), tree["a"].sharding)}
    tracemalloc.start()
    assert vp.Conversion([("w", "/w")]).export(model)["w"].all()
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < model["w"].nbytes / 4 < peak


def test_the_gradient_of_a_norm(tree, check, mesh):
    with jax.set_mesh(mesh):
        check(jax.grad(lambda t: vp.l2_norm(t, squared=True) / 2)(tree))


def test_a_trace_sees_explicit_shardings(tree, check, mesh, explicit):
    if not explicit:
        pytest.skip("A trace does not see automatic shardings.")
    with pytest.raises(vp.VarpathError, match="jax.set_mesh"):
        vp.transfer(jax.eval_shape(lambda t: t, tree), host)
    with jax.set_mesh(mesh):
        check(vp.transfer(jax.eval_shape(lambda t: t, tree), host))
        check(jax.jit(lambda t: vp.reset(t, None, zeros))(tree), zeros)
        check(jax.jit(lambda t: vp.FlatView(t).unflatten(vector))(tree))


def test_leaves_stay_on_their_own_device():
    elsewhere = jax.device_put({"w": jnp.ones(2**16)}, jax.devices()[3])
    moved, restructure = vp.destructure(elsewhere)
    for leaf in (
        moved,
        restructure(np.ones(2**16))["w"],
        vp.reset(elsewhere, "w", {"w": jnp.ones(2**16)})["w"],
    ):
        assert leaf.devices() == {jax.devices()[3]}
    assert jax.jit(restructure)(moved)["w"].devices() == {jax.devices()[3]}


def test_reinit_holds_one_whole_leaf_at_a_time(tree):
    drawn, alive = [], []

    def initializer(key, shape, dtype):
        alive.append(sum(reference() is not None for reference in drawn))
        value = jax.random.normal(key, shape, dtype)
        drawn.append(weakref.ref(value))
        return value

    vp.reinit([tree["a"]] * 16, None, initializer, jax.random.key(0))
    assert alive == [0] * 16


def test_take_gathers_one_large_leaf_at_a_time(tree, monkeypatch):
    from varpath._units import cuts  # No public call shows a program's memory.

    leaf = jax.device_put(np.ones((256, 256), "float32"), tree["a"].sharding)
    cut_all, needed = cuts._cut_all, []

    def measured(*args):
        needed.append(cut_all.lower(*args).compile().memory_analysis().temp_size_in_bytes)
        return cut_all(*args)

    monkeypatch.setattr(cuts, "_cut_all", measured)
    assert vp.take([leaf] * 16, range(128), {...: 0})[15].shape == (128, 256)
    assert max(needed) <= 2 * leaf.nbytes


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_take_leaves_each_array_where_it_is(mesh, tree, monkeypatch, is_accelerator):
    if is_accelerator:
        monkeypatch.setattr("varpath._units.cuts.is_on_host", lambda leaf: False)
    leaves = {device.id: jax.device_put(host["a"], device) for device in jax.devices()[::3]}
    leaves |= {7: jnp.asarray(host["a"]), 8: tree["a"]}
    for context in (lambda: jax.set_mesh(mesh), lambda: jax.transfer_guard("disallow")):
        with context():
            result = vp.take(leaves, [7, 0], {...: 0})
        for key, leaf in result.items():
            np.testing.assert_array_equal(leaf, host["a"][[7, 0]])
            if key != 7:
                assert leaf.devices() == leaves[key].devices()
    assert not result[7].committed
