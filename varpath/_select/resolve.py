"""Evaluating selectors on a tree, and refusing those that match nothing."""

from collections.abc import Iterable, Sequence

from varpath._core.errors import NoMatchError
from varpath._core.index import IndexedTree
from varpath._core.leaves import refuse_hidden
from varpath._core.types import Tree
from varpath._select.hints import some_paths
from varpath._select.matchers import Scope
from varpath._select.misses import report_misses
from varpath._select.selection import Selection
from varpath._select.selectors import (
    Selector,
    SelectorLike,
    as_selector,
    as_typed,
    evaluate,
    may_be_empty,
)

HOW_TO_USE_PARTS = (
    "To cut units out use take(); to mark them, mask(); to change them, tree_map() or reset()."
)


def resolve(where: SelectorLike, indexed: IndexedTree[Tree]) -> Selection:
    """Evaluate one selector."""
    return resolve_each([where], indexed)[0]


def resolve_each(wheres: Iterable[SelectorLike], indexed: IndexedTree[Tree]) -> list[Selection]:
    """Evaluate several selectors, and report together all that match nothing."""
    scope = Scope(indexed)
    selections = _select(list(map(as_selector, wheres)), scope)
    report_misses([scope])
    return selections


def resolve_some(
    wheres: Sequence[SelectorLike],
    indexed: IndexedTree[Tree],
    error: type[NoMatchError] = NoMatchError,
) -> list[Selection]:
    """Evaluate selectors for a call that would do nothing, or miss something, if one were empty."""
    selections = resolve_each(wheres, indexed)
    for where, selection in zip(wheres, selections, strict=True):
        if not selection.marks.any():
            refuse_empty(where, indexed, error)
    return selections


def refuse_empty(
    where: SelectorLike, indexed: IndexedTree[Tree], error: type[NoMatchError] = NoMatchError
) -> None:
    """Raise for a selector that has selected nothing, unless the caller allowed for that."""
    if where is None or where is ... or may_be_empty(where):
        return
    if resolve_for_any_mask(where, indexed).marks.any():  # Only a mask of `along` was all false.
        return
    shown, paths = as_typed(as_selector(where)), indexed.index.paths
    raise error(
        f"{shown} selects none of the {len(paths)} leaves. {some_paths(paths)}\n"
        "If it may select nothing, wrap it in optional()."
    )


def resolve_for_any_mask(where: SelectorLike, indexed: IndexedTree[Tree]) -> Selection:
    """Evaluate a selector, and keep the numbered layers that `along` does not choose.

    They are kept with no element selected, so every mask marks the same leaves.
    """
    scope = Scope(indexed, keeps_unchosen_layers=True)
    (selection,) = _select([as_selector(where)], scope)
    report_misses([scope])
    return selection


def resolve_in_both(
    where: SelectorLike, a: IndexedTree[Tree], b: IndexedTree[Tree]
) -> tuple[Selection, Selection]:
    """Evaluate a selector on two trees. Each part of it need only match in one."""
    first = Scope(a)
    second = Scope(b, first.found)
    (in_a,), (in_b,) = (_select([as_selector(where)], scope) for scope in (first, second))
    report_misses([first, second])
    return in_a, in_b


def whole_leaves(
    where: SelectorLike,
    indexed: IndexedTree[Tree],
    advice: str = HOW_TO_USE_PARTS,
) -> Sequence[int]:
    """Return the positions of the selected leaves, for a caller that cannot use part of one."""
    if where is None:
        return range(len(indexed.leaves))
    return resolve(where, indexed).whole(indexed.index.paths, advice).positions


def some_whole_leaves(
    where: SelectorLike, indexed: IndexedTree[Tree], advice: str
) -> Sequence[int]:
    """Return `whole_leaves`, for a call that would do nothing if there were none."""
    positions = whole_leaves(where, indexed, advice)
    if not positions:
        refuse_empty(where, indexed)
    return positions


def _select(selectors: list[Selector], scope: Scope) -> list[Selection]:
    """Evaluate selectors, unless an answer would change if JAX could see into some leaf."""
    indexed = scope.indexed
    selections = [evaluate(selector, scope) for selector in selectors]
    hidden = indexed.hidden
    if hidden:
        seeing = Scope(indexed, look_inside=tuple(hidden))
        for selector, selection in zip(selectors, selections, strict=True):
            changed = evaluate(selector, seeing).marks != selection.marks
            refuse_hidden(indexed.by_path(i for i in hidden if changed[i]))
    return selections
