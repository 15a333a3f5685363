"""The flat view's fast paths give what the plain ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp
from varpath._vector import flatten as join
from varpath._vector import unflatten as split

MANY = [zoo.normal(i, *[(2, 3), (3,), (), (0,)][i % 4]) for i in range(40)]
MIXED = [*MANY, jnp.ones(2, jnp.bfloat16), jnp.full(2, 0.5), jnp.array([1j])]


def outcome(call):
    try:
        result = call()
    except vp.VarpathError as error:
        return str(error), None
    return result, [(x.sharding, x.committed) for x in jax.tree.leaves(result)]


def both_ways(monkeypatch, module, threshold, fast_path, call):
    """Return how often the fast path gave a result, after checking it against the plain one."""
    original, results = getattr(module, fast_path), []
    monkeypatch.setattr(module, threshold, 10**9)
    plain = outcome(call)
    monkeypatch.setattr(module, threshold, 0)
    monkeypatch.setattr(module, fast_path, lambda *a: results.append(original(*a)) or results[-1])
    fast = outcome(call)
    zoo.assert_same(fast[0], plain[0])
    assert fast[1] == plain[1]
    return sum(result is not None for result in results)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the host path is for CPU arrays")
@pytest.mark.parametrize(
    ("tree", "uses"),
    [
        (MANY, 1),
        (jax.device_put(MANY, jax.devices()[0]), 1),
        ([*MANY[:-1], jax.device_put(MANY[-1], jax.devices()[0])], 1),
        (jax.device_get(MANY), 0),
        ([x[None] for x in MANY], 0),
        ([x.T for x in MANY], 0),
        ([x.astype(int) for x in MANY], 0),
    ],
)
def test_joining_on_the_host(monkeypatch, tree, uses):
    call = lambda: vp.FlatView(MANY).flatten(tree)  # noqa: E731
    assert both_ways(monkeypatch, join, "HOST_JOIN_FROM", "_join_on_host", call) == uses


def test_joining_closed_over_leaves_inside_a_trace(monkeypatch):
    monkeypatch.setattr(join, "HOST_JOIN_FROM", 0)
    view = vp.FlatView(MANY)
    for traced in (jax.jit(lambda: view.flatten(MANY))(), jax.jit(view.flatten)(MANY)):
        zoo.assert_same(traced, view.flatten(MANY))


@pytest.mark.parametrize("cast", [True, False])
@pytest.mark.parametrize("tree", [MANY, MIXED], ids=["float32", "mixed"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_splitting_with_shared_kernels(monkeypatch, tree, batch, cast):
    monkeypatch.setattr(split, "TABLE_SIDE", 4)  # Two whole runs, and part of a third.
    view = vp.FlatView(tree, ties=[("/0", "/4")])
    call = lambda: view.unflatten(zoo.normal(0, *batch, view.size), cast=cast)  # noqa: E731
    assert both_ways(monkeypatch, split, "SHARED_SPLIT_FROM", "_chunks", call) == 1


def test_offsets_made_inside_a_trace_do_not_leak():
    vector, restructure = vp.destructure({"leak": MANY})
    zoo.assert_same(jax.jit(lambda: restructure(vector))(), restructure(vector))


def test_offsets_past_int32_are_static():
    layout = vp.FlatView([jax.ShapeDtypeStruct((2**26,), "float32")] * 40)._packing
    assert split._chunks(layout, 0, 32) is None


@pytest.mark.parametrize("threshold", [0, 10**9])
def test_no_result_shares_memory_with_the_callers_arrays(monkeypatch, threshold):
    monkeypatch.setattr(join, "HOST_JOIN_FROM", threshold)
    raw = np.zeros(2**16 + 16, "float32")
    start = -raw.ctypes.data % 64 // 4  # JAX adopts aligned memory without copying it.
    mine = raw[start : start + 2**16]
    view = vp.FlatView(mine)
    results = [view.flatten(mine), view.unflatten(mine), vp.l2_norm(mine)]
    mine[:] = 1
    assert [float(result.max()) for result in results] == [0, 0, 0]
    leaf = jnp.ones(2**16)
    vector = view.flatten(leaf)
    jax.jit(lambda x: x + 1, donate_argnums=0)(vector).block_until_ready()
    assert float(leaf.max()) == 1


def test_joining_in_runs(monkeypatch):
    monkeypatch.setattr(join, "JOIN_CHUNK", 16)
    view, batch = vp.FlatView(MANY), [jnp.stack([x, -x]) for x in MANY]

    def results(threshold):
        monkeypatch.setattr(join, "CHUNKED_JOIN_FROM", threshold)
        jax.clear_caches()
        assert ("barrier" in str(jax.make_jaxpr(view.flatten)(MANY))) == (threshold == 0)
        slope = jax.grad(lambda tree: (view.flatten(tree) ** 3).sum())(MANY)
        return view.flatten(MANY), view.flatten(batch), jax.vmap(view.flatten)(batch), slope

    zoo.assert_same(results(0), results(10**9))
