"""The count in JAX's own means, which must follow the width.

In a jaxpr, `h.mean(-1)` is `reduce_sum(h) / 6.0`. The traceback of the division shows that JAX
wrote it, and the sum before it shows which axes the 6 counts. In a gradient the division comes
first, and the broadcast after it has those axes.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import axes_that_differ
from varpath._trace.dimensions.sites import is_in_jax_mean
from varpath._trace.dimensions.values import Value
from varpath._trace.dimensions.widths import Widths
from varpath._trace.replay.constants import ConstantAxes
from varpath._trace.replay.numbers import Number, Numbers, Operand, keeps_elements
from varpath._trace.replay.recorder import Equation, Recorder
from varpath._trace.replay.sums import is_sum, summed_dims


class Mean(NamedTuple):
    """The number of terms in one of JAX's means, and the axes that it counts."""

    divisor: Number
    terms: list[Dim] | None  # `None` if the trace does not show them.

    def new_count(self, widths: Widths) -> Number:
        """Return the count at the new widths. The devices of a `pmean` stay in it."""
        old = math.prod(dim.size for dim in self.terms or ())
        new = math.prod(map(widths.length, self.terms or ()))
        if isinstance(self.divisor.value, float):
            return Number(float(round(self.divisor.value / old) * new))
        return Number(self.divisor.value // old * new)


class Means(NamedTuple):
    """JAX's means in a trace."""

    counts: dict[Operand, Mean]
    divided_by: list[tuple[Equation, Dim]]  # Axes that are divided by, and not summed over before.


def find_means(recorder: Recorder, numbers: Numbers, constants: ConstantAxes) -> Means:
    """Find the operands that are counts. Link the mask of a mean with `where=` to its terms."""
    finder = _Finder(recorder, numbers, constants)
    for equation in recorder.equations:
        if equation.op and equation.name in ("div", "sub"):
            finder.visit(equation)
    return Means(finder.means, finder.divided_by)


class _Finder:
    """Looks from each division to the equations before and after it."""

    def __init__(self, recorder: Recorder, numbers: Numbers, constants: ConstantAxes) -> None:
        self.numbers, self.constants = numbers, constants
        self.means: dict[Operand, Mean] = {}
        self.divided_by: list[tuple[Equation, Dim]] = []
        self.maker: dict[int, Equation] = {}  # By the id of a value, as is the next.
        self.readers: dict[int, list[Equation]] = collections.defaultdict(list)
        for equation in recorder.equations:
            if equation.op:
                self.maker.update(dict.fromkeys(map(id, equation.results), equation))
                for value in equation.operands:
                    self.readers[id(value)].append(equation)

    def visit(self, equation: Equation) -> None:
        count = self._count_in(equation)
        if count is None:
            return
        value = count.equation.operands[count.number]
        number, mask_sum = self.numbers.get(id(value)), self._origin(value)
        if number and is_in_jax_mean(equation.site):
            mean = self._mean(equation, count, number)
            if mean.terms is not None or count not in self.means:
                self.means[count] = mean
        elif mask_sum and is_sum(mask_sum) and is_in_jax_mean(equation.site):
            self._link_mask(equation, summed_dims(mask_sum))

    def _count_in(self, equation: Equation) -> Operand | None:
        """Return where the count would be, if an equation were the last of a mean."""
        before = self._origin(equation.operands[1])
        if equation.name == "sub":  # `logmeanexp` subtracts `log(count)`.
            return Operand(before, 0) if before and before.name == "log" else None
        if before and before.name == "sub":  # `var` divides by `count - ddof`.
            return Operand(before, 0)
        return Operand(equation, 1)

    def _origin(self, value: Value) -> Equation | None:
        """Return the equation that computed a value's elements."""
        equation = self.maker.get(id(value))
        while equation and keeps_elements(equation):
            equation = self.maker.get(id(equation.operands[0]))
        return equation

    def _mean(self, equation: Equation, count: Operand, number: Number) -> Mean:
        for other, terms in self._possible_terms(equation):
            total = Number(math.prod(dim.size for dim in terms))
            if other.name.startswith("psum") or total.equals(number, count.dtype):
                self.divided_by += [] if is_sum(other) else [(equation, dim) for dim in terms]
                return Mean(number, terms)
        return Mean(number, None)

    def _link_mask(self, equation: Equation, mask: list[Dim]) -> None:
        """Tie the terms to the mask that counts them, which JAX broadcasts anew for that."""
        for other, terms in self._possible_terms(equation):
            if [dim.size for dim in terms] == [dim.size for dim in mask]:
                for term, dim in zip(terms, mask, strict=True):
                    self.constants.link(term, dim)
                if is_sum(other):
                    return
        self.divided_by += [(equation, dim) for dim in mask]

    def _possible_terms(self, equation: Equation) -> Iterator[tuple[Equation, list[Dim]]]:
        """Yield the mean's own sum before an equation, and then its later sums and broadcasts."""
        before = self._origin(equation.operands[0])
        while equation.name == "sub" and before and before.operands and not is_sum(before):
            before = self._origin(before.operands[0])  # Back through `log(sum) + largest`.
        if before and is_sum(before) and (equation.name == "sub" or is_in_jax_mean(before.site)):
            yield before, summed_dims(before)

        pending = list(self.readers[id(equation.results[0])])
        while pending:
            after = pending.pop()
            if (is_sum(after) or keeps_elements(after)) and is_in_jax_mean(after.site):
                terms = summed_dims(after) if is_sum(after) else self._stretched(after)
                yield after, terms
                pending += [] if terms else self.readers[id(after.results[0])]

    def _stretched(self, equation: Equation) -> list[Dim]:
        """Return the axes that a broadcast adds or lengthens."""
        if equation.op is None or equation.name != "broadcast_in_dim":
            return []
        shape = equation.op.result_shape()
        before = [1] * len(shape)
        for axis, length in zip(
            equation.op.params["broadcast_dimensions"], equation.op.shape(), strict=True
        ):
            before[axis] = length
        axes = axes_that_differ(tuple(before), shape)
        return [self.constants.axis(equation.results[0], axis, shape[axis]) for axis in axes]
