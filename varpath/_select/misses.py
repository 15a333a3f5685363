"""The error for the parts of a selector that match nothing."""

from varpath._core.errors import MAX_LISTED, NoMatchError, listing
from varpath._select.matchers import ExactPath, Matcher, Scope, all_paths
from varpath._select.selectors import as_typed


def report_misses(scopes: list[Scope]) -> None:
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
    advice = f"If it may be absent, use optional({shown})."
    if len(lines) == 1:
        return f"{lines[0]}\n{advice}"
    return listing(f"{len(lines)} selectors match nothing", lines, advice)
