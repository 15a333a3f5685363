"""JSON text to plain Python values, with nothing dropped or rounded on the way."""

import contextlib
import dataclasses
import itertools
import json
import math

import numpy as np
import orjson

from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.messages import brief
from varpath._core.files import unique_keys
from varpath._json.format import MAX_DEPTH, NON_FINITE, TAG, Json, too_deep

# orjson's buffer takes about 12 times the text's size, and the objects for `[{},{},...]` 24 times.
ORJSON_BYTES_PER_BYTE = 40

_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"PK\x03\x04": "zip",
}


def check_size(size: int, max_bytes: int) -> None:
    """Refuse input past the caller's limit."""
    if size > max_bytes:
        raise FormatError(f"there are more than {max_bytes:,} bytes. To read on, raise max_bytes.")


def refuse_compressed(data: bytes) -> None:
    """Raise for the start of a compressed file, which is no text in any encoding."""
    for start, name in _COMPRESSED.items():
        if data.startswith(start):
            raise FormatError(f"this is compressed with {name}. Unpack it first.")


def has_room_for_orjson(size: int) -> bool:
    """Tell whether this much text can be given to orjson, which crashes if memory runs out.

    The standard parser is slower, but needs less memory, and raises `MemoryError`.
    """
    if size < 2**20:
        return True
    try:
        np.empty(ORJSON_BYTES_PER_BYTE * size, np.uint8)  # It is reserved, and never touched.
    except MemoryError:
        return False
    return True


def parse(data: bytes, first_line: int = 1) -> Json:
    """Parse a document that starts on line `first_line` of its file.

    orjson is fast, but keeps only the last of two equal keys and rounds integers past 64 bits,
    both silently. Where it may have, or where it refuses, the standard parser decides.
    """
    refuse_compressed(data)
    if has_room_for_orjson(len(data)):
        with contextlib.suppress(orjson.JSONDecodeError):
            document = orjson.loads(data)
            if scan_documents([document]).lost_nothing_of(data):
                return document
            del document
    try:
        # Given bytes, this one call also decodes them, with or without a byte order mark.
        document = json.loads(data, object_pairs_hook=unique_keys, parse_float=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno + first_line - 1}, column {error.colno}"
        raise FormatError(f"not JSON at {place}: {error.msg}.{_syntax_hint(error)}") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"not Unicode text ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:  # From the hooks, or from an integer of thousands of digits.
        raise FormatError(f"{error}.") from None
    scan_documents([document])  # For its limit on nesting.
    return document


@dataclasses.dataclass
class DocumentStats:
    """What some parsed documents hold, outside their arrays' data."""

    colons: int = 0  # One after each key, and those within keys and text.
    has_huge_floats: bool = False  # Which orjson may have made of integers.
    needs_decoding: bool = False  # There is a tagged array, or the name of a non-finite float.

    def lost_nothing_of(self, text: bytes) -> bool:
        """Tell whether orjson lost nothing. A dropped key leaves the text with an extra colon."""
        colons = text.count(b":")
        if b"\\" in text:
            colons += text.count(rb"\u003a") + text.count(rb"\u003A")
        return colons == self.colons and not self.has_huge_floats


def scan_documents(documents: list[Json]) -> DocumentStats:
    """Look over parsed documents, and refuse nesting past the limit.

    It takes all the values at one depth together, so that the loops over them run in C.
    """
    stats, values = DocumentStats(), documents
    for depth in itertools.count():
        types = set(map(type, values))
        floats, texts, objects, lists = (
            _only(cls, values, types) for cls in (float, str, dict, list)
        )
        if floats and not -(2.0**63) < min(floats) <= max(floats) < 2.0**63:
            stats.has_huge_floats = True
        keys = list(itertools.chain.from_iterable(objects))
        stats.colons += len(keys) + "".join(keys).count(":") + "".join(texts).count(":")
        if not NON_FINITE.keys().isdisjoint(texts):
            stats.needs_decoding = True
        if TAG in keys:  # An array is a leaf. Its data is checked when it is read.
            stats.needs_decoding = True
            objects = [entries for entries in objects if TAG not in entries]
        if not (objects or lists):
            break
        if depth == MAX_DEPTH:
            raise too_deep()
        values = [*itertools.chain.from_iterable([*map(dict.values, objects), *lists])]
    return stats


def _only(cls: type, values: list[Json], types: set[type]) -> list[Json]:
    if cls not in types:
        return []
    if len(types) == 1:
        return values
    return [value for value in values if type(value) is cls]


def _finite(digits: str) -> float:
    value = float(digits)
    if math.isinf(value):
        raise ValueError(f"the number {brief(digits)} is too large for any float")
    return value


def _syntax_hint(error: json.JSONDecodeError) -> str:
    text = error.doc
    if not text.strip():
        return " It is empty."
    if error.colno == 1:
        with contextlib.suppress(ValueError):
            json.loads(text[: error.pos])  # The lines before it are a whole value.
            return " If it has one record a line, use read_jsonl()."
    return f" Found {text[error.pos : error.pos + 20]!r}." if error.pos < len(text) else ""
