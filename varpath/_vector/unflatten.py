"""Splitting a vector into leaves, for a given packing.

XLA compiles a kernel for each slice whose offset it knows: 9 s for 1,024 leaves. If the offsets
are arguments instead, the leaves of one shape share a kernel. So outside a trace, a packing with
many leaves of one shape is split that way. Inside one, known offsets differentiate better.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from varpath._core.arrays.casts import LossyError, convert
from varpath._core.arrays.host import why_masked
from varpath._core.arrays.leaves import (
    NUMERIC,
    describe,
    dtype_kind,
    is_array,
    is_traced,
    jax_dtype,
    kind_of,
)
from varpath._core.arrays.placement import in_device_memory, with_weak_type
from varpath._core.arrays.shardings import unshard
from varpath._core.errors.exceptions import MismatchError
from varpath._core.types import Array, Shape
from varpath._vector.packing import LeafSlice, Packing

SHARED_SPLIT_FROM = 32  # The number of leaves.
TABLE_SIDE = 32  # A chunk has up to the square of this many leaves.

_NO_MESH = jax.sharding.AbstractMesh((), ())


def checked_vector(vector: Array, packing: Packing, cast: bool) -> Array:
    """Return a vector that JAX can take without changing its values, or raise."""
    if isinstance(vector, list | tuple):
        vector = np.asarray(vector)
    if not is_array(vector) or kind_of(vector) not in NUMERIC:
        raise MismatchError(f"expected a vector of numbers first, found {describe(vector)}.")
    if vector.shape[-1:] != (packing.size,):
        raise MismatchError(_wrong_length(packing.size, vector.shape))
    if cast and kind_of(vector) == "complex" and dtype_kind(packing.dtype) != "complex":
        raise MismatchError(f"the vector is complex, the view {packing.dtype}. Pass vector.real.")
    return _from_numpy(vector, cast) if isinstance(vector, np.ndarray) else vector


def _from_numpy(vector: np.ndarray, cast: bool) -> np.ndarray:
    """Copy a vector, since its owner may reuse it, as SciPy does, while JAX still reads it."""
    if reason := why_masked(vector):
        raise MismatchError(f"the vector {reason}.")
    dtype = jax_dtype(vector.dtype.newbyteorder("="))
    if kind_of(vector) == "int":
        try:
            vector = convert(vector, dtype)
        except LossyError as error:  # JAX's 32 bits would wrap it.
            if not cast:
                raise MismatchError(
                    f"in the vector, {error}. Pass floats, or enable x64."
                ) from None
            dtype = jax_dtype(np.float64)
    return np.array(vector, dtype, order="C")


def _wrong_length(size: int, shape: Shape) -> str:
    found = f"{shape[-1]}, in shape {shape}" if shape else "a scalar"
    message = f"the view has {size} elements, so the vector's last axis must too; found {found}."
    if size in shape:
        return f"{message} It looks like a transposed batch: move axis {shape.index(size)} last."
    if size and shape and shape[-1] and shape[-1] % size == 0:
        count = shape[-1] // size
        return (
            f"{message} It looks like a flattened batch of {count}: reshape to ({count}, {size})."
        )
    return message


def split(vector: Array, packing: Packing, *, cast: bool) -> list[jax.Array]:
    """Cut a `(*batch, size)` vector into one array for each slice."""
    chunks = None if is_traced(vector) else _chunks(packing, SHARED_SPLIT_FROM, TABLE_SIDE)
    if chunks is None:
        leaves: list[jax.Array] = _split(vector, packing, cast)
        return leaves
    vector = jax.numpy.asarray(vector)  # Moved once, not for each chunk.
    leaves = []
    for chunk in chunks:
        leaves += _split_chunk(vector, chunk.offsets(), chunk.forms, cast)
    return leaves


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split(vector: jax.Array, packing: Packing, cast: bool) -> list[jax.Array]:
    axis = vector.ndim - 1
    vector = unshard(in_device_memory(vector), axis)
    lengths = [leaf_slice.length for leaf_slice in packing.owned]
    pieces = jax.lax.split(vector, lengths, axis) if lengths else []
    piece_at = {
        leaf_slice.ends: piece for leaf_slice, piece in zip(packing.owned, pieces, strict=True)
    }
    return [
        _as_leaf(piece_at[leaf_slice.ends], leaf_slice, cast) for leaf_slice in packing.leaf_slices
    ]


class _Offsets(NamedTuple):
    """A chunk's offsets, as arguments that XLA cannot see through.

    Passing one for each leaf would cost a third of a warm call. So they lie in a square table,
    and a leaf looks its own up by row and column: 33 arguments for 1,024 leaves.
    """

    table: jax.Array
    numbers: list[jax.Array]  # 0, 1, 2, ...: as constants, they would tell the kernels apart.


class _Chunk:
    """Consecutive leaves that one compiled call cuts out.

    Compile time grows faster than the number of leaves, so a long packing takes several calls.
    """

    def __init__(self, leaf_slices: tuple[LeafSlice, ...], packing: Packing) -> None:
        self._starts = [leaf_slice.start for leaf_slice in leaf_slices]
        self._offsets: _Offsets | None = None
        # It has no paths or offsets, so chunks of the same shapes share their compiled code.
        forms = tuple(s._replace(path="", start=0, stop=s.length) for s in leaf_slices)
        self.forms = Packing(forms, (), packing.dtype)

    def offsets(self) -> _Offsets:
        """Return the offsets, which stay on the device unless someone frees all its arrays."""
        if self._offsets is None or any(x.is_deleted() for x in jax.tree.leaves(self._offsets)):
            side = math.isqrt(len(self._starts) - 1) + 1
            table = np.resize(np.array(self._starts, np.int32), (side, side))
            numbers = list(np.arange(side, dtype=np.int32))
            # They outlive this call, so they must belong to no trace and no mesh.
            with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(_NO_MESH):
                self._offsets = _Offsets(*jax.device_put((table, numbers)))
        return self._offsets


@functools.lru_cache(maxsize=16)
def _chunks(packing: Packing, least_leaves: int, table_side: int) -> list[_Chunk] | None:
    """Divide a packing into chunks; `None` if sharing kernels would not pay."""
    leaf_slices = packing.leaf_slices
    kernels = len({(leaf_slice.shape, leaf_slice.dtype) for leaf_slice in leaf_slices})
    if len(leaf_slices) < max(least_leaves, 4 * kernels):
        return None
    if packing.size >= 2**31:  # The offsets are int32.
        return None
    length = table_side**2
    return [
        _Chunk(leaf_slices[i : i + length], packing) for i in range(0, len(leaf_slices), length)
    ]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _split_chunk(
    vector: jax.Array, offsets: _Offsets, forms: Packing, cast: bool
) -> list[jax.Array]:
    vector = unshard(in_device_memory(vector), vector.ndim - 1)
    leaves = []
    for i, form in enumerate(forms.leaf_slices):
        row, column = divmod(i, len(offsets.numbers))
        cell = (offsets.numbers[row], offsets.numbers[column])
        leaves.append(_as_leaf(_piece(vector, offsets.table, cell, form.length), form, cast))
    return leaves


@functools.partial(jax.jit, static_argnums=3)
def _piece(
    vector: jax.Array, table: jax.Array, cell: tuple[Array, Array], length: int
) -> jax.Array:
    offset = jax.lax.dynamic_slice(table, cell, (1, 1), allow_negative_indices=False).reshape(())
    axis = vector.ndim - 1
    return jax.lax.dynamic_slice_in_dim(vector, offset, length, axis, allow_negative_indices=False)


def _as_leaf(piece: jax.Array, leaf_slice: LeafSlice, cast: bool) -> jax.Array:
    leaf = piece.reshape(piece.shape[:-1] + leaf_slice.shape)
    if not cast:
        return leaf
    if dtype_kind(leaf.dtype) == "complex" and dtype_kind(leaf_slice.dtype) != "complex":
        leaf = leaf.real
    leaf = leaf.astype(jax_dtype(leaf_slice.dtype))
    return with_weak_type(leaf) if leaf_slice.weak else leaf
