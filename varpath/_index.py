"""The path index: a structure's paths and node types, built once and cached."""

import bisect
import collections
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from varpath._errors import FormatError, at
from varpath._nodes import open_node
from varpath._spelling import escape, prefix

T = TypeVar("T")
IsLeaf = Callable[[Any], bool] | None
TreeDef = Any  # jax.tree_util.PyTreeDef, which type checkers cannot resolve.

MAX_STRUCTURES = 128
MAX_PER_HASH = 16
MAX_PATTERNS = 512


class Node(NamedTuple):
    """A container, and the run of leaves below it."""

    path: str
    type: type
    start: int
    stop: int


class Index:
    """What a structure's leaves are called, and what they lie in. It holds no leaves."""

    def __init__(self, paths: Sequence[str], nodes: Sequence[Node]) -> None:
        self.paths = tuple(paths)
        self.nodes = tuple(nodes)  # Children come before their parent.
        self._matches: dict[object, np.ndarray] = {}

    @functools.cached_property
    def position(self) -> dict[str, int]:
        """Each leaf's place in JAX's order, by path."""
        return {path: i for i, path in enumerate(self.paths)}

    @functools.cached_property
    def spans(self) -> dict[str, slice]:
        """The leaves at or below each path, of a leaf or of a container."""
        leaves = {path: slice(i, i + 1) for path, i in self.position.items()}
        return leaves | {node.path: slice(node.start, node.stop) for node in self.nodes}

    def matching(self, key: object, test: Callable[[str], object]) -> np.ndarray:
        """Mark the paths that pass `test`, and remember the answer under `key`."""
        marks = self._matches.get(key)
        if marks is None:
            marks = np.array([bool(test(path)) for path in self.paths], bool)
            marks.flags.writeable = False
            if len(self._matches) >= MAX_PATTERNS:
                self._matches.clear()
            self._matches[key] = marks
        return marks

    def restrict(self, kept: Sequence[int]) -> "Index":
        """Return the index of the leaves at the ascending positions `kept`."""
        rank = functools.partial(bisect.bisect_left, kept)
        nodes = [Node(n.path, n.type, rank(n.start), rank(n.stop)) for n in self.nodes]
        return Index([self.paths[i] for i in kept], nodes)


class Flat(NamedTuple, Generic[T]):
    """A flattened tree. Results are rebuilt from its own treedef, never a cached equal one."""

    leaves: list[Any]
    treedef: TreeDef
    names: Index

    def at(self, positions: Sequence[int]) -> list[Any]:
        """Return the leaves at some ascending positions."""
        everything = len(positions) == len(self.leaves)
        return self.leaves if everything else [self.leaves[i] for i in positions]

    def by_path(self, positions: Sequence[int] | None = None) -> dict[str, Any]:
        """Return all the leaves, or those at `positions`, by path."""
        if positions is None:
            return dict(zip(self.names.paths, self.leaves, strict=True))
        return {self.names.paths[i]: self.leaves[i] for i in positions}

    def rebuild(self, leaves: Iterable[Any]) -> T:
        """Build the tree's structure around other leaves."""
        return self.treedef.unflatten(leaves)  # type: ignore[no-any-return]

    def replace(self, values: Mapping[str, Any]) -> T:
        """Rebuild the tree, with new leaves at some paths."""
        return self.rebuild(map(values.get, self.names.paths, self.leaves))


def flatten(tree: T, is_leaf: IsLeaf = None) -> Flat[T]:
    """Flatten a tree and find its index."""
    try:
        leaves, treedef = jax.tree.flatten(tree, is_leaf)
    except (TypeError, ValueError, RecursionError, SystemError):
        _build(tree, [], is_leaf)  # JAX names no path; this does, if the tree is at fault.
        raise
    key = hash((treedef, frozenset(tree) if isinstance(tree, dict) else None))
    index = _CACHE.find(key, treedef)
    if index is None:
        index = _build(tree, leaves, is_leaf)
        _CACHE.add(key, treedef, index)
    return Flat(leaves, treedef, index)


def flatten_with_holes(tree: T) -> Flat[T]:
    """Flatten a tree so that each `None` is a leaf, and can be filled."""
    return flatten(tree, lambda node: node is None)


def same_structure(a: TreeDef, b: TreeDef) -> bool:
    """Compare treedefs, whose `==` raises when their static data holds an array."""
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):
        return False


def _build(tree: Any, leaves: list[Any], is_leaf: IsLeaf) -> Index:
    paths: list[str] = []
    nodes: list[Node] = []
    latest = ""

    def visit(node: Any, path: str) -> None:
        nonlocal latest
        latest, start = path, len(paths)
        level = None if is_leaf and is_leaf(node) else open_node(node, path)
        if level is None:
            paths.append(path)
            return
        for name, child in zip(level.names(path), level.children, strict=True):
            inner = path if level.is_box else f"{path}/{escape(name)}"
            # Most children are the next leaf, and seeing so is far cheaper than asking JAX.
            if len(paths) < len(leaves) and child is leaves[len(paths)]:
                paths.append(inner)
            else:
                visit(child, inner)
        nodes.append(Node(path, type(node), start, len(paths)))

    try:
        visit(tree, "")
    except RecursionError:
        raise FormatError(
            f"the tree contains itself, or is nested too deeply, below {at(prefix(latest, 8))}."
        ) from None
    return Index(paths, nodes)


class _Cache:
    """The indexes of recently used structures.

    A treedef's hash ignores dict keys and static data, so unrelated structures collide,
    and its `==` may raise. A dict keyed on treedefs would be slow and then fail; this keeps
    a short list for each hash, and the caller mixes the top-level keys into that.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buckets: collections.OrderedDict[int, list[tuple[TreeDef, Index]]]
        self._buckets = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))

    def find(self, key: int, treedef: TreeDef) -> Index | None:
        with self._lock:
            bucket = self._buckets.get(key, [])
            if bucket:
                self._buckets.move_to_end(key)
        # Outside the lock, since `==` runs users' code. Buckets are replaced, never changed.
        for known, index in bucket:
            if same_structure(known, treedef):
                return index
        return None

    def add(self, key: int, treedef: TreeDef, index: Index) -> None:
        with self._lock:
            older = self._buckets.pop(key, [])
            self._buckets[key] = [(treedef, index), *older[: MAX_PER_HASH - 1]]
            while len(self) > MAX_STRUCTURES:
                self._buckets.popitem(last=False)


_CACHE = _Cache()
