"""The widths of results that are constant along an axis, such as a gradient of zeros."""

from collections.abc import Sequence

import numpy as np

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import at
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import endings
from varpath._core.types import Array, Shape, Tree
from varpath._trace.analysis.program import traced_positions
from varpath._trace.dimensions.operation import axes_that_differ
from varpath._trace.dimensions.values import Value
from varpath._trace.replay.choice import Choice
from varpath._trace.replay.constants import ConstantAxes
from varpath._trace.replay.evaluator import with_shape


def fit_results(
    constants: ConstantAxes,
    choice: Choice,
    result: IndexedTree[Tree],
    values: Sequence[Value],
    arrays: Sequence[Array],
) -> list[Array]:
    """Give such an axis the length that it meets in fn, or has in the leaf of the same name."""
    widths = set(constants.changed)
    for path, old in choice.old_shapes.items():
        widths.update(old[axis] for axis in axes_that_differ(old, choice.new_shapes[path]))
    fitted = []
    leaves = result.by_path(traced_positions(result))
    for (path, leaf), value, array in zip(leaves.items(), values, arrays, strict=True):
        shape = list(np.shape(array))
        for axis, length in enumerate(leaf.shape):
            if value.dims[axis] or length not in widths:
                continue
            lengths = constants.new_lengths(constants.axis(value, axis, length))
            if len(lengths) != 1:
                lengths = {new[axis] for new in _new_shapes_of_namesakes(choice, path, leaf.shape)}
            if len(lengths) != 1:
                raise VarpathError(
                    f"the result {at(path)} is constant along axis {axis}, so nothing shows "
                    f"whether its {length} positions count the units. Compute it outside fn, or "
                    "from an array of that shape, as in `0 * h`."
                )
            (shape[axis],) = lengths
        fitted.append(with_shape(array, tuple(shape)))
    return fitted


def _new_shapes_of_namesakes(choice: Choice, path: str, shape: Shape) -> set[Shape]:
    """Return the new shapes of the leaves of this shape whose paths end most like a result's."""
    alike = [leaf for leaf, old in choice.old_shapes.items() if old == shape]
    for ending in endings(path):
        if namesakes := [leaf for leaf in alike if leaf.endswith(ending)]:
            return {choice.new_shapes[leaf] for leaf in namesakes}
    return set()
