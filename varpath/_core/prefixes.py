"""Finding the one prefix by which two lists of paths miss each other."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from varpath._core.spelling import is_under

_SAMPLES = 20


class PrefixChange(NamedTuple):
    """A start of some paths, and what to put in its place."""

    old: str
    new: str

    def apply(self, path: str) -> str:
        """Replace the start of a path, if it has that start."""
        return self.new + path[len(self.old) :] if is_under(path, self.old) else path


def prefix_changes(wanted: Sequence[str], offered: Iterable[str]) -> list[PrefixChange]:
    """Return the changes that turn some wanted paths into offered ones, the best first."""
    starts: dict[str, list[str]] = {}  # Of the offered paths, by what follows them.
    for path in offered:
        for start, rest in _splits(path):
            starts.setdefault(rest, []).append(start)
    votes: collections.Counter[PrefixChange] = collections.Counter()
    for path in wanted[:: len(wanted) // _SAMPLES + 1]:
        for old, rest in _splits(path):
            if rest in starts:
                votes.update(PrefixChange(old, new) for new in starts[rest] if new != old)
                break
    return sorted(votes, key=lambda change: (-votes[change], "".join(change).count("/")))[:_SAMPLES]


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a path before one of its keys, the longest rest first."""
    return ((path[:i], path[i:]) for i, char in enumerate(path) if char == "/")
