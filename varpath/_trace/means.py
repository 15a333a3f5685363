"""Finding the divisions that make a mean, whose divisor must follow the width.

In a jaxpr, `h.mean(-1)` is `reduce_sum(h) / 6.0`, and nothing says where the 6 comes from. It is
taken for the number of terms if it equals that, or that less one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from varpath._core.leaves import FLOATING, dtype_kind
from varpath._trace.operation import Joiner, Operation
from varpath._trace.primitives import PRIMITIVES, Category, Primitive
from varpath._trace.recording import Recorder, Step
from varpath._trace.sites import Site
from varpath._trace.values import Dims
from varpath._trace.widths import Widths

CASTS = frozenset(["convert_element_type", "copy", "pvary", "sharding_constraint", "reshard"])


class _Number(NamedTuple):
    """An array whose elements all have one known value."""

    value: float
    minuend: float | None = None  # For `n - ddof`, this is n.


class _Sum(NamedTuple):
    """An array that is a sum, or a sum of sums."""

    step: Step
    terms: Dims  # The axes that it has summed over.
    devices: int  # How many devices it has also summed over.
    inner: "_Sum | None"


class Mean(NamedTuple):
    """A sum that is divided by its number of terms, or is multiplied by the reciprocal."""

    operand: int  # Which of the operation's operands is that number.
    terms: Dims
    devices: int
    fewer: int  # How much less than the number of terms it is.

    def number(self, step: Step, widths: Widths) -> float:
        """Return that operand's value at the new widths."""
        divisor = self.devices * math.prod(map(widths.length, self.terms)) - self.fewer
        if step.name == "div":
            return divisor
        return 1 / divisor if divisor else math.inf


def find_means(recorder: Recorder) -> dict[Step, Mean]:
    """Return the divisions and products that make means."""
    finder = _Finder(recorder.joiner)
    for step in recorder.steps:
        finder.visit(step)
    return finder.means


class _Finder:
    """Follows sums and known numbers to where they meet. It knows values by their ids."""

    def __init__(self, joiner: Joiner) -> None:
        self.joiner = joiner
        self.numbers: dict[int, _Number] = {}
        self.sums: dict[int, _Sum] = {}
        self.counts: dict[int, Step] = {}  # Sums, also with a number added or as a maximum.
        self.means: dict[Step, Mean] = {}

    def visit(self, step: Step) -> None:
        for variable, operand in zip(step.equation.invars, step.operands, strict=True):
            if isinstance(variable, Literal) and _is_real_scalar(variable):
                self.numbers[id(operand)] = _Number(float(variable.val))
        if step.op is None or not step.operands:
            return
        known = PRIMITIVES[step.name]
        assert isinstance(known, Primitive)
        if step.name in CASTS or known.category is Category.MOVE:
            self._pass_on(step)
        elif step.name == "reduce_sum" or step.name.startswith("psum"):
            self._sum(step, step.op)
        elif step.name == "dot_general":
            self._dot(step, step.op)
        elif step.name in ("add", "sub", "max"):
            self._shift(step)
        elif step.name == "div":
            self._divide(step, 1)
        elif step.name == "mul":
            self._divide(step, 0)
            self._divide(step, 1)

    def _pass_on(self, step: Step) -> None:
        tables: list[dict[int, Any]] = [self.numbers, self.sums, self.counts]
        for table in tables:
            if id(step.operands[0]) in table:
                for result in step.results:
                    table[id(result)] = table[id(step.operands[0])]

    def _sum(self, step: Step, op: Operation) -> None:
        axes = op.params["axes"]
        terms = [op.inputs[0][axis] for axis in axes if isinstance(axis, int | np.integer)]
        devices = math.prod(_devices_along(step.site, axis) for axis in axes)
        inner = self.sums.get(id(step.operands[0]))
        self.sums[id(step.results[0])] = _Sum(step, tuple(filter(None, terms)), devices, inner)
        self.counts[id(step.results[0])] = step

    def _dot(self, step: Step, op: Operation) -> None:
        # A layer's output that is divided by some temperature is no mean, but `h @ h / n` is.
        if not any(operand.view for operand in step.operands):
            terms = [op.inputs[0][axis] for axis in op.params["dimension_numbers"][0][0]]
            self.sums[id(step.results[0])] = _Sum(step, tuple(filter(None, terms)), 1, None)

    def _shift(self, step: Step) -> None:
        left, right = map(id, step.operands)
        if right not in self.numbers:
            return
        if left in self.counts:
            self.counts[id(step.results[0])] = self.counts[left]
        if left in self.numbers and step.name == "sub":
            minuend, subtrahend = self.numbers[left].value, self.numbers[right].value
            self.numbers[id(step.results[0])] = _Number(minuend - subtrahend, minuend)

    def _divide(self, step: Step, operand: int) -> None:
        total = self.sums.get(id(step.operands[1 - operand]))
        divisor = id(step.operands[operand])
        if total and divisor in self.numbers:
            if mean := _as_mean(step, operand, total, self.numbers[divisor]):
                self.means[step] = mean
        elif total and divisor in self.counts and step.name == "div":
            self._count_the_same_terms(total.step, self.counts[divisor])

    def _count_the_same_terms(self, total: Step, count: Step) -> None:
        """Join the axes of a masked mean. Its mask may be constant along the units."""
        if not (total.op and count.op and total.name == count.name == "reduce_sum"):
            return
        axes = total.op.params["axes"]
        if (total.op.shape(), axes) != (count.op.shape(), count.op.params["axes"]):
            return
        for axis in axes:
            if count.operands[0].dims[axis] is None:
                self.joiner.merge([(total.op.inputs[0][axis],), (count.op.inputs[0][axis],)])


def _is_real_scalar(literal: Any) -> bool:
    return not literal.aval.shape and dtype_kind(literal.aval.dtype) in ("int", "float")


def _devices_along(site: Site | None, axis: object) -> int:
    while site and not isinstance(axis, int | np.integer):
        if site.equation.primitive.name == "shard_map":
            return int(site.equation.params["mesh"].shape.get(axis, 1))
        site = site.caller
    return 1


def _as_mean(step: Step, operand: int, total: _Sum | None, number: _Number) -> Mean | None:
    """Compare a number with the terms of the last sum, and then of the last two, and so on."""
    dtype = step.equation.invars[operand].aval.dtype  # type: ignore[attr-defined]
    if dtype_kind(dtype) not in FLOATING:
        return None
    terms: Dims = ()
    devices = 1
    while total:
        terms, devices = terms + total.terms, devices * total.devices
        count = devices * math.prod(dim.size for dim in terms if dim)
        if number.minuend == count:
            return Mean(operand, terms, devices, int(count - number.value))
        for fewer in (0, 1):
            divisor = max(count - fewer, 1)
            expected = divisor if step.name == "div" else 1 / divisor
            # To multiply by 1 is what a default weight of a loss does, and is no mean.
            if divisor > 1 and np.array(expected, dtype) == np.array(number.value, dtype):
                return Mean(operand, terms, devices, fewer)
        total = total.inner
    return None
