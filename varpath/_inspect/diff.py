"""Comparing the selected leaves of two trees by path."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Container, Iterable
from typing import NamedTuple

from varpath._core.arrays.host import why_unreadable
from varpath._core.arrays.leaves import describe, is_abstract, is_array, is_python_number
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief
from varpath._core.public_classes import PublicClass
from varpath._core.tree.comparison import compare
from varpath._core.tree.contents import Content, content_of, contents, refuse_hidden
from varpath._core.tree.index import IndexedTree, Indexer, index_tree
from varpath._core.tree.nodes import Level, open_container
from varpath._core.tree.paths import is_under, natural_order
from varpath._core.tree.tables import Table
from varpath._core.types import Leaf, Leaves, Tree
from varpath._inspect.elements import Tolerance, value_difference
from varpath._select.resolution import refuse_empty, resolve_in_both
from varpath._select.selection import Part
from varpath._select.selectors import SelectorLike


@dataclasses.dataclass(frozen=True, repr=False)
class Diff(metaclass=PublicClass):
    """The result of `diff`. It is falsy when the trees agree, and shows as a table.

    Attributes:
        missing: The paths only in `a`.
        extra: The paths only in `b`.
        shape: The paths whose shapes differ.
        dtype: The paths whose dtypes differ.
        value: The paths that agree in shape and dtype, but not in value.
    """

    missing: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    value: tuple[str, ...] = ()
    _rows: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.shape or self.dtype or self.value)

    def _table(self) -> Table:
        return Table(("path", "a", "b", "difference"), self._rows)

    def __str__(self) -> str:
        return self._table().text() if self else "no differences"

    def __repr__(self) -> str:
        return self._table().short_text() if self else str(self)

    def _repr_html_(self) -> str:
        return self._table().html() if self else str(self)


def diff(
    a: Tree, b: Tree, /, *, where: SelectorLike = None, rtol: float = 0.0, atol: float = 0.0
) -> Diff:
    """Compare two trees by path: which leaves they have, and their shapes, dtypes and values.

    Values agree when `abs(a - b) <= atol + rtol * abs(b)`. NaN equals NaN, 0.0 equals -0.0,
    and an abstract leaf has no value to compare.

    Args:
        a: Any pytree.
        b: Another, in containers of any type.
        where: The leaves, or parts of leaves, to compare: those that it selects in either tree.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Raises:
        NoMatchError: If `where`, or part of it, matches nothing in either tree.
        MismatchError: If a value cannot be read here, as under `jit`.

    Examples:
        >>> a = {"b": jnp.zeros(2), "w": jnp.ones(3)}
        >>> vp.diff(a, {"b": jnp.array([1.0, 0.0]), "w": jnp.ones(4)})
        path  a             b             difference
        /b    float32 (2,)  float32 (2,)  value, by up to 1: 1 of 2 differ, most at [0]: 0.0 vs 1.0
        /w    float32 (3,)  float32 (4,)  shape
    """
    pairs = align_selected(a, b, where)
    faults = compare(pairs.left, pairs.right)
    unlike = {fault.path for fault in faults}
    comparable = [path for path in pairs.left if path not in unlike and pairs.has_values(path)]
    faults += pairs.value_faults(comparable, lambda x, y: Tolerance(rtol, atol, equal_nan=True))

    rows = []
    for kind, path, detail, _ in sorted(faults, key=lambda fault: natural_order(fault.path)):
        how = kind.value
        if kind is FaultKind.VALUE and detail:
            how += f", {detail}"
        rows.append((at(path), _side(pairs.left, path), _side(pairs.right, path), how))
    paths: dict[str, list[str]] = {}  # A `Diff` has a field for each kind.
    for fault in faults:
        paths.setdefault(fault.kind.value, []).append(fault.path)
    return Diff(**{kind: tuple(paths[kind]) for kind in paths}, _rows=tuple(rows))


def _side(leaves: Leaves, path: str) -> str:
    return describe(leaves[path]) if path in leaves else "-"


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
        faults = []
        for path, pair in pairs.items():
            for reason in filter(None, map(why_unreadable, filter(is_array, pair))):
                faults.append(Fault(FaultKind.VALUE, path, reason))
        refuse("cannot compare values", faults)
        for path, (a, b) in pairs.items():
            part = self.parts[path].known(path) if path in self.parts else None
            detail = value_difference(path, a, b, tolerance(a, b), part)
            if detail is not None:
                faults.append(Fault(FaultKind.VALUE, path, detail))
        return faults


def align_selected(a: Tree, b: Tree, where: SelectorLike) -> AlignedLeaves:
    """Select in both trees. A path counts if either has it selected."""
    for tree in (a, b):
        _refuse_bare_text(tree)
    trees = [index_tree(a), index_tree(b)]
    closed: set[str] = set()
    for indexed in trees:
        closed.update(path for path, leaf in indexed.by_path().items() if _must_open(leaf, path))
    if closed:
        trees = [_opened(tree, closed) for tree in (a, b)]
    selections = resolve_in_both(where, *trees)
    if not any(selection.mask.any() for selection in selections):
        refuse_empty(where, trees[0])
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
    for path in whole:
        parts.pop(path, None)
    return AlignedLeaves(_leaves_at(trees[0], chosen), _leaves_at(trees[1], chosen), parts)


def _leaves_at(indexed: IndexedTree[Tree], paths: Container[str]) -> dict[str, Leaf]:
    return {path: leaf for path, leaf in indexed.by_path().items() if path in paths}


def _refuse_bare_text(tree: Tree) -> None:
    """Refuse what may be the name of a file, since equal names would pass for equal contents."""
    if isinstance(tree, str | bytes | os.PathLike):
        raise VarpathError(
            f"{brief(os.fspath(tree))} is text, not a tree, and no file is opened. Load files "
            "first, with read_json() or safetensors' load_file(). To compare two texts, put each "
            "in a list."
        )


def _must_open(leaf: Leaf, path: str) -> bool:
    """Tell whether a leaf is a dataclass or mapping on which `==` would fail, or mislead."""
    content = content_of(leaf)
    if content in (Content.NUMBERS, Content.TEXT) or open_container(leaf, path) is None:
        return False
    numbers = (x for _, x in contents(leaf) if is_python_number(x) or is_array(x))
    return content is Content.HIDDEN or any(is_array(x) or x != x for x in numbers)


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
