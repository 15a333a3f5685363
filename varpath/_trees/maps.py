"""Mapping a function over the selected leaves of a tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from varpath._core.arrays.leaves import FLOATING, describe, kind_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief
from varpath._core.tree.comparison import compare_paths, differences
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import IsLeaf, Leaf, T, Tree
from varpath._select.resolution import resolve
from varpath._select.selection import Selection
from varpath._select.selectors import SelectorLike


def tree_map(
    f: Callable[..., Tree],
    tree: T,
    /,
    *rest: Tree,
    where: SelectorLike = None,
    is_leaf: IsLeaf = None,
) -> T:
    """Apply `f(leaf, *others)` to the selected leaves; the others stay as they are.

    Args:
        f: Takes a leaf, then the leaf at the same path in each of `rest`.
        tree: Any pytree. The result has its structure.
        *rest: More trees, matched by path. They may lack the unselected leaves.
        where: The leaves to change; all by default. If it takes part of a leaf, `f` gets
            the whole leaf and must keep its shape and dtype; its result is used in that part.
        is_leaf: Marks containers to treat as leaves, in every tree.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If one of `rest` lacks a selected path, or has a path that `tree` lacks.

    Examples:
        >>> vp.tree_map(lambda x: x * 10, {"bias": 1, "kernel": 2}, where="kernel")
        {'bias': 1, 'kernel': 20}
    """
    return _map(f, tree, rest, where, is_leaf, with_path=False)


def tree_map_with_path(
    f: Callable[..., Tree],
    tree: T,
    /,
    *rest: Tree,
    where: SelectorLike = None,
    is_leaf: IsLeaf = None,
) -> T:
    """Apply `f(path, leaf, *others)` to the selected leaves; otherwise like `tree_map`.

    Examples:
        >>> vp.tree_map_with_path(lambda path, x: f"{path}={x}", {"a": [1]})
        {'a': ['/a/0=1']}
    """
    return _map(f, tree, rest, where, is_leaf, with_path=True)


def _map(
    f: Callable[..., Tree],
    tree: T,
    rest: Sequence[Tree],
    where: SelectorLike,
    is_leaf: IsLeaf,
    *,
    with_path: bool,
) -> T:
    if not callable(f):
        raise VarpathError(f"the function comes first, then the tree, but found {brief(f)} there.")
    indexed = index_tree(tree, is_leaf)
    selection = None if where is None else resolve(where, indexed)
    chosen: Sequence[int] = range(len(indexed.leaves)) if selection is None else selection.positions
    columns: list[Sequence[Leaf]] = [indexed.leaves]
    if with_path:
        columns.insert(0, indexed.index.paths)
    for number, other in enumerate(rest, 2):
        columns.append(_align(indexed, chosen, index_tree(other, is_leaf), number))

    if indexed.aliases:
        chosen = [i for i in chosen if not _repeats_a_call(columns, i, indexed.aliases.first(i))]
    arguments = [map(column.__getitem__, chosen) for column in columns]
    results = map(f, *arguments)
    leaves = list(indexed.leaves)
    try:
        for i in chosen:
            leaves[i] = next(results)
    except Exception as error:
        error.add_note(_note_on_leaf(indexed, i))
        raise
    if indexed.aliases:
        for i, result in indexed.aliases.spread({i: leaves[i] for i in chosen}).items():
            leaves[i] = result
    if selection is not None and selection.parts:
        _check_kept_form(indexed, selection, leaves)
        return selection.replace(indexed, {indexed.index.paths[i]: leaves[i] for i in chosen})
    return indexed.rebuild(leaves)


def _note_on_leaf(indexed: IndexedTree[Tree], position: int) -> str:
    leaf = indexed.leaves[position]
    note = f"The function was called on {at(indexed.index.paths[position])}, {describe(leaf)}."
    if kind_of(leaf) not in FLOATING:
        note += " To change only the weights, pass where=vp.weights, or vp.weights & your selector."
    return note


def _repeats_a_call(columns: list[Sequence[Leaf]], position: int, first: int) -> bool:
    """Tell whether a later path of a shared variable has the arguments of its first."""
    return position != first and all(column[position] is column[first] for column in columns)


def _check_kept_form(indexed: IndexedTree[Tree], selection: Selection, results: list[Leaf]) -> None:
    faults = []
    for i in sorted(selection.parts):
        leaf, result = indexed.leaves[i], results[i]
        if differences(leaf, result):
            detail = f"expected {describe(leaf)}, found {describe(result)}"
            faults.append(Fault(FaultKind.VALUE, indexed.index.paths[i], detail))
    title = "where part of a leaf is selected, the function must keep its shape and dtype"
    refuse(title, faults, {FaultKind.VALUE: "For a constant, use jnp.full_like(leaf, value)."})


def _align(
    indexed: IndexedTree[Tree], chosen: Sequence[int], other: IndexedTree[Tree], number: int
) -> list[Leaf]:
    """Return the other tree's leaves in the first one's order."""
    if other.index.paths == indexed.index.paths:
        return other.leaves
    found = other.by_path()
    faults = compare_paths(indexed.by_path(chosen), found, lambda p: p not in indexed.index.slices)
    swapped = "A selector is passed by keyword, as where=..." if list(found) == [""] else ""
    advice = swapped or "To map over part of the first tree, pass where=..."
    refuse(f"tree {number} does not match the first", faults, {FaultKind.MISSING: advice})
    return [found.get(path) for path in indexed.index.paths]
