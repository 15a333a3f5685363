"""What is timed beside what, and the target for each."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import contests as c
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
BOBBIN = "bobbin's method"

HEADLINES = [
    row("`flatten_with_paths`", "many", warm, c.paths_optree, "optree's paths, joined", 2),
    row("`flatten_with_paths`", "many", warm, c.paths_flax, "`flatten_dict`", 4),
    row("`flatten_with_paths`", "many", warm, c.paths_keystr, "JAX's `keystr`", None),
    row("`flatten_with_paths`", "many", warm, c.paths_bare, "bare `jax.tree.flatten`", None),
    row("regex `tree_map`", "many", warm, c.regex_map, "`jax.tree.map`", 1 / 1.3),
    row("`unflatten`", "many", first, c.unflatten_jit, UNRAVEL, 10),
    row("`flatten`", "many", warm, c.flatten_eager, "eager `ravel_pytree`", 10),
    row("`unflatten`", "many", warm, c.unflatten_eager, "eager `unravel`", 5),
    row("`flatten`", "many", warm, c.flatten_jit, RAVEL),
    row("`unflatten`", "many", warm, c.unflatten_jit, UNRAVEL),
    row("`flatten`", "large", warm, c.flatten_jit, RAVEL, 2),
    row("`flatten`", "large", warm, c.flatten_copy, "a plain copy", None),
    row("hypernetwork step", "64 nets", warm, c.hypernetwork, "slicing by hand", 1 / 1.05),
    row("`l2_norm`", "many", first, c.norm, NORM, 3),
    row("`l2_norm`", "many", warm, c.norm, NORM, 1.5),
    row("`l2_norm`", "large", warm, c.norm, NORM, 1 / 1.1),
    row("`to_json`", "text", warm, c.dump, BOBBIN, 12),
    row("`from_json`", "text", warm, c.load, BOBBIN, 2.5),
    Row("`import varpath`", "`import jax`", 1 / 1.25, lambda: imports("varpath", "jax")),
]

LEAST_FLATTERING = [
    row("a new structure's paths", "many", warm, c.new_index, "JAX's `keystr`", 1 / 2),
    row("a new structure's `tree_map`", "many", warm, c.new_regex_map, "`keystr` and `re`"),
    row("`flatten`", "many", first, c.flatten_jit, RAVEL),
    row("`flatten`", "many, frozen", warm, c.flatten_jit, RAVEL),
    row("`l2_norm`", "many, frozen", warm, c.norm, NORM),
    *(
        row(work, tree, how, job, peer)
        for work, tree, job, peer in [
            ("`flatten`", "unlike shapes", c.flatten_jit, RAVEL),
            ("`unflatten`", "unlike shapes", c.unflatten_jit, UNRAVEL),
            ("`l2_norm`", "unlike shapes", c.norm, NORM),
            ("64 `group_norms`", "many", c.group_norms, "`optax.tree.norm`s in one `jit`"),
        ]
        for how in (first, warm)
    ),
    row("`to_json`", "200 Python floats", warm, c.dump, BOBBIN),
    row("`from_json`", "200 Python floats", warm, c.load, BOBBIN),
    row("`to_json`", "200 JAX scalars", warm, c.dump, BOBBIN),
    row("`from_json`", "200 JAX scalars", warm, c.load_to_device, f"{BOBBIN}, `device_put`"),
    row("`jit` of `l2_norm`", "16 blocks", first, c.norm_in_jit, "`optax.tree.norm`"),
    row("`jit(grad)` of `l2_norm`", "16 blocks", first, c.norm_in_grad, "`optax.tree.norm`"),
    row("`jit` of `destructure`", "16 blocks", first, c.round_trip_in_jit, "`ravel_pytree`"),
    row("`jit(grad)` of `unflatten`", "16 blocks", first, c.unflatten_in_grad, "`unravel`"),
]
