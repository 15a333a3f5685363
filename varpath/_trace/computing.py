"""The rules of the primitives that compute."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from varpath._trace.algebra import Dim, product
from varpath._trace.operation import Dims, Label, Labels, Operation, UnknownFormError
from varpath._trace.reasons import COUNTED, Reason


def elementwise(op: Operation) -> list[Dims]:
    """Join the operands axis by axis."""
    dims = op.joiner.merge(op.inputs)
    if len(dims) != len(op.result_shape()):
        raise UnknownFormError
    return [dims]


def identity(op: Operation) -> list[Dims]:
    """Return each operand."""
    return op.inputs


def constant(op: Operation) -> list[Dims]:
    """Return results that depend on no operand and no position, if there are any."""
    return [(None,) * len(op.result_shape(i)) for i in range(len(op.equation.outvars))]


def iota(op: Operation) -> list[Dims]:
    """Fix the axis that is counted along."""
    counted = op.joiner.fresh(op.result_shape(), Reason(COUNTED, op.joiner.site))
    return [tuple(d if axis == op.params["dimension"] else None for axis, d in enumerate(counted))]


def _for_each_result(op: Operation, dims: Dims) -> list[Dims]:
    return [dims] * len(op.equation.outvars)


def reduction(op: Operation) -> list[Dims]:
    """Drop axes whose order does not matter."""
    axes = op.params["axes"]
    is_collective = not all(isinstance(axis, int | np.integer) for axis in axes)
    if is_collective or op.params.get("axis_index_groups"):
        raise UnknownFormError
    return [tuple(d for axis, d in enumerate(dims) if axis not in axes) for dims in op.inputs]


def ordered_reduction(op: Operation) -> list[Dims]:
    """Fix the reduced axes, as `argmax` must, or a reduction with the user's own function."""
    axes = op.params.get("axes", op.params.get("dimensions"))
    labels = [Label.FIXED if axis in axes else axis for axis in range(len(op.shape()))]
    kept = [label for label in labels if label is not Label.FIXED]
    return _for_each_result(op, op.join([labels] * len(op.equation.outvars), kept))


def ordered(op: Operation) -> list[Dims]:
    """Fix the axis along which an operation such as `cumsum` or `sort` runs."""
    axis = op.params.get("axis", op.params.get("dimension", -1))  # The oldest `top_k` names none.
    return _for_each_result(op, op.join_except([axis % len(op.shape())], Label.FIXED))


def reverse(op: Operation) -> list[Dims]:
    """Fix the reversed axes."""
    return [op.join_except(op.params["dimensions"], Label.FIXED)]


def fourier(op: Operation) -> list[Dims]:
    """Fix the transformed axes, which are the last."""
    ndim = len(op.shape())
    return [op.join_except(range(ndim - len(op.params["fft_lengths"]), ndim), Label.FIXED)]


def pooling(op: Operation) -> list[Dims]:
    """Fix the axes along which a window slides."""
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    sliding = [
        axis
        for axis, padding in enumerate(op.params["padding"])
        if any(padding) or any(op.params[name][axis] != 1 for name in names)
    ]
    return _for_each_result(op, op.join_except(sliding, Label.FIXED))


def reinterpret(op: Operation) -> list[Dims]:
    """Fix the last axes, where the bits of one element are spread over them."""
    ranks = len(op.shape()), len(op.result_shape())
    old, new = ([a if a < min(ranks) else Label.FIXED for a in range(rank)] for rank in ranks)
    return [op.join([old], new)]


def draw(op: Operation) -> list[Dims]:
    """Add free axes to those of the keys. Independent draws have one distribution in any order."""
    shape = tuple(op.params["shape"])
    if op.result_shape() != (*op.shape(), *shape):
        raise UnknownFormError
    return [(*op.inputs[0], *op.joiner.fresh(shape))]


def _product_labels(op: Operation, numbers: Any) -> tuple[list[Hashable], list[Hashable], Labels]:
    summed, batch = numbers
    sides: list[list[Hashable]] = []
    result: list[Hashable] = [("batch", number) for number in range(len(batch[0]))]
    for side in (0, 1):
        shared: dict[int, Hashable] = {a: ("sum", n) for n, a in enumerate(summed[side])}
        shared |= {axis: ("batch", number) for number, axis in enumerate(batch[side])}
        axes = range(len(op.inputs[side]))
        sides.append([shared.get(axis, (side, axis)) for axis in axes])
        result += [(side, axis) for axis in axes if axis not in shared]
    return sides[0], sides[1], result


def dot(op: Operation) -> list[Dims]:
    """Join the axes that are summed over, and those of a batch."""
    left, right, result = _product_labels(op, op.params["dimension_numbers"])
    return [op.join([left, right], result)]


def ragged_dot(op: Operation) -> list[Dims]:
    """Multiply runs of rows by one matrix each. The order of the rows and matrices matters."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    if len(numbers.rhs_group_dimensions) != 1 or len(op.shape(2)) != 1:
        raise UnknownFormError
    (rows,), (groups,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    left, right, result = _product_labels(op, numbers.dot_dimension_numbers)
    result = [Label.FIXED if x == (0, rows) else x for x in result if x != (1, groups)]
    left[rows] = right[groups] = Label.FIXED
    return [op.join([left, right, [Label.FIXED]], result)]


def convolution(op: Operation) -> list[Dims]:
    """Sum over the input channels of each group, and fix the spatial axes."""
    if op.params["batch_group_count"] != 1 or 0 in (*op.shape(0), *op.shape(1)):
        raise UnknownFormError
    *operand_specs, result_spec = op.params["dimension_numbers"]
    (batch, channels, *image), (outputs, inputs, *window) = (
        [dims[axis] for axis in spec] for dims, spec in zip(op.inputs, operand_specs, strict=True)
    )
    groups, shape = op.params["feature_group_count"], op.result_shape()

    def by_group(dim: Dim | None) -> Dims:
        factors = op.joiner.factor(dim, groups) if dim else (None, None)
        return tuple(factor if factor and factor.size > 1 else None for factor in factors)

    spatial = [Label.FIXED] * len(image)
    operands: list[tuple[Dims, Labels]] = [
        ((batch, *by_group(channels), *image), ["batch", "group", "input", *spatial]),
        ((*by_group(outputs), inputs, *window), ["group", "output", "input", *spatial]),
    ]
    batch_size, width, *lengths = (shape[axis] for axis in result_spec)
    batch, group, output, *image = op.joiner.join(
        operands,
        ["batch", "group", "output", *spatial],
        (batch_size, groups, width // groups, *lengths),
    )
    channels = None
    if group or output:
        explicit = op.joiner.explicit
        channels = product(explicit(group, groups), explicit(output, width // groups))
    placed = dict(zip(result_spec, (batch, channels, *image), strict=True))
    return [tuple(placed[axis] for axis in range(len(shape)))]
