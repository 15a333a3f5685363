"""Where a leaf lives, and how a value is put in the same place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, Sharding

from varpath._errors import MismatchError, VarpathError, at
from varpath._leaves import NUMPY, is_abstract, is_array, is_traced, is_weak, kind_of, spec_of


def is_explicit(sharding: Sharding | None) -> bool:
    """Tell whether a sharding is part of an array's type, so that tracing sees it."""
    return isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types


def sharding_of(leaf: Any) -> Sharding | None:
    """Return the placement that a leaf was given; `None` if JAX is free to choose."""
    if is_traced(leaf):
        sharding: Sharding | None = jax.typeof(leaf).sharding
    elif is_abstract(leaf) or (is_array(leaf) and getattr(leaf, "committed", False)):
        sharding = leaf.sharding
    else:
        return None
    return sharding if is_explicit(sharding) or not _lacks_devices(sharding) else None


def _lacks_devices(sharding: Sharding | None) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)


def put(value: Any, sharding: Sharding | None) -> Any:
    """Give a JAX array a sharding, by the one call that works for its kind of mesh."""
    if sharding is None:
        return value
    if _lacks_devices(sharding):
        if not is_traced(value) and jax.sharding.get_abstract_mesh().empty:
            raise VarpathError(
                f"the template is sharded as {sharding} but names no devices. "
                "Make this call under `with jax.set_mesh(mesh):`."
            )
        return jax.sharding.reshard(value, sharding)
    if is_explicit(sharding) or not is_traced(value):
        return jax.device_put(value, sharding)
    if isinstance(sharding, NamedSharding):
        return jax.lax.with_sharding_constraint(value, sharding)
    return value  # A trace cannot move one value to another device.


@jax.jit  # Outside a trace, `vectorize` would redo its Python work for every leaf.
def weaken(value: jax.Array) -> jax.Array:
    """Give an array JAX's weak type, where its dtype is one that Python numbers get."""
    python_zero = np.zeros((), value.dtype).item()
    if jnp.result_type(python_zero) != value.dtype:
        return value
    # `full_like` is the only public way to a weak type, and it takes one scalar at a time.
    return jnp.vectorize(lambda scalar: jax.lax.full_like(python_zero, scalar))(value)  # type: ignore[no-any-return]


def private_copy(value: Any) -> Any:
    """Copy a NumPy array, since JAX may keep reading memory that its owner can change."""
    spec = spec_of(value) if isinstance(value, NUMPY) else None
    return np.array(value, spec.dtype) if spec else value


def place_like(value: Any, like: Any) -> Any:
    """Make `value` the same kind of array as `like`, with its sharding and weak type."""
    spec = spec_of(like)
    if spec is None or not is_array(like):
        return private_copy(value)
    if isinstance(like, NUMPY):
        if is_traced(value):
            return value
        copy = np.array(value, spec.dtype)
        return copy if isinstance(like, np.ndarray) else copy[()]
    if not isinstance(value, jax.Array):
        value = _to_device(np.array(value, spec.dtype))
    if is_weak(like) != is_weak(value):
        value = weaken(value) if is_weak(like) else jnp.asarray(value, spec.dtype)
    return put(value, sharding_of(like))


_as_argument = jax.jit(jnp.asarray)


def _to_device(value: np.ndarray) -> Any:
    # A jitted call moves a scalar five times as fast, but it compiles for each shape, and
    # under a mesh it would commit the result to it.
    if value.ndim or not jax.sharding.get_abstract_mesh().empty:
        return jax.device_put(value)
    with jax.transfer_guard_host_to_device("allow"):  # The caller asked for this transfer.
        return _as_argument(value)


def why_unreadable(leaf: Any) -> str | None:
    """Say why an array's values cannot be read here, if they cannot."""
    if isinstance(leaf, NUMPY):
        return None
    if is_abstract(leaf):
        return "is abstract, so it has no values"
    if is_traced(leaf):
        return "is traced, so it has no values yet; make this call outside jit, grad and vmap"
    if leaf.is_deleted():
        return "was deleted, most likely by being donated to a jitted function"
    if not (leaf.is_fully_replicated or leaf.is_fully_addressable):
        return (
            "has shards in other processes; gather it first, in every process, with "
            "jax.experimental.multihost_utils.process_allgather(tree, tiled=True)"
        )
    return None


def to_host(path: str, leaf: Any) -> np.ndarray:
    """Read a leaf's values as a NumPy array; a PRNG key gives its uint32 data."""
    if is_array(leaf) and (reason := why_unreadable(leaf)):
        raise MismatchError(f"{at(path)} {reason}.")
    return np.asarray(jax.random.key_data(leaf) if kind_of(leaf) == "key" else leaf)
