"""What the JSON writer and reader agree on: format version 1, and its limits."""

import math
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from varpath._core.errors import FormatError, at
from varpath._core.spelling import prefix
from varpath._core.types import DType

Json: TypeAlias = Any  # What a JSON parser gives, or what orjson can write.

TAG = "__array__"
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

MAX_BYTES = 2**30
MAX_DEPTH = 128  # Of containers. An array is a leaf, whatever its number of axes.
MAX_AXES = 64  # NumPy's own limit.
MAX_EMPTY_EXTENT = 2**32

_DTYPE_NAME = re.compile(r"bool|(u?int|b?float|complex)\d+(_e\w+)?")


def stored_dtype(name: object) -> DType | None:
    """Return the dtype of this name, if it is one of JAX's. A name is never trusted to NumPy."""
    if isinstance(name, str) and _DTYPE_NAME.fullmatch(name) and hasattr(jnp, name):
        return np.dtype(getattr(jnp, name))
    return None


def empty_extent(shape: Iterable[int]) -> int:
    """Return the size that an empty array would have without its axes of length 0."""
    return math.prod(filter(None, shape))


def too_deep(path: str = "") -> FormatError:
    """Return the error for nesting past the limit."""
    place = f" below {at(prefix(path, 8))}, or a container holds itself" if path else ""
    return FormatError(f"there are more than {MAX_DEPTH} levels of nesting{place}.")
