"""Evaluating selectors on a tree, and refusing those that match nothing."""

from collections.abc import Sequence

from varpath._core.errors.exceptions import NoMatchError
from varpath._core.tree.contents import refuse_hidden
from varpath._core.tree.index import IndexedLeaves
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


def resolve(
    where: SelectorLike,
    indexed: IndexedLeaves,
    *,
    required: bool = False,
    any_mask: bool = False,
) -> Selection:
    """Evaluate one selector, with the options of `resolve_each`."""
    return resolve_each([where], indexed, required=required, any_mask=any_mask)[0]


def resolve_each(
    wheres: Sequence[SelectorLike],
    indexed: IndexedLeaves,
    *,
    required: bool = False,
    any_mask: bool = False,
) -> list[Selection]:
    """Evaluate several selectors, and report together all their parts that match nothing.

    Args:
        wheres: The selectors.
        indexed: The tree.
        required: Whether an empty selection is an error too, as for a call that would do nothing.
        any_mask: Whether to keep the numbered layers that `along` does not choose, with no element
            selected, so that every mask gives the same leaves.
    """
    scope = Scope(indexed, keeps_unchosen_layers=any_mask)
    selections = _select(list(map(as_selector, wheres)), scope)
    report_misses([scope])
    for where, selection in zip(wheres, selections, strict=True):
        if required and not selection.mask.any():
            refuse_empty(where, indexed)
    return selections


def refuse_empty(
    where: SelectorLike, indexed: IndexedLeaves, error: type[NoMatchError] = NoMatchError
) -> None:
    """Raise for a selector that has selected nothing, unless the caller allowed for that."""
    if where is None or where is ... or may_be_empty(where):
        return
    if resolve(where, indexed, any_mask=True).mask.any():  # Only `along`'s mask was all false.
        return
    shown, paths = as_typed(as_selector(where)), indexed.index.paths
    raise error(
        f"{shown} selects none of the {len(paths)} leaves. {some_paths(paths)}\n"
        "If it may select nothing, wrap it in optional()."
    )


def resolve_in_both(
    where: SelectorLike, a: IndexedLeaves, b: IndexedLeaves
) -> tuple[Selection, Selection]:
    """Evaluate a selector on two trees. Each part of it need only match in one."""
    first = Scope(a)
    second = Scope(b, first.found)
    (in_a,), (in_b,) = (_select([as_selector(where)], scope) for scope in (first, second))
    report_misses([first, second])
    return in_a, in_b


def whole_leaves(
    where: SelectorLike,
    indexed: IndexedLeaves,
    advice: str = HOW_TO_USE_PARTS,
    *,
    required: bool = False,
) -> Sequence[int]:
    """Return the positions that `resolve` selects, for a caller that cannot use part of a leaf."""
    if where is None:
        return range(len(indexed.leaves))
    return resolve(where, indexed, required=required).whole(indexed.index.paths, advice).positions


def _select(selectors: list[Selector], scope: Scope) -> list[Selection]:
    """Evaluate selectors, unless an answer would change if JAX could see into some leaf."""
    indexed = scope.indexed
    selections = [evaluate(selector, scope) for selector in selectors]
    hidden = indexed.hidden
    if hidden:
        seeing = Scope(indexed, look_inside=tuple(hidden))
        for selector, selection in zip(selectors, selections, strict=True):
            changed = evaluate(selector, seeing).mask != selection.mask
            refuse_hidden(indexed.by_path(i for i in hidden if changed[i]))
    return selections
