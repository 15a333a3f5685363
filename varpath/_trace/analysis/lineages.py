"""What becomes of operands that are weights: the ways that a primitive can register."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jax.extend.core import Literal

from varpath._trace.analysis.uses import (
    NO_ORIGIN,
    Factor,
    Use,
    Uses,
    is_plain_view,
    origin_dims,
    origins_on,
)
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import Operation, without_axes
from varpath._trace.dimensions.values import LeafAxis, Origins, Value, View

# Notes the uses of an operation's operands, and returns the view that each result is.
ViewRule: TypeAlias = Callable[[Uses, Operation, Sequence[Value]], Sequence[View | None]]
Move: TypeAlias = Callable[[Operation, Origins], Origins]
OriginsOf: TypeAlias = Callable[[Operation, Sequence[Value]], Origins]  # Of a result.
SummedAxes: TypeAlias = Callable[[Operation], Sequence[Sequence[int]]]  # In two operands.


def use_all(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
    """Count every operand as incoming. The results are no weights."""
    for operand in operands:
        uses.add(operand)
    return op.for_each_result(None)


def same_views(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
    """Pass each operand on to its own result."""
    return [operand.view for operand in operands]


def moved(move: Move) -> ViewRule:
    """Return the rule for results that are views of the first operand, with its axes moved."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        first, *indices = operands
        use_all(uses, op, indices)
        if first.view is None:
            return op.for_each_result(None)
        return op.for_each_result(first.view._replace(origins=move(op, first.view.origins)))

    return follow


same_axes = moved(lambda op, origins: origins)


def joined(move: Move) -> ViewRule:
    """Return the rule for a result that is a view of all its operands, as a concatenation is."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        views = _views_of(operands)
        if len(views) < len(operands):
            return use_all(uses, op, operands)
        for view in views:  # Their axes are joined, even if nothing follows.
            uses.read.update(dict.fromkeys(view.leaves))
        origins = move(op, _all_origins(views, len(op.shape())))
        is_computed = any(view.is_computed for view in views)
        absorbed = frozenset().union(*(view.absorbed for view in views))
        return [View((), origins, is_computed, absorbed, any(view.is_trained for view in views))]

    return follow


def _views_of(operands: Sequence[Value]) -> list[View]:
    return [operand.view for operand in operands if operand.view]


def _all_origins(views: Sequence[View], ndim: int) -> Origins:
    origins = [NO_ORIGIN] * ndim
    for view in views:
        for axis, own in enumerate(view.origins):
            origins[axis] |= own
    return tuple(origins)


def computed(origins_of: OriginsOf) -> ViewRule:
    """Return the rule for results that are still weights, unless an operand comes from an input."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        if any(operand.has_input and not operand.view for operand in operands):
            return use_all(uses, op, operands)
        if len(op.equation.outvars) != 1:
            return use_all(uses, op, operands)
        return [computed_view(uses, operands, origins_of(op, operands))]

    return follow


def computed_view(uses: Uses, operands: Sequence[Value], origins: Origins) -> View:
    """Return the view of an array with these origins, which absorbs the operands' other axes."""
    passed_on = NO_ORIGIN.union(*origins)
    absorbed: set[tuple[LeafAxis, Dim]] = set()
    for operand in operands:
        uses.add(operand, Use.IN_WEIGHTS)
        # A scalar, such as a penalty on all the weights, says nothing about their direction.
        if operand.view and origins:
            absorbed |= operand.view.absorbed
            absorbed.update(pair for pair in origin_dims(operand) if pair[0] not in passed_on)
    is_trained = any(view.is_trained for view in _views_of(operands))
    return View((), origins, True, frozenset(absorbed), is_trained)


def _no_origins(op: Operation, operands: Sequence[Value]) -> Origins:
    return (NO_ORIGIN,) * len(op.result_shape())


def _origins_of_first(op: Operation, operands: Sequence[Value]) -> Origins:
    return _all_origins(_views_of(operands[:1]), len(op.result_shape()))


def _origins_of_one_factor(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take one factor on each axis, since halving both would quarter the product.

    A kernel goes before its scale, which has fewer axes, and before a mask, which is not trained.
    """

    def likeness_to_a_kernel(view: View) -> tuple[int, bool]:
        return len(list(filter(None, view.origins))), view.is_trained

    origins = list(_no_origins(op, operands))
    for view in sorted(_views_of(operands), key=likeness_to_a_kernel, reverse=True):
        for axis, own in enumerate(view.origins):
            origins[axis] = origins[axis] or own
    return tuple(origins)


def _origins_of_terms(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take all the terms of a sum. With a number among them, as in `1 + scale`, 0 is not 0."""
    for variable in op.equation.invars:
        if isinstance(variable, Literal) and np.any(variable.val):
            return _no_origins(op, operands)
    return _all_origins(_views_of(operands), len(op.result_shape()))


def _origins_of_cases(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take all the cases of a `where`, unless one is some other function of the weights."""
    views = _views_of(operands[1:])
    if not all(any(view.origins) for view in views):
        return _no_origins(op, operands)
    return _all_origins(views, len(op.result_shape()))


any_function = computed(_no_origins)
keeps_zero = computed(_origins_of_first)
scaled = computed(_origins_of_one_factor)
added = computed(_origins_of_terms)
masked = computed(_origins_of_cases)


def is_outgoing(value: Value, other: Value) -> bool:
    """Tell whether an operand of a product is the weights that read the other one."""
    return is_plain_view(value) or (value.view is not None and other.has_input)


def product_views(summed_axes: SummedAxes, origins_of: OriginsOf = _no_origins) -> ViewRule:
    """Return the rule for a product. `origins_of` serves a product of weights, as in LoRA."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        left, right = map(Factor, operands[:2], summed_axes(op))
        has_input = left.value.has_input or right.value.has_input
        origins = () if has_input else origins_of(op, operands)
        is_of_weights = not has_input and all(origins_on(*factor) for factor in (left, right))
        if is_of_weights:
            uses.products_of_weights.append((left, right))
        for factor, other in ((left, right), (right, left)):
            value = factor.value
            uses.add(value, Use.IN_WEIGHTS)
            if not is_of_weights:
                use = Use.OUTGOING if is_outgoing(value, other.value) else Use.INCOMING
                uses.add(value, use, factor.summed)
            if not any(origins):
                others = without_axes(range(len(value.dims)), factor.summed)
                for origin, dim in origin_dims(value, others):
                    uses.by_axis[origin].add((dim, Use.INCOMING))
        use_all(uses, op, operands[2:])
        return [View((), origins, is_computed=True) if any(origins) else None]

    return follow
