"""The errors and the warning, and the pieces that their messages are built from."""

import difflib
import heapq
import inspect
import operator
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

MAX_LISTED = 20
MAX_KEY = 200  # Characters of one key that are shown.

ErrorT = TypeVar("ErrorT", bound=Exception)

_LIBRARIES = ("varpath", "jax", "contextlib")


class _JoinedClass:
    """Is pickled as a new class with the same bases, so that it does not name its module."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        members = {"__module__": "varpath", "__str__": Exception.__str__}
        return type, (self.cls.__name__, self.cls.__bases__, members)


class VarpathError(Exception):
    """The base of every error. It is raised itself when an argument is of the wrong kind."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(_printable_lines(x) if isinstance(x, str) else x for x in args))

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        # A few errors are of two classes at once. The class that joins them has no public name.
        is_joined = cls.__module__.partition(".")[0] == "varpath" and cls not in _PUBLIC
        if not is_joined:
            return cls, self.args, vars(self)
        return operator.call, (_JoinedClass(cls), *self.args), vars(self)


class NoMatchError(VarpathError, LookupError):
    """A path, pattern, class or rule matches nothing."""


class MismatchError(VarpathError, ValueError):
    """Trees, or a tree and a vector or document, disagree in paths, shapes, dtypes or values."""


class FormatError(VarpathError, ValueError):
    """A tree or a document is malformed, cannot be stored, or is past a limit."""


_PUBLIC = (VarpathError, NoMatchError, MismatchError, FormatError)


def shown_as_first_base(cls: type[ErrorT]) -> type[ErrorT]:
    """Give a class that joins two errors the name of the first, which users can catch."""
    cls.__module__ = "varpath"
    cls.__name__ = cls.__qualname__ = cls.__bases__[0].__name__
    return cls


@shown_as_first_base
class IdleRuleError(NoMatchError, MismatchError):
    """A rule wins nothing, which usually leaves two sides mismatched as well."""


class VarpathWarning(UserWarning):
    """Some input was rightly skipped or removed, such as a line that a crash cut short."""


def warn(message: str) -> None:
    """Issue a `VarpathWarning` at the caller's line, however deep in varpath or JAX we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(_escaped(message), VarpathWarning, stacklevel=level)


def listing(title: str, lines: Sequence[str], *advice: str, most: int = MAX_LISTED) -> str:
    """Lay out a message: the title, the first faults, a count of the others, and the advice."""
    shown = [f"  {printable(line)}" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"  ... and {len(lines) - most} more")
    return "\n".join([f"{title}:", *shown, *advice])


def printable(line: str) -> str:
    """Make a line safe for a terminal, and shorten its very long words. Keys can hold anything."""
    if len(line) > MAX_KEY:
        line = re.sub(r"(?<=/)[^/]{1000,}|[^/ ]+", lambda word: _shortened(word[0]), line)
    return _escaped(line)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _shortened(word: str) -> str:
    return word if len(word) <= MAX_KEY else f"{word[:60]}...{word[-20:]}"


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def at(path: str) -> str:
    """Name a path in a message, where the empty one would be invisible."""
    keys = [_shortened(key) for key in path.split("/")]
    return _escaped("/".join(keys)) or "(root)"


def brief(value: object) -> str:
    """Quote a value without letting a whole tree or document into the message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    if value is None or isinstance(value, str | int | float | complex):
        text = repr(value)
        return text if len(text) <= 80 else f"{text[:77]}..."
    return f"a value of type {type(value).__name__}"


def first_few(paths: Sequence[str], count: int = 3) -> str:
    """Join the first paths, and mark that there are more."""
    return ", ".join(map(at, paths[:count])) + (", ..." if len(paths) > count else "")


def nearest(text: str, candidates: Iterable[str], count: int = 1, floor: float = 0.6) -> list[str]:
    """Return the candidates that look most like `text`, best first, down to a likeness `floor`."""
    # difflib is too slow for thousands of paths, so shared letter pairs make a short list.
    wanted = _letter_pairs(text)

    def overlap(candidate: str) -> float:
        pairs = _letter_pairs(candidate)
        return len(pairs & wanted) / len(pairs | wanted)

    def likeness(candidate: str) -> float:
        return difflib.SequenceMatcher(None, text.lower(), candidate.lower()).ratio()

    ranked = sorted(heapq.nlargest(30, candidates, overlap), key=likeness, reverse=True)
    return [candidate for candidate in ranked[:count] if likeness(candidate) >= floor]


def _letter_pairs(text: str) -> set[tuple[str, str]]:
    return set(zip(f"/{text.lower()}", f"{text.lower()}/", strict=True))
