"""Making a value the same kind of array as a leaf, in the same place."""

import collections
import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.host import private_copy
from varpath._core.arrays.leaves import NUMPY, is_array, is_concrete, is_traced, is_weak, spec_of
from varpath._core.arrays.shardings import lacks_devices, put, sharding_of
from varpath._core.types import DType, Leaf, Leaves

# Scalars move in calls of this many, or of one, so that a dtype needs at most two programs.
# More at once are no faster, and take longer to compile.
SCALARS_AT_ONCE = 8


def in_device_memory(value: Leaf) -> jax.Array:
    """Make a jitted function's argument an array in device memory, whatever JAX's mode."""
    array = jnp.asarray(value)  # Under disable_jit, it arrives as the caller passed it.
    if jax.typeof(array).memory_space != jax.memory.Space.Device:
        array = jax.device_put(array, jax.memory.Space.Device)
    return array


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
        array = np.array(value, spec.dtype, order="C")
        value = jax.device_put(array) if array.ndim else _scalars_to_device([array])[0]
    if is_weak(like) != is_weak(value):
        value = with_weak_type(value) if is_weak(like) else jnp.asarray(value, spec.dtype)
    if is_traced(like) and not is_traced(value) and lacks_devices(sharding_of(like)):
        return _on_devices_of(value, like)
    return put(value, sharding_of(like))


@jax.jit
def _on_devices_of(value: jax.Array, like: jax.Array) -> jax.Array:
    # A tracer's sharding names no devices, but a computation that uses it runs on them.
    return jnp.where(True, put(value, sharding_of(like)), like)


def needs_only_a_copy(value: Leaf, like: Leaf) -> bool:
    """Tell whether `copies_on_device` makes a value just the kind of array that `like` is."""
    is_movable = (type(value) is np.ndarray and not value.ndim) or _is_unplaced(value)
    return (
        is_movable and _is_unplaced(like) and (value.shape, value.dtype) == (like.shape, like.dtype)
    )


def _is_unplaced(leaf: Leaf) -> bool:
    """Tell whether a leaf is a strongly typed JAX array that was given no device of its own."""
    return is_concrete(leaf) and not (leaf.committed or getattr(leaf, "weak_type", True))


def copies_on_device(values: Leaves) -> dict[str, jax.Array]:
    """Copy JAX arrays and NumPy scalars in few calls, since each call costs more than a copy."""
    arrays = {}
    scalars_of: dict[DType, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for path, value in values.items():
        if type(value) is np.ndarray:
            scalars_of[value.dtype][path] = value.copy()
        else:
            arrays[path] = value
    copies = dict(zip(arrays, jax.device_put(list(arrays.values()), may_alias=False), strict=True))
    for scalars in scalars_of.values():
        copies.update(zip(scalars, _scalars_to_device(list(scalars.values())), strict=True))
    return copies


@jax.jit
def _as_arguments(*values: np.ndarray) -> list[jax.Array]:
    return list(map(jnp.asarray, values))


def _scalars_to_device(scalars: list[np.ndarray]) -> list[jax.Array]:
    # A jitted call moves scalars five times as fast, but under a mesh it would commit them to it.
    if not jax.sharding.get_abstract_mesh().empty:
        return list(jax.device_put(scalars))
    in_batches = len(scalars) - len(scalars) % SCALARS_AT_ONCE
    moved = []
    with jax.transfer_guard_host_to_device("allow"):  # The caller asked for this transfer.
        for start in range(0, in_batches, SCALARS_AT_ONCE):
            moved += _as_arguments(*scalars[start : start + SCALARS_AT_ONCE])
        for scalar in scalars[in_batches:]:
            moved += _as_arguments(scalar)
    return moved
