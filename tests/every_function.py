"""A call of every public function."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax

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


def layers(tree, x):
    return jnp.tanh(x * tree["b"]).reshape(4) @ jax.device_put(tree["w"], jax.memory.Space.Device)


def cut_and_run(tree):
    units = vp.find_units(layers, tree, 2.0).find("b", 0)
    return vp.take_fn(layers, tree, [3, 1], units)(vp.take(tree, [3, 1], units), 2.0)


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
    "take_fn": cut_and_run,
    "unit_activations": lambda t: vp.unit_activations(
        layers, t, vp.find_units(layers, t, 2.0), 2.0
    ),
    "unit_matrix": lambda t: vp.unit_matrix(t, {"b|w": 0}),
}
# These read no values, so a trace changes nothing for them.
STRUCTURAL = {
    "Conversion.plan": lambda t: SAME.plan(t, t).loaded,
    "FlatView.indices FlatView.locate": lambda t: vp.FlatView(t).locate(
        vp.FlatView(t).indices(ROWS)[0]
    ),
    "UnitTable.find UnitTable.find_all Units.rebase find_units": lambda t: (
        summed(t).find_all("w", 0).find("w", 0).rebase("", "/a").paths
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
