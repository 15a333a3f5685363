"""A matrix with a row of weights for each unit."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import FLOATING, describe, kind_of
from varpath._core.arrays.shardings import unshard
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.index import IndexedLeaves, index_tree
from varpath._core.types import Tree
from varpath._measure.groups import Measure, measure_groups
from varpath._measure.reductions import Operand
from varpath._measure.scores import scored
from varpath._select.groups import Groups, find_groups
from varpath._select.selectors import SelectorLike
from varpath._units.axes import AxesLike


def unit_matrix(
    tree: Tree, /, axes: AxesLike, *, where: SelectorLike = None, batch_dims: int = 0
) -> jax.Array:
    """Return each unit's weights as a row, in the shape `(*batch, units, weights)`.

    The leaves are taken in the order of their paths, so two trees with the same paths give the
    same order of columns. The dtype is at least float32. Where a unit's row in a leaf meets its
    own column, that weight appears once, and the second place holds 0.

    Args:
        tree: Any pytree, such as parameters or gradients.
        axes: A `Units`, or `{where: axis}` as in `take`.
        where: Which of those leaves to use; all by default. Unselected parts of a leaf are 0.
        batch_dims: How many leading axes of the leaves count layers or members.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If the axes do not fit, or no leaf is left. Also if a leaf is not floating,
            or optimizer state would be mixed with weights.

    Examples:
        >>> layer = {"bias": jnp.array([1.0, 2.0]), "kernel": jnp.array([[3.0, 4.0], [5.0, 6.0]])}
        >>> vp.unit_matrix(layer, {"bias|kernel": -1})
        Array([[1., 3., 5.],
               [2., 4., 6.]], dtype=float32)
    """
    indexed = index_tree(tree)
    group, kept = scored(indexed, find_groups(0, indexed, where=where), axes, batch_dims)
    kept = kept or {}
    paths = indexed.index.paths
    used = sorted(kept.keys() & group.positions, key=paths.__getitem__)
    _check_leaves(indexed, used)
    group = Groups([""], (tuple(used),), group.parts)
    (matrix,) = measure_groups(Measure(_rows, may_join=False), indexed, group, kept, batch_dims)
    return jnp.asarray(matrix)


def _check_leaves(indexed: IndexedLeaves, used: list[int]) -> None:
    if not used:
        raise MismatchError(
            "`axes` and `where` have no leaf in common, so the rows would be empty."
        )
    faults = [
        Fault(FaultKind.DTYPE, path, f"is {describe(leaf)}")
        for path, leaf in indexed.by_path(used).items()
        if kind_of(leaf) not in FLOATING
    ]
    advice = "Convert them with astype(), or leave them out with where=floating."
    refuse(
        "a unit's weights are floating or complex, but these are not",
        faults,
        {FaultKind.DTYPE: advice},
    )


def _rows(operands: list[Operand], _: None) -> jax.Array:
    blocks = [
        operand.kept.rows(unshard(operand.values()), operand.batch_dims)
        for operand in operands
        if operand.kept
    ]
    dtype = np.result_type(*(block.dtype for block in blocks))  # Some may be complex.
    return jnp.concatenate([block.astype(dtype) for block in blocks], -1)
