"""The arrays of a trace whose elements all have one known value."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import dtype_kind
from varpath._core.types import Array, DType
from varpath._trace.analysis.primitives import is_move
from varpath._trace.dimensions.algebra import is_symbolic
from varpath._trace.replay.recorder import Equation, Recorder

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
    """One operand of one equation."""

    equation: Equation
    number: int

    @property
    def dtype(self) -> DType:
        """The dtype of its elements."""
        return self.equation.eqn.invars[self.number].aval.dtype  # type: ignore[attr-defined]


Numbers: TypeAlias = Mapping[int, Number]  # By the id of a value.


def keeps_elements(equation: Equation) -> bool:
    """Tell whether an equation only casts or moves the elements of its first operand."""
    return equation.op is not None and (is_move(equation.eqn) or equation.name in CASTS)


def known_numbers(recorder: Recorder) -> Numbers:
    """Return the literals, the symbolic lengths, and what simple arithmetic makes of them."""
    numbers = {}
    for key, (_, array) in recorder.scalars.items():
        if dtype_kind(jax.typeof(array).dtype) in ("int", "float"):
            numbers[key] = Number(float(np.asarray(array).item()))
    for equation in recorder.equations:
        if number := _number_from(
            equation, [numbers.get(id(value)) for value in equation.operands]
        ):
            numbers.update(dict.fromkeys(map(id, equation.results), number))
    return numbers


def _number_from(equation: Equation, operands: list[Number | None]) -> Number | None:
    if equation.name == "dim_as_value":
        return Number(equation.eqn.params["dim"])
    if operands and operands[0] and keeps_elements(equation):
        return operands[0]
    if equation.name not in _ARITHMETIC or None in operands:
        return None
    values = [operand.value for operand in operands if operand and not operand.is_reciprocal]
    if len(values) < len(operands):
        return None
    if not all(isinstance(value, float) for value in values):
        return Number(values[1], True) if equation.name == "div" and values[0] == 1 else None
    if equation.name == "div" and (
        not values[1] or dtype_kind(Operand(equation, 0).dtype) == "int"
    ):
        return None
    return Number(_ARITHMETIC[equation.name](*values))
