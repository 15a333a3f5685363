"""What a primitive's rule works with: joining the dimensions that it treats alike."""

import contextlib
import enum
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from varpath._core.types import Shape, T
from varpath._trace.dimensions.algebra import Algebra, Dim, fix
from varpath._trace.dimensions.reasons import ORDER_MATTERS, Reason
from varpath._trace.dimensions.values import Chosen, Dims, Value

Labels: TypeAlias = Sequence[Hashable]


class Label(enum.Enum):
    """The labels of axes that do not simply pass through an operation."""

    FIXED = enum.auto()  # Its order matters.
    APART = enum.auto()  # The rule cuts or extends it by itself.


class UnknownFormError(Exception):
    """A primitive is used in a way that its rule does not cover."""


class Pick(NamedTuple):
    """A read of an array at chosen positions, such as of the chosen experts' weights."""

    chosen: Chosen
    window: Dims  # The array's other axes.
    index_axes: Dims  # Those of the positions, with the scans around them.
    space: Dims  # All the axes of the operation.


class Joiner(Algebra):
    """Joins dimensions, and notes which ones occur together."""

    def __init__(self) -> None:
        super().__init__()
        self.loops: Dims = ()  # The axes of the scans around the current operation.
        self.picks: list[Pick] = []
        self.is_in_while = False
        self.spaces: set[Dims] = set()  # Each has dimensions that are indexed independently.
        self.varying: list[Dim] = []  # The free ones that were not made for a constant axis.

    def note(self, dims: Dims) -> None:
        """Note the dimensions of an array, or of the loops that one operation runs."""
        self.spaces.add(dims + self.loops)

    @contextlib.contextmanager
    def without_notes(self) -> Iterator[None]:
        """Forget what is noted meanwhile."""
        spaces, picks = self.spaces, self.picks
        self.spaces, self.picks = set(), []
        try:
            yield
        finally:
            self.spaces, self.picks = spaces, picks

    def fresh(self, shape: Shape, reason: Reason | None = None) -> Dims:
        """Make new dimensions for an array."""
        dims = tuple(None if size in (0, 1) else Dim(size, reason) for size in shape)
        if reason is None:
            self.varying += filter(None, dims)
        return dims

    def stand_ins(self, shape: Shape) -> Dims:
        """Make dimensions for axes that may be constant, and take the length of what they meet."""
        return tuple(None if size in (0, 1) else Dim(size) for size in shape)

    def written_out(self, size: int) -> Dim:
        """Make a dimension whose length is a parameter of a primitive, as that of padding is."""
        self.varying.append(self.atom(size))
        return self.varying[-1]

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
            if not dims or dims == merged:
                continue
            if not merged:
                merged = dims
            elif len(merged) == len(dims):
                merged = tuple(map(self._either, merged, dims))
            else:
                raise UnknownFormError
        return merged

    def _either(self, a: Dim | None, b: Dim | None) -> Dim | None:
        if a and b:
            self.unify(a, b)
        return a or b

    def join(self, operands: Iterable[tuple[Dims, Labels]], result: Labels, shape: Shape) -> Dims:
        """Join the axes that have one label, as `einsum` does, and return the result's.

        For a product of matrices, the operands have the labels `ij` and `jk`, and the result `ik`.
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

        result_dims = [by_label.get(label) for label in result]
        if Label.FIXED in result or Label.APART in result:
            self.note(tuple(result_dims))
        for axis, label in enumerate(result):
            if label is Label.FIXED:
                (result_dims[axis],) = self.fresh((shape[axis],), Reason(ORDER_MATTERS, self.site))
        return tuple(result_dims)


class Operation(NamedTuple):
    """One use of a primitive, and the dimensions of its operands."""

    joiner: Joiner
    eqn: JaxprEqn
    inputs: list[Dims]
    values: Sequence[Value]
    pieces: dict[int, Dims]  # By axis, what the rule has cut it into, for the primitive's `Resize`.
    counters: dict[int, int]  # The operands that count 0, 1, 2, ... along a set, with that axis.

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters."""
        return self.eqn.params

    def shape(self, number: int = 0) -> Shape:
        """Return the shape of an operand."""
        return shape_in_jaxpr(self.eqn.invars[number])

    def result_shape(self, number: int = 0) -> Shape:
        """Return the shape of a result."""
        return shape_in_jaxpr(self.eqn.outvars[number])

    def for_each_result(self, item: T) -> list[T]:
        """Repeat something for each of the results."""
        return [item] * len(self.eqn.outvars)

    def join(self, labels: Sequence[Labels], result: Labels) -> Dims:
        """Call `Joiner.join` with labels for each operand. Those after them must be scalars."""
        if any(self.inputs[len(labels) :]):
            raise UnknownFormError
        return self.joiner.join(zip(self.inputs, labels, strict=False), result, self.result_shape())

    def join_except(self, axes: Container[int], label: Label) -> Dims:
        """Join the operands that are not scalars axis by axis, and give some axes another label."""
        shape = self.result_shape()
        labels = labels_except(len(shape), axes, label)
        arrays = [(dims, labels) for dims in self.inputs if dims]
        return self.joiner.join(arrays, labels, shape)


def labels_except(ndim: int, axes: Container[int], label: Label) -> list[Hashable]:
    """Label each axis with its number, but for some that get another label."""
    return [label if axis in axes else axis for axis in range(ndim)]


def shape_in_jaxpr(variable: Any) -> Shape:
    """Return the shape of a variable or a literal. A token has no axes."""
    return getattr(variable.aval, "shape", ())


def without_axes(items: Sequence[T], axes: Container[int]) -> tuple[T, ...]:
    """Drop some axes from a shape, or from anything else with an item for each axis."""
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def axes_that_differ(a: Shape, b: Shape) -> list[int]:
    """Return the axes on which two shapes of one rank have other lengths."""
    return [axis for axis in range(len(a)) if a[axis] != b[axis]]


def with_axis(dims: Dims, axis: int, dim: Dim | None) -> Dims:
    """Put another dimension on one axis."""
    if dim and dim.size == 1:
        dim = None
    return (*dims[:axis], dim, *dims[axis + 1 :])
