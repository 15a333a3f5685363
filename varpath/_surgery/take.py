"""Removing units: cutting the same indices out of several leaves and their optimizer slots."""

import functools

import jax
import numpy as np

from varpath._core.compare import Fault, refuse
from varpath._core.errors import VarpathError, warn
from varpath._core.index import IndexedTree, index_tree
from varpath._core.leaves import is_traced
from varpath._core.placement import sharding_of, take_along
from varpath._core.types import Array, Leaf, T, Tree
from varpath._select.axes import (
    AXIS_FIXES,
    MASK_OR_INDICES,
    AxesLike,
    UnitAxes,
    check_indices,
    find_axes,
    looks_like_a_mask,
    parse_indices,
    run_fault,
)
from varpath._select.resolve import resolve_each
from varpath._select.runs import by_axis, cut_positions
from varpath._select.slots import REINITIALISE_OPTIMIZER
from varpath._select.states import Optimizers, OptimizerStates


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
    if any(map(is_traced, jax.tree.leaves(indices))):
        raise VarpathError(
            "the indices are traced, so they cannot be checked. Take outside jit, or keep the "
            "shapes and change the units in place with along()."
        )
    chosen = parse_indices(indices)
    indexed = index_tree(tree)
    select = functools.partial(resolve_each, indexed=indexed)
    found, faults = find_axes(OptimizerStates(indexed, optimizers), axes, select, with_slots=True)
    kept = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    faults += check_indices(indexed, found, chosen) or _check_shards(indexed, found, kept)
    refuse("cannot take these units", faults, {"shape": REINITIALISE_OPTIMIZER, **AXIS_FIXES})
    if looks_like_a_mask(indices, found.units):
        warn(MASK_OR_INDICES)

    def cut(i: int) -> Leaf:
        leaf = indexed.leaves[i]
        for axis, runs in by_axis(found.runs[i]).items():
            positions = cut_positions((run, kept) for run in runs)
            leaf = take_along(leaf, positions, axis, sharding_of(leaf))
        return leaf

    return indexed.rebuild_with(found.runs, cut, lambda i, j: found.runs[i] == found.runs[j])


def _check_shards(indexed: IndexedTree[Tree], found: UnitAxes, kept: np.ndarray) -> list[Fault]:
    faults = []
    for i, runs in found.runs.items():
        leaf = indexed.leaves[i]
        sharding = sharding_of(leaf)
        if sharding is None or not found.units:
            continue
        for axis, own in by_axis(runs).items():
            shards = leaf.shape[axis] // sharding.shard_shape(leaf.shape)[axis]
            if len(cut_positions((run, kept) for run in own)) % shards:
                problem = "and those kept do not divide evenly among its shards"
                faults.append(run_fault(indexed, i, own[0], problem))
    return faults
