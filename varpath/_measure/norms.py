"""L2 norms of a selection, and of groups of leaves."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from varpath._core.errors import MismatchError, warn
from varpath._core.index import IndexedTree, index_tree
from varpath._core.leaves import shape_of
from varpath._core.types import Tree
from varpath._measure.pieces import Operand, safe_sqrt, sum_of_squares
from varpath._measure.run import Measure, by_name, kept_axes, measure_groups, why_empty
from varpath._select.axes import AxesLike
from varpath._select.groups import GroupsLike, find_groups, one_group
from varpath._select.selectors import SelectorLike


def l2_norm(
    tree: Tree,
    /,
    *,
    where: SelectorLike = None,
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
        keep: `{where: axis}`, for one norm for each unit, on the last axis. Only the leaves
            that it names are then covered.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If the leaves do not share `batch_dims` leading axes.

    Examples:
        >>> float(vp.l2_norm({"w": jnp.array([3.0, 4.0]), "step": 100}))
        5.0
    """
    indexed = index_tree(tree)
    group = one_group(where, indexed)
    kept = kept_axes(indexed, keep)
    if kept is not None:
        group = group._replace(members=(tuple(i for i in group.members[0] if i in kept),))
    measure = Measure(_norm, bool(squared))
    norm: jax.Array | None = measure_groups(measure, indexed, group, kept, batch_dims)[0]
    if norm is not None:
        return norm
    (positions,) = group.members
    if kept is not None:
        reason = why_empty(indexed, positions) or "none of its leaves is selected."
        raise MismatchError(
            f"`keep=` matches no selected floating leaf, so there is nothing to measure: {reason}"
        )
    if where is None:  # Integer scalars are counters, and are skipped without a warning.
        positions = [i for i in positions if shape_of(indexed.leaves[i])]
    return _zero(indexed, positions)


def group_norms(
    tree: Tree,
    /,
    groups: GroupsLike,
    *,
    squared: bool = False,
    batch_dims: int = 0,
    keep: AxesLike | None = None,
) -> dict[str, jax.Array]:
    r"""Return the L2 norm of each group of leaves, as `l2_norm` would.

    Args:
        tree: Any pytree.
        groups: `{name: where}`, which may overlap; an int, for one group for each path
            prefix of that many segments; or a pattern, for one group for each sub-tree it
            matches. The last two are named by path, and leave out groups with no floats.
        squared: Return the sums of squares.
        batch_dims: How many leading axes, shared by the leaves of a group, to keep.
        keep: `{where: axis}`, for one norm for each unit. A group that it does not name stays
            a scalar.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a group's leaves do not share `batch_dims` leading axes, or `keep`
            names only some of them.

    Examples:
        >>> tree = {"block_0": {"w": jnp.ones(4)}, "block_1": {"w": jnp.ones(9)}}
        >>> {name: float(x) for name, x in vp.group_norms(tree, r"block_\d+").items()}
        {'/block_0': 2.0, '/block_1': 3.0}
    """
    indexed = index_tree(tree)
    found = find_groups(groups, indexed)
    kept = kept_axes(indexed, keep)
    norms = measure_groups(Measure(_norm, bool(squared)), indexed, found, kept, batch_dims)
    return by_name(found, groups, norms, lambda number: _zero(indexed, found.members[number]))


def _norm(operands: list[Operand], squared: bool) -> jax.Array:
    total = sum_of_squares(operands)
    return total if squared else safe_sqrt(total)


def _zero(indexed: IndexedTree[Tree], positions: Sequence[int]) -> jax.Array:
    """Return the norm of a selection with no floating leaves."""
    if reason := why_empty(indexed, positions):
        warn(f"the norm is 0, since {reason}")
    return jnp.zeros((), jnp.float32)
