"""The error for the parts of a selector that match nothing."""

from varpath._core.errors.exceptions import NoMatchError
from varpath._core.errors.messages import MAX_LISTED, listing
from varpath._select.hints import respelled
from varpath._select.matchers import ExactPath, Matcher, Regex, Scope, all_paths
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
    advice = []
    for i, miss in enumerate(misses[:MAX_LISTED]):
        if meant := isinstance(miss, Regex) and respelled(miss.value, all_paths(indexes)):
            lines[i] += f" A pattern is a regex, so write {meant}."
            continue
        lines[i] += f" {miss.hint(indexes)}"
        shown = as_typed(miss.value)
        shown = f"exact({shown})" if isinstance(miss, ExactPath) else shown
        advice.append(f"If it may be absent, use optional({shown}).")
    if len(lines) == 1:
        return "\n".join(lines + advice)
    return listing(f"{len(lines)} selectors match nothing", lines, *advice[:1])
