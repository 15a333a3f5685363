"""The widths of results that are constant along an axis, such as a gradient of zeros."""

from collections.abc import Sequence

import numpy as np

from varpath._core.errors import VarpathError, at
from varpath._core.index import IndexedTree
from varpath._core.spelling import endings
from varpath._core.types import Array, Shape, Tree
from varpath._trace.choices import Choice
from varpath._trace.evaluator import Evaluator, with_shape
from varpath._trace.operation import axes_that_differ
from varpath._trace.tracing import traced_positions
from varpath._trace.values import Value


def fit_results(
    evaluator: Evaluator,
    choice: Choice,
    result: IndexedTree[Tree],
    values: Sequence[Value],
    arrays: Sequence[Array],
) -> list[Array]:
    """Give such axes the length that they have in the leaf of the same name, or else raise."""
    widths: set[int] = set()
    for path, old in choice.old_shapes.items():
        widths.update(old[axis] for axis in axes_that_differ(old, choice.new_shapes[path]))
    widths |= evaluator.widths.old_lengths()
    fitted = list(arrays)
    for number, (path, leaf) in enumerate(result.by_path(traced_positions(result)).items()):
        dims = values[number].dims
        unknown = [axis for axis, dim in enumerate(dims) if not dim and leaf.shape[axis] in widths]
        if not unknown:
            continue
        shapes = _new_shapes_of_namesakes(choice, path, leaf.shape)
        if len(shapes) != 1:
            raise VarpathError(
                f"the result {at(path)} is constant along axis {unknown[0]}, so nothing shows "
                f"whether its {leaf.shape[unknown[0]]} positions count the units. Compute it "
                "outside fn, or from an array of that shape, as in `0 * h`."
            )
        (like,), shape = shapes, list(np.shape(arrays[number]))
        for axis in unknown:
            shape[axis] = like[axis]
        fitted[number] = with_shape(arrays[number], tuple(shape))
    return fitted


def _new_shapes_of_namesakes(choice: Choice, path: str, shape: Shape) -> set[Shape]:
    """Return the new shapes of the leaves of this shape whose paths end most like a result's."""
    alike = [leaf for leaf, old in choice.old_shapes.items() if old == shape]
    for ending in endings(path):
        if namesakes := [leaf for leaf in alike if leaf.endswith(ending)]:
            return {choice.new_shapes[leaf] for leaf in namesakes}
    return set()
