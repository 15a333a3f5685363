"""Removing units: cutting the same indices out of several leaves and their optimizer slots."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from varpath._errors import VarpathError, at, brief
from varpath._index import Flat, Index, flatten
from varpath._leaves import describe, is_abstract, is_array, is_traced, is_weak
from varpath._match import Fault, refuse
from varpath._placement import is_explicit, put, sharding_of
from varpath._selectors import marked, resolve

T = TypeVar("T")
Cuts = dict[int, set[int]]  # A leaf's position, to the axes to cut.


def take(tree: T, /, indices: Any, axes: Mapping[Any, int | Sequence[int]]) -> T:
    """Keep some units along the named axes of the selected leaves.

    The optax slots of a parameter are cut with it, whether or not they are selected.

    Args:
        tree: Any pytree, concrete or abstract.
        indices: The units to keep, in their new order: ints from 0, or one bool for each unit.
        axes: `{where: axis}`. A leaf may be cut along several axes; all must have one length.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If an axis does not exist, the lengths differ, an index is out of
            range, or an optimizer slot has another shape than its parameter.

    Examples:
        >>> net = {"hidden": {"kernel": jnp.ones((7, 13))}, "out": {"kernel": jnp.ones((13, 5))}}
        >>> small = vp.take(net, range(12), {"hidden": -1, "out/kernel": 0})
        >>> jax.tree.map(jnp.shape, small)
        {'hidden': {'kernel': (7, 12)}, 'out': {'kernel': (12, 5)}}
    """
    if not (isinstance(axes, Mapping) and axes):
        raise VarpathError(f"take(tree, indices, axes) needs {{where: axis}}, not {brief(axes)}.")
    units = _as_units(indices)
    flat = flatten(tree)
    asked: Cuts = {}
    for marks, axis in zip(resolve(axes, flat), axes.values(), strict=True):
        numbers = np.ravel(axis)
        if numbers.dtype.kind not in "iu":
            raise VarpathError(f"an axis is an int, or a tuple of ints, not {brief(axis)}.")
        for i in marked(marks):
            asked.setdefault(i, set()).update(numbers.tolist())

    faults = _add_slots(flat, asked)
    cuts, more = _existing_axes(flat, asked)
    faults += more + _check_lengths(flat, cuts, units)
    fixes = {
        "shape": "Cut the parameters alone, and initialise this optimizer again from them.",
        "value": "Name each axis that counts these units, and no other.",
    }
    refuse("cannot take these units", faults, fixes)  # type: ignore[arg-type]
    kept = np.flatnonzero(units) if units.dtype == bool else units
    leaves = list(flat.leaves)
    for i, leaf_axes in cuts.items():
        for axis in leaf_axes:
            leaves[i] = _cut(leaves[i], kept, axis)
    return flat.rebuild(leaves)


def _as_units(indices: Any) -> np.ndarray:
    if is_traced(indices):
        raise VarpathError("the indices are traced, so they cannot be checked. Take outside jit.")
    units = np.asarray(indices)
    if units.ndim != 1 or (units.size and units.dtype.kind not in "iub"):
        raise VarpathError(f"indices is a sequence of ints or bools, not {describe(indices)}.")
    return units if units.size else units.astype(int)


def _slots(index: Index) -> dict[int, str]:
    """Find the leaves inside optax states, with their paths below the state's field."""
    slots: dict[int, str] = {}
    for node in index.nodes:  # Inner states come first, and so win.
        if issubclass(node.type, tuple) and node.type.__module__.startswith("optax."):
            for i in range(node.start, node.stop):
                _, slash, rest = index.paths[i][len(node.path) + 1 :].partition("/")
                slots.setdefault(i, slash + rest)
    return slots


def _add_slots(flat: Flat[Any], asked: Cuts) -> list[Fault]:
    """Give each slot its parameter's axes; report and drop the slots of another shape."""
    paths, slots = flat.names.paths, _slots(flat.names)
    endings: dict[str, list[int]] = {}
    for i, path in enumerate(paths):
        if i not in slots:
            segments = path.split("/")
            for start in range(1, len(segments)):
                endings.setdefault("/" + "/".join(segments[start:]), []).append(i)

    faults = []
    first_selected: dict[str, int] = {}
    for i, ending in slots.items():
        if ending in endings:
            owner = min(endings[ending], key=lambda j: _distance(paths[i], paths[j]))
            if owner in asked:
                asked.setdefault(i, set()).update(asked[owner])
        else:  # With no parameters in the tree, the slots can only be checked against each other.
            owner = first_selected.setdefault(ending, i) if i in asked and ending else i
        slot, parameter = flat.leaves[i], flat.leaves[owner]
        if i in asked and np.shape(slot) != np.shape(parameter):
            detail = f"this slot is {describe(slot)}, but {paths[owner]} is {describe(parameter)}"
            faults.append(Fault("shape", paths[i], detail))
            del asked[i]
    return faults


def _distance(slot: str, parameter: str) -> tuple[int, int, bool]:
    """Rank the leaves that end like a slot: the same train state's first, then the outermost."""
    shared = itertools.takewhile(bool, map(str.__eq__, slot.split("/"), parameter.split("/")))
    return -sum(shared), parameter.count("/"), "/params/" not in parameter


def _existing_axes(flat: Flat[Any], asked: Cuts) -> tuple[Cuts, list[Fault]]:
    cuts, faults = {}, []
    for i, axes in sorted(asked.items()):
        leaf = flat.leaves[i]
        ndim = len(leaf.shape) if is_array(leaf) else 0
        if absent := [axis for axis in axes if not -ndim <= axis < ndim]:
            detail = f"{describe(leaf)} has no axis {absent[0]}"
            faults.append(Fault("value", flat.names.paths[i], detail))
        else:
            cuts[i] = {axis % ndim for axis in axes}
    return cuts, faults


def _check_lengths(flat: Flat[Any], cuts: Cuts, units: np.ndarray) -> list[Fault]:
    named = [(i, axis, flat.leaves[i].shape[axis]) for i, axes in cuts.items() for axis in axes]
    lengths = [length for _, _, length in named]
    usual = max(dict.fromkeys(lengths), key=lengths.count, default=0)
    model = at(flat.names.paths[named[lengths.index(usual)][0]]) if named else ""
    is_mask = units.dtype == bool
    outside = [] if is_mask else units[(units < 0) | (units >= usual)].tolist()
    faults = []
    for i, axis, length in named:
        if length != usual:
            problem = f"but {model} has {usual}"
        elif outside:
            problem = f"so index {outside[0]} is out of range"
        elif is_mask and len(units) != length:
            problem = f"but the mask has {len(units)}"
        elif not _divides(flat.leaves[i], axis, int(units.sum()) if is_mask else len(units)):
            problem = "and those kept do not divide evenly among its shards"
        else:
            continue
        detail = f"axis {axis} of {flat.leaves[i].shape} has {length} units, {problem}"
        faults.append(Fault("value", flat.names.paths[i], detail))
    return faults


def _divides(leaf: Any, axis: int, count: int) -> bool:
    sharding = sharding_of(leaf)
    shard = sharding.shard_shape(leaf.shape)[axis] if sharding else 0
    return not shard or count % (leaf.shape[axis] // shard) == 0


def _cut(leaf: Any, kept: np.ndarray, axis: int) -> Any:
    sharding = sharding_of(leaf)
    if is_abstract(leaf):
        shape = (*leaf.shape[:axis], len(kept), *leaf.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding, weak_type=is_weak(leaf))
    selection: Any = (*[slice(None)] * axis, kept)
    if is_explicit(sharding):
        return leaf.at[selection].get(out_sharding=sharding)
    return leaf[selection] if isinstance(leaf, np.ndarray) else put(leaf[selection], sharding)
