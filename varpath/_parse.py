"""JSON text to plain Python values, with nothing dropped or rounded on the way."""

import collections
import json
import math
from typing import Any

import orjson

from varpath._errors import FormatError, brief
from varpath._format import MAX_DEPTH, TAG, too_deep


def check_size(size: int, max_bytes: int) -> None:
    """Refuse input past the caller's limit."""
    if size > max_bytes:
        raise FormatError(f"there are more than {max_bytes:,} bytes. To read on, raise max_bytes.")


def parse(data: bytes, first_line: int = 1) -> Any:
    """Parse a document that starts on line `first_line` of its file."""
    try:
        document = orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    else:
        # orjson silently keeps the last of two equal keys. If it dropped a member, the text
        # has a colon that the result cannot account for.
        if _count_colons(document, 0) == data.count(b":"):
            return document
    try:
        document = json.loads(data, object_pairs_hook=_unique_keys, parse_float=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno + first_line - 1}, column {error.colno}"
        raise FormatError(f"not JSON at {place}: {error.msg}.{_syntax_hint(error)}") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"not Unicode text ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:  # From the hooks, or from an integer of thousands of digits.
        raise FormatError(f"{error}.") from None
    _count_colons(document, 0)
    return document


def _count_colons(node: Any, depth: int) -> float:
    """Check the nesting, and count the colons that the text of a parsed value must have.

    A float that may have been an integer past 64 bits, which orjson rounds, gives infinity.
    """
    count: float = 0
    if type(node) is dict:
        count += len(node) + "".join(node).count(":")
        if TAG in node:  # A leaf. Its data is checked when it is read.
            return count
        children = node.values()
    elif type(node) is list:
        children = node  # type: ignore[assignment]
    else:
        return _count_colons([node], 0)
    if depth == MAX_DEPTH:
        raise too_deep()
    for child in children:
        cls = type(child)
        if cls is float:
            if not -(2.0**63) < child < 2.0**63:
                count = math.inf
        elif cls is str:
            count += child.count(":")
        elif cls is dict or cls is list:
            count += _count_colons(child, depth + 1)
    return count


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, count),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {brief(key)} {count} times. Keep one")
    return members


def _finite(digits: str) -> float:
    value = float(digits)
    if math.isinf(value):
        raise ValueError(f"the number {brief(digits)} is too large for any float")
    return value


def _syntax_hint(error: json.JSONDecodeError) -> str:
    text = error.doc
    if not text.strip():
        return " It is empty."
    if error.msg == "Extra data" and error.colno == 1:
        return " If it has one record a line, use read_jsonl()."
    return f" Found {text[error.pos : error.pos + 20]!r}." if error.pos < len(text) else ""
