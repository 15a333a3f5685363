"""No call keeps an array alive, or depends on one staying so."""

import gc
import tracemalloc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax.training.train_state import TrainState

import varpath as vp


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "use",
    [
        vp.to_dict,
        vp.flatten_with_paths,
        vp.to_json,
        vp.summarize,
        lambda tree: vp.from_json(vp.to_json(tree), tree),
        lambda tree: vp.diff(tree, tree),
        lambda tree: vp.mask((tree, optax.EmptyState()), vp.with_slots("w")),
        lambda tree: vp.transfer(tree, tree),
        lambda tree: vp.Conversion([("{a}", "/{a}/w")]).export(tree),
    ],
)
def test_a_tree_is_freed_at_once(use, no_collector, request):
    tree = {f"only_in_test_{id(request)}": {"w": jnp.ones(3)}}
    reference = weakref.ref(jax.tree.leaves(tree)[0])
    use(tree)
    del tree
    assert reference() is None


@pytest.mark.parametrize("arrays", [np, jnp])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.tree_util.Partial(f)])
def test_an_array_that_static_data_captured_is_freed(arrays, wrap):
    def use():
        table = arrays.ones(3)
        state = TrainState.create(apply_fn=wrap(lambda: table), params=[1.0], tx=optax.sgd(1))
        assert vp.size(state) == vp.size(state) == 2
        return weakref.ref(table)

    reference = use()
    gc.collect()
    assert reference() is None


def test_a_view_works_after_every_live_array_was_deleted():
    code = """
import jax, numpy as np, varpath as vp
for _ in range(2):
    tree = [jax.numpy.ones(2) for _ in range(40)]
    print(vp.FlatView(tree).unflatten(np.arange(80.0))[-1], vp.l2_norm(tree[:2]))
    for array in jax.live_arrays():
        array.delete()
"""
    assert zoo.python("-c", code) == "[78. 79.] 2.0\n" * 2


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_diff_needs_little_memory_beside_its_arrays(dtype):
    a, b = np.zeros(4_000_000, dtype), np.ones(4_000_000, dtype)
    tracemalloc.start()
    assert "4,000,000 of 4,000,000" in str(vp.diff(a, b))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes


class WithArray(nn.Module):
    table: object
    notes: object = None

    def __call__(self, x):
        return x


def test_the_array_in_the_module_of_an_apply_fn_is_freed():
    table = jnp.arange(3.0)
    alive = weakref.ref(table)
    vp.size(zoo.Keyless(1.0, meta=WithArray(table).apply))
    del table
    gc.collect()
    assert alive() is None


def test_a_large_object_that_holds_an_array_is_searched_once(monkeypatch):
    notes = {i: [i] for i in range(1000)}
    tree = zoo.Keyless(1.0, meta=WithArray([[[[jnp.ones(1)]]]], notes).apply)
    vp.size(tree)
    opened = []
    get_referents = gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda x: opened.append(x) or get_referents(x))
    assert vp.size(tree) == 1
    assert len(opened) < 10


SAME = vp.Conversion([("{x}", "/{x}")])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda tree, fresh: vp.reset(tree, "head", fresh),
        lambda tree, fresh: vp.reset(tree, vp.along([0], {"head": -1}), fresh),
        lambda tree, fresh: vp.transfer(tree, fresh, where="head"),
        lambda tree, fresh: vp.transfer(tree, fresh, resize="head"),
    ],
)
def test_donating_a_result_spares_the_source(replace, wrap):
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    tree, fresh = zoo.params(0), zoo.params(1)
    for _ in range(2):
        tree = step(wrap(replace)(tree, fresh))
    zoo.assert_same(fresh, zoo.params(1))
    assert tree["head"]["bias"][0] == fresh["head"]["bias"][0] + 1


def test_donating_a_load_spares_the_source_and_one_source_may_fill_two_leaves():
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    zeros = jnp.zeros(64)
    source, template = {"a": zeros, "b": zeros}, {"a": jnp.ones(64), "b": jnp.ones(64)}
    for fill in (SAME.load, vp.transfer, lambda tree, fresh: vp.reset(tree, None, fresh)):
        assert step(fill(template, source))["b"][0] == 1
    assert not zeros.any()
