"""The traps of caching on a treedef."""

import collections
import concurrent.futures
import gc
import time
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import zoo
from flax import nnx

import varpath as vp
from varpath._core.tree import cache, index


def test_a_structure_is_indexed_once():
    assert index.index_tree(zoo.params(0)).index is index.index_tree(zoo.params(1)).index


def test_structures_with_one_hash_keep_their_own_paths():
    assert hash(jax.tree.structure({"a": 0})) == hash(jax.tree.structure({"b": 0}))
    for key in "abab":
        assert vp.path_tree({key: 0}) == {key: f"/{key}"}


def test_ten_thousand_structures_leave_the_cache_bounded():
    for i in range(10_000):
        tree = {f"k{i}": [0] * (i % 20), "z": (None,) * (i % 15)}
        assert len(vp.flatten_with_paths(tree)) == i % 20
        assert len(index._CACHE) <= cache.MAX_STRUCTURES


def test_many_patterns_leave_an_index_bounded():
    for i in range(2 * index.MAX_CACHED):
        assert vp.size({"a": 1}, where=f"a|{i}") == 1
    assert len(index.index_tree({"a": 1}).index._cached) <= index.MAX_CACHED


def test_arrays_in_static_data_break_no_look_up():
    for meta in (np.ones(3), np.zeros(3), "plain", np.ones(3)):
        result = vp.tree_map(abs, zoo.Keyless(-1, meta=meta))
        assert result.children == (1,)
        assert result.meta is meta
    for _ in range(2):
        assert vp.size({"p": nnx.Param(1.0, table=np.ones(3))}) == 1


def test_results_keep_their_own_keys_and_metadata():
    for key in (1, True, 1.0):
        for result in (vp.tree_map(abs, {key: -1}), vp.to_dict({key: -1})):
            assert [type(k) for k in result] == [type(key)]
    for names in ((1,), (True,)):
        box = vp.tree_map(abs, nn.Partitioned(jnp.ones(1), names))
        assert type(box.names[0]) is type(names[0])


def test_no_cache_and_no_view_holds_a_leaf():
    tree = {"only_here": {"w": jnp.ones(3), "n": np.ones(2, "float32")}}
    references = [weakref.ref(leaf) for leaf in jax.tree.leaves(tree)]
    vp.l2_norm(tree, where="w")
    vp.to_json(tree)
    restructure = vp.destructure(tree)[1]
    del tree
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert restructure.view.size == 5


def test_threads_share_the_cache(monkeypatch):
    class SlowBuckets(collections.OrderedDict):
        def values(self):
            for bucket in super().values():
                time.sleep(0)  # Another thread runs now, in the middle of an update.
                yield bucket

    monkeypatch.setattr(index._CACHE, "_buckets", SlowBuckets())

    def work(worker):
        for i in range(40):
            key = f"{worker}_{i % 30}"
            tree = {key: [1] * (i % 25 + 1), "other": 0}
            assert vp.flatten_with_paths(tree, where=key)[0] == (f"/{key}/0", 1)
        return True

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_new_optimizer_object_compiles_nothing_new():
    def use():
        state = zoo.train_state(tx=optax.adam(0.1), steps=0)
        with zoo.compilations() as compiled:
            vp.l2_norm(state)
            vector, restructure = vp.destructure(state)
            restructure(vector)
        return len(compiled)

    jax.clear_caches()
    assert use() > 0
    assert use() == 0


def test_the_cache_and_known_leaves_change_no_index(tree):
    fast, plain = index.index_tree(tree).index, index.Indexer().run(tree)
    assert (fast.paths, fast.nodes) == (plain.paths, plain.nodes)


def test_real_trees_are_still_cached(tree):
    assert index.index_tree(tree).index is index.index_tree(tree).index


def test_an_array_in_the_registry_of_node_types_does_not_stop_the_cache():
    table, unrelated = np.ones(3), type("Unrelated", (), {})
    jax.tree_util.register_pytree_node(unrelated, lambda _: ([table], None), lambda *_: unrelated())
    tree = {"never_seen_before": 1}
    assert index.index_tree(tree).index is index.index_tree(tree).index
