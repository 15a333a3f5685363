"""The path index: a structure's paths and node types, built once and cached."""

import bisect
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple

import jax

from varpath._core.arrays.leaves import is_array, is_weak, non_jax_types
from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.faults import refuse
from varpath._core.errors.messages import at
from varpath._core.limits import MAX_TREE_DEPTH
from varpath._core.tree.aliases import (
    Aliases,
    SharedNodes,
    conflicts,
    find_shared_nodes,
    share,
)
from varpath._core.tree.cache import StructureCache
from varpath._core.tree.contents import Content, content_of
from varpath._core.tree.nodes import Level, Walk, is_box_type, open_node
from varpath._core.tree.paths import prefix, unescape
from varpath._core.types import IsLeaf, Leaf, Leaves, T, Tree, TreeDef

MAX_CACHED = 512  # And two for each leaf, since a caller may have a pattern for each.


class Node(NamedTuple):
    """A container, and the range of leaves below it."""

    path: str
    type: type
    start: int
    stop: int


class Index:
    """What a structure's leaves are called, and what they lie in. It holds no leaves."""

    def __init__(self, paths: Iterable[str], nodes: Iterable[Node]) -> None:
        self.paths = tuple(paths)
        self.nodes = tuple(nodes)  # Children come before their parent.
        self._cached: dict[Hashable, Any] = {}
        self.searches = 0  # How many patterns have been tried on the paths.

    @functools.cached_property
    def position(self) -> dict[str, int]:
        """Each leaf's place in JAX's order, by path."""
        return {path: i for i, path in enumerate(self.paths)}

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        """The leaves at or below each path, of a leaf or of a container."""
        leaves = {path: slice(i, i + 1) for path, i in self.position.items()}
        return leaves | {node.path: slice(node.start, node.stop) for node in self.nodes}

    @functools.cached_property
    def by_key(self) -> dict[str, list[int]]:
        """The positions of the leaves that have each key in their path, in either spelling."""
        positions: dict[str, list[int]] = {}
        for i, path in enumerate(self.paths):
            for key in {*path.split("/"), *unescape(path).split("/")}:
                positions.setdefault(key, []).append(i)
        return positions

    @functools.cached_property
    def types(self) -> dict[str, type]:
        """The type of each container, by path."""
        return {node.path: node.type for node in self.nodes}

    @functools.cached_property
    def boxes(self) -> frozenset[str]:
        """The paths of the boxes."""
        return frozenset(node.path for node in self.nodes if is_box_type(node.type))

    def below(self, path: str) -> range:
        """Return the positions of the leaves at or below a path."""
        leaves = self.slices.get(path, slice(0, 0))
        return range(leaves.start, leaves.stop)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return a value that depends on the structure alone, and compute it only once."""
        value: T | None = self._cached.get(key)
        if value is None:
            if len(self._cached) >= MAX_CACHED + 2 * len(self.paths):
                self._cached.clear()
            value = self._cached[key] = compute()
        return value

    def restrict(self, kept: Sequence[int]) -> "Index":
        """Return the index of the leaves at the ascending positions `kept`."""
        rank = functools.partial(bisect.bisect_left, kept)
        nodes = [Node(n.path, n.type, rank(n.start), rank(n.stop)) for n in self.nodes]
        return Index([self.paths[i] for i in kept], nodes)

    def unboxed(self, path: str) -> str:
        """Drop the `/value` that Flax and Orbax add to the path of one of these boxes."""
        if path in self.position:
            return path
        box, found, rest = f"{path}/".rpartition("/value/")
        inner = f"{box}/{rest}"[:-1]
        return inner if found and box in self.boxes and inner in self.position else path


class IndexedLeaves:
    """Leaves and their paths, with no tree that they could be put back into."""

    def __init__(self, leaves: list[Leaf], index: Index) -> None:
        self.leaves = leaves
        self.index = index

    def at(self, positions: Sequence[int]) -> list[Leaf]:
        """Return the leaves at some ascending positions."""
        if len(positions) == len(self.leaves):
            return self.leaves
        return [self.leaves[i] for i in positions]

    def by_path(self, positions: Iterable[int] | None = None) -> dict[str, Leaf]:
        """Return all the leaves, or those at `positions`, by path."""
        if positions is None:
            return dict(zip(self.index.paths, self.leaves, strict=True))
        return {self.index.paths[i]: self.leaves[i] for i in positions}

    @functools.cached_property
    def hidden(self) -> list[int]:
        """The positions of the leaves that hide arrays."""
        unusual = non_jax_types(self.leaves) - {bool, int, float, str}
        if not unusual:
            return []
        suspects = (i for i, leaf in enumerate(self.leaves) if type(leaf) in unusual)
        return [i for i in suspects if content_of(self.leaves[i]) is Content.HIDDEN]

    @functools.cached_property
    def shared_nodes(self) -> SharedNodes:
        """The later paths of shared NNX variables and modules. Only a tree can show any."""
        return {}

    @functools.cached_property
    def aliases(self) -> Aliases[int]:
        """The positions that hold the same NNX variable."""
        first_of: dict[int, int] = {}
        for later, first in self.shared_nodes.items():
            for i, j in zip(self.index.below(later), self.index.below(first), strict=True):
                first_of[i] = first_of.get(j, j)
        return Aliases(first_of)

    @functools.cached_property
    def path_aliases(self) -> Aliases[str]:
        """The paths that hold the same NNX variable."""
        paths = self.index.paths
        return Aliases({paths[i]: paths[j] for i, j in self.aliases.first_of.items()})


class IndexedTree(IndexedLeaves, Generic[T]):
    """A tree, its leaves and their index.

    Results are rebuilt from its own treedef, never from a cached equal one.
    """

    def __init__(
        self, tree: T, leaves: list[Leaf], treedef: TreeDef, index: Index, is_leaf: IsLeaf = None
    ) -> None:
        super().__init__(leaves, index)
        self.tree = tree
        self.treedef = treedef
        self.is_leaf = is_leaf

    @functools.cached_property
    def shared_nodes(self) -> SharedNodes:
        """The later paths of shared NNX variables and modules, each with its first."""
        if not self.index.boxes or len(set(map(id, self.leaves))) == len(self.leaves):
            return {}
        return find_shared_nodes(self.tree, self.is_leaf)

    def with_leaves(self, leaves: list[Leaf]) -> "IndexedTree[T]":
        """Return the same structure with other leaves, which stand for these."""
        other = IndexedTree(self.tree, leaves, self.treedef, self.index, self.is_leaf)
        other.shared_nodes = self.shared_nodes  # The new leaves may not show what is shared.
        return other

    def with_values(self, values: Iterable[object]) -> Tree:
        """Build the structure around values that describe the leaves, such as their paths."""
        return self.treedef.unflatten(values)

    def rebuild(self, leaves: Sequence[Leaf]) -> T:
        """Build the tree with other leaves. What it shared stays shared."""
        tree: T = self.treedef.unflatten(leaves)
        if not self.shared_nodes:
            return tree
        values = dict(zip(self.index.paths, leaves, strict=True))
        refuse(
            "a shared variable would get different values at its paths",
            conflicts(self.path_aliases, values),
        )
        return share(tree, self.shared_nodes)

    def replace(self, values: Leaves) -> T:
        """Rebuild the tree with new leaves at some paths. A shared variable needs only one."""
        spread = self.path_aliases.spread(values)
        return self.rebuild(list(map(spread.get, self.index.paths, self.leaves)))


def index_tree(tree: T, is_leaf: IsLeaf = None) -> IndexedTree[T]:
    """Flatten a tree and find its index."""
    treedef: TreeDef
    try:
        leaves, treedef = jax.tree.flatten(tree, is_leaf)
    except (TypeError, ValueError, RecursionError, SystemError):
        Indexer(is_leaf).run(tree)  # If the tree is at fault, this raises with the path.
        raise
    top_keys = frozenset(tree) if isinstance(tree, dict) else None
    key = (treedef.num_leaves, treedef.num_nodes, hash(top_keys))
    index = _CACHE.find(key, treedef)
    if index is None:
        index = Indexer(is_leaf, leaves).run(tree)
        _CACHE.add(key, treedef, index)
    return IndexedTree(tree, leaves, treedef, index, is_leaf)


def index_with_holes(tree: T) -> IndexedTree[T]:
    """Flatten a tree so that each `None` is a leaf, and can be filled."""
    return index_tree(tree, lambda node: node is None)


def without_arrays(indexed: IndexedTree[T]) -> IndexedTree[T]:
    """Return a tree with only the shapes and dtypes of its arrays, to keep none of them alive."""
    leaves = list(indexed.leaves)
    for i, leaf in enumerate(leaves):
        if is_array(leaf):
            leaves[i] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=is_weak(leaf))
    abstract = indexed.with_leaves(leaves)
    abstract.tree = indexed.with_values(leaves)
    return abstract


class Indexer(Walk):
    """Lists a tree's leaves and containers, with their paths."""

    def __init__(self, is_leaf: IsLeaf = None, known_leaves: Sequence[Leaf] = ()) -> None:
        self.is_leaf = is_leaf
        self.known_leaves = known_leaves
        self.leaves: list[Leaf] = []
        self.paths: list[str] = []
        self.nodes: list[Node] = []
        self.latest = ""

    def run(self, tree: Tree) -> Index:
        """Return a tree's index."""
        try:
            self.visit(tree)
        except RecursionError:
            place = at(prefix(self.latest, 8))
            raise FormatError(
                f"the tree contains itself, or is nested too deeply, below {place}. "
                f"The limit is {MAX_TREE_DEPTH} levels."
            ) from None
        return Index(self.paths, self.nodes)

    def visit(self, node: Tree, path: str = "", depth: int = 0) -> int:
        """Note what lies in a node, and return its number of leaves."""
        # Most nodes are the next known leaf, and seeing so is far cheaper than asking JAX.
        count = len(self.paths)
        if count < len(self.known_leaves) and node is self.known_leaves[count]:
            self.paths.append(path)
            return 1
        self.latest = path
        return int(Walk.visit(self, node, path, depth))

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        """Open what JAX opens."""
        if self.is_leaf and self.is_leaf(node):
            return None
        level = open_node(node, path)
        if level and depth >= MAX_TREE_DEPTH and level.children and not level.is_box:
            raise RecursionError  # As Python would, a little later.
        return level

    def leaf(self, node: Tree, path: str) -> int:
        """Note a leaf that was not known."""
        self.leaves.append(node)
        self.paths.append(path)
        return 1

    def branch(self, node: Tree, path: str, level: Level, results: list[int]) -> int:
        """Note a container."""
        count, stop = sum(results), len(self.paths)
        self.nodes.append(Node(path, type(node), stop - count, stop))
        return count


_CACHE: StructureCache[Index] = StructureCache()
