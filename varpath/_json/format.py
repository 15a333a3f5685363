"""What the writers and readers agree on: format version 1, and its limits."""

import math
import re
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.messages import at
from varpath._core.tree.paths import prefix
from varpath._core.types import DType

Json: TypeAlias = Any  # What a JSON parser gives, or what orjson can write.

TAG = "__array__"
TEXT_DTYPE = "str"
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

MAX_BYTES = 2**30
MAX_DEPTH = 128  # Of containers. An array is a leaf, whatever its number of axes.

_DTYPE_NAME = re.compile(r"bool|(u?int|b?float|complex)\d+(_e\w+)?")


def stored_dtype(name: object) -> DType | None:
    """Return the dtype of this name, if it is one of JAX's. A name is never trusted to NumPy."""
    if isinstance(name, str) and _DTYPE_NAME.fullmatch(name) and hasattr(jnp, name):
        return np.dtype(getattr(jnp, name))
    return None


def too_deep(path: str = "") -> FormatError:
    """Return the error for nesting past the limit."""
    place = f" below {at(prefix(path, 8))}, or a container holds itself" if path else ""
    return FormatError(f"there are more than {MAX_DEPTH} levels of nesting{place}.")


def marked_text(stored: Json) -> str | None:
    """Return the text that a parsed value holds, if it was marked so as not to read as a float."""
    if type(stored) is not dict or type(stored.get("data")) is not str:
        return None
    is_marked = stored == {TAG: True, "dtype": TEXT_DTYPE, "data": stored["data"]}
    return stored["data"] if is_marked else None


def with_non_finite(items: list[Json]) -> list[Json]:
    """Replace the names of NaN and the infinities by those floats."""
    return [NON_FINITE.get(item, item) if type(item) is str else item for item in items]
