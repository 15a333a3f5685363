"""L2 norms of groups of leaves, and the cosines between two trees."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from varpath._core.arrays.leaves import FLOATING, describe, kind_of, shape_of
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.comparison import compare_paths
from varpath._core.tree.index import IndexedLeaves, index_tree
from varpath._core.types import Leaf, Tree
from varpath._measure.groups import Measure, by_name, measure_groups, refuse_non_floating, why_empty
from varpath._measure.reductions import (
    Operand,
    Reduction,
    product,
    reduce_group,
    sum_of_squares,
)
from varpath._measure.safe_roots import root_of_squares
from varpath._measure.scores import scored
from varpath._measure.slots_in_norms import refuse_slots_by_the_way
from varpath._roles.roles import optimizer_state, settings
from varpath._select.groups import Groups, GroupsLike, find_groups, one_group, selectors_of
from varpath._select.selectors import SelectorLike
from varpath._units.axes import AxesLike


def l2_norm(
    tree: Tree,
    /,
    where: SelectorLike = None,
    *,
    squared: bool = False,
    batch_dims: int = 0,
    keep: AxesLike | None = None,
) -> jax.Array:
    """Return the L2 norm of the selected floating and complex leaves.

    It accumulates in at least float32, and its gradient at 0 is 0.

    Args:
        tree: Any pytree. Counters, keys and functions are skipped.
        where: The leaves, or parts of leaves, to cover; all by default.
        squared: Return the sum of squares.
        batch_dims: How many leading axes, shared by the leaves, to keep.
        keep: A `Units` or `{where: axis}`, for one norm for each unit, on the last axis. Only
            the leaves that it names are then covered.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If the leaves do not share `batch_dims` leading axes, or are all integers.
            Also if a pattern takes a weight together with its own optimizer slot.

    Examples:
        >>> float(vp.l2_norm({"w": jnp.array([3.0, 4.0]), "step": 100}))
        5.0
    """
    indexed = index_tree(tree)
    group = one_group(where, indexed, fixed_shape=bool(batch_dims or keep))
    group, kept = scored(indexed, group, keep, batch_dims)
    if kept is not None:
        group = group._replace(by_group=(tuple(i for i in group.by_group[0] if i in kept),))
    refuse_slots_by_the_way(indexed, group, where)
    measure = Measure(_norm, bool(squared))
    norm: jax.Array | None = measure_groups(measure, indexed, group, kept, batch_dims)[0]
    if norm is not None:
        return norm
    (positions,) = group.by_group
    if kept is not None:
        reason = why_empty(indexed, positions) or "none of its leaves is selected."
        raise MismatchError(
            f"`keep=` matches no selected floating leaf, so there is nothing to measure: {reason}"
        )
    if where is None:  # Some optimizers' state is only a count, and its norm is rightly 0.
        positions = sorted(set(positions) - optimizer_state(indexed.index))
    return _zero(indexed, positions)


def group_norms(
    tree: Tree,
    /,
    groups: GroupsLike,
    *,
    squared: bool = False,
    batch_dims: int = 0,
    keep: AxesLike | None = None,
    where: SelectorLike = None,
    default: str | None = None,
) -> dict[str, jax.Array]:
    r"""Return the L2 norm of each group of leaves, as `l2_norm` would.

    Args:
        tree: Any pytree.
        groups: `{name: where}`, which may overlap; a list of patterns, each of which names
            its own group; an int, for one group for each path prefix of that many segments; or a
            pattern, for one group for each sub-tree it matches. The last two are named by path,
            and leave out groups with no floats.
        squared: Return the sums of squares.
        batch_dims: How many leading axes, shared by the leaves of a group, to keep.
        keep: A `Units` or `{where: axis}`, for one norm for each unit. A group that it does not
            name stays a scalar.
        where: The leaves, or parts of leaves, that count in any group; all by default.
        default: The name of a group for the leaves that no other group has, if there are any.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a group's leaves do not share `batch_dims` leading axes, or `keep`
            names only some of them. Also if a pattern takes a weight together with its own slot.

    Examples:
        >>> tree = {"block_0": {"w": jnp.ones(4)}, "block_1": {"w": jnp.ones(9)}}
        >>> {name: float(x) for name, x in vp.group_norms(tree, r"block_\d+").items()}
        {'/block_0': 2.0, '/block_1': 3.0}
    """
    indexed = index_tree(tree)
    grouping = find_groups(
        groups, indexed, fixed_shape=bool(batch_dims or keep), where=where, default=default
    )
    grouping, kept = scored(indexed, grouping, keep, batch_dims)
    refuse_slots_by_the_way(indexed, grouping, where, selectors_of(groups))
    norms = measure_groups(Measure(_norm, bool(squared)), indexed, grouping, kept, batch_dims)
    return by_name(
        grouping, groups, norms, lambda number: _zero(indexed, grouping.by_group[number])
    )


def _norm(operands: list[Operand], squared: bool) -> jax.Array:
    if squared:
        return sum_of_squares(operands)
    norm, _ = root_of_squares(operands)
    return norm


def _zero(indexed: IndexedLeaves, positions: Sequence[int]) -> jax.Array:
    """Return the norm of a selection with no floating leaves."""
    if reason := why_empty(indexed, positions):
        raise MismatchError(f"there is no norm, since {reason}")
    return jnp.zeros((), jnp.float32)


def group_cosines(
    a: Tree,
    b: Tree,
    /,
    groups: GroupsLike,
    *,
    keep: AxesLike | None = None,
    where: SelectorLike = None,
    batch_dims: int = 0,
    default: str | None = None,
) -> dict[str, jax.Array]:
    """Return the cosine between two trees' floating and complex leaves, for each group.

    It is 0 where either is all zeros. A complex number counts as two real ones.

    Args:
        a: Any pytree, such as one task's gradients. The groups are found in it.
        b: Another, in containers of any type. Leaves are matched by path.
        groups: As in `group_norms`.
        keep: As in `group_norms`.
        where: As in `group_norms`.
        batch_dims: As in `group_norms`.
        default: As in `group_norms`.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If `b` lacks a grouped leaf or has another shape there, or has floats at
            a path that `a` lacks.

    Examples:
        >>> a, b = {"w": jnp.array([1.0, 0.0])}, {"w": jnp.array([-2.0, 0.0])}
        >>> float(vp.group_cosines(a, b, 1)["/w"])
        -1.0
    """
    indexed = index_tree(a)
    grouping = find_groups(
        groups, indexed, fixed_shape=bool(batch_dims or keep), where=where, default=default
    )
    other = _counterparts(indexed, grouping, index_tree(b))
    grouping, kept = scored(indexed, grouping, keep, batch_dims)
    results = measure_groups(Measure(_cosine), indexed, grouping, kept, batch_dims, other)

    def empty(number: int) -> jax.Array:
        refuse_non_floating(indexed, grouping, number)
        return jnp.zeros((), jnp.float32)

    return by_name(grouping, groups, results, empty)


def _counterparts(a: IndexedLeaves, groups: Groups, b: IndexedLeaves) -> list[Leaf]:
    """Return `b`'s leaves in `a`'s order, after checking those that will be measured."""
    grouped, others = a.by_path(groups.without(settings(a)).positions), b.by_path()
    for path in b.by_path(settings(b)):
        del others[path]
    measured = {path: leaf for path, leaf in grouped.items() if kind_of(leaf) in FLOATING}
    floats = {path: leaf for path, leaf in others.items() if kind_of(leaf) in FLOATING}
    faults = compare_paths(
        measured, floats, lambda path: path in grouped or path not in a.index.slices
    )
    for path, leaf in measured.items():
        if path in floats and shape_of(leaf) != shape_of(floats[path]):
            detail = f"expected {describe(leaf)}, found {describe(floats[path])}"
            faults.append(Fault(FaultKind.SHAPE, path, detail))
    refuse("the second tree's floating leaves do not match the first's", faults)
    return [others.get(path) for path in a.index.paths]


def _cosine(operands: list[Operand], _: None) -> jax.Array:
    # Each side is scaled by its largest element, so that no square overflows or vanishes.
    scales = [_scale(operands, tree) for tree in (0, 1)]

    def scaled(operand: Operand, tree: int) -> jax.Array:
        return operand.scaled(scales[tree], tree)

    def dot(left: int, right: int) -> jax.Array:
        return reduce_group(
            operands, lambda p: product(scaled(p, left), scaled(p, right)), Reduction.SUM
        )

    lengths = dot(0, 0) * dot(1, 1)
    cosine = dot(0, 1) / jnp.sqrt(jnp.where(lengths == 0, 1, lengths))
    # Rounding may pass 1 by a hair, where arccos is NaN. The slope at such an extreme is 0 anyway.
    return jnp.where(lengths == 0, 0, jnp.clip(cosine, -1, 1))


def _scale(operands: list[Operand], tree: int) -> jax.Array:
    largest = reduce_group(
        operands, lambda p: abs(jax.lax.stop_gradient(p.values(tree))), Reduction.MAX
    )
    tiny = float(jnp.finfo(largest.dtype).tiny)
    return jnp.where(largest > 0, 1 / jnp.clip(largest, tiny, 1 / tiny), 1)
