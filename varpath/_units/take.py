"""Removing units: cutting the same indices out of several leaves and their optimizer slots."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import jax
import numpy as np

from varpath._core.arrays.batches import check_batch_dims
from varpath._core.arrays.leaves import is_traced
from varpath._core.arrays.shardings import sharding_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import Array, T, Tree
from varpath._roles.slots import REINITIALISE_OPTIMIZER
from varpath._roles.states import Optimizers, OptimizerStates, find_states
from varpath._select.resolution import resolve_each
from varpath._select.selectors import SelectorLike
from varpath._units.axes import (
    AXIS_ADVICE,
    AxesLike,
    LeafSpans,
    find_axes,
    resolve_axes,
    selectors_in,
)
from varpath._units.cuts import Cuts, cut_leaves
from varpath._units.indices import Indices, IndicesLike
from varpath._units.slot_axes import with_slot_axes
from varpath._units.spans import Span, cut_positions
from varpath._units.unit_table import UnitTable, chosen_sets
from varpath._units.units import Units, check_use, paths_read
from varpath._units.unread import left_alone, refuse_unread

_TITLE = "cannot take these units"


def take(
    tree: T,
    /,
    indices: IndicesLike | Mapping[str, IndicesLike],
    axes: AxesLike | UnitTable,
    *,
    optimizers: Optimizers = None,
    batch_dims: int = 0,
    leave: SelectorLike = None,
) -> T:
    """Keep some units along the named axes of the selected leaves.

    The optax slots of a parameter are cut with it, whether or not they are selected.

    Args:
        tree: Any pytree, concrete or abstract.
        indices: The units to keep, in their new order: ints, or one bool for each unit. An int may
            repeat, and in a list a negative one counts from the end. With a table,
            `{name: indices}`: all refer to the tree before the call, and the rank of each gives
            its `batch_dims`.
        axes: A `Units` or a `UnitTable`, from `find_units`; or `{where: axis}`, where an axis is
            an int, an `Axis` or a tuple of those. All the named axes must have as many units.
        optimizers: As in `with_slots`.
        batch_dims: How many leading axes of the named leaves count layers or members. `indices`
            then has those axes too, and gives each its own units. Each must keep equally many.
            With a set or a table you can leave it out, since the rank of the indices gives it.
        leave: Arrays that `fn` does not read, and that do not count the units, though they have
            an axis of the same length.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If an axis does not exist, the lengths differ, an index is out of
            range, or an optimizer slot has no certain owner, or another shape than it. Also if an
            array that `fn` does not read has an axis as long as a cut one, and is not in `leave`.

    Examples:
        >>> net = {"hidden": {"kernel": jnp.ones((7, 13))}, "out": {"kernel": jnp.ones((13, 5))}}
        >>> small = vp.take(net, range(12), {"hidden": -1, "out/kernel": 0})
        >>> jax.tree.map(jnp.shape, small)
        {'hidden': {'kernel': (7, 12)}, 'out': {'kernel': (12, 5)}}
    """
    refuse_traced(indices)
    check_batch_dims(batch_dims)
    indexed = index_tree(tree)
    states = find_states(indexed, optimizers)
    if isinstance(axes, UnitTable):
        pairs = chosen_sets(indices, axes, batch_dims)
        choices = [choose_units(indexed, states, choice, units, None) for choice, units in pairs]
        sets = [units for _, units in pairs]
    elif isinstance(axes, Units):
        choices = [choose_units(indexed, states, indices, axes, batch_dims or None)]
        sets = [axes]
    else:
        choices = [choose_units(indexed, states, indices, axes, batch_dims)]
        sets = []
    cuts = cuts_by_leaf(choices)
    left = left_alone(indexed, leave, cuts)
    if sets:
        refuse_unread(indexed, paths_read(sets[0]), cuts, left | states.root_of.keys())
    refuse(_TITLE, _check_shards(indexed, cuts))
    leaves = cut_leaves(indexed.leaves, {i: cuts[i] for i in indexed.aliases.distinct(cuts)})
    return indexed.replace({indexed.index.paths[i]: leaf for i, leaf in leaves.items()})


def refuse_traced(indices: object) -> None:
    """Raise unless the units to keep are known."""
    if any(map(is_traced, jax.tree.leaves(indices))):
        raise VarpathError(
            "the indices are traced, so they cannot be checked. Take outside jit, or keep the "
            "shapes and change the units in place with along()."
        )


def choose_units(
    indexed: IndexedTree[Tree],
    states: OptimizerStates,
    indices: Array,
    axes: AxesLike,
    batch_dims: int | None,
    *,
    needs_all_slots: bool = True,
) -> tuple[LeafSpans, np.ndarray]:
    """Return the spans of one set of units, with their slots, and the units to keep."""
    named = find_axes(
        indexed, states, axes, resolve_each(selectors_in(axes), indexed, required=True)
    )
    named, faults = with_slot_axes(indexed, states, named, needs_all_slots=needs_all_slots)
    unit_axes, axis_faults = resolve_axes(indexed, named)
    faults += axis_faults
    chosen = Indices(
        indices, batch_dims, first_few([indexed.index.paths[i] for i in unit_axes.spans])
    )
    if isinstance(axes, Units):
        check_use(axes, chosen.batch_dims, is_cut=True)
    faults += chosen.faults(indexed, unit_axes, equally_many=True)
    refuse(_TITLE, faults, {FaultKind.SHAPE: REINITIALISE_OPTIMIZER, **AXIS_ADVICE})
    chosen.refuse_mask_of_ints(unit_axes.units)
    return unit_axes.spans, chosen.kept(unit_axes.units)


def cuts_by_leaf(choices: list[tuple[LeafSpans, np.ndarray]]) -> dict[int, Cuts]:
    """Return the positions that each leaf keeps, by axis. Leaves that are cut alike share them."""
    named: dict[int, dict[int, list[tuple[Span, int]]]] = {}
    for number, (leaf_spans, _) in enumerate(choices):
        for i, spans in leaf_spans.items():
            for span in spans:
                named.setdefault(i, {}).setdefault(span.axis, []).append((span, number))

    @functools.cache
    def positions(spans: tuple[tuple[Span, int], ...]) -> np.ndarray:
        return cut_positions([(span, choices[number][1]) for span, number in spans])

    @functools.cache
    def cuts(*axes: tuple[tuple[Span, int], ...]) -> Cuts:
        return {spans[0][0].axis: positions(spans) for spans in axes}

    return {i: cuts(*map(tuple, named[i].values())) for i in sorted(named)}


def _check_shards(indexed: IndexedTree[Tree], cuts: dict[int, Cuts]) -> list[Fault]:
    faults = []
    for i, leaf_cuts in cuts.items():
        leaf = indexed.leaves[i]
        sharding = sharding_of(leaf)
        if sharding is None or not math.prod(leaf.shape):
            continue
        for axis, positions in leaf_cuts.items():
            shards = leaf.shape[axis] // sharding.shard_shape(leaf.shape)[axis]
            if positions.shape[-1] % shards:
                detail = (
                    f"the {positions.shape[-1]} positions kept on axis {axis} of {leaf.shape} do "
                    f"not divide evenly among its {shards} shards"
                )
                faults.append(Fault(FaultKind.VALUE, indexed.index.paths[i], detail))
    return faults
