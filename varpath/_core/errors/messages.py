"""The pieces that messages are built from: paths, values and lists, made safe to print."""

import difflib
import heapq
import re
from collections.abc import Iterable, Sequence

MAX_LISTED = 20

MAX_KEY = 200  # Characters of one key that are shown.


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
    return escaped(line)


def printable_lines(text: str) -> str:
    """Make each line of a message `printable`."""
    return "\n".join(map(printable, text.split("\n")))


def _shortened(word: str) -> str:
    return word if len(word) <= MAX_KEY else f"{word[:60]}...{word[-20:]}"


def escaped(text: str) -> str:
    """Spell the characters that a terminal would act on, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def at(path: str) -> str:
    """Name a path in a message, where the empty one would be invisible."""
    keys = [_shortened(key) for key in path.split("/")]
    return escaped("/".join(keys)) or "(root)"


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
