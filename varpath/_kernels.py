"""Joining leaves into a vector and splitting it again, for a given layout."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from varpath._casting import holds
from varpath._layout import Layout, Slot
from varpath._leaves import (
    Shape,
    all_jax_arrays,
    dtype_kind,
    is_abstract,
    is_python_number,
    is_traced,
    jax_dtype,
    spec_of,
)
from varpath._match import Fault, compare, refuse
from varpath._placement import is_explicit, private_copy, sharding_of, weaken

HOST_JOIN_FROM = 2**15  # The mean elements in a leaf.
SHARED_SPLIT_FROM = 32  # The number of leaves.
RUN_SIDE = 32  # A run has up to the square of this many slots.

_NO_MESH = jax.sharding.AbstractMesh((), ())


def join(leaves: list[Any], layout: Layout) -> jax.Array:
    """Concatenate the owners' leaves, which may share leading axes."""
    if not all_jax_arrays(leaves):
        # `jit` would narrow a NumPy leaf, or choke on text, before the check inside it ran.
        _batch_shape(leaves, layout)
        leaves = [private_copy(leaf) for leaf in leaves]
    if leaves and layout.size >= HOST_JOIN_FROM * len(leaves) and _on_one_cpu(leaves, layout):
        return _join_on_host(leaves, layout)
    return _join(leaves, layout)  # type: ignore[no-any-return]


def _batch_shape(leaves: Sequence[Any], layout: Layout) -> Shape:
    """Check the leaves against their slots, and return the leading axes that they share."""
    pairs = list(zip(layout.owned, leaves, strict=True))
    leading = [np.shape(x)[: max(np.ndim(x) - len(slot.shape), 0)] for slot, x in pairs]
    batch = max(dict.fromkeys(leading), key=leading.count, default=())
    expected, found, faults = {}, {}, []
    for slot, leaf in pairs:
        spec = spec_of(leaf)
        if is_abstract(leaf):
            faults.append(Fault("value", slot.path, "is abstract, so it has no values"))
        elif spec != (batch + slot.shape, slot.dtype):
            # Any dtype will do that the vector holds exactly, as a mask's or a gradient's.
            dtype = spec and (jax_dtype(spec.dtype) if is_python_number(leaf) else spec.dtype)
            fine = spec and (dtype == jax_dtype(slot.dtype) or holds(layout.dtype, dtype))
            wanted = jax.ShapeDtypeStruct(batch + slot.shape, dtype if fine else slot.dtype)
            expected[slot.path], found[slot.path] = wanted, leaf
    fix = f"The vector is {layout.dtype}. Cast these leaves, or give the view a wider dtype=."
    refuse("the tree does not match the view", faults + compare(expected, found), {"dtype": fix})
    return batch


@functools.partial(jax.jit, static_argnums=1)
def _join(leaves: list[jax.Array], layout: Layout) -> jax.Array:
    batch = _batch_shape(leaves, layout)  # Checked while tracing, so a warm call pays nothing.
    parts = [
        _replicated(leaf, len(batch)).astype(layout.dtype).reshape(*batch, slot.length)
        for slot, leaf in zip(layout.owned, leaves, strict=True)
    ]
    return jnp.concatenate(parts, -1) if parts else jnp.zeros(0, layout.dtype)


def _replicated(value: jax.Array, batch_dims: int) -> jax.Array:
    """Unshard all but the batch axes. On an explicit mesh JAX will not do so by itself."""
    sharding: Any = sharding_of(value)
    if not is_explicit(sharding):
        return value
    spec = PartitionSpec(*tuple(sharding.spec)[:batch_dims])
    return jax.sharding.reshard(value, sharding.update(spec=spec))  # type: ignore[no-any-return]


def _on_one_cpu(leaves: list[Any], layout: Layout) -> bool:
    """Tell whether the leaves are unbatched arrays of the vector's dtype, in main memory."""
    for slot, leaf in zip(layout.owned, leaves, strict=True):
        if is_traced(leaf) or not isinstance(leaf, jax.Array):
            return False
        if (leaf.shape, leaf.dtype, slot.dtype) != (slot.shape, layout.dtype, layout.dtype):
            return False
    sharding, *others = {leaf.sharding for leaf in leaves}
    device, *more = sharding.device_set
    return not (others or more or hasattr(sharding, "mesh")) and device.platform == "cpu"


def _join_on_host(leaves: list[jax.Array], layout: Layout) -> jax.Array:
    # XLA's CPU concatenation is several times slower than a copy for large leaves. JAX adopts
    # a 64-byte-aligned buffer without copying it again, and nobody else holds this one.
    length = layout.size * layout.dtype.itemsize
    raw = np.empty(length + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    vector = raw[skip : skip + length].view(layout.dtype)
    np.concatenate([np.asarray(leaf).reshape(-1) for leaf in leaves], out=vector)
    committed = any(leaf.committed for leaf in leaves)
    return jax.device_put(vector, leaves[0].sharding if committed else None)  # type: ignore[no-any-return]


def split(vector: Any, layout: Layout, *, cast: bool) -> list[jax.Array]:
    """Cut a `(*batch, size)` vector into one array for each slot."""
    # XLA compiles a kernel for each distinct static slice: 9 s for 1,024 leaves. With offsets
    # as arguments, equal shapes share one. Inside a trace, static slices differentiate better.
    runs = None if is_traced(vector) else _runs(layout, SHARED_SPLIT_FROM, RUN_SIDE)
    if runs is None:
        return _split(vector, layout, cast)  # type: ignore[no-any-return]
    vector = jnp.asarray(vector)
    return [leaf for run in runs for leaf in _split_run(vector, *run, cast)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split(vector: jax.Array, layout: Layout, cast: bool) -> list[jax.Array]:
    axis = vector.ndim - 1
    lengths = [slot.length for slot in layout.owned]
    pieces = jax.lax.split(_replicated(vector, axis), lengths, axis) if lengths else []
    by_stretch = {slot[-2:]: piece for slot, piece in zip(layout.owned, pieces, strict=True)}
    return [_as_leaf(by_stretch[slot[-2:]], slot, cast) for slot in layout.slots]


class _Run(NamedTuple):
    """Some consecutive slots. XLA's compile time grows faster than their number, so it is capped.

    An argument for each offset would cost a third of a warm call, so they lie in a square table.
    """

    table: jax.Array
    numbers: list[jax.Array]  # 0, 1, 2, ..., to name the table's rows and columns.
    shapes: Layout  # Without paths or offsets, so that like runs share their code.


@functools.lru_cache(maxsize=16)
def _runs(layout: Layout, least_leaves: int, most_side: int) -> list[_Run] | None:
    """Put the offsets on the device, where sharing kernels pays."""
    kernels = len({(slot.shape, slot.dtype) for slot in layout.slots})
    if len(layout.slots) < max(least_leaves, 4 * kernels) or layout.size >= 2**31:
        return None  # The last because int32 offsets would wrap.
    runs = []
    for first in range(0, len(layout.slots), most_side**2):
        slots = layout.slots[first : first + most_side**2]
        side = math.isqrt(len(slots) - 1) + 1
        table = np.resize(np.array([slot.start for slot in slots], np.int32), (side, side))
        with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(_NO_MESH):
            table, *numbers = jax.device_put([table, *np.arange(side, dtype=np.int32)])
        bare = tuple(Slot("", s.shape, s.dtype, s.weak, 0, s.length) for s in slots)
        runs.append(_Run(table, numbers, Layout(bare, (), layout.dtype)))
    return runs


@functools.partial(jax.jit, static_argnums=(3, 4))
def _split_run(
    vector: jax.Array, table: jax.Array, numbers: list[jax.Array], shapes: Layout, cast: bool
) -> list[jax.Array]:
    vector = _replicated(vector, vector.ndim - 1)
    cells = zip(itertools.product(numbers, repeat=2), shapes.slots, strict=False)
    return [_as_leaf(_piece(vector, table, cell, slot.length), slot, cast) for cell, slot in cells]


@functools.partial(jax.jit, static_argnums=3)
def _piece(vector: jax.Array, table: jax.Array, cell: Any, length: int) -> jax.Array:
    offset = jax.lax.dynamic_slice(table, cell, (1, 1), allow_negative_indices=False).reshape(())
    axis = vector.ndim - 1
    return jax.lax.dynamic_slice_in_dim(vector, offset, length, axis, allow_negative_indices=False)


def _as_leaf(piece: jax.Array, slot: Slot, cast: bool) -> jax.Array:
    leaf = piece.reshape(piece.shape[:-1] + slot.shape)
    if not cast:
        return leaf
    if dtype_kind(leaf.dtype) == "complex" and dtype_kind(slot.dtype) != "complex":
        leaf = leaf.real
    leaf = leaf.astype(jax_dtype(slot.dtype))
    return weaken(leaf) if slot.weak else leaf
