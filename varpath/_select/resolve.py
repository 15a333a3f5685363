"""Evaluating selectors on a tree, and refusing those that match nothing."""

from collections.abc import Iterable, Sequence

from varpath._core.errors import MAX_LISTED, IdleRuleError, NoMatchError, first_few, listing
from varpath._core.index import IndexedTree
from varpath._core.leaves import refuse_hidden
from varpath._core.types import Tree
from varpath._select.hints import some_paths
from varpath._select.matchers import ExactPath, Matcher, Scope, all_paths
from varpath._select.patterns import matches, whole_segments
from varpath._select.selection import Selection
from varpath._select.selectors import (
    Selector,
    SelectorLike,
    as_selector,
    as_typed,
    evaluate,
    may_be_empty,
    pattern_of,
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
    _report_misses([scope])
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
        f"{shown} selects none of the {len(paths)} leaves. {some_paths(paths)} A function gets "
        "each path as such a string, and not as a tuple of keys.\n"
        "If it may select nothing, wrap it in optional()."
    )


def resolve_for_any_mask(where: SelectorLike, indexed: IndexedTree[Tree]) -> Selection:
    """Evaluate a selector, and keep the numbered layers that `along` does not choose.

    They are kept with no element selected, so every mask marks the same leaves.
    """
    scope = Scope(indexed, keeps_unchosen_layers=True)
    (selection,) = _select([as_selector(where)], scope)
    _report_misses([scope])
    return selection


def resolve_in_both(
    where: SelectorLike, a: IndexedTree[Tree], b: IndexedTree[Tree]
) -> tuple[Selection, Selection]:
    """Evaluate a selector on two trees. Each part of it need only match in one."""
    first = Scope(a)
    second = Scope(b, first.found)
    (in_a,), (in_b,) = (_select([as_selector(where)], scope) for scope in (first, second))
    _report_misses([first, second])
    return in_a, in_b


def whole_leaves(
    where: SelectorLike,
    indexed: IndexedTree[Tree],
    fix: str = HOW_TO_USE_PARTS,
) -> Sequence[int]:
    """Return the positions of the selected leaves, for a caller that cannot use part of one."""
    if where is None:
        return range(len(indexed.leaves))
    return resolve(where, indexed).whole(indexed.index.paths, fix).positions


def some_whole_leaves(where: SelectorLike, indexed: IndexedTree[Tree], fix: str) -> Sequence[int]:
    """Return `whole_leaves`, for a call that would do nothing if there were none."""
    positions = whole_leaves(where, indexed, fix)
    if not positions:
        refuse_empty(where, indexed)
    return positions


def first_match(
    wheres: Sequence[SelectorLike],
    selections: Sequence[Selection],
    indexed: IndexedTree[Tree],
    fix: str,
) -> list[int | None]:
    """Return, for each whole leaf, the number of the first rule that takes it.

    A rule whose leaves all go to earlier rules is an error, unless it is a catch-all.
    """
    paths = indexed.index.paths
    winners: list[int | None] = [None] * len(paths)
    idle = []
    for number, (where, selection) in enumerate(zip(wheres, selections, strict=True)):
        matched = selection.whole(paths, fix).positions
        won = [i for i in matched if winners[i] is None]
        for i in won:
            winners[i] = number
        if won or not matched or may_be_empty(where):
            continue
        if not _is_catch_all(where, len(matched), len(paths)):
            taken = first_few([paths[i] for i in matched])
            idle.append(f"{as_typed(as_selector(where))}: earlier rules take {taken}")
    if idle:
        advice = (
            "The first match wins, so put narrow rules first. If this is meant, use optional()."
        )
        raise IdleRuleError(listing("these rules win no leaf", idle, advice))
    return winners


def _is_catch_all(where: SelectorLike, matched: int, total: int) -> bool:
    pattern = pattern_of(where)
    if total == 1 and pattern is not None:
        # Any name in the only path matches every leaf, so ask whether another path would match.
        return matches(whole_segments(pattern), "/_")
    return matched == total


def _select(selectors: list[Selector], scope: Scope) -> list[Selection]:
    """Evaluate selectors, unless an answer would change if JAX could see into some leaf."""
    indexed = scope.indexed
    selections = [evaluate(selector, scope) for selector in selectors]
    hidden = indexed.hidden()
    if hidden:
        seeing = Scope(indexed, look_inside=tuple(hidden))
        for selector, selection in zip(selectors, selections, strict=True):
            changed = evaluate(selector, seeing).marks != selection.marks
            refuse_hidden(indexed.by_path(i for i in hidden if changed[i]))
    return selections


def _report_misses(scopes: list[Scope]) -> None:
    misses = [matcher for matcher, matched in scopes[0].found.items() if not matched]
    if misses:
        raise NoMatchError(_explain(misses, scopes))


def _explain(misses: list[Matcher], scopes: list[Scope]) -> str:
    indexes = [scope.indexed.index for scope in scopes]
    count = len(all_paths(indexes))
    lines = [
        f"{miss.noun} {as_typed(miss.value)} matches none of the {count} leaves." for miss in misses
    ]
    for i, miss in enumerate(misses[:MAX_LISTED]):
        lines[i] += f" {miss.hint(indexes)}"
    shown = as_typed(misses[0].value)
    if isinstance(misses[0], ExactPath):
        shown = f"exact({shown})"
    fix = f"If it may be absent, use optional({shown})."
    if len(lines) == 1:
        return f"{lines[0]}\n{fix}"
    return listing(f"{len(lines)} selectors match nothing", lines, fix)
