"""Converting a tensor's values: to another dtype, or by a rule's function."""

import numpy as np

from varpath._convert.rules.rule import Function
from varpath._core.arrays.casts import LossyError, convert, holds_exactly, wider
from varpath._core.arrays.leaves import FLOATING, describe, dtype_kind
from varpath._core.types import DType

CAST_CHUNK = 2**18  # Elements converted at a time, since the check widens them to 64 bits.


def cast(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert a tensor as `convert` does, in little more memory than the result needs."""
    if array.dtype == dtype or (
        dtype_kind(dtype) in FLOATING and holds_exactly(dtype, array.dtype)
    ):
        return array.astype(dtype, copy=False)
    source, result = array.reshape(-1), np.empty(array.size, dtype)
    try:
        for start in range(0, array.size, CAST_CHUNK):
            result[start : start + CAST_CHUNK] = convert(source[start : start + CAST_CHUNK], dtype)
    except LossyError:
        return convert(array, dtype)  # Which fails too, and names the index in the whole tensor.
    return result.reshape(array.shape)


def converted(array: np.ndarray, dtype: DType, function: Function | None) -> np.ndarray:
    """Apply a rule's function, if any, in the wider of the two dtypes. Then round once."""
    if function is None:
        return cast(array, dtype)
    argument = cast(array, wider(array.dtype, dtype)).view()
    argument.flags.writeable = False
    result = np.asarray(function(argument))
    if result.shape != array.shape:
        raise LossyError(f"the rule's function turns {describe(array)} into {describe(result)}")
    return cast(result, dtype)
