"""What a primitive's rule works with: joining the dimensions that it treats alike."""

import enum
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from varpath._core.types import Shape
from varpath._trace.algebra import Algebra, Dim, fix
from varpath._trace.reasons import ORDER_MATTERS, Reason

# `None` is an axis along which an array is constant, as after a broadcast, or of length 1. It
# suits any order, so one array of zeros does not join the layers that use it.
Dims: TypeAlias = tuple[Dim | None, ...]
Labels: TypeAlias = Sequence[Hashable]


class Label(enum.Enum):
    """The labels of axes that do not simply pass through an operation."""

    FIXED = enum.auto()  # Its order matters.
    APART = enum.auto()  # The rule cuts or extends it by itself.


class UnknownFormError(Exception):
    """A primitive is used in a way that its rule does not cover."""


class Joiner(Algebra):
    """Joins dimensions, and notes which ones occur together."""

    def __init__(self) -> None:
        super().__init__()
        self.loops: Dims = ()  # The axes of the scans around the current operation.
        self.spaces: set[Dims] = set()  # Each has dimensions that are indexed independently.

    def note(self, dims: Dims) -> None:
        """Note the dimensions of an array, or of the loops that one operation runs."""
        self.spaces.add(dims + self.loops)

    def fresh(self, shape: Shape, reason: Reason | None = None) -> Dims:
        """Make new dimensions for an array."""
        return tuple(Dim(size, reason) if size > 1 else None for size in shape)

    def explicit(self, dim: Dim | None, size: int) -> Dim:
        """Give a constant axis a dimension of its own, to be part of a sum or a product."""
        return dim or self.atom(size)

    def fix_all(self, dims: Dims, cause: str) -> None:
        """Fix some dimensions of an array, at the current operation."""
        for dim in filter(None, dims):
            fix(dim, Reason(cause, self.site))

    def merge(self, arrays: Iterable[Dims]) -> Dims:
        """Join arrays axis by axis. Scalars go with any."""
        merged: Dims = ()
        for dims in arrays:
            if not (merged and dims) or merged == dims:
                merged = merged or dims
            elif len(merged) != len(dims):
                raise UnknownFormError
            else:
                merged = tuple(map(self._either, merged, dims))
        return merged

    def _either(self, a: Dim | None, b: Dim | None) -> Dim | None:
        if a and b:
            self.unify(a, b)
        return a or b

    def join(self, operands: Iterable[tuple[Dims, Labels]], result: Labels, shape: Shape) -> Dims:
        """Join the axes that have one label, as `einsum` does, and return the result's.

        A label that the result lacks is reduced in a way that ignores its order.
        """
        by_label: dict[Hashable, Dim | None] = {}
        for dims, labels in operands:
            passing = []
            for dim, label in zip(dims, labels, strict=True):
                if label is Label.FIXED:
                    self.fix_all((dim,), ORDER_MATTERS)
                elif label is not Label.APART:
                    by_label[label] = self._either(by_label.get(label), dim)
                    passing.append(dim)
            if len(passing) < len(dims):
                self.note(tuple(passing))
        self.note(tuple(by_label.values()))
        dims = tuple(map(by_label.get, result))
        if Label.FIXED not in result and Label.APART not in result:
            return dims
        self.note(dims)
        fixed = self.fresh(shape, Reason(ORDER_MATTERS, self.site))
        triples = zip(result, fixed, dims, strict=True)
        return tuple(new if label is Label.FIXED else dim for label, new, dim in triples)


class Operation(NamedTuple):
    """One use of a primitive, and the dimensions of its operands."""

    joiner: Joiner
    equation: JaxprEqn
    inputs: list[Dims]

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return self.equation.params

    def shape(self, number: int = 0) -> Shape:
        """Return the shape of an operand."""
        return shape_in_jaxpr(self.equation.invars[number])

    def result_shape(self, number: int = 0) -> Shape:
        """Return the shape of a result."""
        return shape_in_jaxpr(self.equation.outvars[number])

    def join(self, labels: Sequence[Labels], result: Labels) -> Dims:
        """Call `Joiner.join` with labels for each operand. Those after them must be scalars."""
        if any(self.inputs[len(labels) :]):
            raise UnknownFormError
        return self.joiner.join(zip(self.inputs, labels, strict=False), result, self.result_shape())

    def join_except(self, axes: Container[int], label: Label) -> Dims:
        """Join the operands that are not scalars axis by axis, and give some axes another label."""
        shape = self.result_shape()
        labels = [label if axis in axes else axis for axis in range(len(shape))]
        return self.joiner.join([(dims, labels) for dims in self.inputs if dims], labels, shape)


def shape_in_jaxpr(variable: Any) -> Shape:
    """Return the shape of a variable or a literal. A token has no axes."""
    return getattr(variable.aval, "shape", ())
