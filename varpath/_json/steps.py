"""Giving a log one row for each step, and finding what a resumed run has abandoned."""

import bisect
import functools
from typing import NamedTuple

import numpy as np

from varpath._core.errors import MismatchError, first_few, warn
from varpath._core.spelling import is_under
from varpath._json.cells import Cells, subset
from varpath._json.storage import File


class Writes(NamedTuple):
    """Which records write each leaf and each list, also in the columns that are not kept."""

    rows: dict[str, list[np.ndarray]]
    sequences: set[str]  # The names of the lists and arrays.


class Steps:
    """The row of the result that each record belongs to, by its values in the key columns."""

    def __init__(
        self,
        keys: tuple[str, ...],
        columns: dict[str, Cells],
        count: int,
        writes: Writes,
        file: File,
    ) -> None:
        self.keys, self.writes, self.file = keys, writes, file
        has_key = np.ones(count, bool)
        for key in keys:
            has_key &= np.isin(np.arange(count), _keyed_records(key, columns[key]))
        ranks = np.array([_ranks(key, columns[key], has_key) for key in keys])
        if not has_key.all():
            names = " and ".join(map(repr, keys))
            warn(
                f"{file}: skipped {count - has_key.sum():,} of {count:,} records, which lack "
                f"{names}. To see them, leave out by=."
            )
        distinct, inverse = np.unique(ranks, axis=1, return_inverse=True)
        self.row_of = np.full(count, -1)  # By record. The rows of a run are in order of step.
        self.row_of[has_key] = inverse.ravel()
        starts_a_run = (np.diff(distinct[:-1], prepend=-1) != 0).any(0)
        self.run_of = np.cumsum(starts_a_run)  # By row.

    def latest(self, name: str, cells: Cells, rewind: bool) -> Cells:
        """Keep the last cell that was written for each row."""
        rows = self.row_of[cells.rows]
        last = self._last_writers(cells.rows)
        # A list or an array replaces the whole of an earlier one, even of a longer one.
        keys = name.split("/")
        for depth in range(1, len(keys) + 1):
            if (outer := "/".join(keys[:depth])) in self.writes.sequences:
                last = np.maximum(last, self._last_writers(np.concatenate(self.writes.rows[outer])))
        kept = (rows >= 0) & (cells.rows == last[rows])
        if rewind:
            kept &= ~self._is_abandoned[cells.rows]
        return subset(cells, kept)

    def arrange(self, columns: dict[str, Cells]) -> tuple[dict[str, Cells], int]:
        """Move the latest cells to their rows. Return them, and the number of rows."""
        used = np.unique([self.row_of[columns[key].rows] for key in self.keys if key in columns])
        moved = {}
        for name, (records, values) in columns.items():
            rows = np.searchsorted(used, self.row_of[records])
            order = np.argsort(rows)
            moved[name] = Cells(rows[order], values[order])
        return moved, len(used)

    def warn_of_abandoned(self, columns: dict[str, Cells]) -> None:
        """Warn if some of the latest cells come from a run that was later rewound."""
        left = [name for name, cells in columns.items() if self._is_abandoned[cells.rows].any()]
        if left:
            step = self.keys[-1]
            warn(
                f"{self.file}: a record overwrites an earlier {step!r}, as after a resume, but "
                f"{first_few(left)} still have values that were written before it for later "
                "steps. Pass rewind=True to drop them, or rewind=False to keep them. If the log "
                f"has several runs or phases, name their columns too: by=('run', {step!r})."
            )

    def _last_writers(self, records: np.ndarray) -> np.ndarray:
        """Return the last of some records for each row, with a spare place for those with none."""
        last = np.full(len(self.run_of) + 1, -1)
        np.maximum.at(last, self.row_of[records], records)
        return last

    def _overwritten(self) -> np.ndarray:
        """Return, for each record, the last earlier one whose value it overwrites; -1 if none."""
        earlier = np.full(len(self.row_of), -1)
        for name, pieces in self.writes.rows.items():
            if any(is_under(key, name) for key in self.keys):
                continue
            records = np.concatenate(pieces)
            records = records[self.row_of[records] >= 0]
            records = records[np.lexsort((records, self.row_of[records]))]
            repeats = np.flatnonzero(np.diff(self.row_of[records]) == 0)
            np.maximum.at(earlier, records[repeats + 1], records[repeats])
        return earlier

    @functools.cached_property
    def _is_abandoned(self) -> np.ndarray:
        """Mark the records after which their run went back to an earlier step."""
        # For each run, the records that rewind it and their rows. Both lists ascend, since a
        # rewind makes an earlier one to a later step redundant.
        rewinds: dict[int, tuple[list[int], list[int]]] = {}
        earlier = self._overwritten()
        for record in np.flatnonzero(earlier >= 0).tolist():
            row = int(self.row_of[record])
            records, rows = rewinds.setdefault(int(self.run_of[row]), ([], []))
            since = bisect.bisect_right(records, earlier[record])
            if since < len(rows) and rows[since] < row:
                continue  # The value that it repeats has been dropped already.
            kept = bisect.bisect_left(rows, row)
            records[kept:], rows[kept:] = [record], [row]

        abandoned = np.zeros(len(self.row_of), bool)
        by_row = np.argsort(self.row_of)
        runs = np.append(self.run_of, -1)[self.row_of[by_row]]
        for run, (records, rows) in rewinds.items():
            own = by_row[slice(*np.searchsorted(runs, [run, run + 1]))]
            lowest_later = np.append(rows, len(self.run_of))[np.searchsorted(records, own, "right")]
            abandoned[own] = lowest_later < self.row_of[own]
        return abandoned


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
