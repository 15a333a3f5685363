"""A log as one array for each leaf."""

from collections.abc import Callable, Sequence

import numpy as np

from varpath._core.errors import (
    FormatError,
    MismatchError,
    NoMatchError,
    VarpathError,
    brief,
    nearest,
    warn,
)
from varpath._core.index import Index, IndexedTree, Node
from varpath._core.placement import to_host
from varpath._core.spelling import join_path, prefix
from varpath._json.cells import Cells, from_arrays, from_values, merge, with_gaps
from varpath._json.decode import AsStored
from varpath._json.documents import errors_naming
from varpath._json.format import MAX_BYTES, TAG, Json
from varpath._json.logs import RecordBatch, read_batches
from varpath._json.storage import File, StorageOptions
from varpath._select.resolve import RunningSelection
from varpath._select.selectors import SelectorLike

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
) -> dict[str, np.ndarray]:
    """Read a log as one array for each leaf, with a row for each record.

    Columns are named as by `to_dict(sep="/")`. Where a record lacks one, there is NaN among
    numbers and `None` elsewhere. No integer is rounded. A line that a crash cut short is
    skipped, with a warning.

    Args:
        file: A path, or a URL that fsspec can open.
        where: The columns to keep, by the path that is `/` and their name; all by default.
        by: A column's name, or several. There is then one row for each of its values, sorted,
            and in each column the last value written wins. Records without it are skipped,
            with a warning.
        expand: Give a column for each element of an array, instead of adding its axes, so that
            `pandas.DataFrame` takes the result.
        max_bytes: The longest file to accept; 1 GiB by default.
        storage_options: Options for the URL's file system, such as credentials.

    Raises:
        NoMatchError: If no record has a column that `by` names, or part of `where` matches none.
        FormatError: If a line is not JSON, or rows times columns would pass 2**27.

    Examples:
        >>> for step, loss in [(0, 9.0), (1, 5.0), (1, 4.0)]:
        ...     vp.append_jsonl("run.jsonl", {"step": step, "train": {"loss": loss}})
        >>> vp.read_columns("run.jsonl", by="step")
        {'step': array([0, 1]), 'train/loss': array([9., 4.])}
    """
    keys = _names_of(by)
    collector = _Collector(file, where, keys, bool(expand))
    for batch in read_batches(file, storage_options, max_bytes):
        collector.add(batch)
    with errors_naming(file):
        columns = collector.finish()
        count = collector.count
        if keys:
            columns, count = _one_row_for_each(keys, columns, count, file)
    return {name: with_gaps(columns.pop(name), count) for name in list(columns)}


def _names_of(by: object) -> tuple[str, ...]:
    if by is None:
        return ()
    names = tuple(by) if isinstance(by, list | tuple) else (by,)
    if not (names and all(isinstance(name, str) for name in names)):
        raise VarpathError(f"by is a column's name, or a tuple of names, not {brief(by)}.")
    return names


class _Collector:
    """Turns batches of records into cells. It works on a column at a time, not a record."""

    def __init__(
        self, file: File, where: SelectorLike, keys: tuple[str, ...], expand: bool
    ) -> None:
        self.file = file
        self.selection = None if where is None else RunningSelection(where)
        self.keys = keys
        self.expand = expand
        self.is_kept: dict[str, bool] = {}  # Every name seen.
        self.cells: dict[str, list[Cells]] = {}
        self.widths: dict[str, int] = {}  # The most elements in one cell, by name.
        self.width = 0
        self.count = 0
        self.lines: Sequence[int] = ()  # The line numbers of the current batch.

    def add(self, batch: RecordBatch) -> None:
        rows = self.count + np.arange(len(batch.documents))
        self.lines = batch.numbers
        leaves = _leaves_by_name(rows, batch.documents)
        self._choose({name: values[0] for name, _, values in reversed(leaves)})
        for name, own_rows, values in leaves:
            if self.is_kept[name]:
                self._store(name, own_rows, values)
        self.count += len(rows)
        self._check_size(self.count)

    def _choose(self, samples: dict[str, Json]) -> None:
        """Decide which of the names that are new to keep, given a value of each."""
        new = [name for name in samples if name not in self.is_kept]
        if self.selection is None or not new:
            self.is_kept.update(dict.fromkeys(new, True))
            return
        new.sort(key=lambda name: name.split("/"))
        leaves = [AsStored().visit(samples[name]) for name in new]
        index = _index_of(new)
        selection = self.selection.select(IndexedTree(None, leaves, None, index))
        marks = selection.whole(index.paths, "Index the column afterwards.").marks
        self.is_kept.update({n: n in self.keys or m for n, m in zip(new, marks, strict=True)})

    def _store(self, name: str, rows: np.ndarray, values: Sequence[Json]) -> None:
        if type(values[0]) is not dict:
            self._widen(name, 1)
            self.cells.setdefault(name, []).append(from_values(rows, values))
            return
        arrays = [self._array(name, row, value) for row, value in zip(rows, values, strict=True)]
        for cells in from_arrays(rows, arrays):
            shape = cells.values.shape[1:]
            self._widen(name, cells.values[0].size)
            self._check_size(int(rows[-1]) + 1)
            if not self.expand:
                self.cells.setdefault(name, []).append(cells)
                continue
            for index in np.ndindex(shape):
                column = Cells(cells.rows, cells.values[(slice(None), *index)])
                self.cells.setdefault("/".join([name, *map(str, index)]), []).append(column)

    def _array(self, name: str, row: int, stored: Json) -> np.ndarray:
        reader = AsStored()
        array = reader.array(stored, f"/{name}")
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

    def finish(self) -> dict[str, Cells]:
        if self.selection is not None:
            self.selection.finish()
        for key in self.keys:
            if key not in self.cells:
                close = nearest(key, self.is_kept, 3, floor=0)
                hint = "It is empty."
                if close:
                    hint = f"The nearest are {', '.join(map(repr, close))}."
                raise NoMatchError(f"no record of {self.file} has the column {key!r}. {hint}")
        return {name: merge(name, self.cells.pop(name)) for name in list(self.cells)}


NamedValues = tuple[str, np.ndarray, Sequence[Json]]  # A name, some rows, and their values.


def _leaves_by_name(rows: np.ndarray, documents: Sequence[Json]) -> list[NamedValues]:
    """Take records apart. Those with the same keys are transposed together, which runs in C."""
    leaves: list[NamedValues] = []
    pending: list[tuple[str | None, np.ndarray, Sequence[Json]]] = [(None, rows, documents)]
    while pending:
        name, rows, values = pending.pop()
        inner = []
        for form, own_rows, own in _by_form(rows, values):
            if form is None or (type(own[0]) is dict and TAG in form):
                leaves.append((name or "", own_rows, own))
                continue
            members = map(dict.values, own) if type(own[0]) is dict else own
            for key, column in zip(form, zip(*members, strict=True), strict=True):
                inner_name = str(key) if name is None else f"{name}/{str(key).removeprefix('/')}"
                inner.append((inner_name, own_rows, column))
        pending += reversed(inner)
    return leaves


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
    return [(form, rows[own], [values[i] for i in own]) for form, own in places.items()]


def _form_of(value: Json) -> ContainerKeys:
    if type(value) is list:
        return range(len(value))
    return tuple(value) if type(value) is dict else None


def _index_of(names: list[str]) -> Index:
    """Index sorted names as if they were the leaves of one tree."""
    paths = [join_path(*name.split("/")) for name in names]
    spans: dict[str, tuple[int, int]] = {}
    for i, path in enumerate(paths):
        for depth in range(path.count("/") + 1):
            start, _ = spans.get(prefix(path, depth), (i, i))
            spans[prefix(path, depth)] = (start, i + 1)
    return Index(paths, [Node(path, dict, *span) for path, span in spans.items()])


def _one_row_for_each(
    keys: tuple[str, ...], columns: dict[str, Cells], count: int, file: File
) -> tuple[dict[str, Cells], int]:
    """Move cells to the row of their record's key. Return them, and the number of rows."""
    ranks = np.full((len(keys), count), -1)
    for rank, key in zip(ranks, keys, strict=True):
        rows, values = columns[key]
        if values.ndim > 1:
            raise MismatchError(f"column {key!r} holds arrays, so it cannot name a row.")
        try:
            is_known = values == values  # NaN names no row.
            rank[rows[is_known]] = np.unique(values[is_known], return_inverse=True)[1]
        except (TypeError, ValueError):
            raise MismatchError(f"column {key!r} mixes values that cannot be sorted.") from None
    has_key = (ranks >= 0).all(0)
    if not has_key.all():
        names = " and ".join(map(repr, keys))
        warn(
            f"{file}: skipped {count - has_key.sum():,} of {count:,} records, which lack {names}. "
            "To see them, leave out by=."
        )
    new_row = np.full(count, -1)
    distinct, inverse = np.unique(ranks[:, has_key], axis=1, return_inverse=True)
    new_row[has_key] = inverse.ravel()

    moved = {}
    for name in list(columns):
        rows, values = columns.pop(name)
        # `unique` finds each row's first cell, so it is shown them from last to first.
        targets, from_end = np.unique(new_row[rows][::-1], return_index=True)
        is_kept = targets >= 0
        if is_kept.any():
            moved[name] = Cells(targets[is_kept], values[len(rows) - 1 - from_end[is_kept]])
    return moved, distinct.shape[1]
