"""Cutting each optimizer slot along the axes of its parameter."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from varpath._core.errors.faults import Fault
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import parent_of
from varpath._core.types import Tree, flattened
from varpath._roles.slots import follow, slot_shape_faults
from varpath._roles.states import OptimizerStates
from varpath._roles.statistics import stateful_layers
from varpath._units.axes import Axis, LeafAxes
from varpath._units.spans import Span


class _NamedAxes(NamedTuple):
    """The axes that are named in one leaf, counted from 0, as a `Change`."""

    axes: frozenset[Axis | Span]
    is_whole: bool = False

    def same_as(self, other: _NamedAxes) -> bool:
        return self.axes == other.axes

    def on_members(self, count: int) -> _NamedAxes | None:
        leading = frozenset(axis for axis in self.axes if axis.axis < count)
        return _NamedAxes(leading) if leading else None


def _from_zero(axis: Axis | Span, ndim: int) -> Axis | Span:
    if isinstance(axis, Axis) and -ndim <= axis.axis < 0:
        return dataclasses.replace(axis, axis=axis.axis + ndim)
    return axis


def with_slot_axes(
    indexed: IndexedTree[Tree], states: OptimizerStates, named: LeafAxes, *, needs_all_slots: bool
) -> tuple[LeafAxes, list[Fault]]:
    """Give each slot its parameter's axes. Report and drop the slots of another shape.

    Without `needs_all_slots`, those and the slots whose parameter is uncertain are only left out.
    """
    changes = {}
    for i, axes in named.items():
        ndim = len(states.shapes[i])
        changes[i] = _NamedAxes(frozenset(_from_zero(axis, ndim) for axis in axes))
    statistics = _of_statistics(indexed, changes)
    obeyed = () if needs_all_slots else range(len(indexed.leaves))
    followed, faults = follow(indexed, states, changes | statistics, obeyed)
    faults += _check_lone_slots(indexed, states, sorted(named.keys() - followed.keys()))
    extended = dict(named)
    for i, change in (statistics | followed).items():
        extended[i] = (*named.get(i, ()), *change.axes)
    for fault in faults:
        extended.pop(indexed.index.position[fault.path], None)
    return extended, faults if needs_all_slots else []


def _of_statistics(
    indexed: IndexedTree[Tree], changes: dict[int, _NamedAxes]
) -> dict[int, _NamedAxes]:
    """Give a layer's statistics the axes of members or stacked layers that all its weights have."""
    followed: dict[int, _NamedAxes] = {}
    for layer in stateful_layers(indexed):
        is_named = not changes.keys().isdisjoint(flattened(layer.candidates))
        if is_named or not all(i in changes for i in layer.weights):
            continue
        batch_dims = layer.batch_dims(indexed)
        first, *others = {changes[i].on_members(batch_dims) for i in layer.weights}
        if first and not others:
            followed.update(dict.fromkeys(layer.statistics(indexed.index), first))
    return followed


def _check_lone_slots(
    indexed: IndexedTree[Tree], states: OptimizerStates, positions: list[int]
) -> list[Fault]:
    """Compare the slots that are named without their parameter with one another."""
    first_slots: dict[tuple[str, str], int] = {}  # By the state, and the path of the parameter.
    compared_with = {}
    for i in positions:
        if i not in states.slots or states.has_no_units(i):
            continue
        slot_tree = states.slots[i].slot_tree
        if suffix := slot_tree.suffixes[i]:
            compared_with[i] = first_slots.setdefault((parent_of(slot_tree.path), suffix), i)
    return slot_shape_faults(indexed, compared_with)
