"""Finding the one prefix by which two lists of paths miss each other."""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from varpath._core.tree.paths import endings, is_under, split_path

_SAMPLES = 20


class PrefixChange(NamedTuple):
    """A start of some paths, and what to put in its place."""

    old: str
    new: str

    def apply(self, path: str) -> str:
        """Replace the start of a path, if it has that start."""
        return self.new + path[len(self.old) :] if is_under(path, self.old) else path


def missed_prefix(wanted: Collection[str], offered: Iterable[str]) -> PrefixChange | None:
    """Return the change of prefix that would turn most wanted paths into unused offered ones."""
    spare = dict.fromkeys(path for path in offered if path not in wanted)
    sample = list(wanted)[:: len(wanted) // _SAMPLES + 1]
    for path in sample:
        for ending, other in itertools.product(endings(path), spare):
            if other.endswith(ending):
                change = PrefixChange(path.removesuffix(ending), other.removesuffix(ending))
                if 2 * sum(change.apply(each) in spare for each in sample) > len(sample):
                    return change
    return None


def moved_in_python(tree: str, change: PrefixChange) -> str:
    """Write an expression for a tree whose paths have `old` where those of `tree` have `new`."""
    if change.new:
        tree = f"get({tree}, {change.new!r})"
    for key in reversed(split_path(change.old)):
        tree = f"{{{key!r}: {tree}}}"
    return tree
