"""Axes that count units: naming them, checking them, and checking indices into them."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from varpath._core.compare import Fault, Fixes, most_common, refuse
from varpath._core.errors import VarpathError, at, brief
from varpath._core.index import IndexedTree
from varpath._core.leaves import describe, is_traced, shape_of
from varpath._core.placement import unshard
from varpath._core.types import Array, Tree
from varpath._select.resolve import resolve_each
from varpath._select.selection import Selection
from varpath._select.states import OptimizerStates

AXIS_FIXES: Fixes = {
    "value": "Name each axis that counts these units, and no other. Where a unit spans several "
    "positions, use Axis(axis, outer=..., inner=...)."
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of length `outer` × units × `inner`, in which a unit has several positions.

    Args:
        axis: Which axis; negative counts from the end.
        outer: How many times the run of units repeats, as channels do after a flatten.
        inner: How many neighbouring positions each unit has, as a head does in a fused kernel.

    Raises:
        VarpathError: If one is not an int, or `outer` or `inner` is below 1.

    Examples:
        >>> vp.take({"heads": np.arange(6)}, [2, 0], {"heads": vp.Axis(0, inner=2)})
        {'heads': array([4, 5, 0, 1])}
    """

    axis: int
    _: dataclasses.KW_ONLY
    outer: int = 1
    inner: int = 1

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if not _is_int(value) or (name != "axis" and value < 1):
                kind = "an int" if name == "axis" else "an int of 1 or more"
                raise VarpathError(f"an Axis takes {kind} as `{name}`, not {brief(value)}.")
            object.__setattr__(self, name, int(value))


AxisLike: TypeAlias = int | Axis | Sequence[int | Axis]
AxesLike: TypeAlias = Mapping[Any, AxisLike]  # The keys are selectors.
LeafAxes: TypeAlias = dict[int, tuple[Axis, ...]]  # By the leaf's position.


class NamedAxes(NamedTuple):
    """The axes named in each leaf, counted from 0 and in order, and how many units each has."""

    of: LeafAxes
    units: int


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_axes(axes: object) -> list[tuple[Axis, ...]]:
    """Check `{where: axis}`, and return the axes of each entry."""
    if not (isinstance(axes, Mapping) and axes):
        raise VarpathError(f"axes are given as {{where: axis}}, not {brief(axes)}.")
    parsed = []
    for value in axes.values():
        items = np.ravel(np.asarray(value, object)).tolist()
        if not (items and all(isinstance(item, Axis) or _is_int(item) for item in items)):
            raise VarpathError(
                f"an axis is an int, an Axis or a tuple of them, not {brief(value)}."
            )
        parsed.append(tuple(item if isinstance(item, Axis) else Axis(item) for item in items))
    return parsed


def asked_axes(
    indexed: IndexedTree[Tree], selections: Iterable[Selection], axes: Iterable[tuple[Axis, ...]]
) -> LeafAxes:
    """Gather the axes that each leaf is asked for.

    A parameter's name may also match an optimizer's setting or scalar statistic, which has no
    units. Those are left out.
    """
    asked: LeafAxes = {}
    for selection, entry in zip(selections, axes, strict=True):
        fix = "The keys of `axes` name leaves. Combine parts afterwards: along(...) & along(...)."
        for i in selection.whole(indexed.index.paths, fix).positions:
            asked[i] = asked.get(i, ()) + entry
    states = OptimizerStates(indexed)
    kept = {i: asked[i] for i in sorted(asked) if not states.is_setting(i)}
    return kept or asked


def check_axes(indexed: IndexedTree[Tree], asked: LeafAxes) -> tuple[NamedAxes, list[Fault]]:
    """Check that the axes exist and have one number of units; return those that do."""
    paths, faults = indexed.index.paths, []
    counts: dict[tuple[int, Axis], int] = {}
    for i, axes in sorted(asked.items()):
        shape = shape_of(indexed.leaves[i])
        if problem := _why_not(axes, shape):
            faults.append(Fault("value", paths[i], f"{describe(indexed.leaves[i])} {problem}"))
            continue
        for axis in from_zero(axes, len(shape)):
            counts[i, axis] = shape[axis.axis] // (axis.outer * axis.inner)

    units = most_common(counts.values(), 0)
    example = next((paths[i] for (i, _), count in counts.items() if count == units), "")
    named: LeafAxes = {}
    for (i, axis), count in counts.items():
        if count == units:
            named[i] = (*named.get(i, ()), axis)
        else:
            faults.append(axis_fault(indexed, i, axis, f"but {at(example)} has {units}"))
    return NamedAxes(named, units), faults


def from_zero(axes: Iterable[Axis], ndim: int) -> tuple[Axis, ...]:
    """Count axes from 0, and put them in order with none twice."""
    counted = {dataclasses.replace(axis, axis=axis.axis % max(ndim, 1)) for axis in axes}
    return tuple(sorted(counted, key=dataclasses.astuple))


def _why_not(axes: tuple[Axis, ...], shape: tuple[int, ...]) -> str | None:
    for axis in axes:
        if not -len(shape) <= axis.axis < len(shape):
            return f"has no axis {axis.axis}"
        if shape[axis.axis] % (axis.outer * axis.inner):
            return f"does not divide into the units of {axis}"
    distinct = from_zero(axes, len(shape))
    if len({axis.axis for axis in distinct}) < len(distinct):
        return "has an axis that is named in two different ways"
    return None


def axis_fault(indexed: IndexedTree[Tree], position: int, axis: Axis, problem: str) -> Fault:
    """Report something about the number of units along one axis."""
    shape = indexed.leaves[position].shape
    units = shape[axis.axis] // (axis.outer * axis.inner)
    detail = f"axis {axis.axis} of {shape} has {units} units, {problem}"
    return Fault("value", indexed.index.paths[position], detail)


def named_axes(indexed: IndexedTree[Tree], axes: AxesLike) -> NamedAxes:
    """Evaluate `{where: axis}` on a tree, or raise."""
    entries = parse_axes(axes)
    asked = asked_axes(indexed, resolve_each(axes, indexed, strict=True), entries)
    named, faults = check_axes(indexed, asked)
    refuse("these axes do not count the same units", faults, AXIS_FIXES)
    return named


def parse_indices(indices: object) -> np.ndarray:
    """Check that concrete indices are a row of ints or of bools."""
    chosen = np.asarray(indices)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iub"):
        raise VarpathError(f"indices is a sequence of ints or bools, not {describe(indices)}.")
    return chosen if chosen.dtype == bool and chosen.size else chosen.astype(np.int64)


def check_indices(indexed: IndexedTree[Tree], named: NamedAxes, indices: Array) -> list[Fault]:
    """Report, for each axis, a mask of the wrong length or an index out of range."""
    if indices.dtype == bool:
        if len(indices) == named.units:
            return []
        problem = f"but the mask has {len(indices)}"
    else:
        outside = indices[(indices < 0) | (indices >= named.units)]
        if not outside.size:
            return []
        problem = f"so index {outside[0]} is out of range; they run from 0 to {named.units - 1}"
    return [axis_fault(indexed, i, axis, problem) for i, axes in named.of.items() for axis in axes]


def looks_like_a_mask(indices: object, units: int) -> bool:
    """Tell whether ints are a 0 or a 1 for each unit. A tuple says that they are not."""
    values = np.asarray(indices)
    if isinstance(indices, tuple | range) or values.dtype == bool:
        return False
    return len(values) == units > 2 and bool(np.isin(values, (0, 1)).all())


MASK_OR_INDICES = (
    "the indices are a 0 or a 1 for each unit, so they name units 0 and 1 only. For a mask, "
    "pass bools, as with .astype(bool); for indices, pass a tuple."
)


def spread(values: Array, axis: Axis) -> Array:
    """Turn one value for each unit, on the last axis, into one for each position."""
    if axis.outer == axis.inner == 1:
        return values
    arrays = jnp if is_traced(values) else np
    *batch, units = values.shape
    column = unshard(values, len(batch)).reshape(*batch, 1, units, 1)
    grid = arrays.broadcast_to(column, (*batch, axis.outer, units, axis.inner))
    return grid.reshape(*batch, axis.outer * units * axis.inner)


def positions_of(kept: np.ndarray, axis: Axis, units: int) -> np.ndarray:
    """Return the positions along an axis of some of its units, in their new order."""
    grid = np.arange(axis.outer * units * axis.inner).reshape(axis.outer, units, axis.inner)
    return grid[:, kept].ravel()
