"""What a leaf is: its kind of array, its shape and its dtype."""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.errors.messages import brief
from varpath._core.types import DType, Leaf, Shape

Kind = Literal["bool", "int", "float", "complex", "key", "other"]

NUMPY = (np.ndarray, np.generic)
NUMERIC: tuple[Kind, ...] = ("bool", "int", "float", "complex")
FLOATING: tuple[Kind, ...] = ("float", "complex")


class Spec(NamedTuple):
    """The shape and dtype of an array, real or abstract, or of a Python number."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


# The questions below are asked of every leaf, and `isinstance(x, jax.Array)` and
# `jnp.issubdtype` each cost more than flattening it. So the answers are kept by type.
@functools.lru_cache(maxsize=256)
def _is_array_type(cls: type) -> bool:
    arrays = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, *NUMPY)
    return issubclass(cls, arrays) and not issubclass(cls, str)


@functools.lru_cache(maxsize=256)
def _is_concrete_type(cls: type) -> bool:
    return issubclass(cls, jax.Array) and not issubclass(cls, jax.core.Tracer)


@functools.lru_cache(maxsize=256)
def dtype_kind(dtype: DType) -> Kind:
    """Classify a dtype. `float0`, strings, dates and objects are "other"."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "key"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "complex"
    if jnp.issubdtype(dtype, jnp.integer) and dtype.kind != "m":
        return "int"
    return "bool" if dtype == np.bool_ else "other"


def is_array(leaf: object) -> bool:
    """Tell whether a leaf is a JAX array, a NumPy array or scalar, or an abstract array."""
    cls: type = type(leaf)
    return _is_array_type(cls)


def is_concrete(leaf: object) -> bool:
    """Tell whether a leaf is a JAX array that has values, as a tracer has not."""
    cls: type = type(leaf)
    return _is_concrete_type(cls)


def non_jax_types(leaves: Iterable[object]) -> set[type]:
    """Return the types of the leaves that are not JAX arrays, with one test for each type."""
    types = set(map(type, leaves))
    return {cls for cls in types if not issubclass(cls, jax.Array | jax.core.Tracer)}


def is_python_number(leaf: object) -> bool:
    """Tell whether a leaf is a number with a kind but no dtype of its own."""
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


def is_abstract(leaf: object) -> bool:
    """Tell whether a leaf has a shape but no value."""
    return isinstance(leaf, jax.ShapeDtypeStruct)


def is_traced(leaf: object) -> bool:
    """Tell whether a leaf stands for a value inside `jit`, `grad` or `vmap`."""
    return isinstance(leaf, jax.core.Tracer)


def is_weak(leaf: object) -> bool:
    """Tell whether a leaf takes on the dtype of what it is combined with."""
    return bool(getattr(leaf, "weak_type", is_python_number(leaf)))


def spec_of(leaf: Leaf) -> Spec | None:
    """Return a leaf's shape and dtype; `None` for text, functions and the like."""
    if is_array(leaf):
        dtype = leaf.dtype
        is_native = getattr(dtype, "isnative", True)
        return Spec(leaf.shape, dtype if is_native else dtype.newbyteorder("="))
    for python_type in (bool, int, float, complex):
        if isinstance(leaf, python_type):
            return Spec((), np.dtype(python_type))
    return None


def shape_of(leaf: Leaf) -> Shape:
    """Return an array's shape. Any other leaf has no axes."""
    return leaf.shape if is_array(leaf) else ()


def dtype_of(leaf: Leaf) -> DType:
    """Return the dtype of an array or a Python number."""
    spec = spec_of(leaf)
    assert spec is not None
    return spec.dtype


def kind_of(leaf: Leaf) -> Kind:
    """Classify a leaf by its dtype."""
    if is_array(leaf):
        return dtype_kind(leaf.dtype)
    spec = spec_of(leaf)
    return dtype_kind(spec.dtype) if spec else "other"


def jax_dtype(dtype: DType) -> DType:
    """Return the dtype that JAX would give such values: 32 bits unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def describe(leaf: object) -> str:
    """Say what a leaf is, for a message or a table."""
    return str(spec_of(leaf)) if is_array(leaf) else brief(leaf)
