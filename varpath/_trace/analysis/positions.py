"""The positions that `top_k` and `argmax` choose: the ways that a primitive can treat them.

Reordering the ranked axis renumbers them. That cancels out if they only pick along an axis that is
reordered too. Any other use of their values fixes the axis.
"""

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax.extend.core import Literal

from varpath._core.arrays.leaves import dtype_kind
from varpath._core.types import flattened
from varpath._trace.dimensions.algebra import Dim, fix
from varpath._trace.dimensions.operation import Joiner, Operation, without_axes
from varpath._trace.dimensions.reasons import POSITIONS_USED, Reason
from varpath._trace.dimensions.values import (
    AllFalse,
    Chosen,
    Counting,
    IndexVectors,
    Meaning,
    Wrapped,
)

# Fixes what must be fixed for the operands' meanings, and returns the meaning of each result.
PositionRule: TypeAlias = Callable[[Operation], Sequence[Meaning | None]]

BY_HAND = (
    " If these are experts, you can still cut them with axes that you name by hand, as in "
    "take(tree, kept, {'router/kernel': -1, 'experts': 0})."
)


def fix_positions(joiner: Joiner, meaning: Meaning | None) -> None:
    """Fix the axes whose positions an array holds."""
    if isinstance(meaning, Chosen | Wrapped):
        fix(meaning.dim, Reason(POSITIONS_USED, joiner.site, BY_HAND))
    elif isinstance(meaning, IndexVectors):
        for component in meaning.components:
            fix_positions(joiner, component)


def fix_except(op: Operation, operands: Container[int]) -> Sequence[Meaning | None]:
    """Count the positions as used, in all the operands but some."""
    for value in without_axes(op.values, operands):
        fix_positions(op.joiner, value.meaning)
    return op.for_each_result(None)


def used(op: Operation) -> Sequence[Meaning | None]:
    """Count the positions in every operand as used."""
    return fix_except(op, ())


def same_elements(op: Operation) -> Sequence[Meaning | None]:
    """Pass the meaning on, through a change of layout that drops no element."""
    meaning = op.values[0].meaning
    if isinstance(meaning, IndexVectors) and not _keeps_last_axis(op):
        return used(op)
    return [meaning]


def _keeps_last_axis(op: Operation) -> bool:
    if op.shape() == op.result_shape() and "permutation" not in op.params:
        return True
    dimensions: tuple[int, ...] = op.params.get("broadcast_dimensions", ())
    return dimensions[-1:] == (len(op.result_shape()) - 1,)


def some_elements(op: Operation) -> Sequence[Meaning | None]:
    """Pass chosen positions on to results that have only some of them."""
    meaning = op.values[0].meaning
    if not isinstance(meaning, Chosen):
        return used(op)
    return [Chosen(meaning.dim, object()) for _ in op.eqn.outvars]


def cast(op: Operation) -> Sequence[Meaning | None]:
    """Pass the meaning on to integers that are wide enough for any position."""
    dtype = op.params["new_dtype"]
    if dtype_kind(dtype) == "int" and jnp.iinfo(dtype).bits >= 32:
        return [op.values[0].meaning]
    return used(op)


def _is_literal(op: Operation, number: int, value: int | None = None) -> bool:
    variable = op.eqn.invars[number]
    is_scalar = isinstance(variable, Literal) and not op.shape(number)
    return is_scalar and (value is None or bool(variable.val == value))  # type: ignore[union-attr]


def tested_for_sign(op: Operation) -> Sequence[Meaning | None]:
    """Know that no position is below 0."""
    if isinstance(op.values[0].meaning, Chosen) and _is_literal(op, 1, 0):
        return [AllFalse()]
    return used(op)


def wrapped(op: Operation) -> Sequence[Meaning | None]:
    """Wait to see whether a sum with positions is used."""
    meaning = op.values[0].meaning
    if isinstance(meaning, Chosen) and _is_literal(op, 1):
        return [Wrapped(meaning.dim)]
    return used(op)


def selected(op: Operation) -> Sequence[Meaning | None]:
    """Take the first case, if that is always the one."""
    if isinstance(op.values[0].meaning, AllFalse):
        return [op.values[1].meaning]
    return used(op)


def components_of(op: Operation, number: int) -> tuple[Chosen | None, ...]:
    """Return the chosen positions, if any, at each place of an operand's last axis."""
    meaning = op.values[number].meaning
    if isinstance(meaning, IndexVectors):
        return meaning.components
    return (meaning if isinstance(meaning, Chosen) else None,) * op.shape(number)[-1]


def side_by_side(op: Operation) -> Sequence[Meaning | None]:
    """Keep track of indices that are concatenated for a gather or a scatter."""
    is_last_axis = op.params["dimension"] == len(op.shape()) - 1
    if not is_last_axis or any(isinstance(value.meaning, Wrapped) for value in op.values):
        return used(op)
    components = tuple(flattened(components_of(op, i) for i in range(len(op.values))))
    return [IndexVectors(components) if any(components) else None]


def counted_axis(op: Operation) -> tuple[int, int, Dim] | None:
    """Recognise `one_hot`. Return the operand that counts, its axis, and the ranked dimension."""
    for number, (value, other) in enumerate([op.values, op.values[::-1]]):
        if isinstance(value.meaning, Counting) and isinstance(other.meaning, Chosen):
            counter, ranked = value.meaning.dim.root(), other.meaning.dim
            for axis, dim in enumerate(value.dims):
                is_alone = not other.dims or other.dims[axis] is None
                if dim and dim.root() is counter and is_alone and dim.size == ranked.size:
                    return number, axis, ranked
    return None


def compared(op: Operation) -> Sequence[Meaning | None]:
    """Allow a comparison that only marks the chosen positions along a new axis."""
    return [None] if counted_axis(op) else used(op)
