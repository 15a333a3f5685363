"""NNX variables and modules that lie at several paths. JAX's `unflatten` makes a copy for each."""

from collections.abc import Iterable, Mapping
from typing import Generic

import jax
import numpy as np

from varpath._core.arrays.host import to_host, why_unreadable
from varpath._core.arrays.leaves import is_array, spec_of
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.tree.cache import same_structure
from varpath._core.tree.nodes import Level, Walk, is_flax, open_node
from varpath._core.tree.paths import prefix
from varpath._core.types import H, IsLeaf, Leaf, Leaves, T, Tree

SharedNodes = Mapping[str, str]  # A shared node's later path, to its first.

_ONE_VALUE = (
    "Give a shared variable one value. To treat its paths separately, work on to_dict(model), in "
    "which nothing is shared."
)


class Aliases(Generic[H]):
    """Which leaves are one variable. The keys are all positions, or all paths.

    If `/embed/table` and `/head/kernel` are shared, then `first("/head/kernel")` is
    `"/embed/table"`, and `spread({"/head/kernel": x})` gives `x` to both.
    """

    def __init__(self, first_of: Mapping[H, H]) -> None:
        self.first_of = first_of  # Only the later keys are in it.

    def __bool__(self) -> bool:
        return bool(self.first_of)

    def first(self, key: H) -> H:
        """Return the first key of a variable, in JAX's order."""
        return self.first_of.get(key, key)

    def distinct(self, keys: Iterable[H]) -> list[H]:
        """Keep one key for each variable: the first that is given."""
        if not self.first_of:
            return list(keys)
        by_variable: dict[H, H] = {}
        for key in keys:
            by_variable.setdefault(self.first(key), key)
        return list(by_variable.values())

    def spread(self, values: Mapping[H, T]) -> dict[H, T]:
        """Give the keys that have no value that of another key of their variable."""
        spread = dict(values)
        for later, first in self.first_of.items():
            if later in values:
                spread.setdefault(first, values[later])
        for later, first in self.first_of.items():
            if first in spread:
                spread.setdefault(later, spread[first])
        return spread


def find_shared_nodes(tree: Tree, is_leaf: IsLeaf) -> SharedNodes:
    """Find the outermost nodes that are met a second time."""
    finder = _Finder(is_leaf)
    finder.visit(tree)
    return finder.shared_nodes


class _Finder(Walk):
    def __init__(self, is_leaf: IsLeaf) -> None:
        self.is_leaf = is_leaf
        self.first: dict[int, tuple[str, Tree]] = {}  # With the node, so that its id stays taken.
        self.shared_nodes: dict[str, str] = {}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        if is_array(node) or (self.is_leaf and self.is_leaf(node)):
            return None
        if is_flax(type(node), "nnx", "Variable", "Pytree"):
            first, _ = self.first.setdefault(id(node), (path, node))
            if first != path:
                self.shared_nodes[path] = first
                return None
        return open_node(node, path)

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> None:
        return None


def share(tree: T, shared_nodes: SharedNodes) -> T:
    """Put the node at each first path at its later paths too."""
    if not shared_nodes:
        return tree
    shared: T = _Sharer(shared_nodes).visit(tree)
    return shared


class _Sharer(Walk):
    def __init__(self, shared_nodes: SharedNodes) -> None:
        self.shared_nodes = shared_nodes
        self.built: dict[str, Tree] = {}
        self.above: set[str] = set()  # Only the containers above a shared node are rebuilt.
        for path in (*shared_nodes, *shared_nodes.values()):
            self.above.update(prefix(path, depth) for depth in range(path.count("/")))

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return open_node(node, path) if path in self.above else None

    def leaf(self, node: Tree, path: str) -> Tree:
        if path in self.shared_nodes:
            node = self.built[self.shared_nodes[path]]
        self.built[path] = node
        return node

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> Tree:
        self.built[path] = level.rebuild(results)
        return self.built[path]


def same_value(a: Leaf, b: Leaf) -> bool:
    """Tell whether two leaves are known to have the same shape, dtype and bits."""
    if a is b:
        return True
    if spec_of(a) is None or spec_of(a) != spec_of(b):
        return False
    if any(is_array(leaf) and why_unreadable(leaf) for leaf in (a, b)):
        return False
    if not is_array(a):
        return bool(a == b)
    left, right = (to_host("", leaf).ravel().view(np.uint8) for leaf in (a, b))
    return np.array_equal(left, right)


def conflicts(aliases: Aliases[str], values: Leaves) -> list[Fault]:
    """Report the paths that would give a shared variable a second value.

    Traced values cannot be compared, so of those the first counts.
    """
    faults = []
    spread = aliases.spread(values)
    for later, first in aliases.first_of.items():
        if later in values and _are_known_to_differ(spread[first], values[later]):
            detail = f"is one variable with {first}, but gets other values"
            faults.append(Fault(FaultKind.VALUE, later, detail, _ONE_VALUE))
    return faults


def _are_known_to_differ(a: Tree, b: Tree) -> bool:
    if not same_structure(jax.tree.structure(a), jax.tree.structure(b)):
        return True
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if spec_of(x) != spec_of(y) or (spec_of(x) is None and x != y):
            return True
        is_readable = not any(is_array(leaf) and why_unreadable(leaf) for leaf in (x, y))
        if spec_of(x) and is_readable and not same_value(x, y):
            return True
    return False
