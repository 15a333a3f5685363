"""The two ends of a log: whether a file is one, and what a crash has left of its last line."""

import codecs
import json
import re

from varpath._core.errors import FormatError

PEEK = 4096  # How many bytes of each end are looked at.


# The digits before the end could be all of a number, or only its start.
_OPEN_NUMBER = re.compile(rb"(?:\A|[\r\n])-?\d+(\.\d+)?([eE][+-]?\d+)?\Z")


def check_start(head: bytes) -> None:
    """Refuse to append to a file whose first bytes show that a line would spoil it."""
    first_line = re.split(rb"[\r\n]", head.removeprefix(codecs.BOM_UTF8).lstrip(), maxsplit=1)[0]
    first_line = first_line.rstrip(b"\0")  # As a power cut may leave.
    if re.search(rb"[\0-\x08]", first_line) or not _starts_a_value(first_line):
        raise FormatError(
            "this is not UTF-8 JSON Lines, so a record would spoil it. If it is compressed, "
            "append to a plain file and compress that when the run is over."
        )
    if re.match(rb"\s*[\[{]\r?\n[ \t]", head):
        raise FormatError("this is one indented document, not a log. Use write_json() for it.")


def _starts_a_value(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return is_cut_short(line)
    return True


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


def is_cut_short(line: bytes) -> bool:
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
