"""Regexes that cover whole path segments."""

import functools
import re
from collections.abc import Sequence

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import at
from varpath._core.tree.paths import unescape

Pattern = str | re.Pattern[str]

_START = r"(?:\A|(?<=/)(?!/))"
_END = r"(?:(?!\A)(?=/)|\Z)"  # Not at the start: an empty match must not select everything.
_STAR_AFTER_NAME = re.compile(r"(?<!\\)(\w)\*(?=[/|)]|\Z)")  # Not after a class such as \d.
_INLINE_FLAGS = re.compile(r"\A(?:\(\?[a-zA-Z]+\))+")

_LITERAL = re.compile(r"[\w/-]+")
_WORD = r"(?:[\w-]|\\[.-])+"
_WORDS = re.compile(rf"(?<!\\)\((?:\?:)?{_WORD}(?:\|{_WORD})*\)")


def text_of(pattern: Pattern) -> str:
    """Return a pattern as it was typed."""
    return pattern if isinstance(pattern, str) else pattern.pattern


def compile_regex(pattern: Pattern) -> re.Pattern[str]:
    """Compile a regex, or say what is wrong with it."""
    try:
        return re.compile(pattern)
    except re.error as error:
        text = text_of(pattern)
        advice = glob_hint(text) if "*" in text else "For literal text, use re.escape() or exact()."
        raise VarpathError(f"pattern {text!r} is not a valid regex: {error}. {advice}") from None


@functools.lru_cache(maxsize=1024)
def whole_segments(pattern: Pattern) -> re.Pattern[str]:
    """Compile a pattern so that it starts and ends only where segments do."""
    regex = compile_regex(pattern)
    # Inline flags may only lead a regex, and a verbose one may end in a comment.
    body = _INLINE_FLAGS.sub("", regex.pattern) + ("\n" if regex.flags & re.VERBOSE else "")
    return re.compile(f"{_START}(?:{body}){_END}", regex.flags | re.DOTALL)


@functools.lru_cache(maxsize=2**14)  # It keeps no compiled regex, so it can be large.
def check_pattern(pattern: Pattern) -> None:
    """Raise if a pattern is no valid regex."""
    if not _LITERAL.fullmatch(text_of(pattern)):
        whole_segments(pattern)


def matches(regex: re.Pattern[str], path: str) -> bool:
    """Tell whether a leaf lies at or below a match, in either spelling of its path."""
    return bool(regex.search(path) or ("~" in path and regex.search(unescape(path))))


def spelling_for(pattern: Pattern, path: str) -> str:
    """Return a path as it is if the pattern matches that, and otherwise with its keys unescaped."""
    return path if whole_segments(pattern).search(path) else unescape(path)


def matched_subtrees(regex: re.Pattern[str], path: str) -> list[str]:
    """Return the paths of the matching sub-trees that a leaf lies in.

    A key with `/` in it stands for several, so `/blocks~1w` lies in `/blocks`.
    """
    subtrees = [_through_key(path, match.end()) for match in regex.finditer(path)]
    if "~" in path:
        depths = {subtree.count("/") for subtree in subtrees}
        plain, pieces = unescape(path), re.split(r"(?=/|~1)", path)
        for match in regex.finditer(plain):
            count = _through_key(plain, match.end()).count("/")
            subtree = "".join(pieces[: count + 1])
            if subtree.count("/") not in depths:
                subtrees.append(subtree)
    return sorted(set(subtrees))


def _through_key(path: str, end: int) -> str:
    """Return a path up to the end of the key that position `end` lies in."""
    return path[:end] + path[end:].partition("/")[0]


def first_span(pattern: Pattern, path: str) -> tuple[int, int]:
    """Locate a pattern's first match in a path that it matches, by the numbers of its keys.

    Returns the first key matched, and the key in which the pattern's one group ends.
    """
    match = whole_segments(pattern).search(path)
    assert match is not None
    return path.count("/", 0, match.start() + 1) - 1, path.count("/", 0, match.end(1)) - 1


def required_keys(pattern: Pattern) -> list[list[str]]:
    """Return choices of keys, of each of which a match has one, so that they can be looked up.

    For `"b7/(kernel|bias)/.*"` they are `[["b7"], ["kernel", "bias"]]`.
    """
    if compile_regex(pattern).flags != re.UNICODE:
        return []
    # A group of plain words is understood. Any other group, or a class, may hide a slash.
    text = text_of(pattern).removeprefix("^").removesuffix("$")
    if re.search(r"[|(\[]|/[?*{]", _WORDS.sub("#", text)):
        return []
    choices = []
    for piece in text.split("/"):
        if re.fullmatch(_WORD, piece) or _WORDS.fullmatch(piece):
            choices.append(piece.removeprefix("(?:").strip("()").replace("\\", "").split("|"))
    return choices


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
            f"the group of {text_of(pattern)!r} finds {texts} in {at(path)}, not digits."
        )
    return sorted(set(map(int, texts)))


def before_number(pattern: Pattern, path: str) -> str:
    """Return a path up to the layer's number: `/encoder/block_` for `/encoder/block_3/w`."""
    spelling = spelling_for(pattern, path)
    match = whole_segments(pattern).search(spelling)
    assert match is not None
    return spelling[: match.start(1)]


def as_glob(text: str) -> str:
    """Rewrite each `*` that ends a name as a glob means it: `linear*` gives `linear[^/]*`."""
    return _STAR_AFTER_NAME.sub(r"\1[^/]*", text)


def glob_hint(text: str, paths: Sequence[str] = ()) -> str:
    """Suggest the regex for a glob. A `*` stays within one key, if that matches some path."""
    glob = re.sub(r"\A/?\*+/", "", text).replace("?", ".")
    within_keys = re.sub(r"\.?\*+", lambda stars: ".*" if "**" in stars[0] else "[^/]*", glob)
    across_keys = re.sub(r"\.?\*+", ".*", glob)
    is_enough = not paths or any(matches(whole_segments(within_keys), path) for path in paths)
    regex = within_keys if is_enough else across_keys
    return f"It looks like a glob, but patterns are regexes: try {regex!r}."
