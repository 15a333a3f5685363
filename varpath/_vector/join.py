"""Joining leaves into a vector, for a given layout."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.batches import shared_batch
from varpath._core.casting import holds
from varpath._core.compare import Fault, compare, refuse
from varpath._core.leaves import (
    is_abstract,
    is_python_number,
    is_traced,
    jax_dtype,
    non_jax_types,
    shape_of,
    spec_of,
)
from varpath._core.placement import aligned_empty, for_computing, private_copy, unshard, why_masked
from varpath._core.types import DType, Leaf, Shape
from varpath._vector.layout import Layout, Stretch

HOST_JOIN_FROM = 2**15  # The mean elements in a leaf.

# XLA's time to compile a concatenation outgrows its operands: 25 s for 10,000. So very many
# small leaves are joined in runs first, for a second copy of a vector that is small anyway.
RUNS_FROM = 1024
RUN = 256


def join(leaves: list[Leaf], layout: Layout) -> jax.Array:
    """Concatenate the owners' leaves, which may share leading axes."""
    if foreign := non_jax_types(leaves):
        # `jit` would narrow a NumPy leaf, or choke on text, before the check inside it ran.
        _batch_shape(leaves, layout)
        leaves = [private_copy(leaf) if type(leaf) in foreign else leaf for leaf in leaves]
    if leaves and layout.size >= HOST_JOIN_FROM * len(leaves) and _on_one_cpu(leaves, layout):
        return _join_on_host(leaves, layout)
    vector: jax.Array = _join(leaves, layout)
    return vector


def _batch_shape(leaves: Sequence[Leaf], layout: Layout) -> Shape:
    """Check the leaves against their stretches, and return the leading axes that they share."""
    pairs = list(zip(layout.owned, leaves, strict=True))
    counts = {s.path: max(len(shape_of(leaf)) - len(s.shape), 0) for s, leaf in pairs}
    batch, _ = shared_batch({stretch.path: leaf for stretch, leaf in pairs}, counts)
    expected, found, faults = {}, {}, []
    for stretch, leaf in pairs:
        shape = batch + stretch.shape
        if reason := "is abstract, so it has no values" if is_abstract(leaf) else why_masked(leaf):
            faults.append(Fault("value", stretch.path, reason))
        elif spec_of(leaf) != (shape, stretch.dtype):
            expected[stretch.path] = jax.ShapeDtypeStruct(shape, _wanted(leaf, stretch, layout))
            found[stretch.path] = leaf
    fix = f"The vector is {layout.dtype}. Cast these leaves, or give the view a wider dtype=."
    refuse("the tree does not match the view", faults + compare(expected, found), {"dtype": fix})
    return batch


def _wanted(leaf: Leaf, stretch: Stretch, layout: Layout) -> DType:
    """Accept any dtype that the vector holds exactly, as a mask's or a gradient's."""
    spec = spec_of(leaf)
    if spec is None:
        return stretch.dtype
    dtype = jax_dtype(spec.dtype) if is_python_number(leaf) else spec.dtype
    is_fine = dtype == jax_dtype(stretch.dtype) or holds(layout.dtype, dtype)
    return dtype if is_fine else stretch.dtype


@functools.partial(jax.jit, static_argnums=1)
def _join(leaves: list[jax.Array], layout: Layout) -> jax.Array:
    batch = _batch_shape(leaves, layout)  # Checked while tracing, so a warm call pays nothing.
    rows = [
        unshard(for_computing(leaf), len(batch)).astype(layout.dtype).reshape(*batch, s.length)
        for s, leaf in zip(layout.owned, leaves, strict=True)
    ]
    if len(rows) > RUNS_FROM and layout.size < HOST_JOIN_FROM * len(rows):
        runs = [jnp.concatenate(rows[i : i + RUN], -1) for i in range(0, len(rows), RUN)]
        rows = jax.lax.optimization_barrier(runs)  # Or XLA would merge them again.
    return jnp.concatenate(rows, -1) if rows else jnp.zeros(0, layout.dtype)


def _on_one_cpu(leaves: list[Leaf], layout: Layout) -> bool:
    """Tell whether the leaves are unbatched arrays of the vector's dtype, in main memory."""
    for stretch, leaf in zip(layout.owned, leaves, strict=True):
        if is_traced(leaf) or not isinstance(leaf, jax.Array):
            return False
        if (leaf.shape, leaf.dtype, stretch.dtype) != (stretch.shape, layout.dtype, layout.dtype):
            return False
    sharding, *others = {leaf.sharding for leaf in leaves}
    device, *more = sharding.device_set
    return not (others or more or hasattr(sharding, "mesh")) and device.platform == "cpu"


def _join_on_host(leaves: list[jax.Array], layout: Layout) -> jax.Array:
    # XLA's CPU concatenation is several times slower than a copy for large leaves.
    buffer = aligned_empty((layout.size,), layout.dtype)
    np.concatenate([np.asarray(leaf).reshape(-1) for leaf in leaves], out=buffer)
    committed = any(leaf.committed for leaf in leaves)
    vector: jax.Array = jax.device_put(buffer, leaves[0].sharding if committed else None)
    return vector
