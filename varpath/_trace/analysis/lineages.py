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
    is_plain_weight,
    origin_dims,
    origins_on,
)
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import Operation, without_axes
from varpath._trace.dimensions.values import LeafAxis, Lineage, Origins, Value

# Notes the uses of an operation's operands, and returns each result's lineage.
LineageRule: TypeAlias = Callable[[Uses, Operation, Sequence[Value]], Sequence[Lineage | None]]
Move: TypeAlias = Callable[[Operation, Origins], Origins]
OriginsOf: TypeAlias = Callable[[Operation, Sequence[Value]], Origins]  # Of a result.
SummedAxes: TypeAlias = Callable[[Operation], Sequence[Sequence[int]]]  # In two operands.


def use_all(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
    """Count every operand as incoming. The results are no weights."""
    for operand in operands:
        uses.add(operand)
    return op.for_each_result(None)


def same_lineages(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
    """Pass each operand on to its own result."""
    return [operand.lineage for operand in operands]


def moved(move: Move) -> LineageRule:
    """Return the rule for results that stand for the first operand, with its axes moved."""

    def rule(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
        first, *indices = operands
        use_all(uses, op, indices)
        if first.lineage is None:
            return op.for_each_result(None)
        return op.for_each_result(first.lineage._replace(origins=move(op, first.lineage.origins)))

    return rule


same_axes = moved(lambda op, origins: origins)


def joined(move: Move) -> LineageRule:
    """Return the rule for a result that stands for all its operands, as a concatenation is."""

    def rule(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
        lineages = _lineages_of(operands)
        if len(lineages) < len(operands):
            return use_all(uses, op, operands)
        for lineage in lineages:  # Their axes are joined, even if nothing follows.
            uses.read.update(dict.fromkeys(lineage.leaves))
        origins = move(op, _all_origins(lineages, len(op.shape())))
        is_computed = any(lineage.is_computed for lineage in lineages)
        absorbed = frozenset().union(*(lineage.absorbed for lineage in lineages))
        return [
            Lineage(
                (), origins, is_computed, absorbed, any(lineage.is_trained for lineage in lineages)
            )
        ]

    return rule


def _lineages_of(operands: Sequence[Value]) -> list[Lineage]:
    return [operand.lineage for operand in operands if operand.lineage]


def _all_origins(lineages: Sequence[Lineage], ndim: int) -> Origins:
    origins = [NO_ORIGIN] * ndim
    for lineage in lineages:
        for axis, own in enumerate(lineage.origins):
            origins[axis] |= own
    return tuple(origins)


def computed(origins_of: OriginsOf) -> LineageRule:
    """Return the rule for results that are still weights, unless an operand comes from an input."""

    def rule(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
        if any(operand.has_input and not operand.lineage for operand in operands):
            return use_all(uses, op, operands)
        if len(op.eqn.outvars) != 1:
            return use_all(uses, op, operands)
        return [computed_lineage(uses, operands, origins_of(op, operands))]

    return rule


def computed_lineage(uses: Uses, operands: Sequence[Value], origins: Origins) -> Lineage:
    """Return a lineage with these origins, which absorbs the operands' other axes."""
    passed_on = NO_ORIGIN.union(*origins)
    absorbed: set[tuple[LeafAxis, Dim]] = set()
    for operand in operands:
        uses.add(operand, Use.IN_WEIGHTS)
        # A scalar, such as a penalty on all the weights, says nothing about their direction.
        if operand.lineage and origins:
            absorbed |= operand.lineage.absorbed
            absorbed.update(pair for pair in origin_dims(operand) if pair[0] not in passed_on)
    is_trained = any(lineage.is_trained for lineage in _lineages_of(operands))
    return Lineage((), origins, True, frozenset(absorbed), is_trained)


def _no_origins(op: Operation, operands: Sequence[Value]) -> Origins:
    return (NO_ORIGIN,) * len(op.result_shape())


def _origins_of_first(op: Operation, operands: Sequence[Value]) -> Origins:
    return _all_origins(_lineages_of(operands[:1]), len(op.result_shape()))


def _origins_of_one_factor(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take one factor on each axis, since halving both would quarter the product.

    A kernel goes before its scale, which has fewer axes, and before a mask, which is not trained.
    """

    def likeness_to_a_kernel(lineage: Lineage) -> tuple[int, bool]:
        return len(list(filter(None, lineage.origins))), lineage.is_trained

    origins = list(_no_origins(op, operands))
    for lineage in sorted(_lineages_of(operands), key=likeness_to_a_kernel, reverse=True):
        for axis, own in enumerate(lineage.origins):
            origins[axis] = origins[axis] or own
    return tuple(origins)


def _origins_of_terms(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take all the terms of a sum. With a number among them, as in `1 + scale`, 0 is not 0."""
    for variable in op.eqn.invars:
        if isinstance(variable, Literal) and np.any(variable.val):
            return _no_origins(op, operands)
    return _all_origins(_lineages_of(operands), len(op.result_shape()))


def _origins_of_cases(op: Operation, operands: Sequence[Value]) -> Origins:
    """Take all the cases of a `where`, unless one is some other function of the weights."""
    lineages = _lineages_of(operands[1:])
    if not all(any(lineage.origins) for lineage in lineages):
        return _no_origins(op, operands)
    return _all_origins(lineages, len(op.result_shape()))


any_function = computed(_no_origins)
keeps_zero = computed(_origins_of_first)
scaled = computed(_origins_of_one_factor)
added = computed(_origins_of_terms)
masked = computed(_origins_of_cases)


def is_outgoing(value: Value, other: Value) -> bool:
    """Tell whether an operand of a product is the weights that read the other one."""
    return is_plain_weight(value) or (value.lineage is not None and other.has_input)


def product_lineages(summed_axes: SummedAxes, origins_of: OriginsOf = _no_origins) -> LineageRule:
    """Return the rule for a product. `origins_of` serves a product of weights, as in LoRA."""

    def rule(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[Lineage | None]:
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
        return [Lineage((), origins, is_computed=True) if any(origins) else None]

    return rule
