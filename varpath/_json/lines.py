"""A log's lines, parsed a batch at a time. A record that a crash cut short is skipped."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import orjson

from varpath._core.errors import MAX_LISTED, FormatError, warn
from varpath._core.types import Tree
from varpath._json.files import errors_naming
from varpath._json.format import Json
from varpath._json.log_ends import mark_if_cut_short
from varpath._json.parse import parse, scan_documents
from varpath._json.storage import File, StorageOptions, read_chunks
from varpath._json.untyped import AsStored

BATCH_LINES = 256  # Enough to spread the cost of a scan, and few enough for the CPU's cache.

_WHAT_A_LOG_IS = "JSON Lines is UTF-8 with a whole value a line; for one document, use read_json()."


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


def read_batches(file: File, options: StorageOptions, max_bytes: int) -> Iterator[RecordBatch]:
    """Yield a log's records, and at its end warn of those that were cut short."""
    torn: list[int] = []
    count = 0
    for lines in _whole_lines(file, read_chunks(file, options, max_bytes)):
        for start in range(0, len(lines), BATCH_LINES):
            some = lines[start : start + BATCH_LINES]
            numbers = range(count + 1, count + 1 + len(some))
            count += len(some)
            yield _parse_together(some, numbers) or _parse_each(some, numbers, file, torn)
    for number in torn[:MAX_LISTED]:
        warn(f"{file}, line {number}: skipped a record that was cut short")
    if len(torn) > MAX_LISTED:
        warn(f"{file}: skipped {len(torn) - MAX_LISTED} more records that were cut short")


def _whole_lines(file: File, chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    pending: list[bytes] = []
    with errors_naming(file):
        for chunk in chunks:
            head, line_break, tail = chunk.rpartition(b"\n")
            if line_break:
                yield b"".join([*pending, head, line_break]).splitlines()
                pending = []
            pending.append(tail)
    rest = b"".join(pending)
    yield (rest + mark_if_cut_short(rest)).splitlines()


def _parse_together(lines: list[bytes], numbers: range) -> RecordBatch | None:
    """Parse lines and check them all at once; `None` if any needs the standard parser."""
    try:
        documents = list(map(orjson.loads, lines))
        found = scan_documents(documents)
    except (orjson.JSONDecodeError, FormatError):
        return None
    is_faithful = found.lost_nothing_of(b"".join(lines))
    return RecordBatch(numbers, documents, found.needs_decoding) if is_faithful else None


def _parse_each(lines: list[bytes], numbers: range, file: File, torn: list[int]) -> RecordBatch:
    kept, documents = [], []
    for number, line in zip(numbers, lines, strict=True):
        try:
            documents.append(parse(line, number))
            kept.append(number)
        except FormatError as error:
            if not line.decode("utf-8-sig", "replace").strip():
                continue
            if not _is_cut_short(line):
                raise FormatError(f"{file}, line {number}: {error} {_WHAT_A_LOG_IS}") from None
            torn.append(number)
    return RecordBatch(kept, documents, needs_decoding=True)


def _is_cut_short(line: bytes) -> bool:
    """Tell whether a line is the start of a record, as opposed to something else altogether."""
    # After a power cut, some file systems leave zeros where the rest would have been.
    text = line.rstrip(b"\0").decode("utf-8-sig", "replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            return True
        rest = text[error.pos :]  # What is left may only be the start of one literal or number.
        literals = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
        partial = re.fullmatch(r"\.|[eE][+-]?|\\?u[0-9a-fA-F]{0,4}\\?", rest) and error.pos
        return bool(partial) or any(literal.startswith(rest) for literal in literals)
    except (ValueError, RecursionError):
        return False
    return line.endswith(b"\0")
