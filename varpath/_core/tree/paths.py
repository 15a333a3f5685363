"""How keys are spelled as paths (JSON Pointer, RFC 6901), and read back."""

import itertools
import numbers
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from varpath._core.errors.exceptions import FormatError, VarpathError
from varpath._core.errors.messages import at, brief, listing

_POINTER = re.compile(r"(?:/(?:[^~]|~[01])*+)?")


def spell(key: object) -> str:
    """Return a key's text. Keys that are equal give the same text."""
    if isinstance(key, str):
        return str.__str__(key)  # Not str(key): an enum member would give its name.
    if isinstance(key, numbers.Integral | np.bool_):
        return str(int(key))
    if isinstance(key, float | np.floating) and key.is_integer():
        return str(int(key))
    if isinstance(key, tuple):
        return f"({', '.join(map(spell, key))})"
    return str(key)


def escape(text: str) -> str:
    """Turn a key's text into a path segment."""
    return text.replace("~", "~0").replace("/", "~1")


def unescape(text: str) -> str:
    """Turn a path's segment into its key's text."""
    return text.replace("~1", "/").replace("~0", "~")


def prefix(path: str, depth: int) -> str:
    """Return the first `depth` segments of a path, or all of a shorter one."""
    return "/".join(path.split("/")[: depth + 1])


def is_under(path: str, subtree: str) -> bool:
    """Tell whether a path is at or below another."""
    return path == subtree or path.startswith(f"{subtree}/")


def common_subtree(paths: Iterable[str]) -> str:
    """Return the innermost path that some paths all lie in."""
    columns = zip(*(path.split("/") for path in paths), strict=False)
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, columns)
    return "/".join(keys[0] for keys in shared)


def shared_depth(a: str, b: str) -> int:
    """Count the keys at the start of two paths that they have in common."""
    return common_subtree([a, b]).count("/")


def endings(path: str) -> list[str]:
    """Return what is left of a path from each of its keys on: `/a/b` gives `/a/b` and `/b`."""
    return [path[i:] for i, character in enumerate(path) if character == "/"]


def joined_name(path: str, sep: str) -> str:
    """Join a path's keys with `sep`, unescaped. A key that starts with `sep` brings its own."""
    first, *others = [unescape(segment) for segment in path.split("/")[1:]] or [""]
    return first + "".join(sep + key.removeprefix(sep) for key in others)


def natural_order(path: str) -> list[list[str | int]]:
    """Return a sort key that puts `layer_2` before `layer_10`."""
    key = []
    for segment in path.split("/"):
        pieces: list[Any] = re.split(r"(\d+)", segment)
        pieces[1::2] = map(int, pieces[1::2])  # Text and digits take turns.
        key.append(pieces)
    return key


def join_path(*keys: Hashable) -> str:
    """Spell a sequence of keys as a path.

    Args:
        *keys: Dict keys, attribute names and list positions, from the root down.

    Examples:
        >>> vp.join_path("layers", 0, "a/b")
        '/layers/0/a~1b'
    """
    return "".join(f"/{escape(spell(key))}" for key in keys)


def split_path(path: str, /) -> tuple[str, ...]:
    """Split a path into the text of its keys.

    Args:
        path: A path; `""` is the root.

    Raises:
        FormatError: If `path` is not a JSON Pointer.

    Examples:
        >>> vp.split_path("/layers/0/a~1b")
        ('layers', '0', 'a/b')
    """
    if not (isinstance(path, str) and _POINTER.fullmatch(path)):
        raise FormatError(
            f"{brief(path)} is not a path. A path starts with '/', as in '/params/head', and "
            "spells a key's '~' as '~0' and its '/' as '~1'; join_path(*keys) builds one."
        )
    return tuple(map(unescape, path.split("/")[1:]))


def parent_of(path: str) -> str:
    """Return the path of the container that something lies in."""
    return path.rpartition("/")[0]


def joined_names(paths: Iterable[str], sep: str) -> dict[str, str]:
    """Map the name of each path, its keys joined by `sep`, to that path."""
    if not (isinstance(sep, str) and sep):
        raise VarpathError(f"sep is text such as '/' or '.', not {brief(sep)}.")
    names: dict[str, str] = {}
    clashes = []
    for path in paths:
        name = joined_name(path, sep)
        if names.setdefault(name, path) != path:
            clashes.append(f"{name!r}: {at(names[name])} and {at(path)}")
    if clashes:
        raise FormatError(listing("two leaves have one name", clashes, "Choose another sep."))
    return names
