"""All that is known of each primitive. The files in `rules` register it, beside its rule.

A primitive with no rule fixes every axis that it meets. So does one with a parameter that is not
listed, since a later JAX may have given it a new meaning.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from varpath._core.types import Array
from varpath._trace.analysis.lineages import LineageRule, SummedAxes, any_function
from varpath._trace.analysis.positions import PositionRule, used
from varpath._trace.dimensions.operation import Operation
from varpath._trace.dimensions.values import Dims, Value
from varpath._trace.dimensions.widths import Resize, same_parameters

# Joins and fixes the dimensions of the operands, and returns those of the results.
DimsRule: TypeAlias = Callable[[Operation], list[Dims]]
# Takes the interpreter, the equation and the operands, and analyses the jaxprs that it holds.
Enter: TypeAlias = Callable[[Any, JaxprEqn, list[Value]], list[Value]]
# Takes the evaluator, the recorded equation and the arrays, and computes the results at new widths.
Evaluate: TypeAlias = Callable[[Any, Any, list[Array]], list[Array]]

# These say how exactly, or on which devices, a result is computed.
_HARMLESS = "accuracy out_dtype out_sharding precision preferred_element_type sharding"


class Category(enum.Enum):
    """What the interpreter must know of a primitive, apart from its rules."""

    MOVE = enum.auto()  # It only rearranges, so it can be skipped if nothing reads its results.
    PRODUCT = enum.auto()
    DRAW = enum.auto()  # Its first operand is a key.
    RANK = enum.auto()  # Its results are positions.
    STATE = enum.auto()  # It reads or writes a mutable reference.
    OTHER = enum.auto()


class Primitive(NamedTuple):
    """A primitive that computes or moves elements."""

    parameters: frozenset[str]
    rule: DimsRule
    lineages: LineageRule
    category: Category
    positions: PositionRule
    resize: Resize
    summed: SummedAxes | None  # For a product.


class HigherOrderPrimitive(NamedTuple):
    """A primitive that holds jaxprs: a call, a branch or a loop."""

    parameters: frozenset[str]
    enter: Enter
    evaluate: Evaluate
    has_derivative: bool  # Of its own, which holds the old shapes.


PRIMITIVES: dict[str, Primitive | HigherOrderPrimitive] = {}


def primitive(
    names: str,
    parameters: str = "",
    *,
    lineages: LineageRule = any_function,
    category: Category = Category.OTHER,
    positions: PositionRule = used,
    resize: Resize = same_parameters,
    summed: SummedAxes | None = None,
) -> Callable[[DimsRule], DimsRule]:
    """Register a rule for some primitives. Names are separated by spaces.

    Args:
        names: The primitives.
        parameters: Those that the rule is known to be right for.
        lineages: What becomes of operands that are weights.
        category: Whether it moves, multiplies or draws.
        positions: What becomes of operands that hold chosen positions.
        resize: How its parameters change with the widths.
        summed: The axes that a product sums over.
    """

    def register(rule: DimsRule) -> DimsRule:
        for name in names.split():
            PRIMITIVES[name] = Primitive(
                _with_harmless(parameters), rule, lineages, category, positions, resize, summed
            )
        return rule

    return register


def higher_order(
    name: str, parameters: str, evaluate: Evaluate, *, has_derivative: bool = False
) -> Callable[[Enter], Enter]:
    """Register how to analyse the jaxprs that a primitive holds, and how to evaluate them."""

    def register(enter: Enter) -> Enter:
        PRIMITIVES[name] = HigherOrderPrimitive(
            _with_harmless(parameters), enter, evaluate, has_derivative
        )
        return enter

    return register


def _with_harmless(parameters: str) -> frozenset[str]:
    return frozenset(f"{parameters} {_HARMLESS}".split())


def is_move(eqn: JaxprEqn) -> bool:
    """Tell whether an equation's primitive only moves elements, as a slice or a reshape does."""
    known = PRIMITIVES.get(eqn.primitive.name)
    return isinstance(known, Primitive) and known.category is Category.MOVE


def look_up(eqn: JaxprEqn) -> Primitive | HigherOrderPrimitive | None:
    """Return what is known of an equation's primitive, if that covers all its parameters."""
    known = PRIMITIVES.get(eqn.primitive.name)
    if known is None or not known.parameters.issuperset(eqn.params):
        return None
    return known
