"""Giving a log one row for each step, and finding what a resumed run has abandoned."""

import collections
import functools
import itertools
from typing import NamedTuple

import numpy as np

from varpath._core.errors import MismatchError, warn
from varpath._core.spelling import is_under
from varpath._core.types import Leaf
from varpath._json.cells import Cells, subset
from varpath._json.resumes import AmbiguousStepError, Record, Replay
from varpath._json.storage import File


class Writes(NamedTuple):
    """Which records write each leaf and each list, also in the columns that are not kept."""

    rows: dict[str, list[np.ndarray]]
    sequences: set[str]  # The names of the lists and arrays.
    texts: dict[str, list[Cells]]  # The hash of each text.


class _History(NamedTuple):
    """Two marks for each record."""

    is_abandoned: np.ndarray
    is_resume: np.ndarray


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
        self.step_cells = columns[keys[-1]]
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
        for outer in _outer_names(name):
            if outer in self.writes.sequences:
                last = np.maximum(last, self._last_writers(np.concatenate(self.writes.rows[outer])))
        kept = (rows >= 0) & (cells.rows == last[rows])
        if rewind:
            kept &= ~self._history.is_abandoned[cells.rows]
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

    def _last_writers(self, records: np.ndarray) -> np.ndarray:
        """Return the last of some records for each row, with a spare place for those with none."""
        last = np.full(len(self.run_of) + 1, -1)
        np.maximum.at(last, self.row_of[records], records)
        return last

    @functools.cached_property
    def _history(self) -> _History:
        """Replay the runs that ever go back to an earlier step."""
        history = _History(*np.zeros((2, len(self.row_of)), bool))
        records = np.flatnonzero(self.row_of >= 0)
        records = records[np.argsort(self.run_of[self.row_of[records]], kind="stable")]
        if (np.diff(self.row_of[records]) >= 0).all():
            return history
        replays: dict[int, Replay] = collections.defaultdict(Replay)
        rows, columns = self.row_of[records], self._columns_by_record()
        try:
            for number, row, run in zip(
                records.tolist(), rows.tolist(), self.run_of[rows].tolist(), strict=True
            ):
                replays[run].add(Record(number, row, columns[number]))
        except AmbiguousStepError as error:
            (step,) = self.step_cells.values[self.step_cells.rows == error.record].tolist()
            problem = f"{self.keys[-1]!r} is {step!r} again and again, with later steps in between"
            raise self._ambiguous(problem, "epoch") from None
        for replay in replays.values():
            history.is_abandoned[replay.abandoned] = True
            history.is_resume[replay.resumes] = True
        return history

    def _columns_by_record(self) -> list[int]:
        """Return, for each record, a bit for each column that it writes. A list is one column."""
        forms = [0]  # Records are sorted into forms, which have the same columns.
        form_of = np.zeros(len(self.row_of), int)
        for bit, (name, pieces) in enumerate(self.writes.rows.items()):
            is_in_a_list = not self.writes.sequences.isdisjoint(_outer_names(name)[:-1])
            if is_in_a_list or any(is_under(key, name) for key in self.keys):
                continue
            records = np.concatenate(pieces)
            old_forms, inverse = np.unique(form_of[records], return_inverse=True)
            form_of[records] = len(forms) + inverse
            forms += [forms[old] | 1 << bit for old in old_forms]
        return [forms[form] for form in form_of.tolist()]

    def refuse_mixed_records(self, columns: dict[str, Cells]) -> None:
        """Raise if a text column tells apart records that overwrite each other at several steps."""
        for name, pieces in self.writes.texts.items():
            if name in self.keys:
                continue
            changes = self._changes(Cells(*map(np.concatenate, zip(*pieces, strict=True))))
            if len(changes) < 2:
                continue
            overwritten = set().union(*(self._changes(x) for n, x in columns.items() if n != name))
            rows: dict[object, set[int]] = {}  # By the old text and the new.
            for pair in changes.keys() & overwritten:
                rows.setdefault(changes[pair], set()).add(self.row_of[pair[0]])
            if any(len(same) > 1 for same in rows.values()):
                problem = f"several steps have records that differ in {name!r}"
                raise self._ambiguous(problem, name)

    def _changes(self, cells: Cells) -> dict[tuple[int, int], tuple[Leaf, Leaf]]:
        """Map each record and the next for its row to their values, if a value is lost there."""
        is_live = (self.row_of[cells.rows] >= 0) & ~self._history.is_abandoned[cells.rows]
        live = np.flatnonzero(is_live)
        order = live[np.lexsort((cells.rows[live], self.row_of[cells.rows[live]]))]
        records, values = cells.rows[order], cells.values[order]
        is_repeat = (np.diff(self.row_of[records]) == 0) & ~self._history.is_resume[records[1:]]
        changes = {}
        for i in np.flatnonzero(is_repeat).tolist():
            if not np.array_equal(values[i], values[i + 1]):
                changes[int(records[i]), int(records[i + 1])] = values[i], values[i + 1]
        return changes

    def _ambiguous(self, problem: str, other_key: str) -> MismatchError:
        return MismatchError(
            f"{self.file}: {problem}, so one row for each step would lose values. Name a column "
            f"that tells them apart too, as in by={(other_key, *self.keys)!r}. To keep only the "
            "last value for each step, pass rewind=False."
        )


def _outer_names(name: str) -> list[str]:
    """Return the names that a column lies in, and its own: `a/0` gives `a` and `a/0`."""
    return list(itertools.accumulate(name.split("/"), "{}/{}".format))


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
