"""Suggesting what was meant by a pattern or a path that matches nothing."""

import fnmatch
import itertools
import operator
import re
from collections.abc import Iterator, Sequence

from varpath._core.errors import first_few, nearest
from varpath._core.spelling import unescape
from varpath._select.patterns import (
    Pattern,
    compile_regex,
    glob_hint,
    matches,
    text_of,
    whole_segments,
)

_WORD = re.compile(r"[A-Za-z]+")


def pattern_hint(pattern: Pattern, paths: Sequence[str]) -> str:
    """Guess what was meant by a pattern that matches none of `paths`."""
    text = text_of(pattern)
    if re.search(r"(?<![.)\]])[*?]", text) and any(
        fnmatch.fnmatchcase(path, f"*{text}*") for path in paths
    ):
        return glob_hint(text)
    as_segments = _as_segments(text)
    width = as_segments.count("/") + 1
    runs: dict[str, list[str]] = {}
    for path in paths:
        segments = path.split("/")[1:]
        for i in range(len(segments) - width + 1):
            runs.setdefault("/".join(segments[i : i + width]), []).append(path)
    partial = [] if as_segments in runs else [run for run in runs if text and text in run]
    for run in partial[:1] or nearest(as_segments, runs):
        rule = "A pattern must cover whole segments; add '.*' for the rest. " if partial else ""
        return f"{rule}Did you mean {run!r} ({first_few(runs[run])})?"
    return some_paths(paths)


def path_hint(path: str, paths: Sequence[str]) -> str:
    """Guess which of `paths` was meant by a literal path that is not among them."""
    respelled = f"/{_as_segments(path)}"
    rule = "" if path.startswith("/") else "A path starts with '/' and has '/' between keys. "
    if "*" in path:
        rule += "It is literal, with no wildcards. "
    close = [p for p in paths if p.endswith(respelled)] or nearest(respelled, paths, 3)
    return rule + (f"Did you mean {first_few(close)}?" if close else some_paths(paths))


def _as_segments(text: str) -> str:
    """Respell `a.b[0]` and `['a']['b']` with slashes."""
    return re.sub(r"[\\./\[\]']+", "/", text).strip("/^$")


def some_paths(paths: Sequence[str]) -> str:
    """Show a few paths, where there is no better hint."""
    if list(paths) == [""]:
        return "The tree is a single leaf: is it the first argument, and a pytree?"
    return f"The paths include {first_few(paths[:4], 4)}." if paths else "The tree is empty."


def misspelt_alternatives(pattern: Pattern, paths: Sequence[str]) -> list[str]:
    """Find the alternatives in `a|b` that match nothing, but would with a small correction."""
    text, flags = text_of(pattern), compile_regex(pattern).flags
    keys = {key for path in paths for key in unescape(path).split("/")}
    known = keys | {word for key in keys for word in _WORD.findall(key)}
    missed = [path for path in paths if not matches(whole_segments(pattern), path)]
    nearby = {word for path in missed for word in re.findall(r"\w+", path) + _WORD.findall(path)}

    def matches_any(variant: str, candidates: Sequence[str]) -> bool:
        try:
            regex = whole_segments(re.compile(variant, flags))
        except re.error:  # The `|` was not one between alternatives.
            return False
        return any(matches(regex, path) for path in candidates)

    messages = []
    for before, alternative, after in _alternatives(text):
        if alternative in keys:
            continue
        words = [alternative, *(word for word in _WORD.findall(alternative) if word not in known)]
        pairs = [(word, key) for word in words for key in nearby if _nearly_spells(word, key)]
        if not pairs or matches_any(before + alternative + after, paths):
            continue
        for corrected in sorted(alternative.replace(word, key) for word, key in pairs):
            if matches_any(before + corrected + after, missed):
                messages.append(
                    f"in pattern {text!r}, {alternative!r} matches nothing. Did you mean "
                    f"{corrected!r}? If it may be absent, use optional({text!r})."
                )
                break
    return messages


def _alternatives(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield each alternative in a regex, with the text before and after its group."""
    groups = [[0]]  # For each open group, where its alternatives start.
    for token in re.finditer(r"\\.|\[.*?\]|\((?:\?:)?|[|)]|\Z", text):
        symbol = token[0]
        if symbol.startswith("("):
            groups.append([token.end()])
        elif symbol == "|":
            groups[-1].append(token.end())
        elif symbol in (")", "") and groups:
            starts = groups.pop()
            stops = [*(start - 1 for start in starts[1:]), token.start()]
            for start, stop in zip(starts, stops, strict=True):
                if len(starts) > 1:
                    yield text[: starts[0]], text[start:stop], text[token.start() :]


def _nearly_spells(word: str, key: str) -> bool:
    """Tell whether a key is a word but for its case, a number after it, or one slip in typing."""
    if word == key or not word.isidentifier():
        return False
    if word.lower() == key.lower():
        return True
    # Short words and numbered names differ in one letter on purpose, as `wq` and `wk` do.
    if not word.isalpha() or max(len(word), len(key)) < 4:
        return False
    if key.startswith(word) and key[len(word) :].removeprefix("_").isdecimal():
        return True
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, word, key)))
    a, b = word[same:], key[same:]
    is_swap = a[:2] == b[1::-1] and a[2:] == b[2:]
    return is_swap or a[1:] == b[1:] or a[1:] == b or a == b[1:]
