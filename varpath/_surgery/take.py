"""Removing units: cutting the same indices out of several leaves and their optimizer slots."""

import operator

import jax
import numpy as np

from varpath._core.compare import Fault, refuse
from varpath._core.errors import VarpathError, warn
from varpath._core.index import IndexedTree, index_tree
from varpath._core.leaves import is_abstract, is_traced, is_weak, shape_of
from varpath._core.placement import allow_non_finite, pick, sharding_of
from varpath._core.types import Array, Leaf, T, Tree
from varpath._select.axes import (
    AXIS_FIXES,
    MASK_OR_INDICES,
    AxesLike,
    LeafAxes,
    NamedAxes,
    asked_axes,
    axis_fault,
    check_axes,
    check_indices,
    from_zero,
    looks_like_a_mask,
    parse_axes,
    parse_indices,
    positions_of,
)
from varpath._select.resolve import resolve_each
from varpath._select.slots import REINITIALISE_OPTIMIZER, affected_slots, slot_shape_faults
from varpath._select.states import Optimizers, OptimizerStates, parent_of


def take(tree: T, /, indices: Array, axes: AxesLike, *, optimizers: Optimizers = None) -> T:
    """Keep some units along the named axes of the selected leaves.

    The optax slots of a parameter are cut with it, whether or not they are selected.

    Args:
        tree: Any pytree, concrete or abstract.
        indices: The units to keep, in their new order: ints from 0, or one bool for each unit.
            An int may repeat.
        axes: `{where: axis}`. A leaf may be cut along several axes; all must have as many
            units. An axis is an int or an `Axis`.
        optimizers: As in `with_slots`.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If an axis does not exist, the lengths differ, an index is out of
            range, or an optimizer slot has no certain owner, or another shape than it.

    Examples:
        >>> net = {"hidden": {"kernel": jnp.ones((7, 13))}, "out": {"kernel": jnp.ones((13, 5))}}
        >>> small = vp.take(net, range(12), {"hidden": -1, "out/kernel": 0})
        >>> jax.tree.map(jnp.shape, small)
        {'hidden': {'kernel': (7, 12)}, 'out': {'kernel': (12, 5)}}
    """
    entries = parse_axes(axes)
    if any(map(is_traced, jax.tree.leaves(indices))):
        raise VarpathError(
            "the indices are traced, so they cannot be checked. Take outside jit, or keep the "
            "shapes and change the units in place with along()."
        )
    chosen = parse_indices(indices)
    indexed = index_tree(tree)
    asked = asked_axes(indexed, resolve_each(axes, indexed), entries)
    asked, faults = _with_slots(indexed, asked, OptimizerStates(indexed, optimizers))
    named, axis_faults = check_axes(indexed, asked)
    kept = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    faults += axis_faults
    faults += check_indices(indexed, named, chosen) or _check_shards(indexed, named, len(kept))
    refuse("cannot take these units", faults, {"shape": REINITIALISE_OPTIMIZER, **AXIS_FIXES})
    if looks_like_a_mask(indices, named.units):
        warn(MASK_OR_INDICES)

    leaves, aliases = list(indexed.leaves), indexed.aliases()
    with allow_non_finite():
        for i, leaf_axes in named.of.items():
            if i in aliases and named.of.get(aliases[i]) == leaf_axes:
                leaves[i] = leaves[aliases[i]]
                continue
            for axis in leaf_axes:
                leaves[i] = _cut(leaves[i], positions_of(kept, axis, named.units), axis.axis)
    return indexed.rebuild(leaves)


def _with_slots(
    indexed: IndexedTree[Tree], asked: LeafAxes, states: OptimizerStates
) -> tuple[LeafAxes, list[Fault]]:
    """Give each slot its parameter's axes; report and drop the slots of another shape."""
    cuts = {i: from_zero(axes, len(shape_of(indexed.leaves[i]))) for i, axes in asked.items()}
    found = affected_slots(states, cuts, operator.eq)
    owners = {slot: owner for slot, owner in found.items() if not states.is_setting(slot)}
    asked = asked | {slot: asked.get(slot, ()) + asked[owner] for slot, owner in owners.items()}

    # Slots that are cut without their parameter can still be checked against each other.
    first_at: dict[tuple[str, str], int] = {}
    for slot_tree in states.slot_trees:
        for slot, suffix in slot_tree.slots.items():
            if suffix and slot in asked and slot not in owners:
                owners[slot] = first_at.setdefault((parent_of(slot_tree.path), suffix), slot)
    faults = slot_shape_faults(indexed, owners)
    mismatches = {fault.path for fault in faults}
    return {
        i: axes for i, axes in asked.items() if indexed.index.paths[i] not in mismatches
    }, faults


def _check_shards(indexed: IndexedTree[Tree], named: NamedAxes, count: int) -> list[Fault]:
    faults = []
    for i, axes in named.of.items():
        leaf = indexed.leaves[i]
        sharding = sharding_of(leaf)
        if sharding is None or not named.units:
            continue
        for axis in axes:
            shards = leaf.shape[axis.axis] // sharding.shard_shape(leaf.shape)[axis.axis]
            if (axis.outer * count * axis.inner) % shards:
                problem = "and those kept do not divide evenly among its shards"
                faults.append(axis_fault(indexed, i, axis, problem))
    return faults


def _cut(leaf: Leaf, positions: np.ndarray, axis: int) -> Leaf:
    sharding = sharding_of(leaf)
    if is_abstract(leaf):
        shape = (*leaf.shape[:axis], len(positions), *leaf.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding, weak_type=is_weak(leaf))
    if isinstance(leaf, np.ndarray):
        return leaf.take(positions, axis)  # Indexing would give another order than C's.
    index = (*[slice(None)] * axis, positions)
    return pick(leaf, index, sharding)
