"""Passing a tree through `jax.jit`, though some of its leaves are functions or Python values."""

from collections.abc import Hashable, Sequence

import jax

from varpath._core.cache import same_structure
from varpath._core.index import IndexedTree
from varpath._core.types import Array, Leaf, Tree
from varpath._trace.tracing import traced_positions


@jax.tree_util.register_static
class Signature:
    """All of a tree but its arrays. Equal signatures share their trace."""

    def __init__(self, indexed: IndexedTree[Tree]) -> None:
        self.positions = traced_positions(indexed)
        self.treedef, self.index = indexed.treedef, indexed.index
        self.shared_nodes = indexed.shared_nodes
        self.others = list(indexed.leaves)
        for i in indexed.aliases.spread(dict.fromkeys(self.positions)):
            self.others[i] = None
        self._key = tuple(map(_by_value, self.others)), tuple(self.shared_nodes.items())

    def with_arrays(self, arrays: Sequence[Array]) -> IndexedTree[Tree]:
        """Return the tree, given its arrays."""
        indexed: IndexedTree[Tree] = IndexedTree(None, list(self.others), self.treedef, self.index)
        indexed.shared_nodes = self.shared_nodes
        by_position = dict(zip(self.positions, arrays, strict=True))
        for i, array in indexed.aliases.spread(by_position).items():
            indexed.leaves[i] = array
        return indexed

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Signature) and self._key == other._key):
            return False
        return same_structure(self.treedef, other.treedef)

    def __hash__(self) -> int:
        return hash(self._key)


def _by_value(leaf: Leaf) -> Hashable:
    """Return what is equal only for leaves that behave alike, which 1 and `True` do not."""
    try:
        hash(leaf)
    except TypeError:
        return object()  # It may have changed since the last call.
    typed: tuple[object, ...] = type(leaf), leaf
    return typed
