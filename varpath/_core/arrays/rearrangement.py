"""Moving the elements of any kind of array: abstract, NumPy's or JAX's."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from varpath._core.arrays.host import aligned_empty
from varpath._core.arrays.leaves import (
    NUMERIC,
    NUMPY,
    dtype_of,
    is_abstract,
    is_python_number,
    is_traced,
    is_weak,
    kind_of,
)
from varpath._core.arrays.placement import allow_non_finite, in_device_memory
from varpath._core.arrays.shardings import is_explicit, put, sharding_of
from varpath._core.types import Array, ArrayIndex, Leaf, Shape


def rearranged(
    leaves: Sequence[Leaf],
    shape: Shape,
    sharding: Sharding | None,
    in_numpy: Callable[..., Array],
    in_jax: Callable[..., Array],
) -> Leaf:
    """Make an array of `shape` from the elements of some leaves, and of the same kind as they are.

    Abstract leaves give an abstract one, NumPy's give a C-contiguous array, and any others a JAX
    array with this sharding. `in_numpy` or `in_jax` takes the leaves and moves their elements.
    """
    if any(map(is_abstract, leaves)):
        weak = all(map(is_weak, leaves))
        return jax.ShapeDtypeStruct(shape, dtype_of(leaves[0]), sharding=sharding, weak_type=weak)
    if all(isinstance(leaf, NUMPY) or is_python_number(leaf) for leaf in leaves):
        return np.require(in_numpy(*leaves), requirements="C")
    with allow_non_finite():
        if not math.prod(shape) and not any(map(is_traced, leaves)):
            return put(jnp.zeros_like(leaves[0], shape=shape, device=sharding), sharding)
        return put(in_jax(*map(in_device_memory, leaves)), sharding)


def take_along(leaf: Leaf, positions: int | Array, axis: int, sharding: Sharding | None) -> Leaf:
    """Take some positions along an axis of any kind of array. A single int removes the axis.

    The leading axes of `positions` are the leaf's, and each index of them has its own positions.
    """
    shape = (*leaf.shape[:axis], *np.shape(positions)[-1:], *leaf.shape[axis + 1 :])
    in_numpy = functools.partial(_take_in_numpy, shape, positions, axis)
    in_jax = functools.partial(_take_in_jax, sharding, positions, axis)
    return rearranged([leaf], shape, sharding, in_numpy, in_jax)


def _take_in_numpy(shape: Shape, positions: Array, axis: int, array: np.ndarray) -> np.ndarray:
    batch = np.shape(positions)[:-1]
    is_plain = type(array) is np.ndarray and kind_of(array) in NUMERIC  # Not masked, and not text.
    result = aligned_empty(shape, array.dtype) if is_plain else np.empty_like(array, shape=shape)
    for index in np.ndindex(batch):
        chosen = positions[index] if batch else positions
        if is_plain:  # The positions are checked. In its default mode NumPy would copy twice.
            array[index].take(chosen, axis - len(batch), result[(*index, ...)], mode="clip")
        else:
            result[(*index, ...)] = array[index].take(chosen, axis - len(batch))
    return result


def _take_in_jax(sharding: Sharding | None, positions: Array, axis: int, array: Array) -> Array:
    batch = np.shape(positions)[:-1]
    placement = sharding_of(array) or sharding
    if isinstance(placement, NamedSharding):
        # A gather along a sharded axis adds up the shards' results, which turns -0.0 into 0.0.
        array = put(array, _unsharded(placement, [*range(len(batch)), axis]))
    if not np.ndim(positions):
        return array[(*[slice(None)] * axis, positions)]

    leading: Sequence[ArrayIndex] = [slice(None)] * axis
    if batch:  # The axis goes next to the batch axes, so that they are all indexed together.
        array = jnp.moveaxis(array, axis, len(batch))
        leading = np.indices((*batch, 1), sparse=True)[:-1]
    if isinstance(placement, NamedSharding) and is_explicit(placement):
        result_sharding = placement.update(
            spec=jax.typeof(array).sharding.spec
        )  # JAX must be told.
        taken = array.at[(*leading, positions)].get(out_sharding=result_sharding)
    else:
        taken = array[(*leading, positions)]
    return jnp.moveaxis(taken, len(batch), axis) if batch else taken


def _unsharded(sharding: NamedSharding, axes: Iterable[int]) -> NamedSharding:
    entries = list(sharding.spec)
    for axis in axes:
        if axis < len(entries):
            entries[axis] = None
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))
