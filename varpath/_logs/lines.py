"""The two ends of a log: whether a file is one, and what a crash has left of its last line."""

import codecs
import contextlib
import json
import re
from typing import IO

from varpath._core.errors.exceptions import FormatError
from varpath._json.parser import parse, refuse_compressed

PEEK = 4096  # How many bytes of each end are looked at.


# The digits before the end could be all of a number, or only its start.
_OPEN_NUMBER = re.compile(rb"(?:\A|[\r\n])-?\d+(\.\d+)?([eE][+-]?\d+)?\Z")


def check_start(stream: IO[bytes]) -> None:
    """Refuse to append to a file whose first lines show that a record would spoil it."""
    size = PEEK
    while True:
        stream.seek(0)
        head = stream.read(size)
        if _has_record(head) or len(head) < size:
            return
        size *= 8


def _has_record(head: bytes) -> bool:
    """Tell whether a file's first bytes have a whole record. Raise if they are not a log's."""
    is_after_half = False
    for line in head.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True):
        text = line.strip()
        if not text:
            continue
        is_utf16 = b"\0" in text.rstrip(b"\0")  # Which only the reader of documents takes.
        if is_utf16 or (is_after_half and line[:1].isspace()):
            raise _not_a_log()
        with contextlib.suppress(FormatError):
            parse(text)
            return True
        # A crash can leave half a record before the first whole one. A column's name such as `t`,
        # or the bracket that opens a document, is the start of a value too, but then has a line to
        # itself.
        has_own_line = line.endswith((b"\n", b"\r")) and (text.isalpha() or text == b"[")
        if has_own_line or not is_cut_short(text):
            raise _not_a_log()
        is_after_half = True
    return False


def _not_a_log() -> FormatError:
    return FormatError(
        "this is not UTF-8 JSON Lines, so a record would spoil it. For one indented document, use "
        "write_json(). If it is compressed, append to a plain file and compress that when the run "
        "is over."
    )


def mark_if_cut_short(tail: bytes) -> bytes:
    """Return what keeps an unfinished last line from being read as a whole record.

    Any other value has an end of its own, but `1.2` may be what is left of `1.2345e-7`.
    """
    return b"e" if _OPEN_NUMBER.search(tail[-PEEK:]) else b""


def fresh_line(tail: bytes) -> bytes:
    """Return what to write after a file's last bytes, before a new record."""
    if not tail or tail.endswith(b"\n"):
        return b""
    return mark_if_cut_short(tail) + b"\n"


def zeros_after_record(line: bytes) -> int:
    """Count the zeros that a power cut has left after a whole record; 0 for any other line."""
    record = line.rstrip(b"\0")
    if record == line or mark_if_cut_short(record):
        return 0
    try:
        parse(record)
    except FormatError:
        return 0
    return len(line) - len(record)


def is_cut_short(line: bytes) -> bool:
    """Tell whether a line is the start of a record, as opposed to something else altogether."""
    # After a power cut, some file systems leave zeros where the rest would have been.
    text = line.rstrip(b"\0").decode("utf-8-sig", "replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        rest = text[error.pos :]  # What is left may only be the start of one value.
        if rest.startswith('"'):
            # It is a string that was cut, if ending it takes the parser further. The `n` also
            # completes an escape.
            return _parsed_length(f'{text}n"') > len(text)
        literals = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
        partial = re.fullmatch(r"\.|[eE][+-]?|\\?u[0-9a-fA-F]{0,4}\\?", rest) and error.pos
        return bool(partial) or any(literal.startswith(rest) for literal in literals)
    except (ValueError, RecursionError):
        return False
    return line.endswith(b"\0")


def refuse_other_encodings(head: bytes) -> None:
    """Raise if the start of a file shows that its bytes cannot be split into lines of UTF-8."""
    refuse_compressed(head)
    encoding = json.detect_encoding(head)
    # Zeros that a power cut has left look like a wide encoding, but hold no character.
    if not encoding.startswith("utf-8") and b"\0" in head.partition(b"\n")[0].strip(b"\0"):
        raise FormatError(f"this is {encoding.upper()}, and a log is UTF-8. Save it as UTF-8.")


def _parsed_length(text: str) -> int:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.pos
    return len(text)
