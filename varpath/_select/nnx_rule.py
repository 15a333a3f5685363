"""NNX's own filters as selectors, asked what `nnx.state` would ask them."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from varpath._core.dicts import Keys, KeyWalk
from varpath._core.errors import VarpathError
from varpath._core.index import Index, IndexedTree
from varpath._core.nodes import Level, is_flax
from varpath._core.types import Key, Tree
from varpath._select.patterns import some_paths
from varpath._select.rules import Matcher, Scope, all_paths
from varpath._select.selection import Selection

_FILTERS = ("All", "Any", "Not", "Everything", "Nothing", "OfType", "PathContains", "PathIn")


def is_nnx_filter(x: object) -> bool:
    """Tell whether something is one of NNX's filter objects."""
    return is_flax(type(x), "nnx.filterlib", *_FILTERS, "WithTag")


@dataclasses.dataclass(frozen=True)
class NnxFilter(Matcher):
    """A filter, which takes a tuple of keys and a whole variable."""

    filter: Callable[[Keys, Tree], object]
    noun = "filter"
    only_warns = True

    def mark(self, indexed: IndexedTree[Tree]) -> np.ndarray:
        marks = np.zeros(len(indexed.leaves), bool)
        for path, (keys, variable) in variables_of(indexed).items():
            marks[indexed.index.spans[path]] = bool(self.filter(keys, variable))
        for later, first in indexed.aliases().items():  # NNX asks about the first path only.
            marks[later] = marks[first]
        return marks

    def select(self, scope: Scope) -> Selection:
        selection = super().select(scope)
        if is_flax(type(self.filter), "nnx.filterlib", "Nothing", "Not", "Everything"):
            scope.note(self, True)  # These name nothing that could be misspelt.
        return selection

    def passes_inside(self, path: str, part: object) -> bool:
        is_variable = is_flax(type(part), "nnx", "Variable")
        return is_variable and bool(self.filter(tuple(path.split("/")[1:]), part))

    def hint(self, indexes: list[Index]) -> str:
        return some_paths(all_paths(indexes))

    def typed(self) -> object:
        return self.filter


def variables_of(indexed: IndexedTree[Tree]) -> dict[str, tuple[Keys, Tree]]:
    """Return each variable, or leaf outside any, with its keys as NNX gives them; by path."""
    if indexed.tree is None and indexed.leaves:
        raise VarpathError(
            "an NNX filter needs the variables themselves. Use a class or a pattern."
        )
    walk = _Variables(indexed.index)
    walk.visit(indexed.tree)
    return walk.found


class _Variables(KeyWalk):
    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.found: dict[str, tuple[Keys, Tree]] = {}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return None if is_flax(type(node), "nnx", "Variable") else super().open(node, path, depth)

    def keys_of(self, node: Tree, level: Level) -> Sequence[Key]:
        if not is_flax(type(node), "nnx", "List"):
            return level.keys
        # As a pytree, a list of modules may name its items '0', '1'. To NNX they are ints.
        return [int(key) if str(key).isdecimal() else key for key in level.keys]

    def leaf(self, node: Tree, path: str) -> None:
        self.found[path] = (self.keys[path], node)
