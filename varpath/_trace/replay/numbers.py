"""The arrays of a trace whose elements all have one known value."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import dtype_kind
from varpath._core.types import Array, DType
from varpath._trace.analysis.primitives import PRIMITIVES, Category, Primitive
from varpath._trace.dimensions.algebra import is_symbolic
from varpath._trace.replay.recorder import Recorder, Step

CASTS = frozenset(["convert_element_type", "copy", "pvary", "sharding_constraint", "reshard"])

_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
    "neg": operator.neg,
}


class Number(NamedTuple):
    """A float or a symbolic length, or the reciprocal of one."""

    value: Any
    is_reciprocal: bool = False

    def __str__(self) -> str:
        text = f"{self.value:.6g}" if isinstance(self.value, int | float) else f"({self.value})"
        return f"1/{text}" if self.is_reciprocal else text

    def equals(self, other: "Number", dtype: DType) -> bool:
        """Tell whether two numbers are the same once they are rounded to a dtype."""
        if self._is_symbolic() or other._is_symbolic():
            return self == other
        if dtype_kind(dtype) == "int":
            return bool(self._plain() == other._plain())
        with np.errstate(over="ignore"):
            return bool(np.array(self._plain(), dtype) == np.array(other._plain(), dtype))

    def filled(self, like: Array) -> Array:
        """Return an array like another, with this number in every element."""
        return jax.lax.full_like(like, self._plain())

    def _is_symbolic(self) -> bool:
        return is_symbolic(self.value)

    def _plain(self) -> Array:
        value = jnp.asarray(self.value) if self._is_symbolic() else self.value
        if not self.is_reciprocal:
            return value
        return 1 / value if self._is_symbolic() or value else np.inf


class Operand(NamedTuple):
    """One operand of one step."""

    step: Step
    number: int

    @property
    def dtype(self) -> DType:
        """The dtype of its elements."""
        return self.step.equation.invars[self.number].aval.dtype  # type: ignore[attr-defined]


Numbers: TypeAlias = Mapping[int, Number]  # By the id of a value.


def keeps_elements(step: Step) -> bool:
    """Tell whether a step only casts or moves the elements of its first operand."""
    known = PRIMITIVES.get(step.name)
    is_move = isinstance(known, Primitive) and known.category is Category.MOVE
    return step.op is not None and (is_move or step.name in CASTS)


def known_numbers(recorder: Recorder) -> Numbers:
    """Return the literals, the symbolic lengths, and what simple arithmetic makes of them."""
    numbers = {}
    for key, (_, array) in recorder.scalars.items():
        if dtype_kind(jax.typeof(array).dtype) in ("int", "float"):
            numbers[key] = Number(float(np.asarray(array).item()))
    for step in recorder.steps:
        if number := _number_from(step, [numbers.get(id(value)) for value in step.operands]):
            numbers.update(dict.fromkeys(map(id, step.results), number))
    return numbers


def _number_from(step: Step, operands: list[Number | None]) -> Number | None:
    if step.name == "dim_as_value":
        return Number(step.equation.params["dim"])
    if operands and operands[0] and keeps_elements(step):
        return operands[0]
    if step.name not in _ARITHMETIC or None in operands:
        return None
    values = [operand.value for operand in operands if operand and not operand.is_reciprocal]
    if len(values) < len(operands):
        return None
    if not all(isinstance(value, float) for value in values):
        return Number(values[1], True) if step.name == "div" and values[0] == 1 else None
    if step.name == "div" and (not values[1] or dtype_kind(Operand(step, 0).dtype) == "int"):
        return None
    return Number(_ARITHMETIC[step.name](*values))
