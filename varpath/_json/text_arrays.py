"""NumPy arrays of text, such as the names of classes."""

from collections.abc import Sequence

import numpy as np

from varpath._core.arrays.casts import LossyError
from varpath._json.format import Json

# NumPy pads each item to the longest, so one long item among many could take any amount of memory.
MAX_PADDED_CHARACTERS = 2**24


def is_text_array(leaf: object) -> bool:
    """Tell whether a leaf is an array of text, of fixed or of variable width."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UT"


def text_array(items: list[Json], shape: Sequence[int]) -> np.ndarray:
    """Make an array of parsed text, or raise `LossyError`."""
    if not set(map(type, items)) <= {str}:
        raise LossyError("an array of text holds nothing but text")
    is_small = len(items) * max(map(len, items), default=0) <= MAX_PADDED_CHARACTERS
    # A fixed width cannot keep the NUL characters at the end of an item.
    is_fixed = is_small and not any(item.endswith("\0") for item in items)
    try:
        return np.array(items, str if is_fixed else np.dtypes.StringDType()).reshape(shape)
    except UnicodeError:
        raise LossyError("an array of text holds a lone surrogate") from None
