"""Regexes that cover whole path segments, and the hints for one that matches nothing."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Sequence

from varpath._core.errors import VarpathError, first_few, nearest
from varpath._core.spelling import unescape

Pattern = str | re.Pattern[str]

_START = r"(?:\A|(?<=/)(?!/))"
_END = r"(?:(?!\A)(?=/)|\Z)"  # Not at the start: an empty match must not select everything.
_INLINE_FLAGS = re.compile(r"\A(?:\(\?[a-zA-Z]+\))+")


def text_of(pattern: Pattern) -> str:
    """Return a pattern as it was typed."""
    return pattern if isinstance(pattern, str) else pattern.pattern


def compile_regex(pattern: Pattern) -> re.Pattern[str]:
    """Compile a regex, or say what is wrong with it."""
    try:
        return re.compile(pattern)
    except re.error as error:
        text = text_of(pattern)
        fix = _glob_hint(text) if "*" in text else "For literal text, use re.escape() or exact()."
        raise VarpathError(f"pattern {text!r} is not a valid regex: {error}. {fix}") from None


@functools.lru_cache(maxsize=1024)
def whole_segments(pattern: Pattern) -> re.Pattern[str]:
    """Compile a pattern so that it starts and ends only where segments do."""
    regex = compile_regex(pattern)
    # Inline flags may only lead a regex, and a verbose one may end in a comment.
    body = _INLINE_FLAGS.sub("", regex.pattern) + ("\n" if regex.flags & re.VERBOSE else "")
    return re.compile(f"{_START}(?:{body}){_END}", regex.flags | re.DOTALL)


def matches(regex: re.Pattern[str], path: str) -> bool:
    """Tell whether a leaf lies at or below a match, in either spelling of its path."""
    return bool(regex.search(path) or ("~" in path and regex.search(unescape(path))))


def matched_subtrees(regex: re.Pattern[str], path: str) -> list[str]:
    """Return the paths of the matching sub-trees that a leaf lies in."""
    segments = path.split("/")
    depths = set()
    spellings = [segments]
    if "~" in path:
        spellings.append([unescape(segment) for segment in segments])
    for spelling in spellings:
        ends = list(itertools.accumulate(len(segment) + 1 for segment in spelling))
        for match in regex.finditer("/".join(spelling)):
            depths.add(sum(end <= match.end() for end in ends))
    return ["/".join(segments[: depth + 1]) for depth in sorted(depths)]


def first_span(pattern: Pattern, path: str) -> tuple[int, int] | None:
    """Locate a pattern's first match in a path, by the numbers of its keys.

    Returns the first key matched, and the key in which the pattern's one group ends.
    """
    match = whole_segments(pattern).search(path)
    if match is None:
        return None
    return path.count("/", 0, match.start() + 1) - 1, path.count("/", 0, match.end(1)) - 1


def numbered(pattern: Pattern) -> Pattern:
    """Return a pattern, if it has the one group that numbers a layer."""
    groups = compile_regex(pattern).groups
    if groups != 1:
        raise VarpathError(
            f"pattern {text_of(pattern)!r} has {groups} groups, but needs one, around the layer's "
            r"number: r'block_(\d+)'. Write others as (?:...). Stacked layers take {where: axis}."
        )
    return pattern


def numbers_in(pattern: Pattern, path: str) -> list[int]:
    """Return the different numbers that a pattern's group finds in a path."""
    regex = whole_segments(pattern)
    texts = regex.findall(path) or regex.findall(unescape(path))
    if not all(text.isdecimal() for text in texts):
        raise VarpathError(
            f"the group of {text_of(pattern)!r} finds {texts} in {path}, not digits."
        )
    return sorted(set(map(int, texts)))


def pattern_hint(pattern: Pattern, paths: Sequence[str]) -> str:
    """Guess what was meant by a pattern that matches none of `paths`."""
    text = text_of(pattern)
    if re.search(r"(?<![.)\]])[*?]", text) and any(
        fnmatch.fnmatchcase(path, f"*{text}*") for path in paths
    ):
        return _glob_hint(text)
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


def _glob_hint(text: str) -> str:
    regex = re.sub(r"\.?\*+", ".*", re.sub(r"\A/?\*+/", "", text)).replace("?", ".")
    return f"It looks like a glob, but patterns are regexes: try {regex!r}."


def some_paths(paths: Sequence[str]) -> str:
    """Show a few paths, where there is no better hint."""
    if list(paths) == [""]:
        return "The tree is a single leaf: is it the first argument, and a pytree?"
    return f"The paths include {first_few(paths[:4], 4)}." if paths else "The tree is empty."
