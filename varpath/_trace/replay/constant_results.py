"""The widths of results that are constant along an axis, such as a gradient of zeros."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import at
from varpath._core.tree.index import Index, IndexedTree
from varpath._core.tree.paths import endings, parent_of
from varpath._core.types import Array, Shape, Tree
from varpath._trace.analysis.program import traced_positions
from varpath._trace.dimensions.operation import axes_that_differ
from varpath._trace.dimensions.values import Value
from varpath._trace.replay.choice import Choice
from varpath._trace.replay.constants import ConstantAxes
from varpath._trace.replay.evaluator import with_shape

_Siblings: TypeAlias = set[tuple[str, type | None, Shape]]  # Keys, types of boxes, and shapes.


def fit_results(
    constants: ConstantAxes,
    choice: Choice,
    tree: Index,
    result: IndexedTree[Tree],
    values: Sequence[Value],
    arrays: Sequence[Array],
) -> list[Array]:
    """Give such an axis the length that it meets in fn, or has in the leaf that it copies."""
    widths = set(constants.changed)
    for path, old in choice.old_shapes.items():
        widths.update(old[axis] for axis in axes_that_differ(old, choice.new_shapes[path]))
    fitted = []
    leaves = result.by_path(traced_positions(result))
    result_shapes = {path: leaf.shape for path, leaf in leaves.items()}
    for (path, leaf), value, array in zip(leaves.items(), values, arrays, strict=True):
        shape = list(np.shape(array))
        for axis, length in enumerate(leaf.shape):
            dim = constants.axis(value, axis, length).root()
            if length not in widths or constants.stand_ins_in(dim) != [dim]:
                continue
            lengths = constants.new_lengths(dim)
            if len(lengths) != 1:
                siblings = _siblings(path, result.index, result_shapes)
                originals = _originals(path, siblings, tree, choice.old_shapes)
                lengths = {choice.new_shapes[original][axis] for original in originals}
            if len(lengths) != 1:
                raise VarpathError(
                    f"the result {at(path)} is constant along axis {axis}, so nothing shows "
                    f"whether its {length} positions count the units. Compute it outside fn, or "
                    "from an array of that shape, as in `0 * h`."
                )
            (shape[axis],) = lengths
        fitted.append(with_shape(array, tuple(shape)))
    return fitted


def _siblings(path: str, index: Index, shapes: Mapping[str, Shape]) -> _Siblings:
    """Describe the arrays in a leaf's container, or those in the leaf's type of box if it has one.

    NNX differentiates one type of variable. Scalars are left out, since not all are traced.
    """
    parent = parent_of(path)
    types = index.types
    inside = [index.paths[i] for i in index.below(parent)]
    alike = [leaf for leaf in inside if shapes.get(leaf) and types.get(leaf) is types.get(path)]
    return {(leaf.removeprefix(parent), types.get(leaf), shapes[leaf]) for leaf in alike}


def _originals(
    path: str, siblings: _Siblings, tree: Index, shapes: Mapping[str, Shape]
) -> list[str]:
    """Return the leaves that have a result's place in a container like its own.

    A gradient is built like the weights, which a name and a shape alone would not show. Of several
    such leaves, those count whose paths end most like the result's.
    """
    for ending in endings(path):
        candidates = [leaf for leaf in tree.paths if leaf.endswith(ending)]
        originals = [leaf for leaf in candidates if _siblings(leaf, tree, shapes) == siblings]
        if originals:
            return originals
    return []
