"""Giving a log one row for each step, and finding the records that this would lose or reorder."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from varpath._core.errors.exceptions import MismatchError
from varpath._core.tree.paths import is_under
from varpath._logs.cells import Cells, same_cells, subset


class Writes(NamedTuple):
    """Which records write each leaf and each list, also in the columns that are not kept."""

    leaves: dict[str, list[np.ndarray]]
    sequences: dict[str, list[np.ndarray]]  # The lists and the arrays.
    lines: list[np.ndarray]  # The line of each record.


class Clash(NamedTuple):
    """Two records that cannot both keep their place in one column."""

    later: int
    earlier: int
    column: str


class Steps:
    """The row of the result that each record belongs to, by its values in the key columns.

    The last key is the step. The others tell the runs apart.
    """

    def __init__(
        self, keys: tuple[str, ...], columns: Mapping[str, Cells], count: int, writes: Writes
    ) -> None:
        self.keys, self.writes = keys, writes
        self.has_key = np.ones(count, bool)  # By record.
        for key in keys:
            self.has_key &= np.isin(np.arange(count), _keyed_records(key, columns[key]))
        ranks = np.array([_ranks(key, columns[key], self.has_key) for key in keys])
        distinct, inverse = np.unique(ranks, axis=1, return_inverse=True)
        self.row_of = np.full(count, -1)  # By record. The rows of a run are in order of step.
        self.row_of[self.has_key] = inverse.ravel()
        starts_a_run = (np.diff(distinct[:-1], prepend=-1) != 0).any(0)
        self.run_of = np.cumsum(starts_a_run)  # By row.

    def first_return(self) -> Clash | None:
        """Find a record that goes back, and a record of a later step that was written before it."""
        return next((clash for clash, _ in self._returns()), None)

    def drop_abandoned(self) -> None:
        """Take each record that goes back for a resume, and give what it abandons no row."""
        for _, abandoned in list(self._returns()):
            self.row_of[abandoned] = -1

    def _returns(self) -> Iterator[tuple[Clash, list[int]]]:
        """Yield each record that goes back, with the records for later steps that it abandons."""
        records = np.flatnonzero(self.row_of >= 0)
        records = records[np.argsort(self.run_of[self.row_of[records]], kind="stable")]
        rows = self.row_of[records]
        if (np.diff(rows) >= 0).all():
            return
        columns_of = self._columns_by_record()
        # For each run, and each set of columns, the rows and records that stand, in order.
        standing: dict[int, dict[frozenset[str], list[tuple[int, int]]]]
        standing = collections.defaultdict(dict)
        last_row = -1
        for record, row in zip(records.tolist(), rows.tolist(), strict=True):
            columns, run = columns_of[record], standing[self.run_of[row]]
            if row < last_row and (clash := _clash_with(run, record, row, columns)):
                abandoned = []
                for written in run.values():
                    while written and written[-1][0] > row:
                        abandoned.append(written.pop()[1])
                last_row = row
                yield clash, abandoned
            bisect.insort(run.setdefault(columns, []), (row, record))
            last_row = max(last_row, row)

    def _columns_by_record(self) -> list[frozenset[str]]:
        """Return the columns that each record writes, apart from the keys. A list counts as one."""
        column_sets = [frozenset[str]()]
        set_of = np.zeros(len(self.row_of), int)
        for name, pieces in self.writes.leaves.items():
            if any(is_under(key, name) for key in self.keys):
                continue
            column = next(iter(self._sequences_around(name)), name)
            records = np.concatenate(pieces)
            old_sets, inverse = np.unique(set_of[records], return_inverse=True)
            set_of[records] = len(column_sets) + inverse
            column_sets += [column_sets[old] | {column} for old in old_sets]
        return [column_sets[number] for number in set_of.tolist()]

    def _sequences_around(self, name: str) -> list[str]:
        """Return the lists and arrays that a column is, or lies in, from the outermost."""
        outer_names = itertools.accumulate(name.split("/"), "{}/{}".format)
        return [outer for outer in outer_names if outer in self.writes.sequences]

    def _last_writers(self, name: str, cells: Cells) -> np.ndarray:
        """Return, for each cell, the last record that writes its column in its row.

        A list or an array replaces the whole of an earlier one, even of a longer one.
        """
        writers = [cells.rows]
        for outer in self._sequences_around(name):
            writers += self.writes.sequences[outer]
        records = np.concatenate(writers)
        last = np.full(len(self.run_of) + 1, -1)  # The spare place is for records with no row.
        np.maximum.at(last, self.row_of[records], records)
        return np.asarray(last[self.row_of[cells.rows]])

    def latest(self, name: str, cells: Cells) -> Cells:
        """Keep the last cell that was written for each row."""
        has_row = self.row_of[cells.rows] >= 0
        return subset(cells, has_row & (cells.rows == self._last_writers(name, cells)))

    def first_overwrite(self, name: str, cells: Cells) -> Clash | None:
        """Find a cell whose value `latest` would lose."""
        writers = self._last_writers(name, cells)
        replaced = np.flatnonzero((self.row_of[cells.rows] >= 0) & (cells.rows != writers))
        writers = writers[replaced]
        winners = np.searchsorted(cells.rows, writers).clip(max=len(cells.rows) - 1)
        is_repeated = same_cells(cells.values[replaced], cells.values[winners])
        lost = np.flatnonzero(~is_repeated | (cells.rows[winners] != writers))
        if not lost.size:
            return None
        return Clash(int(writers[lost[0]]), int(cells.rows[replaced[lost[0]]]), name)

    def arrange(self, columns: dict[str, Cells]) -> tuple[dict[str, Cells], int]:
        """Move the latest cells to their rows. Return them, and the number of rows."""
        used = np.unique(self.row_of[self.row_of >= 0])
        moved = {}
        for name, (records, values) in columns.items():
            rows = np.searchsorted(used, self.row_of[records])
            order = np.argsort(rows)
            moved[name] = Cells(rows[order], values[order])
        return moved, len(used)


def _clash_with(
    run: Mapping[frozenset[str], list[tuple[int, int]]],
    record: int,
    row: int,
    columns: frozenset[str],
) -> Clash | None:
    """Find a standing record of a later row, if one of the two has all of the other's columns."""
    for other, written in run.items():
        is_later = bool(written) and written[-1][0] > row
        if is_later and columns and other and (columns <= other or other <= columns):
            return Clash(record, written[-1][1], min(columns & other))
    return None


def _keyed_records(key: str, cells: Cells) -> np.ndarray:
    """Return the records whose value in a key column names a row. A NaN names none."""
    has_arrays = cells.values.dtype == object and np.ndarray in set(map(type, cells.values))
    if has_arrays or cells.values.ndim > 1:
        raise MismatchError(f"column {key!r} holds arrays, so it cannot name a row.")
    records: np.ndarray = cells.rows[cells.values == cells.values]
    return records


def _ranks(key: str, cells: Cells, has_key: np.ndarray) -> np.ndarray:
    """Number a key column's values in sorted order, for the records that have every key."""
    try:
        return np.unique(subset(cells, has_key[cells.rows]).values, return_inverse=True)[1]
    except (TypeError, ValueError):
        raise MismatchError(f"column {key!r} mixes values that cannot be sorted.") from None
