"""The new length of an axis along which an array is constant.

Such an axis has no dimension, so that one array of zeros can serve layers of different widths.
Its length matters only where it is summed over or returned. It is then that of the units which the
constant meets. In `(h * mask).sum() / mask.sum()`, the product shows how long the mask is.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator

from varpath._core.types import Length, flattened
from varpath._trace.dimensions.algebra import Algebra, Dim, Form
from varpath._trace.dimensions.copies import Copies
from varpath._trace.dimensions.values import Value
from varpath._trace.dimensions.widths import Widths
from varpath._trace.replay.recorder import Equation, Recorder


class ConstantAxes:
    """Gives each constant axis a stand-in dimension, and links it to all that it meets.

    A link is not a join, since a constant that two sets share must not make them one. The links
    are used only for a question, and on copies.
    """

    def __init__(self, recorder: Recorder, widths: Widths) -> None:
        self.widths = widths
        self._varying = _all_parts([*recorder.joiner.varying, *widths.units])
        self._atoms: dict[Dim, list[Dim]] = {}
        self._stand_ins: dict[tuple[int, int], Dim] = {}  # By a value's id, and an axis.
        self._links: dict[Dim, list[tuple[Dim, Dim]]] = collections.defaultdict(list)
        self._lengths: dict[Dim, set[Length]] = {}
        self._met: dict[Dim, list[Dim]] = {}
        for equation in recorder.equations:
            self._link_equation(equation)
        for value, sources in recorder.sources.values():
            for source in sources:
                self._link_last_axes(source, value)

        # The new lengths of all that the cut changes, by their old length.
        self.changed: dict[Length, set[Length]] = {}
        for dim in _all_parts(flattened(recorder.joiner.spaces)):
            if widths.length(dim) != dim.size:
                self.changed.setdefault(dim.size, set()).add(widths.length(dim))

    def is_stand_in(self, dim: Dim) -> bool:
        """Tell whether a dimension, or a part of it, is only that of constant axes."""
        return bool(self.stand_ins_in(dim))

    def stand_ins_in(self, dim: Dim) -> list[Dim]:
        """Return the atoms of a dimension that only constant axes have, as in a flattened mask."""
        dim = dim.root()
        if dim not in self._atoms:
            free = [part for part in dim.walk() if part.form is Form.ATOM and not part.reason]
            self._atoms[dim] = [atom for atom in dict.fromkeys(free) if atom not in self._varying]
        return self._atoms[dim]

    def axis(self, value: Value, axis: int, length: Length) -> Dim:
        """Return the dimension of a value's axis, or its stand-in."""
        if dim := value.dims[axis]:
            return dim
        return self._stand_ins.setdefault((id(value), axis), Dim(length))

    def link(self, a: Dim, b: Dim) -> None:
        """Note that two axes must be equally long."""
        for part in self._constant_parts(a, b):
            self._links[part].append((a, b))

    def new_lengths(self, dim: Dim) -> set[Length]:
        """Return the new length of each dimension that a stand-in meets. It may meet none."""
        if dim.root() not in self._lengths:
            self._join_linked(dim.root())
        return self._lengths[dim.root()]

    def met_by(self, dim: Dim) -> list[Dim]:
        """Return the dimensions that a stand-in was seen to meet, when it was asked about."""
        return self._met.get(dim.root(), [])

    def _constant_parts(self, *dims: Dim) -> Iterator[Dim]:
        return filter(self.is_stand_in, flattened(dim.walk() for dim in dims))

    def _link_equation(self, equation: Equation) -> None:
        if not (equation.op and equation.full_results):
            return
        values = [*equation.operands, *equation.results]
        for value, dims in zip(values, [*equation.op.inputs, *equation.full_results], strict=True):
            for axis, dim in enumerate(dims):
                if dim and not value.dims[axis]:
                    self.link(self.axis(value, axis, dim.size), dim)

    def _link_last_axes(self, a: Value, b: Value) -> None:
        for axes in zip(reversed(range(len(a.dims))), reversed(range(len(b.dims))), strict=False):
            pairs = list(zip((a, b), axes, strict=True))
            dims = [
                value.dims[axis] or self._stand_ins.get((id(value), axis)) for value, axis in pairs
            ]
            lengths = {dim.size for dim in dims if dim}
            if len(lengths) == 1:  # Or else one is a shard of the other, or neither is used.
                self.link(*(self.axis(value, axis, *lengths) for value, axis in pairs))

    def _join_linked(self, start: Dim) -> None:
        """Find the new lengths of a stand-in, and of all the others that are linked to it."""
        algebra, copies = Algebra(), Copies()
        reached, pending = {start}, [start]
        while pending:
            for a, b in self._links.get(pending.pop(), ()):
                algebra.unify(copies.of(a), copies.of(b))
                parts = set(self._constant_parts(a, b)) - reached
                reached |= parts
                pending += parts
        met: dict[Dim, set[Length]] = {}
        of_arrays = [dim for dim in copies.copies if not self.is_stand_in(dim)]
        for dim in of_arrays:
            met.setdefault(copies.of(dim).root(), set()).add(self.widths.length(dim))
        self._met.update(dict.fromkeys(reached, of_arrays))
        self._lengths.update({dim: _lengths_of(copies.of(dim), met) for dim in reached})


def _all_parts(dims: Iterable[Dim | None]) -> set[Dim]:
    roots = {dim.root() for dim in dims if dim}
    return set(flattened(dim.walk() for dim in roots))


def _lengths_of(dim: Dim, met: dict[Dim, set[Length]]) -> set[Length]:
    dim = dim.root()
    if dim in met or dim.form is Form.ATOM:
        return met.get(dim, set())
    parts = dim.flattened(dim.form)
    by_part = [_lengths_of(part, met) for part in parts]
    if not any(by_part):
        return set()
    options = [lengths or {part.size} for part, lengths in zip(parts, by_part, strict=True)]
    return set(map(sum if dim.form is Form.SUM else math.prod, itertools.product(*options)))
