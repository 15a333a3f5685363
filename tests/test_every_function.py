"""Two tables that every public function must join: JAX's modes, and part of a leaf as `where`."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from every_function import (
    CALLS,
    COMPUTING,
    KEY,
    MOVING,
    ON_HOST,
    ROWS,
    SAME,
    SGD,
    STRUCTURAL,
    functions,
    logged,
    summed,
)
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import varpath as vp

READING_VALUES = MOVING | COMPUTING | ON_HOST
MAKING_ARRAYS = {name: CALLS[name] for name in CALLS if "find_units" in name or "layer" in name}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(seed=0):
    return {"b": zoo.normal(seed, 4), "w": zoo.normal(seed + 1, 4, 2)}


def assert_agree(actual, expected):
    vp.assert_close([actual], [expected], check_dtype=False, equal_nan=True)


def test_every_function_is_in_the_table_of_modes():
    assert sorted(" ".join(CALLS).split()) == sorted(dict(functions()))


@pytest.mark.parametrize("name", READING_VALUES | MAKING_ARRAYS)
@pytest.mark.parametrize(
    "mode",
    [
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        jax.checking_leaks,
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["disable_jit", "debug_nans", "checking_leaks", "no_rank_promotion"],
)
def test_a_mode_changes_no_result(name, mode):
    tree = plain() | {"rate": 0.5, "weak": jnp.asarray(2.0)}
    with mode():
        result = CALLS[name](tree)
    assert_agree(result, CALLS[name](tree))


@pytest.mark.parametrize("name", MOVING | ON_HOST)
def test_debug_nans_does_not_blame_what_only_moves_a_nan(name):
    tree = plain() | {"w": jnp.full((4, 2), jnp.nan), "scalar": jnp.asarray(jnp.nan)}
    with jax.debug_nans(True):
        result = CALLS[name](tree)
    assert_agree(result, CALLS[name](tree))


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"join_path split_path"}))
@pytest.mark.parametrize("is_set", [True, False], ids=["set_mesh", "no_context"])
def test_vmap_on_an_explicit_mesh(name, is_set):
    mesh = jax.make_mesh((1,), ("d",), (AxisType.Explicit,))
    shardings = {"b": NamedSharding(mesh, P()), "w": NamedSharding(mesh, P(None, "d"))}
    batch = jax.device_put(jax.tree.map(lambda *x: jnp.stack(x), plain(0), plain(5)), shardings)
    call, expected = CALLS[name], CALLS[name](plain(5))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        assert_agree(call(jax.tree.map(lambda x: x[1], batch)), expected)
        if name in ON_HOST:
            with pytest.raises(vp.VarpathError, match="is traced"):
                jax.vmap(call)(batch)
        elif name in STRUCTURAL:
            jax.vmap(lambda tree: assert_agree(call(tree), expected))(batch)
        else:
            result = jax.device_get(jax.vmap(call)(batch))
            assert_agree(jax.tree.map(lambda x: x[1], result), expected)


@pytest.mark.parametrize("name", READING_VALUES)
def test_leaves_in_mixed_memories(name):
    tree = plain()
    pinned = jax.device_put(tree["w"], tree["w"].sharding.with_memory_kind("pinned_host"))
    assert_agree(jax.device_get(CALLS[name](tree | {"w": pinned})), CALLS[name](tree))


W = np.float32([[1, 2], [3, 4], [np.nan, 6]])
TREE, ZEROS, CLEARED = (
    {"w": W},
    {"w": np.zeros_like(W)},
    {"w": np.float32([[1, 2], [0, 0], [np.nan, 6]])},
)

# With the second row selected: a call, and its result.
HONOURED = {
    "FlatView.indices": (lambda w: vp.FlatView(TREE).indices(w), np.array([2, 3])),
    "assert_close": (
        lambda w: vp.assert_close({"w": W + np.float32([[1], [0], [1]])}, TREE, where=w),
        None,
    ),
    "diff": (lambda w: [bool(vp.diff(TREE, CLEARED, where=x)) for x in (w, ~w)], [True, False]),
    "group_cosines": (lambda w: vp.group_cosines(TREE, TREE, {"g": w}), {"g": 1.0}),
    "group_norms": (lambda w: vp.group_norms(TREE, {"g": w}), {"g": 5.0}),
    "group_stats": (lambda w: vp.group_stats(TREE, {"g": w}, "mean"), {"g": {"mean": 3.5}}),
    "l2_norm": (lambda w: vp.l2_norm(TREE, where=w), 5.0),
    "mask": (lambda w: vp.mask(TREE, w), {"w": np.array([[False], [True], [False]])}),
    "reinit": (lambda w: vp.reinit(TREE, w, nnx.initializers.zeros, KEY), CLEARED),
    "reset": (lambda w: vp.reset(TREE, w, ZEROS), CLEARED),
    "size": (lambda w: vp.size(TREE, where=w), 2),
    "summarize": (lambda w: vp.summarize(TREE, where=w).split()[-2:], ["2", "8"]),
    "tree_map": (lambda w: vp.tree_map(np.zeros_like, TREE, where=w), CLEARED),
    "tree_map_with_path": (
        lambda w: vp.tree_map_with_path(lambda _, x: 0 * x, TREE, where=w),
        CLEARED,
    ),
    "unit_matrix": (
        lambda w: vp.unit_matrix(TREE, {"w": 0}, where=w),
        np.float32([[0, 0], [3, 4], [0, 0]]),
    ),
    "with_slots": (lambda w: vp.size([TREE, SGD], where=vp.with_slots(w)), 2),
}
# A call, and the way forward that its error gives.
REFUSED = {
    "Conversion.export": (lambda w: SAME.export(TREE, where=w), "by name"),
    "Conversion.load": (lambda w: SAME.load(TREE, TREE, where=w), "reset"),
    "Conversion.save": (lambda w: SAME.save(TREE, "model", where=w), "by name"),
    "FlatView": (lambda w: vp.FlatView(TREE, w), "view.indices"),
    "along": (lambda w: vp.mask(TREE, vp.along([0], {w: 0})), "&"),
    "UnitTable.find_all": (lambda w: summed(TREE).find_all(w, 0), "leaves alone"),
    "UnitTable.find": (lambda w: summed(TREE).find(w, 0), "leaves alone"),
    "assign": (lambda w: vp.assign(TREE, {w: 1}), "layer_numbers"),
    "destructure": (lambda w: vp.destructure(TREE, w), "view.indices"),
    "flatten_with_paths": (lambda w: vp.flatten_with_paths(TREE, where=w), "take"),
    "labels": (lambda w: vp.labels(TREE, {"a": w}), "tree_map"),
    "layer_numbers": (lambda w: vp.layer_numbers(TREE, {w: 0}), "&"),
    "nnx_filter": (lambda w: vp.nnx_filter(TREE, w), "tree_map"),
    "partition": (lambda w: vp.partition(TREE, w), "take"),
    "read_columns": (
        lambda w: logged(TREE, lambda f: vp.read_columns(f, where=w)),
        "Index the column",
    ),
    "select": (lambda w: vp.select(TREE, w), "take"),
    "take": (lambda w: vp.take(TREE, [0], {w: 0}), "&"),
    "to_dict": (lambda w: vp.to_dict(TREE, where=w), "take"),
    "transfer": (lambda w: vp.transfer(TREE, TREE, where=w), "reset"),
    "unstack": (lambda w: vp.unstack(TREE, w, "w{}"), "then select"),
}


def test_every_function_that_selects_is_in_the_table_of_parts():
    selecting = {"where", "wheres", "groups", "rules", "axes"}
    names = [name for name, f in functions() if selecting & {*inspect.signature(f).parameters}]
    takes_only_sets = ["take_fn", "unit_activations"]
    assert sorted([*HONOURED, *REFUSED, *takes_only_sets]) == sorted(names)


@pytest.mark.parametrize("name", HONOURED)
def test_part_of_a_leaf_is_honoured(name):
    call, expected = HONOURED[name]
    assert_agree(call(ROWS), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_part_of_a_leaf_is_refused_with_the_way_forward(name):
    call, way = REFUSED[name]
    with pytest.raises(vp.VarpathError, match=f"(?s)whole leaves.*/w.*{way}"):
        call(ROWS)
