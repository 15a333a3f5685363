"""NNX variables and modules that lie at several paths. JAX's `unflatten` makes a copy for each."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from varpath._core.leaves import is_array, spec_of
from varpath._core.nodes import Level, Walk, is_flax, open_node
from varpath._core.placement import to_host, why_unreadable
from varpath._core.spelling import prefix
from varpath._core.types import H, IsLeaf, Leaf, T, Tree

SharedNodes = Mapping[str, str]  # A shared node's later path, to its first.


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
        ends = [*shared_nodes, *shared_nodes.values()]
        self.above = {prefix(path, depth) for path in ends for depth in range(path.count("/"))}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return open_node(node, path) if path in self.above else None

    def leaf(self, node: Tree, path: str) -> Tree:
        self.built[path] = (
            self.built[self.shared_nodes[path]] if path in self.shared_nodes else node
        )
        return self.built[path]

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


def once_per_variable(
    keys: Iterable[H],
    aliases: Mapping[H, H],
    compute: Callable[[H], Leaf],
    is_same: Callable[[H, H], bool],
) -> dict[H, Leaf]:
    """Compute a new leaf for each key, so that a shared variable stays shared where it can.

    The keys are positions or paths, in JAX's order. `aliases` maps the later keys of a variable to
    its first. A later key gets the first one's result if `is_same(later, first)`.
    """
    results: dict[H, Leaf] = {}
    for key in keys:
        if key in aliases and aliases[key] in results and is_same(key, aliases[key]):
            results[key] = results[aliases[key]]
        else:
            results[key] = compute(key)
    return results
