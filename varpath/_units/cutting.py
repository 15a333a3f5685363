"""Cutting many leaves with little compilation. Each round of pruning has shapes that are new."""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from varpath._core.leaves import is_traced, is_weak, kind_of
from varpath._core.placement import allow_non_finite, is_on_host, put, sharding_of
from varpath._core.rearranging import take_along
from varpath._core.types import Leaf

Cuts: TypeAlias = dict[int, np.ndarray]  # The positions that a leaf keeps, by axis.


def cut_leaves(leaves: Sequence[Leaf], cuts: Mapping[int, Cuts]) -> dict[int, Leaf]:
    """Cut the leaves at some positions. Each stays the same kind of array, in the same place."""
    results: dict[int, Leaf] = {}
    by_devices: dict[object, list[int]] = {}
    for i, own in cuts.items():
        leaf = leaves[i]
        if not isinstance(leaf, jax.Array) or is_traced(leaf) or not _has_elements(leaf, own):
            results[i] = _cut(leaf, own, sharding_of(leaf))
        elif _numpy_can_cut(leaf):
            results[i] = jax.device_put(_cut(jax.device_get(leaf), own, None), sharding_of(leaf))
        else:
            by_devices.setdefault(_devices_of(leaf), []).append(i)
    for positions in by_devices.values():
        shardings = tuple(sharding_of(leaves[i]) for i in positions)
        with allow_non_finite():
            arrays = _cut_all(
                [leaves[i] for i in positions], [cuts[i] for i in positions], shardings
            )
        results.update(zip(positions, map(put, arrays, shardings), strict=True))
    return results


def _has_elements(leaf: jax.Array, cuts: Cuts) -> bool:
    return bool(leaf.size) and all(positions.size for positions in cuts.values())


def _numpy_can_cut(leaf: jax.Array) -> bool:
    """Tell whether NumPy reads an array in place, and has all that describes it."""
    is_plain = kind_of(leaf) != "key" and not is_weak(leaf)
    return is_plain and leaf.sharding.num_devices == 1 and is_on_host(leaf)


def _devices_of(leaf: jax.Array) -> object:
    """Return what leaves must share to be arguments of one program."""
    sharding = leaf.sharding
    return sharding.mesh if isinstance(sharding, NamedSharding) else frozenset(leaf.devices())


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
