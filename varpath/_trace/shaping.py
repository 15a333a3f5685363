"""The rules of the primitives that move elements without computing."""

import functools
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence

from varpath._core.types import Shape
from varpath._trace.algebra import Dim, concatenation, product
from varpath._trace.operation import Dims, Label, Labels, Operation
from varpath._trace.reasons import ORDER_MATTERS, Reason


def transpose(op: Operation) -> list[Dims]:
    """Reorder the axes."""
    return [tuple(op.inputs[0][axis] for axis in op.params["permutation"])]


def squeeze(op: Operation) -> list[Dims]:
    """Drop axes of length 1."""
    return [tuple(d for axis, d in enumerate(op.inputs[0]) if axis not in op.params["dimensions"])]


def broadcast(op: Operation) -> list[Dims]:
    """Add axes, along which the result is constant."""
    placed = dict(zip(op.params["broadcast_dimensions"], op.inputs[0], strict=True))
    return [tuple(map(placed.get, range(len(op.result_shape()))))]


def reshape_groups(op: Operation) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of a reshape's old and new axes that hold the same elements."""
    old, new = op.shape(), op.result_shape()
    if 0 in old:
        return
    order = op.params.get("dimensions") if "new_sizes" in op.params else None
    old_axes = (axis for axis in order or range(len(old)) if old[axis] > 1)
    new_axes = (axis for axis in range(len(new)) if new[axis] > 1)
    for first in old_axes:
        ours, theirs = [first], []
        old_size, new_size = old[first], 1
        while old_size != new_size:
            if old_size < new_size:
                ours.append(next(old_axes))
                old_size *= old[ours[-1]]
            else:
                theirs.append(next(new_axes))
                new_size *= new[theirs[-1]]
        yield ours, theirs


def reshape(op: Operation) -> list[Dims]:
    """Multiply each run of old axes, and factor the product into the new ones."""
    (dims,), old, new = op.inputs, op.shape(), op.result_shape()
    result: list[Dim | None] = [None] * len(new)
    for ours, theirs in reshape_groups(op):
        if any(dims[axis] for axis in ours):
            rest = functools.reduce(product, [op.joiner.explicit(dims[a], old[a]) for a in ours])
            for axis in theirs:
                result[axis], rest = op.joiner.factor(rest, new[axis])
    return [tuple(result)]


def tile(op: Operation) -> list[Dims]:
    """Repeat whole axes."""
    pairs = zip(op.params["reps"], op.inputs[0], strict=True)
    return [tuple(product(Dim(count), dim) if dim and count else None for count, dim in pairs)]


def _with_axis(dims: Dims, axis: int, dim: Dim | None) -> Dims:
    return (*dims[:axis], dim if dim and dim.size > 1 else None, *dims[axis + 1 :])


def _side_by_side(op: Operation, pieces: Iterable[tuple[Dim | None, int]]) -> Dim | None:
    terms = [op.joiner.explicit(dim, size) for dim, size in pieces if size]
    return concatenation(terms) if terms else None


def _pieces(op: Operation, dim: Dim | None, sizes: Sequence[int]) -> list[Dim | None]:
    if dim is None:
        return [None] * len(sizes)
    pieces = iter(op.joiner.split(dim, [int(size) for size in sizes if size]))
    return [next(pieces) if size else None for size in sizes]


def concatenate(op: Operation) -> list[Dims]:
    """Lay one axis of the operands side by side, and join the others."""
    axis = op.params["dimension"]
    pieces = [(dims[axis], op.shape(i)[axis]) for i, dims in enumerate(op.inputs)]
    return [_with_axis(op.join_except([axis], Label.APART), axis, _side_by_side(op, pieces))]


def pad(op: Operation) -> list[Dims]:
    """Put constant runs on either side of some axes. Any other padding fixes its axis."""
    padded = {a: widths for a, widths in enumerate(op.params["padding_config"]) if any(widths)}
    dims = op.join_except(padded, Label.APART)
    for axis, (before, after, between) in padded.items():
        dim = op.inputs[0][axis]
        if between or min(before, after) < 0:
            dim = _fixed_instead(op, dim, op.result_shape()[axis])
        else:
            dim = _side_by_side(op, [(None, before), (dim, op.shape()[axis]), (None, after)])
        dims = _with_axis(dims, axis, dim)
    return [dims]


def _fixed_instead(op: Operation, dim: Dim | None, size: int) -> Dim:
    op.joiner.fix_all((dim,), ORDER_MATTERS)
    return Dim(size, Reason(ORDER_MATTERS, op.joiner.site))


def split(op: Operation) -> list[Dims]:
    """Cut one axis into consecutive pieces."""
    axis = op.params["axis"]
    dims = op.join_except([axis], Label.APART)
    return [_with_axis(dims, axis, d) for d in _pieces(op, op.inputs[0][axis], op.params["sizes"])]


def static_slice(op: Operation) -> list[Dims]:
    """Take a piece of some axes. Every n-th position is one column of a reshape."""
    old, new = op.shape(), op.result_shape()
    sliced = [axis for axis in range(len(old)) if old[axis] != new[axis]]
    dims = op.join_except(sliced, Label.APART)
    for axis in sliced:
        dim, start = op.inputs[0][axis], op.params["start_indices"][axis]
        stride = op.params["strides"][axis] if op.params["strides"] else 1
        if dim is None or not new[axis]:
            continue
        if stride == 1 or new[axis] == 1:
            dim = _pieces(op, dim, [start, new[axis], old[axis] - start - new[axis]])[1]
        elif new[axis] * stride == old[axis]:
            dim, column = op.joiner.factor(dim, new[axis])
            _pieces(op, column, [start, 1, stride - start - 1])
        else:
            dim = _fixed_instead(op, dim, new[axis])
        dims = _with_axis(dims, axis, dim)
    return [dims]


def dynamic_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not taken whole."""
    pairs = enumerate(zip(op.shape(), op.result_shape(), strict=True))
    return [op.join_except([axis for axis, (a, b) in pairs if a != b], Label.FIXED)]


def dynamic_update_slice(op: Operation) -> list[Dims]:
    """Fix the axes that are not replaced whole."""
    pairs = enumerate(zip(op.shape(0), op.shape(1), strict=True))
    return [op.join_except([axis for axis, (a, b) in pairs if a != b], Label.FIXED)]


def _with_fixed_axis(ndim: int, axis: int) -> Labels:
    return [*range(axis), Label.FIXED, *range(axis, ndim)]


def stack(op: Operation) -> list[Dims]:
    """Join the operands, and add a fixed axis."""
    ndim = len(op.shape())
    return [op.join([range(ndim)] * len(op.inputs), _with_fixed_axis(ndim, op.params["axis"]))]


def unstack(op: Operation) -> list[Dims]:
    """Fix one axis, and drop it."""
    ndim = len(op.shape()) - 1
    if not op.equation.outvars:
        return []
    dims = op.join([_with_fixed_axis(ndim, op.params["axis"])], range(ndim))
    return [dims] * len(op.equation.outvars)


def gather(op: Operation) -> list[Dims]:
    """Pass on the axes that are taken whole, and those of the indices. Fix the others."""
    numbers = op.params["dimension_numbers"]
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    indices = [("index", axis) for axis in range(len(op.shape(1)) - 1)]
    sizes = [op.result_shape()[axis] for axis in numbers.offset_dims]
    operand, window = _windowed(op.shape(), numbers.collapsed_slice_dims, batching, sizes)
    result = _interleaved(numbers.offset_dims, window, indices)
    return [op.join([operand, [*indices, Label.FIXED]], result)]


def scatter(op: Operation) -> list[Dims]:
    """Join the axes that are written whole, and those of a batch. Fix the others."""
    numbers = op.params["dimension_numbers"]
    batching = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    indices = [
        ("index", axis) if axis in batching.values() else Label.FIXED
        for axis in range(len(op.shape(1)) - 1)
    ]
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
            window.append(axis if sizes[len(window)] == length else Label.FIXED)
            operand.append(window[-1])
    return operand, window


def _interleaved(window_axes: Container[int], window: Labels, indices: Labels) -> Labels:
    ours, theirs = iter(window), iter(indices)
    return [next(ours if a in window_axes else theirs) for a in range(len(window) + len(indices))]
