"""Finding where the run in a log was resumed, and which records it then abandoned.

Take records for the steps 0, 1, 2, 3, 1, 2, each with a loss. The second record for step 1 is a
resume: its step is logged already, a later step has been logged since, and it has all the columns
that step 1 first had. So the old records for steps 2 and 3 are abandoned. An evaluation that ends
late also goes back to an earlier step, but it has other columns, and abandons nothing.
"""

import bisect
import collections
from typing import NamedTuple


class Record(NamedTuple):
    """One record of one run."""

    number: int  # Its place in the log.
    row: int  # Rows are in the order of their steps.
    columns: int  # A bit for each column that it writes, apart from the keys.


class AmbiguousStepError(Exception):
    """The records of a run keep returning to one step, and not to resume from it."""

    def __init__(self, record: int) -> None:
        self.record = record


class Replay:
    """Follows the records of one run, in the order in which they were written."""

    def __init__(self) -> None:
        self.rows: list[int] = []  # Those that are logged, in order.
        self.records: dict[int, list[Record]] = {}  # By row.
        self.abandoned: list[int] = []
        self.resumes: list[int] = []
        self.previous = -1  # The row of the last record.
        self.returns: dict[int, collections.Counter[int]] = {}  # By row, and then by columns.
        self.redoing: tuple[int, int] | None = None  # The row of a resume, and the last before it.
        self.never_redone: set[int] = set()  # Rows whose resume skipped all the abandoned steps.

    def add(self, record: Record) -> None:
        """Take the next record."""
        if record.row not in self.records:
            self._start_step(record.row)
        elif self.rows[-1] > record.row:
            first = self.records[record.row][0].columns
            if first and record.columns & first == first:
                self._resume(record)
            elif self.previous > record.row:
                self._go_back(record)
        self.records[record.row].append(record)
        self.previous = record.row

    def _start_step(self, row: int) -> None:
        bisect.insort(self.rows, row)
        self.records[row] = []
        if self.redoing and row > self.redoing[0]:
            resumed, reached = self.redoing
            if row > reached:
                self.never_redone.add(resumed)
            self.redoing = None

    def _resume(self, record: Record) -> None:
        # Evaluations that all have `"iter": 250` look like resumes, but training goes on from where
        # it was. One such jump may be a true resume, and a second is none.
        if record.row in self.never_redone:
            raise AmbiguousStepError(record.number)
        self.resumes.append(record.number)
        self.redoing = record.row, self.rows[-1]
        while self.rows[-1] > record.row:
            row = self.rows.pop()
            self.abandoned += [old.number for old in self.records.pop(row)]
            self.returns.pop(row, None)
        self.returns.pop(record.row, None)

    def _go_back(self, record: Record) -> None:
        """Count a return to an earlier step that is no resume. A step may be evaluated twice."""
        returns = self.returns.setdefault(record.row, collections.Counter())
        if record.columns not in returns:
            was_written = any(old.columns == record.columns for old in self.records[record.row])
            returns[record.columns] = 1 if was_written else 0
        returns[record.columns] += 1
        if record.columns and returns[record.columns] >= 3:
            raise AmbiguousStepError(record.number)
