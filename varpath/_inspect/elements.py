"""How the elements of two leaves of one shape differ."""

import dataclasses
from typing import NamedTuple

import numpy as np

from varpath._core.arrays.host import to_host
from varpath._core.arrays.leaves import (
    FLOATING,
    NUMERIC,
    dtype_kind,
    is_python_number,
    kind_of,
    spec_of,
)
from varpath._core.types import Leaf
from varpath._select.selection import Part

COMPARE_CHUNK = 2**16  # Elements compared at a time, so that the widened copies stay small.


class Tolerance(NamedTuple):
    """Elements agree when `abs(a - b) <= atol + rtol * abs(b)`."""

    rtol: float
    atol: float
    equal_nan: bool


@dataclasses.dataclass
class _Differences:
    """The elements that differ, so far."""

    count: int = 0
    non_finite: int = 0  # Those of them that have no finite distance.
    largest_gap: float = -1
    largest_at: int = 0
    first_at: int = 0
    first_non_finite_at: int = 0

    def add(self, positions: np.ndarray, gaps: np.ndarray) -> None:
        finite = np.isfinite(gaps)
        if not self.count and len(positions):
            self.first_at = int(positions[0])
        if not self.non_finite and not finite.all():
            self.first_non_finite_at = int(positions[~finite][0])
        self.count += len(gaps)
        self.non_finite += int((~finite).sum())
        if finite.any() and gaps[finite].max() > self.largest_gap:
            self.largest_gap = float(gaps[finite].max())
            self.largest_at = int(positions[finite][gaps[finite].argmax()])


def value_difference(
    path: str, a: Leaf, b: Leaf, tolerance: Tolerance, part: Part | None
) -> str | None:
    """Say how two leaves differ: `None` if they do not, and `""` if they are not numbers."""
    if a is b and (tolerance.equal_nan or kind_of(a) not in FLOATING):
        return None
    if spec_of(a) is None:
        return None if np.array_equal(a, b) else ""
    x, y = to_host(path, a), to_host(path, b)
    if kind_of(a) not in NUMERIC:
        if part is not None:
            mask = np.broadcast_to(part.mask(a.ndim), a.shape)
            x, y = x[mask], y[mask]
        return None if np.array_equal(x, y) else ""
    with np.errstate(all="ignore"):
        if kind_of(a) == kind_of(b) and kind_of(a) in FLOATING:
            # As in JAX, a Python float takes the other's precision.
            x = x.astype(y.dtype) if is_python_number(a) else x
            y = y.astype(x.dtype) if is_python_number(b) else y
        differences = _compare(x, y, tolerance, part)
    if not differences.count:
        return None
    total = x.size if part is None else part.count(x.shape)
    return _report(x, y, differences, total)


def _compare(x: np.ndarray, y: np.ndarray, tolerance: Tolerance, part: Part | None) -> _Differences:
    differences = _Differences()
    left, right = x.reshape(-1), y.reshape(-1)
    for start in range(0, x.size, COMPARE_CHUNK):
        actual, expected = left[start : start + COMPARE_CHUNK], right[start : start + COMPARE_CHUNK]
        if x.dtype != y.dtype:
            actual, expected = _widened(actual, expected)
        unequal = actual != expected
        if tolerance.equal_nan:
            unequal &= (actual == actual) | (expected == expected)
        (places,) = unequal.nonzero()
        if part is not None:
            places = places[part.at(np.unravel_index(start + places, x.shape))]
        actual, expected = _widened(actual[places], expected[places])
        gaps = np.abs(actual - expected).astype(np.float64)
        allowed = tolerance.atol + tolerance.rtol * np.abs(expected).astype(np.float64)
        apart = ~np.isfinite(gaps) | (gaps > allowed)
        differences.add(start + places[apart], gaps[apart])
    return differences


def _widened(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert to one dtype in which both are exact, and so is their difference."""
    kinds = {dtype_kind(x.dtype), dtype_kind(y.dtype)}
    wide: type
    if "complex" in kinds:
        wide = np.complex128
    elif "float" in kinds or max(x.itemsize, y.itemsize) < 8:
        wide = np.float64
    else:
        wide = object  # Python's ints are exact, where int64 would wrap and float64 round.
    return x.astype(wide), y.astype(wide)


def _report(x: np.ndarray, y: np.ndarray, differences: _Differences, total: int) -> str:
    sizes = []
    if differences.count > differences.non_finite:
        sizes.append(f"by up to {differences.largest_gap:.3g}")
    if differences.non_finite:
        sizes.append(f"{differences.non_finite:,} not finite")
    worst = differences.first_non_finite_at if differences.non_finite else differences.largest_at

    def element(position: int) -> str:
        index = tuple(map(int, np.unravel_index(position, x.shape)))
        values = f"{x[index]!s} vs {y[index]!s}"
        return f"{list(index)}: {values}" if index else values

    values = element(worst)
    if x.ndim:
        values = f"{differences.count:,} of {total:,} differ, most at {values}"
    if differences.count > 1:
        values += f", first at {element(differences.first_at)}"
    return f"{' and '.join(sizes)}: {values}"
