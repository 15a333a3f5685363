"""Checking what a caller passes as a vector."""

import numpy as np

from varpath._core.casting import LossyError, convert
from varpath._core.errors import MismatchError
from varpath._core.leaves import NUMERIC, describe, dtype_kind, is_array, jax_dtype, kind_of
from varpath._core.placement import why_masked
from varpath._core.types import Array, Shape
from varpath._vector.layout import Layout


def checked_vector(vector: Array, layout: Layout, cast: bool) -> Array:
    """Return a vector that JAX can take without changing its values, or raise."""
    if isinstance(vector, list | tuple):
        vector = np.asarray(vector)
    if not is_array(vector) or kind_of(vector) not in NUMERIC:
        raise MismatchError(f"expected a vector of numbers first, found {describe(vector)}.")
    if vector.shape[-1:] != (layout.size,):
        raise MismatchError(_wrong_length(layout.size, vector.shape))
    if cast and kind_of(vector) == "complex" and dtype_kind(layout.dtype) != "complex":
        raise MismatchError(f"the vector is complex, the view {layout.dtype}. Pass vector.real.")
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
