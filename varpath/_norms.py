"""L2 norms of a selection, and of groups of leaves."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from varpath._errors import NoMatchError, VarpathError, brief
from varpath._index import Flat
from varpath._leaves import FLOATING, all_jax_arrays, describe, is_abstract, kind_of, measurable
from varpath._match import Fault, refuse
from varpath._patterns import Pattern, matched_subtrees, whole_segments
from varpath._placement import private_copy
from varpath._reduce import STACK_UP_TO, Plan, plan_for, reduce_groups
from varpath._routes import flatten_to_read
from varpath._selectors import SelectorLike, marked, positions, resolve
from varpath._spelling import prefix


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
    flat = flatten_to_read(tree)
    (norm,) = _norms(flat, plan_for([positions(where, flat)]), squared, batch_dims)
    return _or_zero(norm)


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
    flat = flatten_to_read(tree)
    if isinstance(groups, Mapping):
        plan = plan_for([marked(marks) for marks in resolve(groups.values(), flat)])
        return dict(
            zip(groups, map(_or_zero, _norms(flat, plan, squared, batch_dims)), strict=True)
        )
    if isinstance(groups, str | re.Pattern):
        resolve([groups], flat)  # For its error.
    elif not (type(groups) is int and groups >= 0):
        raise VarpathError(
            f"groups is {{name: where}}, a depth of 0 or more, or a pattern, not {brief(groups)}."
        )
    names, plan = _by_path(flat.names.paths, groups)
    pairs = zip(names, _norms(flat, plan, squared, batch_dims), strict=True)
    norms = {name: norm for name, norm in pairs if norm is not None}
    if not (norms or isinstance(groups, int)):
        raise NoMatchError(f"pattern {groups!r} matches no floating or complex leaf.")
    return norms


@functools.lru_cache(maxsize=16)
def _by_path(paths: tuple[str, ...], rule: int | Pattern) -> tuple[list[str], Plan]:
    """Name the groups that a depth or a pattern gives, and plan their norms."""
    members: dict[str, list[int]] = {}
    for i, path in enumerate(paths):
        if isinstance(rule, int):
            members.setdefault(prefix(path, rule), []).append(i)
        else:
            for name in matched_subtrees(whole_segments(rule), path):
                members.setdefault(name, []).append(i)
    return list(members), plan_for(list(members.values()))


def _or_zero(norm: jax.Array | None) -> jax.Array:
    return jnp.zeros((), jnp.float32) if norm is None else norm


def _norms(flat: Flat[Any], plan: Plan, squared: bool, batch_dims: int) -> list[jax.Array | None]:
    """Return each group's norm, or `None` for one with no floating leaves."""
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise VarpathError(f"batch_dims counts leading axes; it cannot be {brief(batch_dims)}.")
    if batch_dims:
        _check_batches(flat, plan, batch_dims)
    leaves = flat.at(plan.used)
    # JAX arrays are sorted by dtype while tracing, so a warm call does no work for each leaf.
    if not all_jax_arrays(leaves):
        floating = _floating(flat, plan.used)
        abstract = [path for path, leaf in floating.items() if is_abstract(leaf)]
        refuse("a norm needs values", [Fault("value", path, "is abstract") for path in abstract])
        leaves = [private_copy(floating.get(flat.names.paths[i])) for i in plan.used]
    # Stacking sharded leaves could gather them, and a tracer does not show its sharding.
    stack = jax.device_count() == 1 or all(
        leaf is None or (hasattr(leaf, "sharding") and leaf.sharding.num_devices == 1)
        for leaf in leaves
    )
    return reduce_groups(leaves, plan, bool(squared), batch_dims, STACK_UP_TO if stack else -1)  # type: ignore[no-any-return]


def _floating(flat: Flat[Any], chosen: Sequence[int]) -> dict[str, Any]:
    return {p: x for p, x in measurable(flat.by_path(chosen)).items() if kind_of(x) in FLOATING}


def _check_batches(flat: Flat[Any], plan: Plan, batch_dims: int) -> None:
    faults = []
    for group in plan.groups:
        leaves = _floating(flat, group)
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
