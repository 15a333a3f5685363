"""Axes that count units: naming them, finding them in a tree, and checking them."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from varpath._core.arrays.batches import most_common
from varpath._core.arrays.leaves import describe, shape_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief
from varpath._core.public_classes import PublicClass
from varpath._core.tree.index import IndexedLeaves
from varpath._core.types import Shape
from varpath._roles.roles import settings
from varpath._roles.states import OptimizerStates, find_states
from varpath._select.resolution import resolve_each
from varpath._select.selection import Selection
from varpath._select.selectors import Selector, as_selector
from varpath._units.spans import Frame, Span
from varpath._units.unit_table import UnitTable
from varpath._units.units import Units, part_in_tree, spans_in_tree

AXIS_ADVICE: Advice = {
    FaultKind.VALUE: "Name each axis that counts these units, and no other. Where a unit spans "
    "several "
    "positions, use Axis(axis, outer=..., inner=...). Where the units are only part of an axis, "
    "use Axis(axis, start=..., stop=...)."
}


@dataclasses.dataclass(frozen=True)
class Axis(metaclass=PublicClass):
    """Where some units lie along an axis: in a span of length `outer` × units × `inner`.

    Args:
        axis: Which axis; negative counts from the end.
        outer: How many times the units repeat, as channels do after a flatten.
        inner: How many neighbouring positions each unit has, as a head does in a fused kernel.
        start: Where the span starts, as after a concatenation; negative counts from the end.
        stop: Where it stops; by default at the end. The rest of the axis stays as it is.

    Raises:
        VarpathError: If one is not an int, or `outer` or `inner` is below 1.

    Examples:
        >>> vp.take({"heads": np.arange(6)}, [2, 0], {"heads": vp.Axis(0, inner=2)})
        {'heads': array([4, 5, 0, 1])}
        >>> vp.take({"joined": np.arange(6)}, [0], {"joined": vp.Axis(0, start=2, stop=5)})
        {'joined': array([0, 1, 2, 5])}
    """

    axis: int
    _: dataclasses.KW_ONLY
    outer: int = 1
    inner: int = 1
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name == "stop" and value is None:
                continue
            is_count = name in ("outer", "inner")
            if not _is_int(value) or (is_count and value < 1):
                kind = "an int of 1 or more" if is_count else "an int"
                raise VarpathError(f"an Axis takes {kind} as `{name}`, not {brief(value)}.")
            object.__setattr__(self, name, int(value))

    def __repr__(self) -> str:
        text = f"axis={self.axis}, outer={self.outer}, inner={self.inner}"
        if (self.start, self.stop) != (0, None):
            text += f", start={self.start}, stop={self.stop}"
        return f"Axis({text})"


AxisLike: TypeAlias = int | Axis | Sequence[int | Axis]
AxesLike: TypeAlias = Mapping[Any, AxisLike] | Units  # The keys are selectors.
LeafAxes: TypeAlias = dict[int, tuple[Axis | Span, ...]]  # By the leaf's position.
LeafSpans: TypeAlias = dict[int, tuple[Span, ...]]


class UnitAxes(NamedTuple):
    """The spans of one set of units in each leaf, and how many units there are."""

    spans: LeafSpans
    units: int


class AxisError(Exception):
    """An axis does not fit a leaf's shape. The caller adds the path."""


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_axes(axes: object) -> dict[Selector, tuple[Axis, ...]]:
    """Check `{where: axis}`, and return it with selectors and tuples of `Axis`."""
    if isinstance(axes, UnitTable):
        raise VarpathError("pass one set of the table: table[name] or table.find(where, axis).")
    if isinstance(axes, str | re.Pattern):
        raise VarpathError(
            f"axes are {{where: axis}}, as in {{{axes!r}: -1}}, or a set from find_units. Only "
            "along() takes a regex for numbered layers. Here, stack() them first and pass "
            "{name: 0}. To leave some out, use select(tree, along(indices, regex))."
        )
    if not (isinstance(axes, Mapping) and axes):
        raise VarpathError(f"axes are given as {{where: axis}} or as Units, not {brief(axes)}.")
    parsed: dict[Selector, tuple[Axis, ...]] = {}
    for where, value in axes.items():
        items = np.ravel(np.asarray(value, object)).tolist()
        if not (items and all(isinstance(item, Axis) or _is_int(item) for item in items)):
            raise VarpathError(
                f"an axis is an int, an Axis or a tuple of them, not {brief(value)}."
            )
        named = tuple(item if isinstance(item, Axis) else Axis(item) for item in items)
        selector = as_selector(where)
        parsed[selector] = parsed.get(selector, ()) + named
    return parsed


def selectors_in(axes: AxesLike) -> list[Selector]:
    """Return the keys of `axes`, which the caller evaluates for `find_axes`."""
    return [] if isinstance(axes, Units) else list(parse_axes(axes))


def find_axes(
    indexed: IndexedLeaves,
    states: OptimizerStates,
    axes: AxesLike,
    selections: Iterable[Selection],
) -> LeafAxes:
    """Return the axes that are named in each leaf, given what the keys of `axes` select."""
    named: LeafAxes = {}
    if isinstance(axes, Units):
        named.update(spans_in_tree(axes, indexed))
        return named
    advice = "The keys of `axes` name leaves. Combine parts afterwards: along(...) & along(...)."
    for selection, entry in zip(selections, parse_axes(axes).values(), strict=True):
        for i in selection.whole(indexed.index.paths, advice).positions:
            named[i] = named.get(i, ()) + entry
    for i in settings(indexed):
        named.pop(i, None)
    return _without_unitless(states, named) or named


def checked_axes(indexed: IndexedLeaves, axes: AxesLike, batch_dims: int) -> UnitAxes:
    """Evaluate `axes` on a tree, or raise. Of a `Units`, the leaves that are present count."""
    if isinstance(axes, Units):
        axes = part_in_tree(axes, indexed, batch_dims)
    selections = resolve_each(selectors_in(axes), indexed, required=True)
    unit_axes, faults = resolve_axes(
        indexed, find_axes(indexed, find_states(indexed), axes, selections)
    )
    refuse("these axes do not count the same units", faults, AXIS_ADVICE)
    return unit_axes


def _without_unitless(states: OptimizerStates, named: LeafAxes) -> LeafAxes:
    """Leave out an optimizer's counters and the like, which a parameter's name may match too.

    They have no units. Only in a vmapped optimizer do their leading axes count its members.
    """
    kept = {}
    for i, axes in named.items():
        if states.has_no_units(i):
            members = states.members(i)
            has_members = states.shapes[i][: len(members)] == members
            axes = tuple(axis for axis in axes if has_members and 0 <= axis.axis < len(members))
        if axes:
            kept[i] = axes
    return kept


def resolve_axes(indexed: IndexedLeaves, named: LeafAxes) -> tuple[UnitAxes, list[Fault]]:
    """Fit each axis to its leaf, and check that all have one number of units."""
    paths, faults = indexed.index.paths, []
    every_span: list[tuple[int, Span]] = []
    for i, axes in sorted(named.items()):
        try:
            every_span += [(i, span) for span in _spans_in(shape_of(indexed.leaves[i]), axes)]
        except AxisError as error:
            faults.append(
                Fault(FaultKind.VALUE, paths[i], f"{describe(indexed.leaves[i])} {error}")
            )

    units = most_common((span.units for _, span in every_span), 0)
    example = next((paths[i] for i, span in every_span if span.units == units), "")
    spans: LeafSpans = {}
    for i, span in every_span:
        if span.units == units:
            spans[i] = (*spans.get(i, ()), span)
        else:
            faults.append(span_fault(indexed, i, span, f"but {at(example)} has {units}"))
    return UnitAxes(spans, units), faults


def _spans_in(shape: Shape, axes: Sequence[Axis | Span]) -> list[Span]:
    """Return a leaf's spans, in order and with none twice."""
    spans = [_span_of(axis, shape) for axis in axes if isinstance(axis, Axis)]
    for span, following in itertools.pairwise(sorted(set(spans), key=_start_of)):
        if (
            span.axis == following.axis
            and span.length - span.frames[0].after > _start_of(following)[1]
        ):
            raise AxisError(f"has its axis {span.axis} named in two different ways, which overlap")
    return sorted({*spans, *(span for span in axes if isinstance(span, Span))})


def _start_of(span: Span) -> tuple[int, int]:
    return span.axis, span.frames[0].before


def _span_of(axis: Axis, shape: Shape) -> Span:
    if not -len(shape) <= axis.axis < len(shape):
        raise AxisError(f"has no axis {axis.axis}")
    length = shape[axis.axis]
    ends = (axis.start, length if axis.stop is None else axis.stop)
    start, stop = (end + length if end < 0 else end for end in ends)
    if not (0 <= start < stop <= length or start == stop == length == 0):
        raise AxisError(f"has no span from {ends[0]} to {ends[1]} on axis {axis.axis}")
    units, rest = divmod(stop - start, axis.outer * axis.inner)
    if rest:
        raise AxisError(f"does not divide into the units of {axis}")
    return Span(
        axis.axis % len(shape), units, axis.inner, (Frame(axis.outer, start, length - stop),)
    )


def span_fault(indexed: IndexedLeaves, position: int, span: Span, problem: str) -> Fault:
    """Report something about the number of units in one span."""
    shape = indexed.leaves[position].shape
    detail = f"axis {span.axis} of {shape} has {span.units} units, {problem}"
    return Fault(FaultKind.VALUE, indexed.index.paths[position], detail)
