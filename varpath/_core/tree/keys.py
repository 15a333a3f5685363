"""The keys that lead to each leaf, as the tree has them, and nested dicts built from those."""

from collections.abc import Iterable, Sequence

from varpath._core.tree.index import Index, IndexedTree
from varpath._core.tree.nodes import Level, Walk, open_node
from varpath._core.tree.paths import escape
from varpath._core.types import Key, Leaf, Tree

Keys = tuple[Key, ...]


class KeyWalk(Walk):
    """Notes the keys, as the tree has them, that lead to each node."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.keys: dict[str, Keys] = {"": ()}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        """Open a container, and note its children's keys."""
        level = None if path in self.index.position else open_node(node, path)
        if level and not level.is_box:
            for key, name in zip(self.keys_of(node, level), level.names(path), strict=True):
                self.keys[f"{path}/{escape(name)}"] = (*self.keys[path], key)
        return level

    def keys_of(self, node: Tree, level: Level) -> Sequence[Key]:
        """Return the keys of a container's children."""
        return level.keys

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> None:
        """Build nothing."""


def keys_by_path(indexed: IndexedTree[Tree]) -> dict[str, Keys]:
    """Return the keys that lead to each leaf and container."""
    walk = KeyWalk(indexed.index)
    walk.visit(indexed.tree)
    return walk.keys


def nest(leaves: Iterable[tuple[Keys, Leaf]]) -> Tree:
    """Put leaves in nested dicts. A leaf with no keys is the whole result."""
    root: dict[Key, Tree] = {}
    for keys, leaf in leaves:
        if not keys:
            return leaf
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = leaf
    return root
