"""What is timed beside what."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import contests as c
from benchmarks import files as f
from benchmarks import pruning, units
from benchmarks.timing import first, imports, warm


class Row(NamedTuple):
    work: str
    peer: str
    measure: Callable


def row(work, tree, how, job, peer):
    when = ", first call" if how is first else ""
    return Row(f"{work}, {tree}{when}", peer, lambda: how(job, tree))


RAVEL, UNRAVEL, NORM = "`jit(ravel_pytree)`", "`jit(unravel)`", "`jit(optax.tree.norm)`"
BOBBIN, ORJSON = "the standard `json`", "bare orjson"
REBUILT, SOWN = "the rebuilt module", "means that the model sows"
LOG = "200,000 records"

# The rows that a user would act on. These are charted, and shown in the manual.
HEADLINES = [
    row("`l2_norm`", "1,024 leaves", first, c.norm, NORM),
    row("`l2_norm`", "1,024 leaves", warm, c.norm, NORM),
    row("`group_stats` in `jit`", "64 blocks", first, c.stats_in_jit, "leaf by leaf"),
    row("regex `tree_map`", "1,024 leaves", warm, c.regex_map, "`jax.tree.map`"),
    row("`reset` of one block", "TrainState", warm, c.reset_one_block, "`map_with_path`"),
    row("a step that resets units", "MLP", warm, c.step_with_resets, "`jnp.where` by hand"),
    row("`find_units`", "unrolled SmolLM2", warm, units.find, "`jax.make_jaxpr` alone"),
    row("`take` to new shapes", "ResNet-18", warm, c.take_new_shapes, "NumPy by hand"),
    row("`take_fn` in `jit`", "6 layers", first, pruning.forward, REBUILT),
    row("`take_fn` in `jit`", "6 layers", warm, pruning.forward, REBUILT),
    row("mean `unit_activations`", "6 layers", warm, pruning.mean_activations, SOWN),
    row("`Conversion.load`", "SmolLM2", warm, f.load_checkpoint, "`load_file`, `np.stack`"),
    row("`unflatten`", "1,024 leaves", first, c.unflatten_jit, UNRAVEL),
    row("`flatten`", "1,024 leaves", warm, c.flatten_jit, RAVEL),
    row("`read_columns`", LOG, warm, f.read_columns, "`json.loads`, `json_normalize`"),
    row("`to_json`", "0.8M floats", warm, c.dump, BOBBIN),
    row("`to_json`", "200 metrics", warm, c.dump_metrics, "`float`, `json.dumps`"),
    row("`from_json`", "200 metrics", warm, c.load_metrics, "`json.loads`, `device_put`"),
]

# These show whether a change has slowed something down.
OTHERS = [
    *(
        row(work, tree, warm, job, peer)
        for work, job, peer in [
            ("regex `tree_map`", c.regex_map, "`jax.tree.map`"),
            ("`l2_norm`", c.norm, NORM),
            ("`flatten`", c.flatten_jit, RAVEL),
        ]
        for tree in ("TrainState", "NNX model")
    ),
    row("paths", "1,024 leaves", warm, c.paths_bare, "bare `jax.tree.flatten`"),
    row("paths", "1,024 leaves", warm, c.paths_optree, "optree's paths, joined"),
    row("paths", "1,024 leaves", warm, c.paths_flax, "`flatten_dict`"),
    row("paths", "1,024 leaves", warm, c.paths_keystr, "JAX's `keystr`"),
    row("a new structure's paths", "1,024 leaves", warm, c.new_index, "JAX's `keystr`"),
    row("a new structure's `tree_map`", "1,024 leaves", warm, c.new_regex_map, "`keystr` and `re`"),
    row("`l2_norm`", "9.5M floats", warm, c.norm, NORM),
    row("`group_stats` in `jit`", "64 blocks", warm, c.stats_in_jit, "leaf by leaf"),
    row("`group_stats`", "1,000 groups", first, c.stats_by_group, "leaf by leaf"),
    row("`group_stats(keep=)`", "1,200 leaves", first, c.stats_by_unit, "leaf by leaf"),
    *(
        row(work, tree, how, job, peer)
        for work, tree, job, peer in [
            ("a mask for each layer", "96 layers", c.masks_for_each_layer, "`jnp.where`"),
            ("`flatten`", "unlike shapes", c.flatten_jit, RAVEL),
            ("`unflatten`", "unlike shapes", c.unflatten_jit, UNRAVEL),
            ("`l2_norm`", "unlike shapes", c.norm, NORM),
            ("64 `group_norms`", "1,024 leaves", c.group_norms, "`optax.tree.norm`s in one `jit`"),
        ]
        for how in (first, warm)
    ),
    row("`jit` of `l2_norm`", "16 blocks", first, c.norm_in_jit, "`optax.tree.norm`"),
    row("`jit(grad)` of `l2_norm`", "16 blocks", first, c.norm_in_grad, "`optax.tree.norm`"),
    row("`jit` of `destructure`", "16 blocks", first, c.round_trip_in_jit, "`ravel_pytree`"),
    row("`jit(grad)` of `unflatten`", "16 blocks", first, c.unflatten_in_grad, "`unravel`"),
    row("`flatten`", "1,024 leaves", first, c.flatten_jit, RAVEL),
    row("`flatten`", "1,024 leaves", warm, c.flatten_eager, "eager `ravel_pytree`"),
    row("`unflatten`", "1,024 leaves", warm, c.unflatten_eager, "eager `unravel`"),
    row("`unflatten`", "1,024 leaves", warm, c.unflatten_jit, UNRAVEL),
    row("`flatten`", "9.5M floats", warm, c.flatten_jit, RAVEL),
    row("`flatten`", "9.5M floats", warm, c.flatten_copy, "a plain copy"),
    row("a step through `unflatten`", "9.5M floats", warm, c.step_through_unflatten, "`unravel`"),
    row("`jit(grad)` of `take_fn`", "6 layers", first, pruning.gradient, REBUILT),
    row("`jit(grad)` of `take_fn`", "6 layers", warm, pruning.gradient, REBUILT),
    row("`take_fn` outside `jit`", "6 layers", warm, pruning.outside_jit, f"{REBUILT}, eager"),
    row("hypernetwork step", "64 nets", warm, c.hypernetwork, "slicing by hand"),
    row("`read_jsonl`", LOG, warm, f.read_log, "a loop of `json.loads`"),
    row("`read_jsonl`", LOG, warm, f.read_log_floor, ORJSON),
    row("`from_json`", "0.8M floats", warm, c.load, BOBBIN),
    row("`to_json`", "0.8M floats", warm, c.dump_floor, ORJSON),
    row("`from_json`", "0.8M floats", warm, c.load_floor, ORJSON),
    row("`to_json`", "200 Python floats", warm, c.dump, BOBBIN),
    row("`from_json`", "200 Python floats", warm, c.load, BOBBIN),
    row("`from_json`", "200 metrics", first, c.load_metrics, "`json.loads`, `device_put`"),
    row("`reset` of one block", "TrainState", first, c.reset_one_block, "`map_with_path`"),
    Row("`import varpath`", "`import jax`", lambda: imports("varpath", "jax")),
]
