"""Cutting many leaves with little compilation. Each round of pruning has shapes that are new."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from varpath._core.arrays.host import LARGE_BYTES, is_on_host
from varpath._core.arrays.leaves import is_traced, is_weak, kind_of
from varpath._core.arrays.placement import allow_non_finite
from varpath._core.arrays.rearrangement import take_along
from varpath._core.arrays.shardings import put, sharding_of
from varpath._core.types import Leaf

Cuts: TypeAlias = dict[int, np.ndarray]  # The positions that a leaf keeps, by axis.


def cut_leaves(leaves: Sequence[Leaf], cuts: Mapping[int, Cuts]) -> dict[int, Leaf]:
    """Cut the leaves at some positions. Each stays the same kind of array, in the same place."""
    results: dict[int, Leaf] = {}
    on_host: dict[int, np.ndarray] = {}
    by_program: dict[object, list[int]] = {}
    for i, leaf_cuts in cuts.items():
        leaf = leaves[i]
        if not isinstance(leaf, jax.Array) or is_traced(leaf) or not _has_elements(leaf, leaf_cuts):
            results[i] = _cut(leaf, leaf_cuts, sharding_of(leaf))
        elif _numpy_can_cut(leaf):
            on_host[i] = _cut(np.asarray(leaf), leaf_cuts, None)
        elif leaf.nbytes >= LARGE_BYTES and _is_gathered(leaf, leaf_cuts):
            by_program[i] = [i]  # Each device needs room for all of it, so it is cut alone.
        else:
            by_program.setdefault(_devices_of(leaf), []).append(i)
    if on_host:  # JAX adopts their memory, and one call for all costs half as much.
        shardings = [sharding_of(leaves[i]) for i in on_host]
        results.update(zip(on_host, jax.device_put(list(on_host.values()), shardings), strict=True))
    for positions in by_program.values():
        arrays = _cut_together([leaves[i] for i in positions], [cuts[i] for i in positions])
        results.update(zip(positions, arrays, strict=True))
    return results


def _cut_together(leaves: list[jax.Array], cuts: list[Cuts]) -> list[jax.Array]:
    """Cut leaves that lie on the same devices in one program, and wait for it."""
    shardings = tuple(map(sharding_of, leaves))
    with contextlib.ExitStack() as context:
        context.enter_context(allow_non_finite())
        context.enter_context(jax.transfer_guard("allow"))  # Only the positions are sent.
        if not (isinstance(shardings[0], NamedSharding) or jax.sharding.get_abstract_mesh().empty):
            # The caller's mesh has other devices. Inside `jit` it cannot be changed, and need not.
            with contextlib.suppress(ValueError):
                context.enter_context(jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())))
        arrays = list(map(put, _cut_all(leaves, cuts, shardings), shardings))
    return list(jax.block_until_ready(arrays))


def _is_gathered(leaf: jax.Array, cuts: Cuts) -> bool:
    """Tell whether an axis that is cut is sharded."""
    shard = leaf.sharding.shard_shape(leaf.shape)
    return any(shard[axis] != leaf.shape[axis] for axis in cuts)


def _has_elements(leaf: jax.Array, cuts: Cuts) -> bool:
    return bool(leaf.size) and all(positions.size for positions in cuts.values())


def _numpy_can_cut(leaf: jax.Array) -> bool:
    """Tell whether NumPy reads an array in place, and has all that describes it."""
    is_plain = kind_of(leaf) != "key" and not is_weak(leaf)
    return is_plain and leaf.sharding.num_devices == 1 and is_on_host(leaf)


def _devices_of(leaf: jax.Array) -> object:
    """Return what leaves must share to be arguments of one program."""
    if isinstance(leaf.sharding, NamedSharding):
        return leaf.sharding.mesh
    return frozenset(leaf.devices()), leaf.committed  # One committed argument commits all results.


def _cut(leaf: Leaf, cuts: Cuts, sharding: Sharding | None) -> Leaf:
    # A later axis may have positions for each index of an earlier one, so it is cut first.
    for axis in sorted(cuts, reverse=True):
        leaf = take_along(leaf, cuts[axis], axis, sharding)
    return leaf


@functools.partial(jax.jit, static_argnums=2)
def _cut_all(
    leaves: list[jax.Array], cuts: list[Cuts], shardings: tuple[Sharding | None, ...]
) -> list[jax.Array]:
    return list(map(_cut, leaves, cuts, shardings))
