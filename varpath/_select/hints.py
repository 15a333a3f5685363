"""Suggesting what was meant by a pattern or a path that matches nothing."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Sequence

from varpath._core.arrays.leaves import is_array
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import at, first_few, nearest
from varpath._core.tree.index import IndexedLeaves, IndexedTree
from varpath._core.tree.nodes import node_at
from varpath._core.tree.paths import natural_order
from varpath._core.types import Tree
from varpath._select.patterns import Pattern, glob_hint, matches, text_of, whole_segments

_NEGATION = re.compile(r"(?:[~!-]|not )\s*(.+)")
_NEGATIVE_INDEX = re.compile(r"(?<![A-Za-z0-9])-\d+\b")


def selects_any(text: str, paths: Sequence[str]) -> bool:
    """Tell whether some text is a valid pattern that matches a path."""
    try:
        return bool(text) and any(matches(whole_segments(text), path) for path in paths)
    except (VarpathError, re.error):
        return False


def respelled(pattern: Pattern, paths: Sequence[str]) -> str:
    """Return the selector for a pattern that is written with Python's operators, or ""."""
    selects = functools.partial(selects_any, paths=paths)
    text = text_of(pattern)
    if (negation := _NEGATION.fullmatch(text)) and selects(negation[1]):
        return f"~Selector({negation[1]!r})"
    first, *others = re.split(r"\s*&\s*| and ", text)
    if others and all(map(selects, [first, *others])):
        return " & ".join([f"Selector({first!r})", *map(repr, others)])
    choices = re.split(r"\s*,\s*|\s+\|\s+| or ", text)
    if len(choices) > 1 and all(map(selects, choices)):
        return repr(choices)
    segments = _as_segments(text)
    if len(indices := _NEGATIVE_INDEX.findall(segments)) == 1:
        layers = _NEGATIVE_INDEX.sub(lambda _: r"(\d+)", segments)
        if selects(layers):
            return f"along([{indices[0]}], r'{layers}')"
    return ""


def pattern_hint(pattern: Pattern, paths: Sequence[str]) -> str:
    """Guess what was meant by a pattern that matches none of `paths`."""
    text = text_of(pattern)
    if re.search(r"(?<![.)\]])[*?]", text) and any(
        fnmatch.fnmatchcase(path, f"*{text}*") for path in paths
    ):
        return glob_hint(text, paths)
    as_segments = _as_segments(text)
    width = as_segments.count("/") + 1
    by_keys: dict[str, list[str]] = {}
    for path in paths:
        segments = path.split("/")[1:]
        for i in range(len(segments) - width + 1):
            by_keys.setdefault("/".join(segments[i : i + width]), []).append(path)
    partial = []
    if text and as_segments not in by_keys:
        partial = [keys for keys in by_keys if text in keys]
    if not partial and (numbers := _other_numbers(as_segments, by_keys)):
        return numbers
    for keys in partial[:1] or nearest(as_segments, by_keys):
        rule = "A pattern must cover whole segments; add '.*' for the rest. " if partial else ""
        return f"{rule}Did you mean {keys!r} ({first_few(by_keys[keys])})?"
    return some_paths(paths)


def path_hint(path: str, paths: Sequence[str]) -> str:
    """Guess which of `paths` was meant by a literal path that is not among them."""
    spelling = f"/{_as_segments(path)}"
    rule = "" if path.startswith("/") else "A path starts with '/' and has '/' between keys. "
    if "*" in path:
        rule += "It is literal, with no wildcards. "
    if numbers := _other_numbers(spelling, paths):
        return rule + numbers
    close = [p for p in paths if p.endswith(spelling)] or nearest(spelling, paths, 3)
    return rule + (f"Did you mean {first_few(close)}?" if close else some_paths(paths))


def _other_numbers(text: str, known: Collection[str]) -> str:
    """Give the range of the names that differ only in a number, since none is a near spelling."""
    if text in known or not re.search(r"\d", text):
        return ""
    pieces = re.split(r"(?:(?<![A-Za-z0-9])-)?\d+", text)
    alike = sorted(
        filter(re.compile(r"\d+".join(map(re.escape, pieces))).fullmatch, known), key=natural_order
    )
    if len(alike) < 2:
        return f"The only one of its kind is {at(alike[0])}." if alike else ""
    return f"Those of its kind go from {at(alike[0])} to {at(alike[-1])}."


def _as_segments(text: str) -> str:
    """Respell `a.b[0]` and `['a']['b']` with slashes."""
    return re.sub(r"[\\./\[\]']+", "/", text).strip("/^$")


def some_paths(paths: Sequence[str]) -> str:
    """Show a few paths, where there is no better hint."""
    if list(paths) == [""]:
        return "The tree is a single leaf: is it the first argument, and a pytree?"
    return f"The paths include {first_few(paths[:4], 4)}." if paths else "The tree is empty."


def function_hint(function: Callable[..., object], indexed: IndexedLeaves) -> str:
    """Say what to pass in place of a function of one argument."""
    if isinstance(indexed, IndexedTree) and (paths := _picked_paths(function, indexed)):
        return f"This one picks part of the tree. Name that part: exact({str(paths)[1:-1]})."
    return (
        "For a test f of a leaf, such as eqx.is_array, pass `lambda path, leaf: f(leaf)`. For a "
        "test of a path, pass `lambda path, leaf: f(path)`."
    )


def _picked_paths(function: Callable[..., object], indexed: IndexedTree[Tree]) -> list[str]:
    """Return the parts of the tree that a function returns, if it is one for `eqx.tree_at`."""
    with contextlib.suppress(Exception):
        picked = function(indexed.tree)
        if paths := _paths_of(picked, indexed):
            return paths
        if isinstance(picked, list | tuple):
            return [_paths_of(part, indexed)[0] for part in picked]
    return []


def _paths_of(part: object, indexed: IndexedTree[Tree]) -> list[str]:
    """Return the first path at which a tree has this very array or container, in a list."""
    for node in indexed.index.nodes:
        if node.path and type(part) is node.type and node_at(indexed.tree, node.path) is part:
            return [node.path]
    return [path for path, leaf in indexed.by_path().items() if leaf is part and is_array(leaf)][:1]
