"""The primitives that read or write at positions which are computed."""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from varpath._core.types import Shape
from varpath._trace.operation import Label, Labels, Operation, axes_that_differ
from varpath._trace.primitives import Category, primitive
from varpath._trace.uses import NO_ORIGIN, Uses
from varpath._trace.values import Dims, Value, View
from varpath._trace.views import computed_view, same_axes, use_all
from varpath._trace.widths import Resized, result_shape_in


@primitive(
    "dynamic_slice",
    "slice_sizes",
    views=same_axes,
    category=Category.MOVE,
    resize=result_shape_in("slice_sizes"),
)
def _dynamic_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not taken whole."""
    return [op.join_except(axes_that_differ(op.shape(), op.result_shape()), Label.FIXED)]


@primitive("dynamic_update_slice")
def _dynamic_update_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not replaced whole."""
    return [op.join_except(axes_that_differ(op.shape(0), op.shape(1)), Label.FIXED)]


def _gather_labels(op: Operation) -> tuple[Labels, Labels, Labels]:
    """Label the axes of a gather's operand, of its indices, and of its result."""
    numbers = op.params["dimension_numbers"]
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    indices = [("index", axis) for axis in range(len(op.shape(1)) - 1)]
    sizes = [op.result_shape()[axis] for axis in numbers.offset_dims]
    operand, window = _windowed(op.shape(), numbers.collapsed_slice_dims, batching, sizes)
    return operand, [*indices, Label.FIXED], _interleaved(numbers.offset_dims, window, indices)


def _gathered_views(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
    """Keep a matrix that is picked for each token as weights. An embedding's row is data."""
    table, indices = operands
    *_, labels = _gather_labels(op)
    whole_axes = [label for label in labels if isinstance(label, int)]
    if table.view is None or (indices.has_input and len(whole_axes) < 2):
        return use_all(uses, op, operands)
    origins = [table.view.origins[x] if isinstance(x, int) else NO_ORIGIN for x in labels]
    return [computed_view(uses, operands, tuple(origins))]


def _resize_gather(new: Resized) -> Mapping[str, Any]:
    sizes = list(new.op.params["slice_sizes"])
    for axis, length in enumerate(new.op.shape()):
        if sizes[axis] == length:
            sizes[axis] = new.operands[0][axis]
    return {"slice_sizes": tuple(sizes)}


@primitive(
    "gather",
    "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    views=_gathered_views,
    resize=_resize_gather,
)
def _gather(op: Operation) -> list[Dims]:
    """Pass on the axes that are taken whole, and those of the indices. Fix the others."""
    operand, indices, result = _gather_labels(op)
    return [op.join([operand, indices], result)]


@primitive(
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr",
)
def _scatter(op: Operation) -> list[Dims]:
    """Join the axes that are written whole, and those of a batch. Fix the others."""
    numbers = op.params["dimension_numbers"]
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    indices: list[Hashable] = [Label.FIXED] * (len(op.shape(1)) - 1)
    for axis in batching.values():
        indices[axis] = ("index", axis)
    sizes = [op.shape(2)[axis] for axis in numbers.update_window_dims]
    operand, window = _windowed(op.shape(), numbers.inserted_window_dims, batching, sizes)
    updates = _interleaved(numbers.update_window_dims, window, indices)
    return [op.join([operand, [*indices, Label.FIXED], updates], operand)]


def _windowed(
    shape: Shape, indexed: Container[int], batching: Mapping[int, int], sizes: Sequence[int]
) -> tuple[Labels, Labels]:
    """Label the operand of a gather or a scatter, and the axes of its window, of these sizes."""
    operand: list[Hashable] = []
    window: list[Hashable] = []
    for axis, length in enumerate(shape):
        if axis in batching:
            operand.append(("index", batching[axis]))
        elif axis in indexed:
            operand.append(Label.FIXED)
        else:
            is_whole = sizes[len(window)] == length
            window.append(axis if is_whole else Label.FIXED)
            operand.append(window[-1])
    return operand, window


def _interleaved(window_axes: Iterable[int], window: Labels, indices: Labels) -> Labels:
    """Put the labels of a window at some ascending axes, among those of the indices."""
    labels = list(indices)
    for axis, label in zip(window_axes, window, strict=True):
        labels.insert(axis, label)
    return labels
