"""Joining leaves into a vector, for a given packing."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.batches import shared_batch
from varpath._core.arrays.casts import holds_exactly
from varpath._core.arrays.host import aligned_empty, private_copy, why_masked
from varpath._core.arrays.leaves import (
    is_abstract,
    is_python_number,
    is_traced,
    jax_dtype,
    non_jax_types,
    shape_of,
    spec_of,
)
from varpath._core.arrays.placement import in_device_memory
from varpath._core.arrays.shardings import unshard
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.comparison import compare
from varpath._core.types import DType, Leaf, Shape
from varpath._vector.packing import LeafSlice, Packing

HOST_JOIN_FROM = 2**15  # Leaves with this many elements on average are joined by NumPy.

# XLA's time to compile a concatenation grows faster than the number of operands: it takes 25 s
# for 10,000. So very many small leaves are joined in chunks first. That costs a second copy of
# the vector, which is small in this case.
CHUNKED_JOIN_FROM = 1024
JOIN_CHUNK = 256


def join(leaves: list[Leaf], packing: Packing) -> jax.Array:
    """Concatenate the owners' leaves, which may share leading axes."""
    if foreign := non_jax_types(leaves):
        # `jit` would narrow a NumPy leaf, or choke on text, before the check inside it ran.
        _batch_shape(leaves, packing)
        leaves = [private_copy(leaf) if type(leaf) in foreign else leaf for leaf in leaves]
    if leaves and packing.size >= HOST_JOIN_FROM * len(leaves) and _on_one_cpu(leaves, packing):
        return _join_on_host(leaves, packing)
    vector: jax.Array = _join(leaves, packing)
    return vector


def _batch_shape(leaves: Sequence[Leaf], packing: Packing) -> Shape:
    """Check the leaves against their slices, and return the leading axes that they share."""
    pairs = list(zip(packing.owned, leaves, strict=True))
    counts = {s.path: max(len(shape_of(leaf)) - len(s.shape), 0) for s, leaf in pairs}
    batch, _ = shared_batch({leaf_slice.path: leaf for leaf_slice, leaf in pairs}, counts)
    expected, found, faults = {}, {}, []
    for leaf_slice, leaf in pairs:
        shape = batch + leaf_slice.shape
        if is_abstract(leaf):
            faults.append(
                Fault(FaultKind.VALUE, leaf_slice.path, "is abstract, so it has no values")
            )
        elif reason := why_masked(leaf):
            faults.append(Fault(FaultKind.VALUE, leaf_slice.path, reason))
        elif spec_of(leaf) != (shape, leaf_slice.dtype):
            expected[leaf_slice.path] = jax.ShapeDtypeStruct(
                shape, _wanted(leaf, leaf_slice, packing)
            )
            found[leaf_slice.path] = leaf
    advice = f"The vector is {packing.dtype}. Cast these leaves, or give the view a wider dtype=."
    refuse(
        "the tree does not match the view",
        faults + compare(expected, found),
        {FaultKind.DTYPE: advice},
    )
    return batch


def _wanted(leaf: Leaf, leaf_slice: LeafSlice, packing: Packing) -> DType:
    """Accept any dtype that the vector holds exactly, as a mask's or a gradient's."""
    spec = spec_of(leaf)
    if spec is None:
        return leaf_slice.dtype
    dtype = jax_dtype(spec.dtype) if is_python_number(leaf) else spec.dtype
    is_fine = dtype == jax_dtype(leaf_slice.dtype) or holds_exactly(packing.dtype, dtype)
    return dtype if is_fine else leaf_slice.dtype


@functools.partial(jax.jit, static_argnums=1)
def _join(leaves: list[jax.Array], packing: Packing) -> jax.Array:
    batch = _batch_shape(leaves, packing)  # Checked while tracing, so a warm call pays nothing.
    rows = [
        unshard(in_device_memory(leaf), len(batch)).astype(packing.dtype).reshape(*batch, s.length)
        for s, leaf in zip(packing.owned, leaves, strict=True)
    ]
    if len(rows) > CHUNKED_JOIN_FROM and packing.size < HOST_JOIN_FROM * len(rows):
        chunks = [
            jnp.concatenate(rows[i : i + JOIN_CHUNK], -1) for i in range(0, len(rows), JOIN_CHUNK)
        ]
        rows = jax.lax.optimization_barrier(chunks)  # Or XLA would merge them again.
    return jnp.concatenate(rows, -1) if rows else jnp.zeros(0, packing.dtype)


def _on_one_cpu(leaves: list[Leaf], packing: Packing) -> bool:
    """Tell whether the leaves are unbatched arrays of the vector's dtype, in main memory."""
    for leaf_slice, leaf in zip(packing.owned, leaves, strict=True):
        if is_traced(leaf) or not isinstance(leaf, jax.Array):
            return False
        has_one_dtype = leaf.dtype == leaf_slice.dtype == packing.dtype
        if leaf.shape != leaf_slice.shape or not has_one_dtype:
            return False
    sharding, *others = {leaf.sharding for leaf in leaves}
    device, *more = sharding.device_set
    return not (others or more or hasattr(sharding, "mesh")) and device.platform == "cpu"


def _join_on_host(leaves: list[jax.Array], packing: Packing) -> jax.Array:
    # XLA's CPU concatenation is several times slower than a copy for large leaves.
    buffer = aligned_empty((packing.size,), packing.dtype)
    np.concatenate([np.asarray(leaf).reshape(-1) for leaf in leaves], out=buffer)
    committed = any(leaf.committed for leaf in leaves)
    vector: jax.Array = jax.device_put(buffer, leaves[0].sharding if committed else None)
    return vector
