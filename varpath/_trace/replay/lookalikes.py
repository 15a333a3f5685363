"""The numbers in the user's code that may count the units, or may only equal their count.

`h.sum(-1) / 32` may be a mean over 32 units, or a sum that is divided by a batch of 32. So each sum
over units that are cut is tracked until it meets those units again, or meets a layer's weights.
A number that scales it on the way, or that scales its terms, is compared with its counts.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from varpath._core.types import Length, flattened
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.sites import is_in_jax_mean, is_written_by
from varpath._trace.dimensions.values import Value
from varpath._trace.dimensions.widths import Widths
from varpath._trace.replay.constants import ConstantAxes
from varpath._trace.replay.numbers import Number, Numbers, Operand, keeps_elements
from varpath._trace.replay.recorder import Equation, Recorder
from varpath._trace.replay.sums import is_sum, summed_devices, summed_dims


class _Count(NamedTuple):
    """A number of units or of terms, before and after the cut."""

    old: Length
    new: Length

    def times(self, other: "_Count") -> "_Count":
        return _Count(self.old * other.old, self.new * other.new)


class _Sum(NamedTuple):
    """What is known of an array that is computed from sums."""

    terms: _Count  # How many went into each element.
    counts: Mapping[Dim, frozenset[_Count]]  # For each set that is summed over, and is cut.


def find_lookalikes(
    recorder: Recorder, numbers: Numbers, widths: Widths, constants: ConstantAxes
) -> dict[Operand, set[Number]]:
    """Return each such number, with what it would be after the cut if it were a count."""
    finder = _Finder(recorder, numbers, widths, constants)
    for equation in recorder.equations:
        if not equation.bodies:
            finder.visit(equation)
    return finder.lookalikes


class _Finder:
    """Tracks sums to the numbers that scale them. It knows values by their ids."""

    def __init__(
        self, recorder: Recorder, numbers: Numbers, widths: Widths, constants: ConstantAxes
    ) -> None:
        self.constants = constants
        self.sources, self.numbers, self.widths = recorder.sources, numbers, widths
        self.cut = {atom for atom, count in widths.units.items() if count != atom.size}
        self.sums: dict[int, _Sum | None] = {}
        self.factors: dict[int, list[Operand]] = {}  # The numbers that a value was just scaled by.
        self.lookalikes: dict[Operand, set[Number]] = {}

    def visit(self, equation: Equation) -> None:
        is_product = equation.op is not None and equation.name in (
            "dot_general",
            "conv_general_dilated",
        )
        if is_product and _is_layer(equation):
            return
        if equation.name in ("mul", "div"):
            self._scale(equation)
        elif equation.name == "neg" or keeps_elements(equation):
            self._pass_factors_on(equation)
        for result in equation.results:
            total = self._passed_through(equation, result)
            if is_sum(equation) or (is_product and equation.name == "dot_general"):
                total = self._summed(equation, total)
            self.sums[id(result)] = total

    def _sum_of(self, value: Value) -> _Sum | None:
        if id(value) not in self.sums and id(value) in self.sources:
            totals = filter(None, map(self._sum_of, self.sources[id(value)][1]))
            self.sums[id(value)] = _combined(list(totals))
        return self.sums.get(id(value))

    def _scale(self, equation: Equation) -> None:
        for number in (0, 1):
            if id(equation.operands[number]) not in self.numbers:
                continue
            factor, other = Operand(equation, number), equation.operands[1 - number]
            self.factors[id(equation.results[0])] = [*self.factors.get(id(other), ()), factor]
            if total := self._sum_of(other):
                self._compare(factor, flattened(total.counts.values()))

    def _pass_factors_on(self, equation: Equation) -> None:
        if factors := self.factors.get(id(equation.operands[0])):
            self.factors.update(dict.fromkeys(map(id, equation.results), factors))

    def _passed_through(self, equation: Equation, result: Value) -> _Sum | None:
        """Return what a result keeps of its operands' sums."""
        totals = []
        for operand in equation.operands[1:] if equation.name == "select_n" else equation.operands:
            if total := self._sum_of(operand):
                totals.append(_without_met(total, operand, result))
        total = _combined(totals, is_added=equation.name in ("add", "add_any"))
        # A sum over other axes matters only if the next sum follows it directly.
        is_direct = equation.name == "add" or is_sum(equation) or keeps_elements(equation)
        is_scaled = id(result) in self.factors
        return total if total and (total.counts or is_direct or is_scaled) else None

    def _summed(self, equation: Equation, inner: _Sum | None) -> _Sum | None:
        """Return a new sum, and compare with its counts the numbers that scale its terms."""
        dims = summed_dims(equation)
        atoms = set(flattened(map(self._cut_atoms, dims)))
        if atoms and is_in_jax_mean(equation.site):
            return inner
        devices = summed_devices(equation)
        own = self._count(*dims).times(_Count(devices, devices))
        terms = inner.terms.times(own) if inner else own
        counts = {}
        for atom, earlier in inner.counts.items() if inner else ():
            counts[atom] = earlier | {terms, *(count.times(own) for count in earlier)}
        for atom in atoms:
            new = {terms, own, self._count(atom), *map(self._count, dims)}
            counts[atom] = counts.get(atom, frozenset()) | new

        for number, operand in enumerate(equation.operands):
            factors = self.factors.get(id(operand), [])
            if equation.name == "dot_general" and id(operand) in self.numbers:
                factors = [Operand(equation, number)]
            for factor in factors:
                self._compare(factor, flattened(counts.values()))
        if not atoms:
            self._pass_factors_on(equation)
        return _Sum(terms, counts)

    def _cut_atoms(self, dim: Dim) -> set[Dim]:
        """Return the sets that are cut in a dimension, or in what a constant axis meets."""
        atoms: set[Dim] = set()
        for atom in self.cut.intersection(dim.walk()):
            atoms |= self.cut.intersection(self.constants.met_by(atom)) or {atom}
        return atoms

    def _count(self, *dims: Dim) -> _Count:
        return _Count(math.prod(dim.size for dim in dims), math.prod(map(self.widths.length, dims)))

    def _compare(self, factor: Operand, counts: Iterable[_Count]) -> None:
        number = self.numbers[id(factor.equation.operands[factor.number])]
        changed = [count for count in set(counts) if count.old != count.new]
        # In a narrow dtype, a count and that count less one may be the same number.
        recounted = set(_recounted(number, factor, changed, fewer=0))
        recounted = recounted or set(_recounted(number, factor, changed, fewer=1))
        if not recounted:
            return
        site = factor.equation.site
        # An optimizer's numbers are its hyperparameters, and our own measures count in the trace.
        if not (is_in_jax_mean(site) or is_written_by(site, "optax", "varpath")):
            self.lookalikes.setdefault(factor, set()).update(recounted)


def _recounted(
    number: Number, factor: Operand, counts: list[_Count], fewer: int
) -> Iterator[Number]:
    """Yield the new value of a number, for each count that it equals, or whose reciprocal."""
    sign = -1 if isinstance(number.value, float) and number.value < 0 else 1
    for count in counts:
        for is_reciprocal in (False, True):
            old = Number(sign * (count.old - fewer), is_reciprocal)
            if count.old - fewer != 1 and number.equals(old, factor.dtype):
                yield Number(sign * (count.new - fewer), is_reciprocal)


def _without_met(total: _Sum, before: Value, after: Value) -> _Sum:
    """Forget the sets that an operation has put on another axis of a sum."""
    if not total.counts or before.dims == after.dims:
        return total
    met = _parts_of(after) - _parts_of(before)
    if met.keys().isdisjoint(total.counts):
        return total
    return total._replace(counts={atom: x for atom, x in total.counts.items() if atom not in met})


def _parts_of(value: Value) -> collections.Counter[Dim]:
    return collections.Counter(flattened(dim.walk() for dim in value.dims if dim))


def _combined(totals: list[_Sum], *, is_added: bool = False) -> _Sum | None:
    """Return the sum of an array that is computed from several."""
    if len(totals) < 2:
        return totals[0] if totals else None
    terms = totals[0].terms
    if is_added:
        old = sum(total.terms.old for total in totals)
        terms = _Count(old, new=sum(total.terms.new for total in totals))
    counts: dict[Dim, frozenset[_Count]] = {}
    for total in totals:
        for atom, own in total.counts.items():
            counts[atom] = counts.get(atom, frozenset()) | own
    if is_added and counts:
        last = next(reversed(counts))
        counts[last] |= {terms}
    return _Sum(terms, counts)


def _is_layer(equation: Equation) -> bool:
    """Tell whether a product applies weights, and does not only take their squared norm."""
    left, right = (operand.lineage for operand in equation.operands[:2])
    is_norm = left and right and left.origins == right.origins
    return bool(left or right) and not is_norm
