"""The selected leaves of two trees, side by side by path."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from varpath._core.compare import Fault, refuse
from varpath._core.index import IndexedTree, Indexer, index_tree
from varpath._core.leaves import is_abstract, is_array, is_python_number
from varpath._core.nodes import Level, open_container
from varpath._core.placement import why_unreadable
from varpath._core.roles import Role, contents, refuse_hidden, role_of
from varpath._core.spelling import is_under
from varpath._core.types import Leaf, Tree
from varpath._inspect.elements import Tolerance, value_difference
from varpath._select.parts import Part
from varpath._select.resolve import resolve_in_both
from varpath._select.selectors import SelectorLike


class AlignedLeaves(NamedTuple):
    """Each tree's selected leaves, and the parts of those that are not selected whole."""

    left: dict[str, Leaf]
    right: dict[str, Leaf]
    parts: dict[str, Part]

    def has_values(self, path: str) -> bool:
        """Tell whether neither leaf at a path is abstract."""
        return not (is_abstract(self.left[path]) or is_abstract(self.right[path]))

    def value_faults(
        self, paths: Iterable[str], tolerance: Callable[[Leaf, Leaf], Tolerance]
    ) -> list[Fault]:
        """List the differences in value, among leaves of one shape."""
        pairs = {path: (self.left[path], self.right[path]) for path in paths}
        refuse_hidden({path: a for path, (a, b) in pairs.items() if a is not b})
        refuse_hidden({path: b for path, (a, b) in pairs.items() if a is not b})
        arrays = [(path, x) for path, pair in pairs.items() for x in pair if is_array(x)]
        reasons = [(path, why_unreadable(leaf)) for path, leaf in arrays]
        refuse("cannot compare values", [Fault("value", p, why) for p, why in reasons if why])
        faults = []
        for path, (a, b) in pairs.items():
            part = self.parts[path].known(path) if path in self.parts else None
            detail = value_difference(path, a, b, tolerance(a, b), part)
            if detail is not None:
                faults.append(Fault("value", path, detail))
        return faults


def align_selected(a: Tree, b: Tree, where: SelectorLike, *, strict: bool = False) -> AlignedLeaves:
    """Select in both trees. A path counts if either has it selected."""
    trees = [index_tree(a), index_tree(b)]
    closed = {p for tree in trees for p, x in tree.by_path().items() if _must_open(x, p)}
    if closed:
        trees = [_opened(tree, closed) for tree in (a, b)]
    selections = resolve_in_both(where, *trees, strict=strict)
    chosen: set[str] = set()
    whole: set[str] = set()
    parts: dict[str, Part] = {}
    for tree, selection in zip(trees, selections, strict=True):
        for i in selection.positions:
            path = tree.index.paths[i]
            chosen.add(path)
            if i not in selection.parts:
                whole.add(path)
            else:
                parts.setdefault(path, selection.parts[i])
    left, right = ({p: x for p, x in tree.by_path().items() if p in chosen} for tree in trees)
    return AlignedLeaves(
        left, right, {path: part for path, part in parts.items() if path not in whole}
    )


def _must_open(leaf: Leaf, path: str) -> bool:
    """Tell whether a leaf is a dataclass or mapping on which `==` would fail, or mislead."""
    role = role_of(leaf)
    if role in (Role.NUMBERS, Role.TEXT) or open_container(leaf, path) is None:
        return False
    numbers = (x for _, x in contents(leaf) if is_python_number(x) or is_array(x))
    return role is Role.HIDDEN or any(is_array(x) or x != x for x in numbers)


def _opened(tree: Tree, closed: Collection[str]) -> IndexedTree[Tree]:
    indexer = _Opener(closed)
    index = indexer.run(tree)
    return IndexedTree(tree, indexer.leaves, None, index)


class _Opener(Indexer):
    """Indexes a tree, and sees into some of its leaves as JSON does."""

    def __init__(self, closed: Collection[str]) -> None:
        super().__init__()
        self.closed = closed

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        level = super().open(node, path, depth)
        if level is None and any(is_under(path, leaf) for leaf in self.closed):
            return open_container(node, path)
        return level
