"""Splitting a tree into parts with holes, and putting them together."""

from __future__ import annotations

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.comparison import compare_paths
from varpath._core.tree.index import IndexedTree, index_tree, index_with_holes
from varpath._core.types import Leaf, T
from varpath._select.first_match import first_match
from varpath._select.resolution import HOW_TO_USE_PARTS, resolve_each, whole_leaves
from varpath._select.selectors import SelectorLike


def select(tree: T, /, where: SelectorLike) -> T:
    """Keep the selected leaves, with `None` in place of the others.

    Args:
        tree: Any pytree.
        where: The leaves to keep.

    Raises:
        NoMatchError: If part of `where` matches nothing.

    Examples:
        >>> vp.select({"bias": 1, "kernel": 2}, "kernel")
        {'bias': None, 'kernel': 2}
    """
    indexed = index_tree(tree)
    kept: list[Leaf] = [None] * len(indexed.leaves)
    for i in whole_leaves(where, indexed):
        kept[i] = indexed.leaves[i]
    return indexed.rebuild(kept)


def partition(tree: T, /, *wheres: SelectorLike) -> tuple[T, ...]:
    """Split a tree into one part for each selector, and then the rest.

    Args:
        tree: Any pytree.
        *wheres: Selectors. A leaf goes to the first that takes it.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If earlier selectors take all the leaves of one, unless it is `optional`
            or matches everything.

    Examples:
        >>> vp.partition({"bias": 1, "kernel": 2}, "kernel")
        ({'bias': None, 'kernel': 2}, {'bias': 1, 'kernel': None})
    """
    indexed = index_tree(tree)
    winners = first_match(wheres, resolve_each(wheres, indexed), indexed, HOW_TO_USE_PARTS)
    return tuple(_keep_won_by(number, indexed, winners) for number in (*range(len(wheres)), None))


def _keep_won_by(number: int | None, indexed: IndexedTree[T], winners: list[int | None]) -> T:
    pairs = zip(indexed.leaves, winners, strict=True)
    return indexed.rebuild([leaf if winner == number else None for leaf, winner in pairs])


def combine(*parts: T) -> T:
    """Put the parts of a tree together again, by path: the inverse of `partition`.

    Args:
        *parts: Trees with `None` holes. The result has the structure of the first
            one that has a place for every value.

    Raises:
        MismatchError: If two parts have a value at one path, or none has a place for all.

    Examples:
        >>> vp.combine({"bias": None, "kernel": 2}, {"bias": 1, "kernel": None})
        {'bias': 1, 'kernel': 2}
    """
    if not parts:
        raise VarpathError("combine() needs at least one part.")
    trees = [index_with_holes(part) for part in parts]
    values: dict[str, Leaf] = {}
    faults = []
    for number, indexed in enumerate(trees, 1):
        for path, leaf in indexed.by_path().items():
            if leaf is not None and path in values:
                faults.append(
                    Fault(FaultKind.VALUE, path, f"part {number} has a second value for it")
                )
            elif leaf is not None:
                values[path] = leaf
    large_enough = (indexed for indexed in trees if values.keys() <= indexed.index.position.keys())
    target = next(large_enough, trees[0])
    faults += [
        fault for fault in compare_paths(target.by_path(), values) if fault.kind is FaultKind.EXTRA
    ]
    advice = "Make the parts with partition(), or with select() and selectors that do not overlap."
    refuse("the parts do not fit together", faults, {FaultKind.VALUE: advice})
    return target.replace(values)
