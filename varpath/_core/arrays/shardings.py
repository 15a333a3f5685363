"""Reading the sharding of a leaf, and giving one to a value, on any kind of mesh."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding

from varpath._core.arrays.leaves import is_abstract, is_array, is_traced
from varpath._core.errors.exceptions import VarpathError
from varpath._core.types import Array, Leaf, Shape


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


def choose_by(mask: Array, chosen: Array, other: Array, like: jax.Array) -> jax.Array:
    """Call `jnp.where`. On an explicit mesh, a mask of `like`'s shape needs its sharding too."""
    if mask.shape == like.shape:
        mask = put(jnp.asarray(mask), sharding_of(like))
    return jnp.where(mask, chosen, other)
