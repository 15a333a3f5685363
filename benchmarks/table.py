"""What is timed beside what, and the target for each."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import contests as c
from benchmarks import files as f
from benchmarks import units
from benchmarks.timing import first, imports, warm


class Row(NamedTuple):
    work: str
    peer: str
    speedup: float | None  # The least that the peer's time over ours should be.
    measure: Callable


def row(work, tree, how, job, peer, speedup=1 / 1.25):
    when = ", first call" if how is first else ""
    return Row(f"{work}, {tree}{when}", peer, speedup, lambda: how(job, tree))


RAVEL, UNRAVEL, NORM = "`jit(ravel_pytree)`", "`jit(unravel)`", "`jit(optax.tree.norm)`"
BOBBIN, ORJSON = "bobbin's method", "bare orjson"
CONTAINERS = ("dict", "FrozenDict", "TrainState", "NNX state", "NNX model")
LOG = "200,000 records"

# Where users wait: on their own trees, inside their step, and for their files. These are charted.
HEADLINES = [
    *(
        row(work, tree, warm, job, peer, target)
        for work, job, peer, target in [
            ("paths", c.paths_bare, "bare `jax.tree.flatten`", 0.75),
            ("regex `tree_map`", c.regex_map, "`jax.tree.map`", 0.85),
            ("`l2_norm`", c.norm, NORM, 0.9),
            ("`flatten`", c.flatten_jit, RAVEL, 0.9),
        ]
        for tree in CONTAINERS
    ),
    row("`group_stats` in `jit`", "64 blocks", first, c.stats_in_jit, "leaf by leaf", 3),
    row("`group_stats` in `jit`", "64 blocks", warm, c.stats_in_jit, "leaf by leaf", 1),
    row("a step with `along`", "MLP", warm, c.step_with_resets, "`jnp.where` by hand", 0.95),
    row("a step through `unflatten`", "large", warm, c.step_through_unflatten, "`unravel`", 1.5),
    row("`Conversion.load`", "SmolLM2", warm, f.load_checkpoint, "`load_file`, `np.stack`", 2),
    row("`read_jsonl`", LOG, warm, f.read_log, "a loop of `json.loads`", 1.3),
    row("`read_columns`", LOG, warm, f.read_columns, "`json.loads`, `json_normalize`", 2),
    row("`to_json`", "text", warm, c.dump, BOBBIN, 12),
    row("`from_json`", "text", warm, c.load, BOBBIN, 2.5),
    row("`l2_norm`", "dict", first, c.norm, NORM, 3),
    row("`unflatten`", "dict", first, c.unflatten_jit, UNRAVEL, 10),
]

OTHERS = [
    row("`read_jsonl`", LOG, warm, f.read_log_floor, ORJSON, None),
    row("`to_json`", "text", warm, c.dump_floor, ORJSON, None),
    row("`from_json`", "text", warm, c.load_floor, ORJSON, None),
    row("paths", "dict", warm, c.paths_optree, "optree's paths, joined", 1.8),
    row("paths", "dict", warm, c.paths_flax, "`flatten_dict`", 4),
    row("paths", "dict", warm, c.paths_keystr, "JAX's `keystr`", None),
    row("`flatten`", "dict", warm, c.flatten_eager, "eager `ravel_pytree`", 10),
    row("`unflatten`", "dict", warm, c.unflatten_eager, "eager `unravel`", 5),
    row("`unflatten`", "dict", warm, c.unflatten_jit, UNRAVEL),
    row("`flatten`", "large", warm, c.flatten_jit, RAVEL, 2),
    row("`flatten`", "large", warm, c.flatten_copy, "a plain copy", None),
    row("hypernetwork step", "64 nets", warm, c.hypernetwork, "slicing by hand", 1 / 1.05),
    row("`l2_norm`", "large", warm, c.norm, NORM, 0.9),
    Row("`import varpath`", "`import jax`", 1 / 1.25, lambda: imports("varpath", "jax")),
    row("a new structure's paths", "dict", warm, c.new_index, "JAX's `keystr`", 1 / 2),
    row("a new structure's `tree_map`", "dict", warm, c.new_regex_map, "`keystr` and `re`"),
    row("`flatten`", "dict", first, c.flatten_jit, RAVEL),
    *(
        row(work, tree, how, job, peer)
        for work, tree, job, peer in [
            ("`flatten`", "unlike shapes", c.flatten_jit, RAVEL),
            ("`unflatten`", "unlike shapes", c.unflatten_jit, UNRAVEL),
            ("`l2_norm`", "unlike shapes", c.norm, NORM),
            ("64 `group_norms`", "dict", c.group_norms, "`optax.tree.norm`s in one `jit`"),
        ]
        for how in (first, warm)
    ),
    row("`group_stats`", "1,000 groups", first, c.stats_by_group, "leaf by leaf", 1),
    row("`group_stats(keep=)`", "1,200 leaves", first, c.stats_by_unit, "leaf by leaf", 1),
    row("a mask for each layer", "96 layers", first, c.masks_for_each_layer, "`jnp.where`"),
    row("a mask for each layer", "96 layers", warm, c.masks_for_each_layer, "`jnp.where`"),
    row("`take` to new shapes", "ResNet-18", warm, c.take_new_shapes, "NumPy by hand", 0.5),
    row("`find_units`", "unrolled SmolLM2", warm, units.find, "`jax.make_jaxpr` alone", 1 / 1.5),
    row("`to_json`", "200 Python floats", warm, c.dump, BOBBIN),
    row("`from_json`", "200 Python floats", warm, c.load, BOBBIN),
    row("`to_json`", "200 JAX scalars", warm, c.dump, BOBBIN),
    row("`from_json`", "200 JAX scalars", warm, c.load_to_device, f"{BOBBIN}, `device_put`"),
    row("`jit` of `l2_norm`", "16 blocks", first, c.norm_in_jit, "`optax.tree.norm`"),
    row("`jit(grad)` of `l2_norm`", "16 blocks", first, c.norm_in_grad, "`optax.tree.norm`"),
    row("`jit` of `destructure`", "16 blocks", first, c.round_trip_in_jit, "`ravel_pytree`"),
    row("`jit(grad)` of `unflatten`", "16 blocks", first, c.unflatten_in_grad, "`unravel`"),
]
