"""Where a leaf lives, and how a value is put in the same place."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding

from varpath._core.errors import MismatchError, VarpathError, at
from varpath._core.leaves import NUMPY, is_abstract, is_array, is_traced, is_weak, kind_of, spec_of
from varpath._core.types import Array, DType, Leaf, Shape

ALIGNMENT = 64  # JAX adopts a CPU buffer that starts on such a boundary, and copies any other.
LARGE_BYTES = 2**16


def is_explicit(sharding: Sharding | None) -> bool:
    """Tell whether a sharding is part of an array's type, so that tracing sees it."""
    return isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types


def sharding_of(leaf: Leaf) -> Sharding | None:
    """Return the placement that a leaf was given; `None` if JAX is free to choose."""
    if is_traced(leaf):
        sharding: Sharding | None = jax.typeof(leaf).sharding
    elif is_abstract(leaf) or (is_array(leaf) and getattr(leaf, "committed", False)):
        sharding = leaf.sharding
    else:
        return None
    return sharding if is_explicit(sharding) or not lacks_devices(sharding) else None


def lacks_devices(sharding: Sharding | None) -> bool:
    """Tell whether a sharding names a mesh's axes, but none of its devices."""
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)


def current_mesh() -> jax.sharding.Mesh | None:
    """Return the mesh that `jax.set_mesh` has set, with its devices."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    # `jax.sharding.get_mesh` is newer than our oldest JAX, so a scalar is placed on the mesh.
    with jax.ensure_compile_time_eval():
        sharding = sharding_of(jax.device_put(np.int32(0), PartitionSpec()))
    return getattr(sharding, "mesh", None)


def missing_mesh(sharding: Sharding | PartitionSpec) -> VarpathError:
    """Return the error for a template whose sharding cannot be followed."""
    return VarpathError(
        f"the template is sharded as {sharding} but names no devices. "
        "Make this call under `with jax.set_mesh(mesh):`."
    )


def put(value: Array, sharding: Sharding | None) -> Array:
    """Give a JAX array a sharding, by the one call that works for its kind of mesh."""
    if sharding is None:
        return value
    if lacks_devices(sharding):
        if not is_traced(value) and jax.sharding.get_abstract_mesh().empty:
            raise missing_mesh(sharding)
        return jax.sharding.reshard(value, sharding)
    if not is_traced(value):
        return jax.device_put(value, sharding)
    if not isinstance(sharding, NamedSharding):
        return value  # A trace cannot move one value to another device.
    if set(sharding.mesh.axis_types) == {AxisType.Explicit}:
        return _reshard_traced(value, sharding)
    if is_explicit(sharding):
        return jax.device_put(value, sharding)
    return jax.lax.with_sharding_constraint(value, sharding)


def _reshard_traced(value: Array, sharding: NamedSharding) -> Array:
    # Under vmap, device_put would apply the first entry of the spec to the batch axis. So it is
    # used only with an empty spec, to move a value to the mesh when the trace does not know it.
    if jax.sharding.get_abstract_mesh().empty and not is_explicit(sharding_of(value)):
        value = jax.device_put(value, sharding.update(spec=PartitionSpec()))
    return jax.sharding.reshard(value, sharding)


def unshard(value: Array, keep: int = 0) -> Array:
    """Unshard all but `keep` leading axes. On an explicit mesh JAX will not do so by itself."""
    sharding = sharding_of(value)
    if not (isinstance(sharding, NamedSharding) and is_explicit(sharding)):
        return value
    spec = PartitionSpec(*tuple(sharding.spec)[:keep])
    return jax.sharding.reshard(value, sharding.update(spec=spec))


def in_device_memory(value: Leaf) -> jax.Array:
    """Make a jitted function's argument an array in device memory, whatever JAX's mode."""
    array = jnp.asarray(value)  # Under disable_jit, it arrives as the caller passed it.
    if jax.typeof(array).memory_space != jax.memory.Space.Device:
        array = jax.device_put(array, jax.memory.Space.Device)
    return array


def why_unplaceable(shape: Shape, spec: PartitionSpec, mesh: Mapping[str, int]) -> str | None:
    """Say why a shape cannot be sharded so, over mesh axes of these sizes, if it cannot."""
    if len(spec) > len(shape):
        return f"{spec} names {len(spec)} axes, but the shape is {shape}"
    for axis, names in enumerate(spec):
        names = names if isinstance(names, tuple) else (names,)
        shards = math.prod(mesh.get(name, 1) for name in names)
        if shape[axis] % shards:
            return f"{spec} does not divide axis {axis} of {shape} evenly among {shards} shards"
    return None


def aligned_empty(shape: Shape, dtype: DType) -> np.ndarray:
    """Allocate an array that `jax.device_put` adopts on a CPU, without a second copy."""
    length = math.prod(shape) * dtype.itemsize
    raw = np.empty(length + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + length].view(dtype).reshape(shape)


@contextlib.contextmanager
def allow_non_finite() -> Iterator[None]:
    """Turn off `debug_nans` and `debug_infs`, around code that only moves values."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


@jax.jit  # Outside a trace, `vectorize` would redo its Python work for every leaf.
def with_weak_type(value: jax.Array) -> jax.Array:
    """Give an array JAX's weak type, where its dtype is one that Python numbers get."""
    python_zero = np.zeros((), value.dtype).item()
    if jnp.result_type(python_zero) != value.dtype:
        return value
    # `full_like` is the only public way to a weak type, and it takes one scalar at a time.
    weak: jax.Array = jnp.vectorize(lambda scalar: jax.lax.full_like(python_zero, scalar))(value)
    return weak


def private_copy(value: Leaf) -> Leaf:
    """Copy a NumPy array, since JAX may keep reading memory that its owner can change."""
    spec = spec_of(value) if isinstance(value, NUMPY) else None
    return np.array(value, spec.dtype, order="C") if spec else value


def own_buffer(value: Leaf, source: Leaf) -> Leaf:
    """Copy a JAX array that may share memory with `source`, so that it can be donated."""
    if not (isinstance(value, jax.Array) and isinstance(source, jax.Array)):
        return value
    if is_traced(value):
        return jnp.copy(value)
    # Across processes JAX must be given the sharding. Otherwise that would commit the copy.
    sharding = None if value.is_fully_addressable else value.sharding
    return jax.device_put(value, sharding, may_alias=False)


def place_like(value: Leaf, like: Leaf) -> Leaf:
    """Make `value` the same kind of array as `like`, with its sharding and weak type."""
    spec = spec_of(like)
    if spec is None or not is_array(like):
        return private_copy(value)
    if isinstance(like, NUMPY):
        if is_traced(value):
            return value
        copy = np.array(value, spec.dtype, order="C")
        return copy if isinstance(like, np.ndarray) else copy[()]
    if not isinstance(value, jax.Array):
        value = _to_device(np.array(value, spec.dtype, order="C"))
    if is_weak(like) != is_weak(value):
        value = with_weak_type(value) if is_weak(like) else jnp.asarray(value, spec.dtype)
    if is_traced(like) and not is_traced(value) and lacks_devices(sharding_of(like)):
        return _on_devices_of(value, like)
    return put(value, sharding_of(like))


@jax.jit
def _on_devices_of(value: jax.Array, like: jax.Array) -> jax.Array:
    # A tracer's sharding names no devices, but a computation that uses it runs on them.
    return jnp.where(True, put(value, sharding_of(like)), like)


_as_argument = jax.jit(jnp.asarray)


def _to_device(value: np.ndarray) -> Array:
    # A jitted call moves a scalar five times as fast, but it compiles for each shape, and
    # under a mesh it would commit the result to it.
    if value.ndim or not jax.sharding.get_abstract_mesh().empty:
        return jax.device_put(value)
    with jax.transfer_guard_host_to_device("allow"):  # The caller asked for this transfer.
        return _as_argument(value)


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


def choose_by(mask: Array, chosen: Array, other: Array, like: jax.Array) -> jax.Array:
    """Call `jnp.where`. On an explicit mesh, a mask of `like`'s shape needs its sharding too."""
    if mask.shape == like.shape:
        mask = put(jnp.asarray(mask), sharding_of(like))
    return jnp.where(mask, chosen, other)
