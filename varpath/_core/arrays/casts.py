"""Conversions between dtypes that either keep a value, up to float rounding, or say so."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import FLOATING, dtype_kind
from varpath._core.types import DType

_POWERS_OF_TWO = np.dtype(jnp.float8_e8m0fnu)


class LossyError(Exception):
    """A value would not survive a conversion. The caller adds the path."""


@functools.lru_cache(maxsize=256)
def holds_exactly(wide: DType, other: DType) -> bool:
    """Tell whether the floating dtype `wide` holds every value of `other` exactly."""
    kind = dtype_kind(other)
    if wide == other or kind == "bool":
        return True
    if kind not in FLOATING or (kind == "complex" and dtype_kind(wide) != "complex"):
        return False
    a, b = jnp.finfo(wide), jnp.finfo(other)
    return (
        a.bits >= 16  # Smaller floats differ in which of NaN, infinity and -0 they have.
        and a.nmant >= b.nmant
        and float(a.max) >= float(b.max)
        and float(a.smallest_subnormal) <= float(b.smallest_subnormal)
    )


def is_only_rounded(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Mark the float64 values that were at most rounded by becoming the floats `after`."""
    info = jnp.finfo(after.dtype)
    wide = after.astype(np.float64)
    # Some small floats saturate, so an overflow does not always show in the result.
    half_step = math.ldexp(float(info.eps), math.frexp(float(info.max))[1] - 2)
    in_range = np.isfinite(wide) & (np.abs(before) <= float(info.max) + half_step)
    both_nan = np.isnan(before) & np.isnan(wide)
    return np.asarray(in_range | (before == wide) | both_nan)


def narrow(wide: np.ndarray, dtype: DType) -> np.ndarray:
    """Round float64 values to a floating dtype."""
    result = wide.astype(dtype)
    if dtype == _POWERS_OF_TWO:
        # Before 0.6, ml_dtypes doubles what lies just above this dtype's least value.
        least = 2.0**-127
        is_least = (least <= wide) & (wide < 1.5 * least)
        return np.where(is_least, np.uint8(0), result.view(np.uint8)).view(dtype)
    return result


def only_rounds(source: DType, target: DType) -> bool:
    """Tell whether a conversion is one between numbers of a like kind, whatever the values."""
    before, after = dtype_kind(source), dtype_kind(target)
    if before == "bool" or after == "complex":
        return True
    if after == "float":
        return before != "complex"
    if before == after == "int":
        old, new = jnp.iinfo(source), jnp.iinfo(target)
        return bool(new.min <= old.min and old.max <= new.max)
    return False


def convert(values: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert numbers to `dtype`, or raise `LossyError` for the first that would change."""
    if values.dtype == dtype:
        return values
    source, target = dtype_kind(values.dtype), dtype_kind(dtype)
    with np.errstate(all="ignore"):
        if target == "complex":
            values, part = values.astype(np.complex128), jnp.finfo(dtype).dtype
            parts = np.stack([convert(values.real, part), convert(values.imag, part)], axis=-1)
            return parts.view(dtype)[..., 0]
        if source == "complex":
            _require(values.imag == 0, values, dtype)
            return convert(values.real, dtype)
        if target == "float":
            wide = values.astype(np.float64, copy=False)
            result = narrow(wide, dtype)
            if not in_range(dtype, wide.min(initial=1), wide.max(initial=1)):
                _require(is_only_rounded(wide, result), values, dtype)
            return result
        low, high = (0, 1) if target == "bool" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        if source == "float":
            wide = values.astype(np.float64, copy=False)
            _require((wide == np.trunc(wide)) & (wide >= low) & (wide < high + 1), values, dtype)
        else:
            wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
            _require((wide >= low) & (wide <= high), values, dtype)
        return wide.astype(dtype)


def in_range(dtype: DType, low: float, high: float) -> bool:
    """Tell whether a dtype is a float that spans `low` to `high`. This is a quick first test."""
    least, most = _float_range(dtype)
    return least <= low and high <= most


@functools.lru_cache(maxsize=256)
def _float_range(dtype: DType) -> tuple[float, float]:
    if dtype_kind(dtype) != "float" or dtype == _POWERS_OF_TWO:
        return math.nan, math.nan
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def _require(good: np.ndarray, values: np.ndarray, dtype: DType) -> None:
    if not good.all():
        position = np.argwhere(~good)[0].tolist()
        place = f" at {position}" if position else ""
        raise LossyError(f"{values[tuple(position)]}{place} does not fit {dtype}")


def exact_integers(dtype: DType) -> int:
    """Return the number up to which a floating dtype holds every integer."""
    return int(2 ** (jnp.finfo(dtype).nmant + 1))


def refuse_rounded_integers(integers: list[int], dtype: DType) -> None:
    """Raise `LossyError` for the first of these that a floating dtype cannot hold."""
    rounded = narrow(np.array(integers, np.float64), jnp.finfo(dtype).dtype).astype(np.float64)
    for before, after in zip(integers, rounded.tolist(), strict=True):
        if before != after:  # Python compares an int with a float exactly.
            raise LossyError(
                f"the integer {before} would become {after:.0f} in {dtype}. Give the template an "
                "integer or a wider float there. If it may round, pass cast=True"
            )


def wider(a: DType, b: DType) -> DType:
    """Return the narrowest dtype that holds two others, for computing between them."""
    if dtype_kind(a) not in FLOATING and dtype_kind(b) not in FLOATING:
        for candidate, other in ((a, b), (b, a)):
            if other == candidate or only_rounds(other, candidate):
                return candidate
        return np.dtype(np.int64)

    def holds(wide: DType, other: DType) -> bool:
        if dtype_kind(other) == "int":
            return bool(jnp.iinfo(other).max <= exact_integers(wide) or wide == np.float64)
        return holds_exactly(wide, other)

    candidates = [a, b, *map(np.dtype, (np.float32, np.float64, np.complex64))]
    floating = (dtype for dtype in candidates if dtype_kind(dtype) in FLOATING)
    return next((x for x in floating if holds(x, a) and holds(x, b)), np.dtype(np.complex128))
