"""Two tables that every public function must join: JAX's modes, and part of a leaf as `where`."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import varpath as vp
from varpath import var_util

KEY = jax.random.key(0)
ROWS = vp.along([1], {"w": 0})
SAME = vp.Conversion([("{x}", "/{x}")])
SGD = optax.sgd(0.1).init({})
STATS = ["norm", "rms", "max_abs", "nonfinite", "mean", "std", "min", "max", "zeros"]


def functions():
    """Yield every public function and method, by name."""
    for prefix, module in (("", vp), ("var_util.", var_util)):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isfunction(thing) or thing is vp.FlatView:
                yield prefix + name, thing
            for member, method in vars(thing).items() if inspect.isclass(thing) else ():
                if inspect.isfunction(method) and member[0] != "_":
                    yield f"{name}.{member}", method


def logged(tree, read):
    vp.append_jsonl(file := "log.jsonl", tree)
    return read(file)


def summed(tree):
    return vp.find_units(lambda tree: tree["w"].sum(), tree)


def through_a_view(tree):
    view = vp.FlatView(tree)
    return view.unflatten(view.flatten(tree))


# Each takes a tree {"b": (4,), "w": (4, 2), ...}. These move values and compute none.
MOVING = {
    "along": lambda t: vp.tree_map(lambda x: jnp.zeros(x.shape), t, where=ROWS),
    "combine partition": lambda t: vp.combine(*vp.partition(t, "w")),
    "exact get": lambda t: vp.get(vp.select(t, vp.exact("/w")), "/w"),
    "flatten_with_paths": lambda t: dict(vp.flatten_with_paths(t)),
    "optional select": lambda t: vp.select(t, ["w", vp.optional("x")]),
    "reinit": lambda t: vp.reinit(t, ROWS, jax.random.normal, KEY, batch_dims=1),
    "reset with_slots": lambda t: vp.reset([t, SGD], vp.with_slots(ROWS) | "b", [t]),
    "stack unstack": lambda t: vp.unstack(vp.stack([t, t], r"(\d)", "all"), "all", "{}"),
    "take": lambda t: vp.take(t, [3, 1], {"b|w": 0}),
    "to_dict": lambda t: vp.to_dict(t, sep="/"),
    "transfer": lambda t: vp.transfer(t, vp.take(t, [3, 1], {"w": 0}), resize="w"),
    "tree_map": lambda t: vp.tree_map(lambda x, y: y, t, t),
    "tree_map_with_path": lambda t: vp.tree_map_with_path(lambda _, x: x, t, where=ROWS),
    "update": lambda t: vp.update(t, {"/b": t["w"]}),
    "var_util.flatten_with_paths": lambda t: dict(var_util.flatten_with_paths(t)),
}
COMPUTING = {
    "FlatView FlatView.flatten FlatView.unflatten": through_a_view,
    "destructure": lambda t: (lambda vector, back: back(vector))(*vp.destructure(t)),
    "group_cosines": lambda t: vp.group_cosines(t, t, 1, keep={"w": 0}),
    "group_norms": lambda t: vp.group_norms(t, {"all": None, "rows": ROWS}),
    "group_stats": lambda t: vp.group_stats(t, {"all": None, "rows": ROWS}, STATS),
    "l2_norm": lambda t: (vp.l2_norm(t), vp.l2_norm(t, keep={"b|w": 0})),
    "unit_matrix": lambda t: vp.unit_matrix(t, {"b|w": 0}),
}
# These read no values, so a trace changes nothing for them.
STRUCTURAL = {
    "Conversion.plan": lambda t: SAME.plan(t, t).loaded,
    "FlatView.indices FlatView.locate": lambda t: vp.FlatView(t).locate(
        vp.FlatView(t).indices(ROWS)[0]
    ),
    "UnitTable.find Units.rebase find_units": lambda t: (
        summed(t).find("w", 0).rebase("", "/a").paths
    ),
    "assign": lambda t: vp.assign(t, {"w": 1}, default=0),
    "join_path split_path": lambda t: vp.split_path(vp.join_path(*t)),
    "labels": lambda t: vp.labels(t, {"a": "w"}, default="b"),
    "layer_numbers": lambda t: vp.layer_numbers(t, {"w": 0}, default=0)["w"].shape,
    "mask": lambda t: vp.mask(t, ROWS)["w"].tolist(),
    "nnx_filter": lambda t: vp.nnx_filter(t, "w"),
    "path_tree": vp.path_tree,
    "size": vp.size,
    "var_util.nested_vars_to_paths": var_util.nested_vars_to_paths,
    "var_util.summarize_shape": lambda t: var_util.summarize_shape(t["w"]),
    "var_util.total_dimensionality": var_util.total_dimensionality,
}
# These need values on the host, so under a trace they refuse.
ON_HOST = {
    "Conversion.export Conversion.load": lambda t: SAME.load(t, SAME.export(t)),
    "Conversion.save": lambda t: SAME.save(t, "model") or SAME.load(t, "model"),
    "append_jsonl read_jsonl": lambda t: logged(t, lambda file: vp.read_jsonl(file, t)[-1]),
    "assert_close": lambda t: vp.assert_close(t, t, equal_nan=True),
    "diff": lambda t: bool(vp.diff(t, jax.tree.map(lambda x: np.ones(np.shape(x), "float32"), t))),
    "from_json to_json": lambda t: vp.from_json(vp.to_json(t), t),
    "read_columns": lambda t: logged(t, lambda file: vp.read_columns(file)["w"][-1]),
    "read_json write_json": lambda t: vp.write_json("a", t) or vp.read_json("a", t),
    "summarize": lambda t: vp.summarize(t, stats=True).count("\n"),
    "var_util.dump_pytree_json var_util.parse_pytree_json": lambda t: var_util.parse_pytree_json(
        var_util.dump_pytree_json(t), t
    ),
    "var_util.read_pytree_json_file var_util.write_pytree_json_file": lambda t: (
        var_util.write_pytree_json_file("a", t) or var_util.read_pytree_json_file("a", t)
    ),
}
CALLS = MOVING | COMPUTING | STRUCTURAL | ON_HOST


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(seed=0):
    return {"b": zoo.normal(seed, 4), "w": zoo.normal(seed + 1, 4, 2)}


def assert_agree(actual, expected):
    vp.assert_close([actual], [expected], check_dtype=False, equal_nan=True)


def test_every_function_is_in_the_table_of_modes():
    assert sorted(" ".join(CALLS).split()) == sorted(dict(functions()))


@pytest.mark.parametrize("name", CALLS)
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


@pytest.mark.parametrize("name", CALLS)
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


@pytest.mark.parametrize("name", CALLS)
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
    assert sorted([*HONOURED, *REFUSED]) == sorted(names)


@pytest.mark.parametrize("name", HONOURED)
def test_part_of_a_leaf_is_honoured(name):
    call, expected = HONOURED[name]
    assert_agree(call(ROWS), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_part_of_a_leaf_is_refused_with_the_way_forward(name):
    call, way = REFUSED[name]
    with pytest.raises(vp.VarpathError, match=f"(?s)whole leaves.*/w.*{way}"):
        call(ROWS)
