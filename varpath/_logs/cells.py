"""The values of one column of a log, in a dtype that changes none of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from varpath._core.arrays.leaves import FLOATING, dtype_kind, is_array
from varpath._core.errors.exceptions import FormatError
from varpath._core.types import Leaf
from varpath._json.format import NON_FINITE, Json, with_non_finite
from varpath._json.text_arrays import is_text_array

_EXACT = 2**53  # float64 holds every integer up to here.


class MarkedText(str):
    """Text such as "NaN" that the writer has marked, and that therefore never becomes a float."""


class Cells(NamedTuple):
    """Some rows of a column, and a value for each along the first axis."""

    rows: np.ndarray
    values: np.ndarray


def from_values(rows: np.ndarray, values: Sequence[Json]) -> Cells:
    """Pack numbers, bools and text."""
    types = set(map(type, values))
    if types in ({float}, {bool}):
        return Cells(rows, np.array(values, types.pop()))
    if types == {int} and min(values) >= -(2**63) and max(values) < 2**63:
        return Cells(rows, np.array(values, np.int64))
    if types == {int, float} and all(abs(x) <= _EXACT for x in values if type(x) is int):
        return Cells(rows, np.array(values, np.float64))
    return Cells(rows, _objects(values))


def from_arrays(rows: np.ndarray, arrays: Sequence[np.ndarray]) -> list[Cells]:
    """Stack the arrays of each shape and dtype. JAX's own dtypes widen to ones that pandas has."""
    places: dict[object, list[int]] = {}
    for place, array in enumerate(arrays):
        places.setdefault((array.shape, array.dtype), []).append(place)
    stacks = []
    for alike in places.values():
        values = np.stack([arrays[i] for i in alike])
        if is_text_array(values):
            values = values.astype(object)
        elif not issubclass(values.dtype.type, np.number | np.bool_):
            values = values.astype(np.float32 if dtype_kind(values.dtype) == "float" else np.int8)
        stacks.append(Cells(rows[alike], values))
    return stacks


def merge(name: str, pieces: list[Cells]) -> Cells:
    """Join a column's pieces, in the order of their rows."""
    rows = np.concatenate([piece.rows for piece in pieces])
    values = _joined([piece.values for piece in pieces])
    if (rows[1:] <= rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        rows, values = rows[order], values[order]
        twice = rows[1:][rows[1:] == rows[:-1]]
        if twice.size:
            raise FormatError(
                f"record {twice[0] + 1} has two leaves named {name!r}. Use read_jsonl() for it."
            )
    return Cells(rows, values)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    if _can_concatenate(arrays):
        return np.concatenate(arrays)
    items: list[Json] = []
    for array in arrays:
        items += list(array) if array.ndim > 1 else array.tolist()
    texts = {item for item in items if type(item) is str}
    if texts <= NON_FINITE.keys():  # Among other text, "NaN" is text too.
        items = with_non_finite(items)
    return from_values(np.zeros(0, int), items).values


def _can_concatenate(arrays: list[np.ndarray]) -> bool:
    """Tell whether NumPy would join arrays without changing a value or its kind."""
    if len({array.shape[1:] for array in arrays}) > 1:
        return False
    dtypes = {array.dtype for array in arrays}
    kinds = set(map(dtype_kind, dtypes))
    if len(dtypes) == 1:
        return kinds != {"other"} or arrays[0].ndim > 1  # Plain objects may hold the text "NaN".
    if not kinds.isdisjoint(("other", "bool")):
        return False
    becomes_float = np.result_type(*dtypes).kind in "fc"
    return not becomes_float or all(map(_is_exact_as_float, arrays))


def _is_exact_as_float(values: np.ndarray) -> bool:
    if dtype_kind(values.dtype) != "int":
        return True
    return int(values.min(initial=0)) >= -_EXACT and int(values.max(initial=0)) <= _EXACT


def _objects(items: Sequence[object]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def with_gaps(cells: Cells, count: int) -> np.ndarray:
    """Return a column of `count` rows, with NaN or `None` in those that have no value."""
    rows, values = cells
    if values.dtype == object and MarkedText in set(map(type, values.ravel())):
        values = _objects([str(x) if type(x) is MarkedText else x for x in values])
    if len(rows) == count:
        return np.ascontiguousarray(values)
    kind = dtype_kind(values.dtype)
    shape = (count, *values.shape[1:])
    if kind in FLOATING:
        column = np.full(shape, np.nan, values.dtype)
    elif kind == "int" and _is_exact_as_float(values):
        column = np.full(shape, np.nan)
    else:
        is_numeric = kind == "int" or set(map(type, values.ravel())) <= {int, float}
        column = np.full(shape, np.nan if is_numeric else None, object)
    column[rows] = values
    return column


def subset(cells: Cells, kept: np.ndarray) -> Cells:
    """Keep some cells. If the others held the only text, the column becomes one of numbers."""
    values = cells.values[kept]
    if values.dtype == object and values.ndim == 1 and 0 < len(values) < len(cells.values):
        values = _joined([values])
    return Cells(cells.rows[kept], values)


def same_cells(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Mark the rows in which two columns have equal values. NaN equals NaN."""
    if a.dtype == object:
        return np.fromiter(map(_same_cell, a, b), bool, len(a))
    is_equal = (a == b) | ((a != a) & (b != b))
    return np.asarray(is_equal.all(tuple(range(1, a.ndim))))


def _same_cell(a: Json, b: Json) -> bool:
    if np.shape(a) != np.shape(b):
        return False
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def in_dtype_of(sample: Leaf, column: np.ndarray) -> Leaf:
    """Return a value that shows a column's dtype to a selector, given the column's first."""
    if column.dtype == object:
        return next((item for item in column.ravel() if isinstance(item, str)), sample)
    if is_array(sample):
        return np.asarray(sample).astype(column.dtype)
    return column.ravel()[0].item()
