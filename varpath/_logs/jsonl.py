"""Logs: files with one record a line. A record that a crash cut short is skipped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, overload

import orjson

from varpath._core.arrays.batches import check_batch_dims
from varpath._core.errors.exceptions import FormatError, MismatchError, VarpathError, warn
from varpath._core.errors.messages import MAX_LISTED
from varpath._core.tree.template import Options
from varpath._core.types import T, Tree
from varpath._json.decoder import AsStored
from varpath._json.documents import errors_naming
from varpath._json.format import MAX_BYTES, Json
from varpath._json.parser import has_room_for_orjson, parse, scan_documents
from varpath._json.reader import load_record
from varpath._json.storage import File, StorageOptions, check_file
from varpath._json.writer import Default, Style, dump
from varpath._logs.files import append_line, read_chunks
from varpath._logs.lines import (
    PEEK,
    is_cut_short,
    mark_if_cut_short,
    refuse_other_encodings,
    zeros_after_record,
)
from varpath._logs.records import records_in

BATCH_LINES = 256  # Enough to spread the cost of a scan, and few enough for the CPU's cache.

_WHAT_A_LOG_IS = "JSON Lines is UTF-8 with a whole value a line; for one document, use read_json()."


def append_jsonl(
    file: File,
    tree: Tree,
    /,
    *,
    indent: bool = False,
    tag_scalars: bool = False,
    storage_options: StorageOptions = None,
    default: Default = None,
    batch_dims: int = 0,
) -> None:
    """Add a tree to a log, as one whole line. Several processes may append to one local file.

    Args:
        file: A path, or a URL that fsspec can open. It is created if need be.
        tree: The record.
        indent: Must be false: a record is one line.
        tag_scalars: As in `to_json`.
        storage_options: Options for the URL's file system, such as credentials.
        default: As in `to_json`.
        batch_dims: How many leading axes of the arrays count records, as the steps of a scan do.
            They are all added at once. Leaves with no axes, such as text, go into each.

    Raises:
        FormatError: As `to_json` does, before the file is touched; or if the file is
            something other than a log, such as a compressed one.
        MismatchError: If the arrays do not share `batch_dims` leading axes.
        OSError: If the write fails. The earlier records are then whole.

    Examples:
        >>> for step in range(2):
        ...     vp.append_jsonl("log.jsonl", {"step": step})
        >>> vp.read_jsonl("log.jsonl")
        [{'step': 0}, {'step': 1}]
    """
    check_file(file)
    if indent:
        raise VarpathError("a record of a log is one line, so it cannot be indented.")
    style = Style(tag_scalars=tag_scalars, default=default)
    check_batch_dims(batch_dims)
    records = records_in(tree, batch_dims) if batch_dims else [tree]
    append_line(file, storage_options, b"".join(dump(record, style) + b"\n" for record in records))


@overload
def read_jsonl(
    file: File,
    /,
    template: EllipsisType = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[Tree]: ...
@overload
def read_jsonl(
    file: File,
    /,
    template: T,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[T]: ...
def read_jsonl(
    file: File,
    /,
    template: Tree = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[Tree]:
    """Read every whole record of a log into a template, with the options of `read_json`.

    A line that a crash cut short is skipped, with a `VarpathWarning` that gives its number.

    Raises:
        FormatError: If any other line is not JSON, or the file is past a limit.
        MismatchError: If a record does not fit the template.

    Examples:
        >>> vp.append_jsonl("losses.jsonl", {"loss": 2})
        >>> vp.read_jsonl("losses.jsonl", {"loss": 0.0})
        [{'loss': 2.0}]
    """
    options = Options(cast, allow_missing, allow_extra)
    records: list[Tree] = []
    complaints = []
    for batch in read_batches(file, storage_options, max_bytes):
        if template is ...:
            records += batch.decoded(file)
            continue
        for number, document in zip(batch.numbers, batch.documents, strict=True):
            with errors_naming(f"{file}, line {number}"):
                record, unused = load_record(document, template, options)
            records.append(record)
            complaints.append(unused)
    if complaints and all(complaints):  # A header, say, may rightly have nothing for the template.
        raise MismatchError(f"{file}: {complaints[0]}")
    return records


class RecordBatch(NamedTuple):
    """Consecutive whole records, with their line numbers."""

    numbers: Sequence[int]
    documents: list[Json]
    needs_decoding: bool

    def decoded(self, file: File) -> list[Tree]:
        """Return the records as they read with no template."""
        if not self.needs_decoding:
            return self.documents
        reader, records = AsStored(), []
        for number, document in zip(self.numbers, self.documents, strict=True):
            records.append(reader.visit(document))
            if reader.malformed:
                with errors_naming(f"{file}, line {number}"):
                    reader.check()
        return records


def read_batches(
    file: File, options: StorageOptions, max_bytes: int, warn_of_torn_lines: bool = True
) -> Iterator[RecordBatch]:
    """Yield a log's records, and at its end warn of those that were cut short."""
    torn: list[int] = []
    count = 0
    for lines in _whole_lines(file, read_chunks(file, options, max_bytes)):
        for start in range(0, len(lines), BATCH_LINES):
            some = lines[start : start + BATCH_LINES]
            numbers = range(count + 1, count + 1 + len(some))
            count += len(some)
            yield _parse_together(some, numbers) or _parse_each(some, numbers, file, torn)
    if not warn_of_torn_lines:
        return
    for number in torn[:MAX_LISTED]:
        warn(f"{file}, line {number}: skipped a record that was cut short")
    if len(torn) > MAX_LISTED:
        warn(f"{file}: skipped {len(torn) - MAX_LISTED} more records that were cut short")


def _whole_lines(file: File, chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    pending: list[bytes] = []
    with errors_naming(file):
        for number, chunk in enumerate(filter(None, chunks)):
            if not number:
                refuse_other_encodings(chunk[:PEEK])
            head, line_break, tail = chunk.rpartition(b"\n")
            if line_break:
                yield b"".join([*pending, head, line_break]).splitlines()
                pending = []
            pending.append(tail)
    rest = b"".join(pending)
    yield (rest + mark_if_cut_short(rest)).splitlines()


def _parse_together(lines: list[bytes], numbers: range) -> RecordBatch | None:
    """Parse lines and check them all at once; `None` if any needs the standard parser."""
    text = b"".join(lines)
    if not has_room_for_orjson(len(text)):
        return None
    try:
        documents = list(map(orjson.loads, lines))
        stats = scan_documents(documents)
    except (orjson.JSONDecodeError, FormatError):
        return None
    is_faithful = stats.lost_nothing_of(text)
    return RecordBatch(numbers, documents, stats.needs_decoding) if is_faithful else None


def _parse_each(lines: list[bytes], numbers: range, file: File, torn: list[int]) -> RecordBatch:
    kept, documents = [], []
    for number, line in zip(numbers, lines, strict=True):
        if zeros := zeros_after_record(line):  # They stand where the next record was lost.
            line = line[:-zeros]
            torn.append(number)
        try:
            documents.append(parse(line, number))
            kept.append(number)
        except FormatError as error:
            if not line.decode("utf-8-sig", "replace").strip():
                continue
            if not is_cut_short(line):
                raise FormatError(f"{file}, line {number}: {error} {_WHAT_A_LOG_IS}") from None
            torn.append(number)
    return RecordBatch(kept, documents, needs_decoding=True)
