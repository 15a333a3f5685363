"""How each axis of a leaf is used: summed over by a product, or in any other way."""

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from varpath._trace.algebra import Dim
from varpath._trace.operation import Operation
from varpath._trace.values import Dims, LeafAxis, Origins, Value, View

NO_ORIGIN: frozenset[LeafAxis] = frozenset()


class Uses:
    """The leaves that have been read, in order, and what was done with their axes."""

    def __init__(self) -> None:
        self.read: dict[int, None] = {}
        self.by_axis: dict[LeafAxis, set[tuple[Dim, bool]]] = {}  # With whether it is summed.

    def add(self, view: View | None, dims: Dims, summed: Container[int] = ()) -> None:
        """Note that an array is used, if it is a view."""
        if view is None:
            return
        self.read.update(dict.fromkeys(view.leaves))
        for axis, dim in enumerate(dims):
            if dim is None:
                continue
            for origin in view.origins[axis]:
                self.by_axis.setdefault(origin, set()).add((dim, axis in summed))

    def inherit(self, heir: int, leaf: int, ndim: int) -> None:
        """Count the uses of one leaf as those of another."""
        self.read[heir] = None
        for axis in range(ndim):
            self.by_axis.setdefault((heir, axis), set()).update(self.by_axis.get((leaf, axis), ()))


# Notes the uses of an operation's operands, and returns the view that each result is.
ViewRule: TypeAlias = Callable[[Uses, Operation, Sequence[Value]], Sequence[View | None]]


def use_all(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
    """Use every operand. The results are computed, so they are no longer weights."""
    for operand in operands:
        uses.add(operand.view, operand.dims)
    return op.for_each_result(None)


def same_views(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
    """Pass each operand on to its own result."""
    return [operand.view for operand in operands]


def moved(move: Callable[[Operation, Origins], Origins]) -> ViewRule:
    """Return the rule for results that are views of the first operand, with its axes moved."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        first, *indices = operands
        use_all(uses, op, indices)
        if first.view is None:
            return op.for_each_result(None)
        return op.for_each_result(first.view._replace(origins=move(op, first.view.origins)))

    return follow


same_axes = moved(lambda op, origins: origins)


def joined(move: Callable[[Operation, Origins], Origins]) -> ViewRule:
    """Return the rule for a result that is a view of all its operands, as a concatenation is."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        views = [operand.view for operand in operands if operand.view]
        if len(views) < len(operands):
            return use_all(uses, op, operands)
        leaves: dict[int, None] = {}
        for view in views:
            leaves.update(dict.fromkeys(view.leaves))
        uses.read.update(leaves)  # Their axes are joined, even if nothing follows.
        return [View(tuple(leaves), move(op, _all_origins(views)))]

    return follow


def _all_origins(views: Sequence[View]) -> Origins:
    by_axis = zip(*(view.origins for view in views), strict=True)
    return tuple(NO_ORIGIN.union(*origins) for origins in by_axis)


def summed_over(axes_of: Callable[[Operation], Sequence[Sequence[int]]]) -> ViewRule:
    """Return the rule for a product, given the axes that it sums over in its first two operands."""

    def follow(uses: Uses, op: Operation, operands: Sequence[Value]) -> Sequence[View | None]:
        for operand, axes in zip(operands[:2], axes_of(op), strict=True):
            uses.add(operand.view, operand.dims, axes)
        return use_all(uses, op, operands[2:])

    return follow
