"""The lengths of a trace's dimensions, once some sets have other numbers of units."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from varpath._core.types import Length, Shape
from varpath._trace.dimensions.algebra import Dim, Form
from varpath._trace.dimensions.operation import Operation
from varpath._trace.dimensions.values import Dims


class Widths:
    """Gives each dimension its new length. The dimensions must not change after this is made."""

    def __init__(self, units: Mapping[Dim, int]) -> None:
        self.units = {atom.root(): count for atom, count in units.items()}
        self._lengths = dict(self.units)

    def length(self, dim: Dim | None) -> Length:
        """Return a dimension's new length. `None` stands for a piece of no length."""
        if dim is None:
            return 0
        dim = dim.root()
        if dim not in self._lengths:
            self._lengths[dim] = self._from_parts(dim)
        return self._lengths[dim]

    def _from_parts(self, dim: Dim) -> Length:
        if dim.form is Form.ATOM:
            return dim.size
        lengths = map(self.length, dim.flattened(dim.form))
        return sum(lengths) if dim.form is Form.SUM else math.prod(lengths)

    def shape(self, dims: Dims, old: Shape) -> Shape:
        """Return an array's new shape. An axis along which it is constant keeps its length."""
        shape = list(old)
        for axis, dim in enumerate(dims):
            if dim:
                shape[axis] = self.length(dim)
        return tuple(shape)

    def change(self, dims: Dims) -> bool:
        """Tell whether some of these dimensions have another length now."""
        return any(dim and self.length(dim) != dim.size for dim in dims)


class Resized(NamedTuple):
    """An operation at the new widths."""

    op: Operation
    widths: Widths
    operands: list[Shape]
    results: list[Shape]


# Returns the parameters that must change, for an operation to take and give its new shapes.
Resize: TypeAlias = Callable[[Resized], Mapping[str, Any]]


def same_parameters(new: Resized) -> Mapping[str, Any]:
    """Change nothing, for a primitive whose parameters hold no length of a set's axis."""
    return {}


def result_shape_in(parameter: str) -> Resize:
    """Return the way to resize a primitive that has its result's shape as a parameter."""
    return lambda new: {parameter: new.results[0]}
