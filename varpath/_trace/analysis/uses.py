"""Which axes of which leaves are incoming weights, and which are outgoing."""

import collections
import enum
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import without_axes
from varpath._trace.dimensions.values import LeafAxis, Value

NO_ORIGIN: frozenset[LeafAxis] = frozenset()


class Use(enum.Enum):
    """What was done with an axis of a leaf."""

    INCOMING = enum.auto()
    OUTGOING = enum.auto()  # A product has summed over it.
    IN_WEIGHTS = enum.auto()  # It went into computed weights, whose own use will decide.


class Factor(NamedTuple):
    """An operand of a product, and the axes that are summed over."""

    value: Value
    summed: Sequence[int]


class Uses:
    """The leaves that have been read, in order, and what was done with their axes."""

    def __init__(self) -> None:
        self.read: dict[int, None] = {}
        self.by_axis: dict[LeafAxis, set[tuple[Dim, Use]]] = collections.defaultdict(set)
        self.products_of_weights: list[tuple[Factor, Factor]] = []

    def add(
        self, value: Value, use: Use = Use.INCOMING, axes: Container[int] | None = None
    ) -> None:
        """Note the use of an array's axes, or of some of them, if it has a lineage."""
        if value.lineage is None:
            return
        self.read.update(dict.fromkeys(value.lineage.leaves))
        for origin, dim in origin_dims(value, axes):
            self.by_axis[origin].add((dim, use))
        # A kernel that is divided by its own norm is not incoming because of that.
        outgoing = origins_on(value, axes) if use is Use.OUTGOING else NO_ORIGIN
        for origin, dim in value.lineage.absorbed:
            if use is Use.IN_WEIGHTS or origin in outgoing:
                self.by_axis[origin].add((dim, Use.IN_WEIGHTS))
            else:
                self.by_axis[origin].add((dim, Use.INCOMING))

    def inherit(self, heir: int, leaf: int, ndim: int) -> None:
        """Count the uses of one leaf as those of another."""
        self.read[heir] = None
        for axis in range(ndim):
            self.by_axis[heir, axis].update(self.by_axis[leaf, axis])

    def settle_products_of_weights(self) -> None:
        """Decide which factor reads the units between two that are multiplied with each other.

        In `x @ (a @ b)` the data enters `a`, so the columns of `a` are incoming and the rows of
        `b` are outgoing. In `(a @ b) @ x` it is the other way round.
        """
        for factors in reversed(self.products_of_weights):
            entered = list(map(self._is_entered, factors))
            for factor, is_entered in zip(factors, entered, strict=True):
                if entered.count(True) == 1:
                    is_outgoing = not is_entered
                else:
                    is_outgoing = is_plain_weight(factor.value)
                self.add(factor.value, Use.OUTGOING if is_outgoing else Use.INCOMING, factor.summed)

    def _is_entered(self, factor: Factor) -> bool:
        others = without_axes(range(len(factor.value.dims)), factor.summed)
        pairs = origin_dims(factor.value, others)
        return any(dim.root() in self.parts_used(origin, Use.OUTGOING) for origin, dim in pairs)

    def parts_used(self, origin: LeafAxis, *wanted: Use) -> set[Dim]:
        """Return the parts of a leaf's axis that have one of some uses."""
        dims = {dim.root() for dim, use in self.by_axis.get(origin, ()) if use in wanted}
        parts: set[Dim] = set()
        for dim in dims:
            parts.update(dim.walk())
        return parts


def is_plain_weight(value: Value) -> bool:
    """Tell whether an array holds the very elements of some leaves."""
    return value.lineage is not None and not value.lineage.is_computed


def origin_dims(value: Value, axes: Container[int] | None = None) -> Iterator[tuple[LeafAxis, Dim]]:
    """Yield the origins of all of an array's axes, or of some, each with its dimension."""
    if value.lineage is None:
        return
    for axis, dim in enumerate(value.dims):
        if dim and (axes is None or axis in axes):
            for origin in value.lineage.origins[axis]:
                yield origin, dim


def origins_on(value: Value, axes: Container[int] | None) -> frozenset[LeafAxis]:
    """Return the origins of some of an array's axes."""
    return frozenset(origin for origin, _ in origin_dims(value, axes))
