"""L2 norms of a selection, and of groups of leaves."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from varpath._errors import NoMatchError, VarpathError, brief
from varpath._index import Flat, flatten
from varpath._leaves import FLOATING, describe, is_abstract, kind_of
from varpath._match import Fault, refuse
from varpath._patterns import matched_subtrees, whole_segments
from varpath._placement import private_copy
from varpath._selectors import SelectorLike, marked, positions, resolve
from varpath._spelling import prefix

# Leaves up to this many elements are stacked by shape and reduced together, which
# compiles five times as fast. Larger ones run faster when reduced where they lie.
STACK_UP_TO = 2048


def l2_norm(
    tree: Any, /, *, where: SelectorLike = None, squared: bool = False, batch_dims: int = 0
) -> jax.Array:
    """Return the L2 norm of the selected floating and complex leaves.

    It accumulates in at least float32, and its gradient at 0 is 0.

    Args:
        tree: Any pytree. Counters, keys and functions are skipped.
        where: The leaves to cover; all by default.
        squared: Return the sum of squares.
        batch_dims: How many leading axes, shared by the leaves, to keep.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If the leaves do not share `batch_dims` leading axes.

    Examples:
        >>> float(vp.l2_norm({"w": jnp.array([3.0, 4.0]), "step": 100}))
        5.0
    """
    flat = flatten(tree)
    return _norms(flat, [_floating(flat, positions(where, flat))], squared, batch_dims)[0]


def group_norms(
    tree: Any,
    /,
    groups: Mapping[str, SelectorLike] | int | str | re.Pattern[str],
    *,
    squared: bool = False,
    batch_dims: int = 0,
) -> dict[str, jax.Array]:
    r"""Return the L2 norm of each group of leaves, as `l2_norm` would.

    Args:
        tree: Any pytree.
        groups: `{name: where}`, which may overlap; an int, for one group for each path
            prefix of that many segments; or a pattern, for one group for each sub-tree it
            matches. The last two are named by path, and leave out groups with no floats.
        squared: Return the sums of squares.
        batch_dims: How many leading axes, shared by the leaves of a group, to keep.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a group's leaves do not share `batch_dims` leading axes.

    Examples:
        >>> tree = {"block_0": {"w": jnp.ones(4)}, "block_1": {"w": jnp.ones(9)}}
        >>> {name: float(x) for name, x in vp.group_norms(tree, r"block_\d+").items()}
        {'/block_0': 2.0, '/block_1': 3.0}
    """
    flat = flatten(tree)
    members = _members(flat, groups)
    norms = _norms(flat, list(members.values()), squared, batch_dims)
    return dict(zip(members, norms, strict=True))


def _floating(flat: Flat[Any], chosen: Sequence[int]) -> list[int]:
    return [i for i in chosen if kind_of(flat.leaves[i]) in FLOATING]


def _members(flat: Flat[Any], groups: object) -> dict[str, list[int]]:
    """Return the positions of each group's floating leaves."""
    if isinstance(groups, Mapping):
        marks = zip(groups, resolve(groups.values(), flat), strict=True)
        return {name: _floating(flat, marked(mark)) for name, mark in marks}
    by_depth = isinstance(groups, int) and groups >= 0
    if not (by_depth or isinstance(groups, str | re.Pattern)):
        raise VarpathError(
            f"groups is {{name: where}}, a depth of 0 or more, or a pattern, not {brief(groups)}."
        )
    chosen = _floating(flat, positions(None if by_depth else groups, flat))  # type: ignore[arg-type]
    if not (chosen or by_depth):
        raise NoMatchError(f"pattern {groups!r} matches no floating or complex leaf.")
    owners = _owners(flat.names.paths, groups)
    members: dict[str, list[int]] = {}
    for i in chosen:
        for name in owners[i]:
            members.setdefault(name, []).append(i)
    return members


@functools.lru_cache(maxsize=16)
def _owners(paths: tuple[str, ...], groups: int | str | re.Pattern[str]) -> list[list[str]]:
    """Name the groups that each leaf is in."""
    if isinstance(groups, int):
        return [[prefix(path, groups)] for path in paths]
    return [matched_subtrees(whole_segments(groups), path) for path in paths]


def _norms(
    flat: Flat[Any], groups: list[list[int]], squared: bool, batch_dims: int
) -> list[jax.Array]:
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise VarpathError(f"batch_dims counts leading axes; it cannot be {brief(batch_dims)}.")
    if batch_dims:
        _check_batches(flat, groups, batch_dims)
    used = groups[0] if len(groups) == 1 else sorted(set().union(*groups))
    leaves = [flat.leaves[i] for i in used]
    if not all(issubclass(cls, jax.Array) for cls in set(map(type, leaves))):
        abstract = [path for path, leaf in flat.by_path(used).items() if is_abstract(leaf)]
        refuse("a norm needs values", [Fault("value", path, "is abstract") for path in abstract])
        leaves = [private_copy(leaf) for leaf in leaves]
    # Stacking sharded leaves could gather them, and a tracer does not show its sharding.
    stack = jax.device_count() == 1 or all(
        hasattr(leaf, "sharding") and leaf.sharding.num_devices == 1 for leaf in leaves
    )
    plan = (tuple(used), tuple(map(tuple, groups)))
    return _reduce(leaves, plan, bool(squared), batch_dims, STACK_UP_TO if stack else -1)  # type: ignore[no-any-return]


def _check_batches(flat: Flat[Any], groups: list[list[int]], batch_dims: int) -> None:
    faults = []
    for group in groups:
        leaves = flat.by_path(group)
        shapes = [np.shape(leaf)[:batch_dims] for leaf in leaves.values()]
        batch = next((shape for shape in shapes if len(shape) == batch_dims), None)
        expected = f"leading axes {batch}" if batch else f"{batch_dims} or more axes"
        faults += [
            Fault("shape", path, f"expected {expected}, found {describe(leaf)}")
            for (path, leaf), shape in zip(leaves.items(), shapes, strict=True)
            if shape != batch
        ]
    fix = "Select only the leaves that are stacked or batched."
    refuse(f"the leaves do not share batch_dims={batch_dims} axes", faults, {"shape": fix})


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _reduce(
    leaves: list[jax.Array],
    plan: tuple[tuple[int, ...], tuple[tuple[int, ...], ...]],
    squared: bool,
    batch_dims: int,
    stack_up_to: int,
) -> list[jax.Array]:
    """Compute every group's norm. `plan` has the leaves' positions, then each group's."""
    used, groups = plan
    by_position = dict(zip(used, leaves, strict=True))
    norms = []
    for group in groups:
        members = [by_position[i] for i in group]
        wide = any(jnp.finfo(leaf.dtype).bits == 64 for leaf in members)
        dtype = jnp.float64 if wide else jnp.float32
        stacks: dict[object, list[jax.Array]] = {}
        for i, leaf in enumerate(members):
            small = math.prod(leaf.shape[batch_dims:]) <= stack_up_to
            stacks.setdefault((leaf.shape, leaf.dtype) if small else i, []).append(leaf)
        sums = [_sum_squares(stack, dtype, batch_dims) for stack in stacks.values()]
        total = functools.reduce(jnp.add, sums) if sums else jnp.zeros((), dtype)
        # The inner `where` keeps the square root's infinite slope at 0 out of the gradient.
        root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
        norms.append(total if squared else root)
    return norms


def _sum_squares(stack: list[jax.Array], dtype: Any, batch_dims: int) -> jax.Array:
    if len(stack) == 1:
        values = stack[0]
    elif stack[0].ndim > batch_dims:
        values = jax.lax.concatenate(stack, batch_dims)
    else:
        values = jnp.stack(stack, batch_dims)
    parts = (values.real, values.imag) if kind_of(values) == "complex" else (values,)
    squares = functools.reduce(jnp.add, [jnp.square(part.astype(dtype)) for part in parts])
    return squares.sum(tuple(range(batch_dims, squares.ndim)))
