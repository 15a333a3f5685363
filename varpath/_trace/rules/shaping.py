"""The primitives that move elements to places that are known in advance."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from varpath._core.types import Length, T
from varpath._trace.analysis.lineages import joined, moved, same_axes
from varpath._trace.analysis.positions import same_elements, side_by_side, some_elements
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.analysis.uses import NO_ORIGIN
from varpath._trace.dimensions.algebra import Dim, concatenation, is_symbolic, product
from varpath._trace.dimensions.operation import (
    Label,
    Labels,
    Operation,
    axes_that_differ,
    with_axis,
    without_axes,
)
from varpath._trace.dimensions.reasons import ORDER_MATTERS, Reason
from varpath._trace.dimensions.values import Dims, Origins
from varpath._trace.dimensions.widths import Resized, result_shape_in


def _transposed(op: Operation, items: Sequence[T]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in op.params["permutation"])


@primitive(
    "transpose",
    "permutation",
    lineages=moved(_transposed),
    category=Category.MOVE,
    positions=same_elements,
)
def _transpose(op: Operation) -> list[Dims]:
    """Reorder the axes."""
    return [_transposed(op, op.inputs[0])]


def _squeezed(op: Operation, items: Sequence[T]) -> tuple[T, ...]:
    return without_axes(items, op.params["dimensions"])


@primitive(
    "squeeze",
    "dimensions",
    lineages=moved(_squeezed),
    category=Category.MOVE,
    positions=same_elements,
)
def _squeeze(op: Operation) -> list[Dims]:
    """Drop axes of length 1."""
    return [_squeezed(op, op.inputs[0])]


def _with_new_axes(op: Operation, items: Sequence[T], filler: T) -> tuple[T, ...]:
    placed = [filler] * len(op.result_shape())
    for axis, item in zip(op.params["broadcast_dimensions"], items, strict=True):
        placed[axis] = item
    return tuple(placed)


@primitive(
    "broadcast_in_dim",
    "broadcast_dimensions shape",
    lineages=moved(lambda op, origins: _with_new_axes(op, origins, NO_ORIGIN)),
    category=Category.MOVE,
    positions=same_elements,
    resize=result_shape_in("shape"),
)
def _broadcast(op: Operation) -> list[Dims]:
    """Add axes, along which the result is constant."""
    return [_with_new_axes(op, op.inputs[0], None)]


def _reshape_groups(op: Operation) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the fewest old and new axes at a time that hold the same elements.

    From `(2, 3, 8)` to `(6, 2, 4)`, these are `([0, 1], [0])` and then `([2], [1, 2])`.
    """
    old_shape, new_shape = op.shape(), op.result_shape()
    if 0 in old_shape:
        return
    order = op.params["dimensions"] or range(len(old_shape))
    old_axes = [axis for axis in order if old_shape[axis] != 1]
    new_axes = [axis for axis, length in enumerate(new_shape) if length != 1]
    while old_axes:
        old_group, new_group = [old_axes.pop(0)], []
        old_size, new_size = old_shape[old_group[0]], 1
        while old_size != new_size:
            if old_axes and (not new_axes or _is_smaller(old_size, new_size)):
                old_group.append(old_axes.pop(0))
                old_size *= old_shape[old_group[-1]]
            else:
                new_group.append(new_axes.pop(0))
                new_size *= new_shape[new_group[-1]]
        yield old_group, new_group


def _is_smaller(a: Length, b: Length) -> bool:
    # Symbolic lengths have no order. A wrong answer only makes a group larger than it need be.
    return bool(a % b != 0 if is_symbolic(a, b) else a < b)


def _reshaped_origins(op: Operation, origins: Origins) -> Origins:
    reshaped = [NO_ORIGIN] * len(op.result_shape())
    for old_group, new_group in _reshape_groups(op):
        for axis in new_group:
            reshaped[axis] = NO_ORIGIN.union(*(origins[old] for old in old_group))
    return tuple(reshaped)


@primitive(
    "reshape",
    "dimensions new_sizes",
    lineages=moved(_reshaped_origins),
    category=Category.MOVE,
    positions=same_elements,
    resize=result_shape_in("new_sizes"),
)
def _reshape(op: Operation) -> list[Dims]:
    """Multiply each group of old axes, and factor the product into the new ones."""
    dims, old_shape, new_shape = op.inputs[0], op.shape(), op.result_shape()
    result: list[Dim | None] = [None] * len(new_shape)
    for old_group, new_group in _reshape_groups(op):
        if not any(dims[axis] for axis in old_group):
            continue
        factors = [op.joiner.explicit(dims[axis], old_shape[axis]) for axis in old_group]
        rest = functools.reduce(product, factors)
        for axis in new_group:
            result[axis], rest = op.joiner.factor(rest, new_shape[axis])
    return [tuple(result)]


def _resize_tile(new: Resized) -> Mapping[str, Any]:
    lengths = zip(new.operands[0], new.results[0], strict=True)
    return {"reps": tuple(after // (before or 1) for before, after in lengths)}


@primitive("tile", "reps", category=Category.MOVE, resize=_resize_tile)
def _tile(op: Operation) -> list[Dims]:
    """Repeat whole axes."""
    dims = list(op.inputs[0])
    for axis, count in enumerate(op.params["reps"]):
        dim = dims[axis]
        dims[axis] = product(op.joiner.written_out(count), dim) if dim and count else None
    return [tuple(dims)]


@primitive("rev", "dimensions", lineages=same_axes, category=Category.MOVE)
def _reverse(op: Operation) -> list[Dims]:
    """Fix the reversed axes."""
    return [op.join_except(op.params["dimensions"], Label.FIXED)]


def _side_by_side(op: Operation, pieces: Iterable[tuple[Dim | None, int]]) -> Dim | None:
    terms = [op.joiner.explicit(dim, size) for dim, size in pieces if size]
    return concatenation(terms) if terms else None


def _pieces(op: Operation, dim: Dim | None, sizes: Sequence[int]) -> list[Dim | None]:
    """Split a dimension, also into pieces of no length."""
    if dim is None:
        return [None] * len(sizes)
    pieces = iter(op.joiner.split(dim, [size for size in sizes if size]))
    return [next(pieces) if size else None for size in sizes]


def _fixed_instead(op: Operation, dim: Dim | None, size: int) -> Dim:
    op.joiner.fix_all((dim,), ORDER_MATTERS)
    return Dim(size, Reason(ORDER_MATTERS, op.joiner.site))


@primitive(
    "concatenate", "dimension", lineages=joined(lambda op, origins: origins), positions=side_by_side
)
def _concatenate(op: Operation) -> list[Dims]:
    """Lay one axis of the operands side by side, and join the others."""
    axis = op.params["dimension"]
    pieces = [(dims[axis], op.shape(i)[axis]) for i, dims in enumerate(op.inputs)]
    others = op.join_except([axis], Label.APART)
    return [with_axis(others, axis, _side_by_side(op, pieces))]


def _resize_pad(new: Resized) -> Mapping[str, Any]:
    config = list(new.op.params["padding_config"])
    for axis, (left, right) in new.op.pieces.items():
        config[axis] = new.widths.length(left), new.widths.length(right), 0
    return {"padding_config": tuple(config)}


@primitive("pad", "padding_config", resize=_resize_pad)
def _pad(op: Operation) -> list[Dims]:
    """Put constant spans on either side of some axes. Any other padding fixes its axis."""
    config = op.params["padding_config"]
    padded = [axis for axis, widths in enumerate(config) if any(widths)]
    dims = op.join_except(padded, Label.APART)
    for axis in padded:
        before, after, between = config[axis]
        dim = op.inputs[0][axis]
        if between or is_symbolic(before, after) or min(before, after) < 0:
            dim = _fixed_instead(op, dim, op.result_shape()[axis])
        else:
            left, right = (
                op.joiner.written_out(size) if size else None for size in (before, after)
            )
            op.pieces[axis] = left, right
            dim = _side_by_side(op, [(left, before), (dim, op.shape()[axis]), (right, after)])
        dims = with_axis(dims, axis, dim)
    return [dims]


def _resize_split(new: Resized) -> Mapping[str, Any]:
    return {"sizes": tuple(shape[new.op.params["axis"]] for shape in new.results)}


@primitive(
    "split",
    "axis sizes",
    lineages=same_axes,
    category=Category.MOVE,
    positions=some_elements,
    resize=_resize_split,
)
def _split(op: Operation) -> list[Dims]:
    """Cut one axis into consecutive pieces."""
    axis = op.params["axis"]
    others = op.join_except([axis], Label.APART)
    pieces = _pieces(op, op.inputs[0][axis], op.params["sizes"])
    return [with_axis(others, axis, piece) for piece in pieces]


def _resize_slice(new: Resized) -> Mapping[str, Any]:
    params, shape = new.op.params, new.operands[0]
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    strides = list(params["strides"] or [1] * len(shape))
    for axis, length in enumerate(shape):
        if axis in new.op.pieces:
            before, taken, after = map(new.widths.length, new.op.pieces[axis])
            starts[axis], limits[axis] = before, before + taken
            is_strided = new.op.result_shape()[axis] != 1 and strides[axis] != 1
            if is_strided:  # The pieces are of one row.
                limits[axis], strides[axis] = length, before + taken + after
            else:
                strides[axis] = 1
        elif length != new.op.shape()[axis]:  # It is taken whole, or else none of it is.
            starts[axis], limits[axis] = 0, new.results[0][axis]
    return {
        "start_indices": tuple(starts),
        "limit_indices": tuple(limits),
        "strides": params["strides"] and tuple(strides),
    }


@primitive(
    "slice",
    "limit_indices start_indices strides",
    lineages=same_axes,
    category=Category.MOVE,
    positions=some_elements,
    resize=_resize_slice,
)
def _slice(op: Operation) -> list[Dims]:
    """Take a piece of some axes."""
    sliced = axes_that_differ(op.shape(), op.result_shape())
    dims = op.join_except(sliced, Label.APART)
    for axis in sliced:
        dim = op.inputs[0][axis]
        if dim and op.result_shape()[axis]:
            dims = with_axis(dims, axis, _slice_of(op, dim, axis))
    return [dims]


def _slice_of(op: Operation, dim: Dim, axis: int) -> Dim | None:
    start, count = op.params["start_indices"][axis], op.result_shape()[axis]
    stride = op.params["strides"][axis] if op.params["strides"] else 1
    if stride == 1 or count == 1:
        op.pieces[axis] = tuple(_pieces(op, dim, [start, count, dim.size - start - count]))
        return op.pieces[axis][1]
    if count * stride != dim.size:
        return _fixed_instead(op, dim, count)
    # Every n-th position is one column of a reshape into rows of n.
    rows, columns = op.joiner.factor(dim, count)
    op.pieces[axis] = tuple(_pieces(op, columns, [start, 1, stride - start - 1]))
    return rows


def _inserted(op: Operation, items: Sequence[T], item: T) -> tuple[T, ...]:
    axis = op.params["axis"]
    return (*items[:axis], item, *items[axis:])


@primitive("stack", "axis", lineages=joined(lambda op, origins: _inserted(op, origins, NO_ORIGIN)))
def _stack(op: Operation) -> list[Dims]:
    """Join the operands, and add a fixed axis."""
    labels: Labels = range(len(op.shape()))
    return [op.join([labels] * len(op.inputs), _inserted(op, labels, Label.FIXED))]


@primitive(
    "unstack",
    "axis",
    lineages=moved(lambda op, origins: without_axes(origins, [op.params["axis"]])),
    category=Category.MOVE,
    positions=some_elements,
)
def _unstack(op: Operation) -> list[Dims]:
    """Fix one axis, and drop it."""
    if not op.eqn.outvars:
        return []
    labels: Labels = range(len(op.shape()) - 1)
    return op.for_each_result(op.join([_inserted(op, labels, Label.FIXED)], labels))
