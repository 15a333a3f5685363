"""What a selector comes to on one tree: its leaves, and the parts of some of them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varpath._core.errors import VarpathError, at, listing
from varpath._core.index import IndexedTree
from varpath._core.types import Leaves, T
from varpath._select.parts import Part, same_part


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """A mark for each leaf that is selected, whole or in part; and those parts, by position."""

    marks: np.ndarray
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)

    @property
    def positions(self) -> list[int]:
        """The positions of the marked leaves, in order."""
        return self.marks.nonzero()[0].tolist()

    def whole(self, paths: Sequence[str], fix: str) -> "Selection":
        """Return the selection, unless it has only part of some leaf."""
        if self.parts:
            names = [at(paths[i]) for i in sorted(self.parts)]
            title = "this call takes whole leaves, but along() selects inside these"
            raise VarpathError(listing(title, names, fix))
        return self

    def replace(self, indexed: IndexedTree[T], values: Leaves) -> T:
        """Rebuild a tree with new leaves, of which only the selected elements are used."""
        paths, aliases = indexed.index.paths, indexed.aliases()
        merged = dict(values)
        for i in sorted(i for i in self.parts if paths[i] in values):
            first = aliases.get(i, i)
            same_new = first != i and values.get(paths[first]) is values[paths[i]]
            if same_new and same_part(self.parts.get(first), self.parts[i]):
                merged[paths[i]] = merged[paths[first]]
            else:
                merged[paths[i]] = self.parts[i].choose(
                    paths[i], values[paths[i]], indexed.leaves[i]
                )
        return indexed.replace(merged)

    def __invert__(self) -> "Selection":
        marks = ~self.marks
        marks[list(self.parts)] = True
        return Selection(marks, {i: ~part for i, part in self.parts.items()})

    def __and__(self, other: "Selection") -> "Selection":
        marks = self.marks & other.marks
        parts = self._joined_parts(other, needs_all=True)
        return Selection(marks, {i: part for i, part in parts.items() if marks[i]})

    def __or__(self, other: "Selection") -> "Selection":
        parts = self._joined_parts(other, needs_all=False)
        partial = [i for i in parts if not (self._has_whole(i) or other._has_whole(i))]
        return Selection(self.marks | other.marks, {i: parts[i] for i in partial})

    def _has_whole(self, position: int) -> bool:
        return bool(self.marks[position]) and position not in self.parts

    def _joined_parts(self, other: "Selection", *, needs_all: bool) -> dict[int, Part]:
        parts = self.parts | other.parts
        for i in self.parts.keys() & other.parts.keys():
            parts[i] = self.parts[i].joined(other.parts[i], needs_all=needs_all)
        return parts
