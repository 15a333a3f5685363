"""Arrays in main memory: reading values there, and handing buffers to JAX."""

import math

import jax
import numpy as np

from varpath._core.arrays.leaves import (
    NUMPY,
    Spec,
    is_abstract,
    is_array,
    is_traced,
    kind_of,
    spec_of,
)
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import at
from varpath._core.types import DType, Leaf, Shape

ALIGNMENT = 64  # JAX adopts a CPU buffer that starts on such a boundary, and copies any other.


LARGE_BYTES = 2**16


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    """Allocate an array that `jax.device_put` adopts on a CPU, without a second copy."""
    length = math.prod(shape) * dtype.itemsize
    raw = np.empty(length + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + length].view(dtype).reshape(shape)


def private_copy(value: Leaf) -> Leaf:
    """Copy a NumPy array, since JAX may keep reading memory that its owner can change."""
    spec = spec_of(value) if isinstance(value, NUMPY) else None
    return np.array(value, spec.dtype, order="C") if spec else value


def why_masked(leaf: Leaf) -> str | None:
    """Say so if a leaf has masked elements, whose hidden values JAX and NumPy would use."""
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        return "is a masked array, and would lose its mask; pass its filled() values"
    return None


def is_spread(leaf: Leaf) -> bool:
    """Tell whether some of an array's elements are only in other processes."""
    is_concrete = isinstance(leaf, jax.Array) and not is_traced(leaf)
    return is_concrete and not (leaf.is_fully_replicated or leaf.is_fully_addressable)


def why_unreadable(leaf: Leaf) -> str | None:
    """Say why an array's values cannot be read here, if they cannot."""
    if isinstance(leaf, NUMPY):
        return why_masked(leaf)
    if is_abstract(leaf):
        return "is abstract, so it has no values"
    if is_traced(leaf):
        return "is traced, so it has no values yet; make this call outside jit, grad and vmap"
    if leaf.is_deleted():
        return "was deleted, most likely by being donated to a jitted function"
    if is_spread(leaf):
        return (
            "has shards in other processes; gather it first, in every process, with "
            "jax.experimental.multihost_utils.process_allgather(tree, tiled=True)"
        )
    return None


def to_host(path: str, leaf: Leaf) -> np.ndarray:
    """Read a leaf's values as a NumPy array; a PRNG key gives its uint32 data."""
    if is_array(leaf) and (reason := why_unreadable(leaf)):
        raise MismatchError(f"{at(path)} {reason}.")
    if kind_of(leaf) == "key":
        leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array) and leaf.nbytes >= LARGE_BYTES and not is_on_host(leaf):
        # JAX keeps the host copy for as long as the array lives, so a temporary array is read.
        local = leaf if leaf.is_fully_addressable else leaf.addressable_data(0)
        temporary = jax.device_put(local, may_alias=False)
        values = np.asarray(temporary)
        temporary.delete()  # It may be in a cycle of references, and would then linger.
        return values
    return np.asarray(leaf)


def is_on_host(array: jax.Array) -> bool:
    """Tell whether a concrete array lies whole in CPU memory, where NumPy reads it in place."""
    return array.is_fully_replicated and next(iter(array.devices())).platform == "cpu"


def empty_like(spec: Spec) -> np.ndarray:
    """Return an array of this shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
