"""The primitives that read or write at positions which are computed.

An axis that is indexed is fixed, unless its index is a position that `top_k` or `argmax` chose.
It then joins the axis that was ranked.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from varpath._core.types import Shape
from varpath._trace.analysis.lineages import computed_lineage, same_axes, use_all
from varpath._trace.analysis.positions import PositionRule, components_of, fix_except, fix_positions
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.analysis.uses import NO_ORIGIN, Uses
from varpath._trace.dimensions.operation import (
    Label,
    Labels,
    Operation,
    Pick,
    axes_that_differ,
    labels_except,
    with_axis,
    without_axes,
)
from varpath._trace.dimensions.values import Chosen, Dims, Lineage, Meaning, Value, Wrapped
from varpath._trace.dimensions.widths import Resized, result_shape_in

# The chosen positions that pick single elements of the first operand, by axis.
Picked: TypeAlias = dict[int, Chosen]


def _split_indices(
    op: Operation, indices: Mapping[int, Meaning | None], sizes: Sequence[int]
) -> tuple[Picked, list[Meaning]]:
    """Sort the indices of some axes into those that pick, and the others."""
    picked, others = {}, []
    for axis, index in indices.items():
        if isinstance(index, Chosen) and sizes[axis] == 1 and index.dim.size == op.shape()[axis]:
            picked[axis] = index
        elif index:
            others.append(index)
    return picked, others


def _only_picking(
    find: Callable[[Operation], tuple[Picked, list[Meaning]]], indices: slice
) -> PositionRule:
    """Return the rule for positions, given which operands are indices and how to sort those."""

    def rule(op: Operation) -> Sequence[Meaning | None]:
        for meaning in find(op)[1]:
            fix_positions(op.joiner, meaning)
        return fix_except(op, range(len(op.values))[indices])

    return rule


def _read(op: Operation, picked: Picked, labels: Sequence[Labels], result: Labels) -> Dims:
    """Join the operands of a read, and note it if it picks."""
    if not picked:
        return op.join(labels, result)
    with op.joiner.without_notes():
        dims = op.join([_with_apart(labels[0], picked), *labels[1:]], result)
    window = without_axes(op.inputs[0], picked)
    index_axes = op.joiner.loops
    if len(labels) > 1:
        index_axes += op.values[1].dims[:-1]
    for axis, chosen in picked.items():
        op.joiner.merge([(op.inputs[0][axis],), (chosen.dim,)])
        space = (*dims, *op.joiner.loops, chosen.dim)
        # A while loop has no axis of steps that would tell its choices apart.
        op.joiner.picks.append(
            Pick(chosen, window, () if op.joiner.is_in_while else index_axes, space)
        )
    return dims


def _write(op: Operation, picked: Picked, labels: Sequence[Labels]) -> Dims:
    """Join the operands of a write. The result has the ranked dimensions, even if it had none."""
    operand = _with_apart(labels[0], picked)
    dims = op.join([operand, *labels[1:]], operand)
    for axis, chosen in picked.items():
        op.joiner.merge([(op.inputs[0][axis],), (chosen.dim,)])
        dims = with_axis(dims, axis, chosen.dim)
    return dims


def _with_apart(labels: Labels, axes: Container[int]) -> Labels:
    return [Label.APART if axis in axes else label for axis, label in enumerate(labels)]


def _slice_indices(op: Operation) -> tuple[Picked, list[Meaning]]:
    indices = dict(enumerate(value.meaning for value in op.values[1:]))
    return _split_indices(op, indices, op.result_shape())


@primitive(
    "dynamic_slice",
    "slice_sizes",
    lineages=same_axes,
    category=Category.MOVE,
    positions=_only_picking(_slice_indices, slice(1, None)),
    resize=result_shape_in("slice_sizes"),
)
def _dynamic_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not taken whole."""
    sliced = axes_that_differ(op.shape(), op.result_shape())
    labels = labels_except(len(op.shape()), sliced, Label.FIXED)
    return [_read(op, _slice_indices(op)[0], [labels], labels)]


def _update_indices(op: Operation) -> tuple[Picked, list[Meaning]]:
    indices = dict(enumerate(value.meaning for value in op.values[2:]))
    return _split_indices(op, indices, op.shape(1))


@primitive("dynamic_update_slice", positions=_only_picking(_update_indices, slice(2, None)))
def _dynamic_update_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not replaced whole."""
    partial = axes_that_differ(op.shape(0), op.shape(1))
    labels = labels_except(len(op.shape()), partial, Label.FIXED)
    return [_write(op, _update_indices(op)[0], [labels, labels])]


def _vector_indices(
    op: Operation, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[Picked, list[Meaning]]:
    if isinstance(op.values[1].meaning, Wrapped):
        return {}, [op.values[1].meaning]
    return _split_indices(op, dict(zip(axes, components_of(op, 1), strict=True)), sizes)


def _gather_indices(op: Operation) -> tuple[Picked, list[Meaning]]:
    axes = op.params["dimension_numbers"].start_index_map
    return _vector_indices(op, axes, op.params["slice_sizes"])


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


def _gathered_lineages(
    uses: Uses, op: Operation, operands: Sequence[Value]
) -> Sequence[Lineage | None]:
    """Keep a matrix that is picked for each token as weights. An embedding's row is data."""
    table, indices = operands
    *_, labels = _gather_labels(op)
    whole_axes = [label for label in labels if isinstance(label, int)]
    if table.lineage is None or (indices.has_input and len(whole_axes) < 2):
        return use_all(uses, op, operands)
    origins = [table.lineage.origins[x] if isinstance(x, int) else NO_ORIGIN for x in labels]
    return [computed_lineage(uses, operands, tuple(origins))]


def _resize_gather(new: Resized) -> Mapping[str, Any]:
    sizes = list(new.op.params["slice_sizes"])
    for axis, length in enumerate(new.op.shape()):
        if sizes[axis] == length:
            sizes[axis] = new.operands[0][axis]
    return {"slice_sizes": tuple(sizes)}


@primitive(
    "gather",
    "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    lineages=_gathered_lineages,
    positions=_only_picking(_gather_indices, slice(1, 2)),
    resize=_resize_gather,
)
def _gather(op: Operation) -> list[Dims]:
    """Pass on the axes that are taken whole, and those of the indices. Fix the others."""
    operand, indices, result = _gather_labels(op)
    return [_read(op, _gather_indices(op)[0], [operand, indices], result)]


def _scatter_indices(op: Operation) -> tuple[Picked, list[Meaning]]:
    numbers = op.params["dimension_numbers"]
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = [1] * len(op.shape())
    window_axes = without_axes(range(len(sizes)), single)
    for axis, update_axis in zip(window_axes, numbers.update_window_dims, strict=True):
        sizes[axis] = op.shape(2)[update_axis]
    return _vector_indices(op, numbers.scatter_dims_to_operand_dims, sizes)


@primitive(
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr",
    positions=_only_picking(_scatter_indices, slice(1, 2)),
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
    return [_write(op, _scatter_indices(op)[0], [operand, [*indices, Label.FIXED], updates])]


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
