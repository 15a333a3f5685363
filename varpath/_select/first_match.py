"""Lists of rules, in which the first that matches a leaf wins it."""

from collections.abc import Sequence

from varpath._core.errors.exceptions import IdleRuleError
from varpath._core.errors.messages import first_few, listing
from varpath._core.tree.index import IndexedLeaves
from varpath._select.patterns import matches, whole_segments
from varpath._select.selection import Selection
from varpath._select.selectors import SelectorLike, as_selector, as_typed, may_be_empty, pattern_of


def first_match(
    wheres: Sequence[SelectorLike],
    selections: Sequence[Selection],
    indexed: IndexedLeaves,
    advice: str,
) -> list[int | None]:
    """Return, for each whole leaf, the number of the first rule that takes it.

    A rule whose leaves all go to earlier rules is an error, unless it is a catch-all.
    """
    paths = indexed.index.paths
    winners: list[int | None] = [None] * len(paths)
    idle = []
    for number, (where, selection) in enumerate(zip(wheres, selections, strict=True)):
        matched = selection.whole(paths, advice).positions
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
        raise IdleRuleError(listing("these rules get no leaf", idle, advice))
    return winners


def _is_catch_all(where: SelectorLike, matched: int, total: int) -> bool:
    pattern = pattern_of(where)
    if total == 1 and pattern is not None:
        # Any name in the only path matches every leaf, so ask whether another path would match.
        return matches(whole_segments(pattern), "/_")
    return matched == total
