"""Products and convolutions, which sum over the units that their weights read."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from varpath._trace.analysis.lineages import product_lineages
from varpath._trace.analysis.positions import BY_HAND
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.analysis.uses import NO_ORIGIN
from varpath._trace.dimensions.algebra import Dim, fix, product
from varpath._trace.dimensions.operation import (
    Label,
    Labels,
    Operation,
    UnknownFormError,
    without_axes,
)
from varpath._trace.dimensions.reasons import ORDER_MATTERS, Reason
from varpath._trace.dimensions.values import Dims, LeafAxis, Origins, Value
from varpath._trace.dimensions.widths import Resized


def _operand_labels(ndim: int, side: int, summed: Sequence[int], batch: Sequence[int]) -> Labels:
    labels: list[Hashable] = [(side, axis) for axis in range(ndim)]
    for number, axis in enumerate(summed):
        labels[axis] = ("sum", number)
    for number, axis in enumerate(batch):
        labels[axis] = ("batch", number)
    return labels


def _product_labels(op: Operation, numbers: Any) -> tuple[list[Hashable], list[Hashable], Labels]:
    """Label the axes of a product's left operand, of its right operand, and of its result."""
    summed, batch = numbers
    sides = []
    result: list[Hashable] = [("batch", number) for number in range(len(batch[0]))]
    for side in (0, 1):
        labels = _operand_labels(len(op.inputs[side]), side, summed[side], batch[side])
        sides.append(list(labels))
        result += without_axes(labels, {*summed[side], *batch[side]})
    return sides[0], sides[1], result


def _summed_by_dot(op: Operation) -> Sequence[Sequence[int]]:
    return list(op.params["dimension_numbers"][0])


def _origins_of_dot(op: Operation, operands: Sequence[Value]) -> Origins:
    # A row of zeros on the left, or a column of zeros on the right, stays zero.
    *sides, result = _product_labels(op, op.params["dimension_numbers"])
    by_label: dict[Hashable, frozenset[LeafAxis]] = {}
    for labels, operand in zip(sides, operands, strict=True):
        if operand.lineage:
            by_label.update(zip(labels, operand.lineage.origins, strict=True))
    return tuple(by_label.get(label, NO_ORIGIN) for label in result)


@primitive(
    "dot_general",
    "dimension_numbers",
    lineages=product_lineages(_summed_by_dot, _origins_of_dot),
    summed=_summed_by_dot,
    category=Category.PRODUCT,
)
def _dot(op: Operation) -> list[Dims]:
    """Join the axes that are summed over, and those of a batch."""
    left, right, result = _product_labels(op, op.params["dimension_numbers"])
    return [op.join([left, right], result)]


def _summed_by_ragged_dot(op: Operation) -> Sequence[Sequence[int]]:
    return list(op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0])


@primitive(
    "ragged_dot_general",
    "group_offset ragged_dot_dimension_numbers",
    lineages=product_lineages(_summed_by_ragged_dot),
    summed=_summed_by_ragged_dot,
    category=Category.PRODUCT,
)
def _ragged_dot(op: Operation) -> list[Dims]:
    """Multiply spans of rows by one matrix each. The order of the rows and matrices matters."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    if len(numbers.rhs_group_dimensions) != 1 or len(op.shape(2)) != 1:
        raise UnknownFormError
    (rows,), (groups,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    left, right, labels = _product_labels(op, numbers.dot_dimension_numbers)
    result: list[Hashable] = []
    for label in labels:
        if label == (0, rows):
            result.append(Label.FIXED)
        elif label != (1, groups):
            result.append(label)
    if experts := op.inputs[1][groups]:
        fix(experts, Reason(ORDER_MATTERS, op.joiner.site, BY_HAND))
    left[rows] = right[groups] = Label.FIXED
    return [op.join([left, right, [Label.FIXED]], result)]


def _summed_by_convolution(op: Operation) -> Sequence[Sequence[int]]:
    image_spec, kernel_spec, _ = op.params["dimension_numbers"]
    return [image_spec[1]], [kernel_spec[1]]


def _resize_convolution(new: Resized) -> Mapping[str, Any]:
    (channels,), (inputs,) = _summed_by_convolution(new.op)
    image_spec, _, result_spec = new.op.params["dimension_numbers"]
    return {
        "feature_group_count": new.operands[0][channels] // new.operands[1][inputs],
        "batch_group_count": new.operands[0][image_spec[0]] // new.results[0][result_spec[0]],
    }


@primitive(
    "conv_general_dilated",
    "batch_group_count dimension_numbers feature_group_count lhs_dilation padding rhs_dilation "
    "window_strides",
    lineages=product_lineages(_summed_by_convolution),
    summed=_summed_by_convolution,
    resize=_resize_convolution,
    category=Category.PRODUCT,
)
def _convolution(op: Operation) -> list[Dims]:
    """Sum over the input channels of each group, and fix the spatial axes.

    The groups divide the image's channels. In the gradient of such a kernel they divide its batch.
    """
    if 0 in (*op.shape(0), *op.shape(1)):
        raise UnknownFormError
    image_spec, kernel_spec, result_spec = op.params["dimension_numbers"]
    batch, channels, *image = (op.inputs[0][axis] for axis in image_spec)
    outputs, inputs, *window = (op.inputs[1][axis] for axis in kernel_spec)
    batch_size, width, *lengths = (op.result_shape()[axis] for axis in result_spec)
    batch_groups, channel_groups = op.params["batch_group_count"], op.params["feature_group_count"]
    groups = batch_groups * channel_groups  # JAX allows only one of them to be more than 1.

    spatial = [Label.FIXED] * len(image)
    image_dims = *_by_group(op, batch, batch_groups), *_by_group(op, channels, channel_groups)
    kernel_dims = *_by_group(op, outputs, groups), inputs
    operands: list[tuple[Dims, Labels]] = [
        ((*image_dims, *image), ["group", "batch", "group", "input", *spatial]),
        ((*kernel_dims, *window), ["group", "output", "input", *spatial]),
    ]
    shape = (batch_size, groups, width // groups, *lengths)
    labels = ["batch", "group", "output", *spatial]
    batch, group, output, *image = op.joiner.join(operands, labels, shape)

    channels = None
    if group or output:
        explicit = op.joiner.explicit
        channels = product(explicit(group, groups), explicit(output, width // groups))
    by_axis = dict(zip(result_spec, (batch, channels, *image), strict=True))
    return [tuple(by_axis[axis] for axis in range(len(by_axis)))]


def _by_group(op: Operation, dim: Dim | None, groups: int) -> Dims:
    """Factor an axis of a convolution into its groups, and the positions in one group."""
    if dim is None:
        return None, None
    factors = op.joiner.factor(dim, groups)
    return tuple(factor if factor.size != 1 else None for factor in factors)
