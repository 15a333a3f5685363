"""What the writers and readers agree on: format version 1, its limits, and a log's two ends."""

import codecs
import json
import math
import re
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from varpath._core.errors import FormatError, at
from varpath._core.spelling import prefix
from varpath._core.types import DType

Json: TypeAlias = Any  # What a JSON parser gives, or what orjson can write.

TAG = "__array__"
TEXT_DTYPE = "str"
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

MAX_BYTES = 2**30
MAX_DEPTH = 128  # Of containers. An array is a leaf, whatever its number of axes.

_DTYPE_NAME = re.compile(r"bool|(u?int|b?float|complex)\d+(_e\w+)?")

PEEK = 4096  # How many bytes of each end are looked at.

# The digits before the end could be all of a number, or only its start.
_OPEN_NUMBER = re.compile(rb"(?:\A|[\r\n])-?\d+(\.\d+)?([eE][+-]?\d+)?\Z")


def stored_dtype(name: object) -> DType | None:
    """Return the dtype of this name, if it is one of JAX's. A name is never trusted to NumPy."""
    if isinstance(name, str) and _DTYPE_NAME.fullmatch(name) and hasattr(jnp, name):
        return np.dtype(getattr(jnp, name))
    return None


def too_deep(path: str = "") -> FormatError:
    """Return the error for nesting past the limit."""
    place = f" below {at(prefix(path, 8))}, or a container holds itself" if path else ""
    return FormatError(f"there are more than {MAX_DEPTH} levels of nesting{place}.")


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


def marked_text(stored: Json) -> str | None:
    """Return the text that a parsed value holds, if it was marked so as not to read as a float."""
    if type(stored) is not dict or type(stored.get("data")) is not str:
        return None
    is_marked = stored == {TAG: True, "dtype": TEXT_DTYPE, "data": stored["data"]}
    return stored["data"] if is_marked else None
