"""A log as one array for each leaf."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from varpath._core.arrays.host import to_host
from varpath._core.arrays.leaves import FLOATING, kind_of, shape_of
from varpath._core.errors.exceptions import FormatError, NoMatchError, VarpathError, warn
from varpath._core.errors.messages import brief, nearest
from varpath._core.limits import MAX_AXES
from varpath._core.tree.index import Index, IndexedLeaves, Node
from varpath._core.tree.paths import join_path, prefix
from varpath._core.types import ArrayIndex, Leaf
from varpath._json.decoder import AsStored
from varpath._json.documents import errors_naming
from varpath._json.format import MAX_BYTES, NON_FINITE, TAG, Json, marked_text
from varpath._json.storage import File, StorageOptions, is_stream
from varpath._logs.cells import (
    Cells,
    MarkedText,
    from_arrays,
    from_values,
    in_dtype_of,
    merge,
    with_gaps,
)
from varpath._logs.clashes import ReadMore, refuse_clashes
from varpath._logs.jsonl import RecordBatch, read_batches
from varpath._logs.steps import Steps, Writes
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike, as_selector, optional

NamedValues = tuple[str, np.ndarray, Sequence[Json]]  # A name, some rows, and their values.

MAX_NAME = 1000  # Characters. Each column repeats the keys above it.
MAX_CELLS = 2**27  # Rows times columns, counting each element of an array: 1 GiB of float64.


def read_columns(
    file: File,
    /,
    *,
    where: SelectorLike = None,
    by: str | Sequence[str] | None = None,
    expand: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
    rewind: bool | None = None,
) -> dict[str, np.ndarray]:
    """Read a log as one array for each leaf, with a row for each record.

    Columns are named as by `to_dict(sep="/")`. Where a record lacks one, there is NaN among
    numbers and `None` elsewhere. No integer is rounded. A line that a crash cut short is
    skipped, with a warning.

    Args:
        file: A path, or a URL that fsspec can open.
        where: The columns to keep; all by default. The column `a/b` has the path `/a/b`.
        by: The column that counts steps, for one row for each step, in order. With several
            names, the last is the step, and the others tell runs apart. Records that lack one are
            skipped, with a warning.
        expand: Give a column for each element of an array, instead of adding its axes, so that
            `pandas.DataFrame` takes the result. The items of a plain list always get their own.
        max_bytes: The longest file to accept; 1 GiB by default.
        storage_options: Options for the URL's file system, such as credentials.
        rewind: What it means if a record goes back to an earlier step. `True` says that the run
            was resumed, and drops what was written before for later steps. `False` sorts the
            record into its place. With either, a step gets the last value that was written for it,
            and a list or an array is replaced whole. A null counts as no value.

    Raises:
        NoMatchError: If no record has a column that `by` names, or part of `where` matches none.
        MismatchError: Without `rewind`, if a record goes back, or a step has two different values
            in one column.
        FormatError: If a line is not JSON, or rows times columns would pass 2**27.

    Examples:
        >>> for step, loss in [(0, 9.0), (1, 5.0), (1, 4.0)]:
        ...     vp.append_jsonl("run.jsonl", {"step": step, "train": {"loss": loss}})
        >>> vp.read_columns("run.jsonl", by="step", rewind=True)
        {'step': array([0, 1]), 'train/loss': array([9., 4.])}
    """
    keys = _names_of(by)
    if rewind and not keys:
        raise VarpathError("rewind=True needs the column that counts steps, as in by='step'.")

    choice = _Choice(where, keys, can_read_again=not is_stream(file))
    collect = functools.partial(_collect, file, storage_options, max_bytes, bool(expand))
    log = collect(choice, is_first_pass=True)
    if choice.came_too_late:
        log = collect(choice)

    def read_more(names: list[str]) -> dict[str, Cells]:
        if choice.keeps_all:
            return log.columns
        wanted = [name for name in names if not choice.holds_floats(name)]
        return collect(_Choice([], tuple(wanted), can_read_again=True)).columns if wanted else {}

    if keys:
        columns, count = _by_step(log, rewind, read_more)
    else:
        columns, count = choice.finish(log.columns, log.array_of), log.count
    log.columns.clear()  # So that each column is freed once its gaps are filled.
    return {name: with_gaps(columns.pop(name), count) for name in list(columns)}


def _by_step(
    log: _Collector, rewind: bool | None, read_more: ReadMore
) -> tuple[dict[str, Cells], int]:
    """Move a log's cells to one row for each step. Return them, and the number of rows."""
    choice = log.choice
    with errors_naming(log.file):
        steps = Steps(choice.keys, log.columns, log.count, log.writes)
    if skipped := log.count - steps.has_key.sum():
        warn(
            f"{log.file}: skipped {skipped:,} of {log.count:,} records, which lack "
            f"{' and '.join(map(repr, choice.keys))}. To see them, leave out by=."
        )
    if rewind:
        steps.drop_abandoned()
    latest = {name: steps.latest(name, cells) for name, cells in log.columns.items()}
    latest = choice.finish(latest, log.array_of)
    if rewind is None:
        kept = {name: log.columns[name] for name in latest}
        with errors_naming(log.file):
            refuse_clashes(steps, kept, choice.where, read_more, log.array_of)
    return steps.arrange({name: cells for name, cells in latest.items() if len(cells.rows)})


def _collect(
    file: File,
    options: StorageOptions,
    max_bytes: int,
    expand: bool,
    choice: _Choice,
    *,
    is_first_pass: bool = False,
) -> _Collector:
    collector = _Collector(file, choice, expand)
    for batch in read_batches(file, options, max_bytes, warn_of_torn_lines=is_first_pass):
        collector.add(batch)
    with errors_naming(file):
        collector.finish()
    return collector


def _names_of(by: object) -> tuple[str, ...]:
    if by is None:
        return ()
    names = tuple(by) if isinstance(by, list | tuple) else (by,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise VarpathError(f"by is a column's name, or a tuple of names, not {brief(by)}.")
    return names


class _Choice:
    """Decides which columns to keep while the log is read, before their dtypes are known.

    A column is kept for now if `where` selects it for any kind of value that it has held. Once
    its dtype is known, `finish` asks again.
    """

    def __init__(self, where: SelectorLike, keys: tuple[str, ...], can_read_again: bool) -> None:
        self.where = None if where is None else as_selector(where)
        self.keys = keys
        self.keeps_all = where is None or not can_read_again
        self.is_kept: dict[str, bool] = {}  # For every name seen.
        self.samples: dict[str, dict[object, Json]] = {}  # By name, a value of each kind.
        self.came_too_late = False  # A column was chosen after some of its values were dropped.

    def update(self, leaves: list[NamedValues]) -> None:
        """Decide on the names, and the kinds of value, that are new in a batch."""
        if self.where is None:
            self.is_kept.update({name: True for name, _, _ in leaves})
            return
        new: dict[str, list[Json]] = {}
        for name, _, values in leaves:
            known = self.samples.setdefault(name, {})
            for kind, value in _one_of_each_kind(values).items():
                if kind not in known:
                    known[kind] = value
                    new.setdefault(name, []).append(value)
        chosen = {name for name in new if self.keeps_all or name in self.keys}
        for number in range(max(map(len, new.values()), default=0)):
            samples = {name: kinds[number] for name, kinds in new.items() if number < len(kinds)}
            chosen |= _selected(optional(self.where), AsStored().visit(samples))
        for name in new:
            self.came_too_late |= name in chosen and self.is_kept.get(name) is False
            self.is_kept[name] = name in chosen or self.is_kept.get(name, False)

    def holds_floats(self, name: str) -> bool:
        """Tell whether a column has had a plain float, or an array of floats."""
        return any(kind_of(AsStored().visit(x)) in FLOATING for x in self.samples[name].values())

    def finish(self, columns: dict[str, Cells], array_of: dict[str, str]) -> dict[str, Cells]:
        """Drop the columns that `where` does not select, or raise if part of it matches none."""
        if self.where is None:
            return dict(columns)
        samples = {}
        for name, kinds in self.samples.items():
            samples[name] = AsStored().visit(next(iter(kinds.values())))
        for column, cells in columns.items():
            name = array_of.get(column, column)
            if len(self.samples[name]) > 1 and len(cells.rows):
                samples[name] = in_dtype_of(samples[name], cells.values)
        chosen = {*self.keys, *_selected(self.where, samples)}
        return {c: cells for c, cells in columns.items() if {c, array_of.get(c)} & chosen}


def _one_of_each_kind(values: Sequence[Json]) -> dict[object, Json]:
    types = set(map(type, values))
    if len(types) == 1 and types.isdisjoint((str, dict)):
        return {types.pop(): values[0]}
    samples: dict[object, Json] = {}
    for value in values:
        if type(value) is dict:
            samples.setdefault(brief(value.get("dtype")), value)
        else:
            samples.setdefault(type(NON_FINITE.get(value, value)), value)
    return samples


def _selected(where: SelectorLike, samples: dict[str, Leaf]) -> set[str]:
    """Return the names that a selector takes, given a value of each."""
    names = sorted(samples, key=lambda name: name.split("/"))
    indexed = IndexedLeaves([samples[name] for name in names], _index_of(names))
    return {names[i] for i in whole_leaves(where, indexed, "Index the column afterwards.")}


class _Collector:
    """Turns batches of records into cells. It works on a column at a time, not a record."""

    def __init__(self, file: File, choice: _Choice, expand: bool) -> None:
        self.file = file
        self.choice = choice
        self.expand = expand
        self.cells: dict[str, list[Cells]] = {}
        self.columns: dict[str, Cells] = {}  # The cells, once `finish` has joined them.
        self.array_of: dict[str, str] = {}  # The array that each expanded column comes from.
        self.writes = Writes({}, {}, [])
        self.widths: dict[str, int] = {}  # The most elements in one cell, by name.
        self.width = 0
        self.count = 0
        self.lines: Sequence[int] = ()  # The line numbers of the current batch.

    def add(self, batch: RecordBatch) -> None:
        rows = self.count + np.arange(len(batch.documents))
        self.lines = batch.numbers
        with errors_naming(self.file):
            leaves, lists = _leaves_by_name(rows, batch.documents)
        self.choice.update(leaves)
        for name, column_rows, values in leaves:
            if self.choice.is_kept[name]:
                self._store(name, column_rows, values)
        if self.choice.keys:
            self._note_writes(leaves, lists)
        self.count += len(rows)
        self._check_size(self.count)

    def _note_writes(self, leaves: list[NamedValues], lists: list[NamedValues]) -> None:
        self.writes.lines.append(np.array(self.lines, int))
        for name, rows, _ in leaves:
            self.writes.leaves.setdefault(name, []).append(rows)
        for name, rows, values in leaves + lists:
            if type(values[0]) in (list, dict):
                self.writes.sequences.setdefault(name, []).append(rows)

    def _store(self, name: str, rows: np.ndarray, values: Sequence[Json]) -> None:
        if type(values[0]) is not dict:
            self._widen(name, 1)
            self.cells.setdefault(name, []).append(from_values(rows, values))
            return
        is_text = np.array([marked_text(value) is not None for value in values])
        if is_text.any():
            texts = [MarkedText(value["data"]) for value in itertools.compress(values, is_text)]
            self._store(name, rows[is_text], texts)
            rows, values = rows[~is_text], list(itertools.compress(values, ~is_text))
        arrays = [self._array(name, row, value) for row, value in zip(rows, values, strict=True)]
        for cells in from_arrays(rows, arrays):
            shape = cells.values.shape[1:]
            self._widen(name, cells.values[0].size)
            self._check_size(int(rows[-1]) + 1)
            if not self.expand:
                self.cells.setdefault(name, []).append(cells)
                continue
            if not cells.values.size:  # NumPy would list the positions of its other axes first.
                continue
            for index in itertools.product(*map(range, shape)):
                every_row: ArrayIndex = (slice(None), *index)
                column = Cells(cells.rows, cells.values[every_row])
                element = "/".join([name, *map(str, index)])
                self.cells.setdefault(element, []).append(column)
                self.array_of[element] = name

    def _array(self, name: str, row: int, stored: Json) -> np.ndarray:
        reader = AsStored()
        array = reader.array(stored, f"/{name}")
        if len(shape_of(array)) == MAX_AXES:  # A column has one more, for its rows.
            reader.malformed.append(f"/{name}: in a column it has at most {MAX_AXES - 1} axes")
        if reader.malformed:
            with errors_naming(f"{self.file}, line {self.lines[row - self.count]}"):
                reader.check()
        return to_host(name, array)

    def _widen(self, name: str, width: int) -> None:
        if width > self.widths.get(name, 0):
            self.width += width - self.widths.get(name, 0)
            self.widths[name] = width

    def _check_size(self, rows: int) -> None:
        if rows * self.width > MAX_CELLS:
            raise FormatError(
                f"{self.file}: {rows:,} records of {self.width:,} columns are more than "
                f"{MAX_CELLS:,} cells. Keep fewer columns with where=..., or use read_jsonl()."
            )

    def finish(self) -> None:
        for key in self.choice.keys:
            if key not in self.cells:
                close = nearest(key, self.choice.is_kept, 3, floor=0)
                hint = "It is empty."
                if close:
                    hint = f"The nearest are {', '.join(map(repr, close))}."
                raise NoMatchError(f"no record of {self.file} has the column {key!r}. {hint}")
        self.columns = {name: merge(name, self.cells.pop(name)) for name in list(self.cells)}


def _leaves_by_name(
    rows: np.ndarray, documents: Sequence[Json]
) -> tuple[list[NamedValues], list[NamedValues]]:
    """Take records apart, and return their leaves and their lists.

    Records with the same keys are transposed together, which runs in C.
    """
    leaves: list[NamedValues] = []
    lists: list[NamedValues] = []
    pending: list[tuple[str | None, np.ndarray, Sequence[Json]]] = [(None, rows, documents)]
    while pending:
        name, rows, values = pending.pop()
        inner = []
        for form, alike_rows, alike in _by_form(rows, values):
            if form is None or (type(alike[0]) is dict and TAG in form):
                leaves.append((name or "", alike_rows, alike))
                continue
            if type(alike[0]) is list and name is not None:
                lists.append((name, alike_rows, alike))
            entries = map(dict.values, alike) if type(alike[0]) is dict else alike
            for key, column in zip(form, zip(*entries, strict=True), strict=True):
                inner_name = str(key) if name is None else f"{name}/{str(key).removeprefix('/')}"
                if len(inner_name) > MAX_NAME:
                    raise FormatError(
                        f"the column {brief(inner_name)} has a name of more than {MAX_NAME:,} "
                        "characters. Use read_jsonl()."
                    )
                inner.append((inner_name, alike_rows, column))
        pending += reversed(inner)
    return leaves, lists


ContainerKeys = Sequence[str | int] | None  # A container's keys, or `None` for a plain value.


def _by_form(
    rows: np.ndarray, values: Sequence[Json]
) -> list[tuple[ContainerKeys, np.ndarray, Sequence[Json]]]:
    """Group values by their keys, and drop the nulls."""
    types = set(map(type, values))
    if types.isdisjoint((dict, list, type(None))):
        return [(None, rows, values)] if values else []
    form_of: Callable[[Json], ContainerKeys] = tuple if types == {dict} else _form_of
    forms = list(map(form_of, values))
    if type(None) not in types and forms.count(forms[0]) == len(forms):
        return [(forms[0], rows, values)]
    places: dict[ContainerKeys, list[int]] = {}
    for place, form in enumerate(forms):
        if values[place] is not None:
            places.setdefault(form, []).append(place)
    groups: list[tuple[ContainerKeys, np.ndarray, Sequence[Json]]] = []
    for form, alike in places.items():
        groups.append((form, rows[alike], [values[i] for i in alike]))
    return groups


def _form_of(value: Json) -> ContainerKeys:
    if type(value) is list:
        return range(len(value))
    return tuple(value) if type(value) is dict else None


def _index_of(names: list[str]) -> Index:
    """Index sorted names as if they were the leaves of one tree."""
    paths = [join_path(*name.split("/")) for name in names]
    ends: dict[str, tuple[int, int]] = {}
    for i, path in enumerate(paths):
        for depth in range(path.count("/") + 1):
            start, _ = ends.get(prefix(path, depth), (i, i))
            ends[prefix(path, depth)] = (start, i + 1)
    return Index(paths, [Node(path, dict, *pair) for path, pair in ends.items()])
