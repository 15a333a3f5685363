"""Finding the one prefix by which two lists of paths miss each other."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from varpath._core.errors import MismatchError, listing
from varpath._core.faults import Fault, FaultKind
from varpath._core.spelling import is_under, split_path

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


def main_prefix_change(missing: Sequence[str], spare: Collection[str]) -> PrefixChange | None:
    """Return the change by which most of two or more missing paths would be found."""
    for change in prefix_changes(missing, spare)[:1]:
        if is_most(sum(change.apply(path) in spare for path in missing), len(missing)):
            return change
    return None


def is_most(explained: int, total: int) -> bool:
    """Tell whether one cause explains enough faults to be reported in their place."""
    return explained > max(total / 2, 1)


def moved_in_python(tree: str, change: PrefixChange) -> str:
    """Write an expression for a tree whose paths have `old` where those of `tree` have `new`."""
    if change.new:
        tree = f"get({tree}, {change.new!r})"
    for key in reversed(split_path(change.old)):
        tree = f"{{{key!r}: {tree}}}"
    return tree


def refuse_prefix(
    title: str, faults: Sequence[Fault], spare: Iterable[str], advice: Callable[[PrefixChange], str]
) -> None:
    """Raise a short error, if most of the leaves at fault are only missing by one prefix."""
    wanted = [fault.path for fault in faults if fault.kind is not FaultKind.EXTRA]
    missing = [fault.path for fault in faults if fault.kind.is_missing]
    offered = dict.fromkeys(spare) if is_most(len(missing), len(wanted)) else {}
    if change := main_prefix_change(missing, offered):
        found = [path for path in missing if change.apply(path) in offered]
        line = (
            f"{len(found):,} paths miss by one prefix. For example, {found[0]} is missing, "
            f"and {change.apply(found[0])} is unused."
        )
        raise MismatchError(listing(title, [line], advice(change)))
