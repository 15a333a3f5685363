"""Suggesting what was meant by a pattern or a path that matches nothing."""

import fnmatch
import re
from collections.abc import Sequence

from varpath._core.errors import first_few, nearest
from varpath._select.patterns import Pattern, glob_hint, text_of


def pattern_hint(pattern: Pattern, paths: Sequence[str]) -> str:
    """Guess what was meant by a pattern that matches none of `paths`."""
    text = text_of(pattern)
    if re.search(r"(?<![.)\]])[*?]", text) and any(
        fnmatch.fnmatchcase(path, f"*{text}*") for path in paths
    ):
        return glob_hint(text, paths)
    as_segments = _as_segments(text)
    width = as_segments.count("/") + 1
    spans: dict[str, list[str]] = {}
    for path in paths:
        segments = path.split("/")[1:]
        for i in range(len(segments) - width + 1):
            spans.setdefault("/".join(segments[i : i + width]), []).append(path)
    partial = []
    if text and as_segments not in spans:
        partial = [span for span in spans if text in span]
    for span in partial[:1] or nearest(as_segments, spans):
        rule = "A pattern must cover whole segments; add '.*' for the rest. " if partial else ""
        return f"{rule}Did you mean {span!r} ({first_few(spans[span])})?"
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
