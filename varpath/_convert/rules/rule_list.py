"""A conversion's rules together: which of them win a tensor's name, or a leaf's path."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from varpath._convert.rules.rule import Link, Name, ParsedRule, Values
from varpath._core.errors.exceptions import IdleRuleError, MismatchError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import MAX_LISTED, first_few, nearest
from varpath._core.types import flattened


class _Match(NamedTuple):
    rule: ParsedRule
    name: Name
    found: re.Match[str]

    @property
    def values(self) -> Values:
        return self.found.groupdict()


class Claim(NamedTuple):
    """A link of a rule that wins a leaf's path, and the values of its placeholders there."""

    rule: ParsedRule
    link: Link
    values: Values


class _Side:
    """The source names of a list of rules, or their target paths."""

    def __init__(self, names: Iterable[tuple[ParsedRule, Name, re.Pattern[str]]]) -> None:
        # With a rule for each tensor, trying every rule on every name would take quadratic time.
        self._names = list(names)
        self._by_key: dict[str, list[int]] = {}
        for number, (_, name, _) in enumerate(self._names):
            self._by_key.setdefault(name.lookup_key, []).append(number)

    def winners(self, text: str) -> list[_Match]:
        """Return the first match, and the later ones that are tied to it."""
        keys = {"", text}
        keys.update(text[: i + 1] for i, char in enumerate(text) if char in "./")
        matches = []
        for number in sorted(flattened(self._by_key.get(key, ()) for key in keys)):
            rule, name, regex = self._names[number]
            if match := regex.fullmatch(text):
                matches.append(_Match(rule, name, match))
        return [match for match in matches if _is_tied(matches[0], match)]


def _is_tied(first: _Match, later: _Match) -> bool:
    """Tell whether two rules spell a name alike: in the same text, literally, or in a list."""
    if first.name.text == later.name.text:
        return True
    if first.rule is later.rule or not (first.rule.targets and later.rule.targets):
        return False
    spelling = first.rule.spelling(first.name, first.values)
    return spelling == later.rule.spelling(later.name, later.values)


class Rules:
    """A list of rules. On each side the first that matches wins, with those tied to it."""

    def __init__(self, rules: Sequence[ParsedRule], optional_prefixes: Sequence[str]) -> None:
        self.rules, self.optional_prefixes = rules, optional_prefixes
        sources, targets = [], []
        for rule in rules:
            for name, regex in zip(rule.sources, rule.source_regexes, strict=True):
                sources.append((rule, name, regex))
            for path, regex in zip(rule.targets, rule.target_regexes, strict=True):
                targets.append((rule, path, regex))
        self._sources, self._targets = _Side(sources), _Side(targets)

    def for_tensor(self, name: str) -> list[ParsedRule]:
        """Return the rules that win a tensor's name."""
        return [match.rule for match in self._sources.winners(name)]

    def loads(self, name: str) -> bool:
        """Tell whether a rule gives a tensor a target, and does not drop it."""
        return any(rule.targets for rule in self.for_tensor(name))

    def values_in(self, name: str) -> list[tuple[ParsedRule, Values]]:
        """Return the rules that win a tensor's name, each with the values of its placeholders."""
        return [(match.rule, match.values) for match in self._sources.winners(name)]

    def numbers_in(self, name: str) -> set[int]:
        """Return where in a tensor's name a rule's placeholder stands for a number."""
        starts = set()
        for match in self._sources.winners(name):
            for key, placeholder in match.name.placeholders.items():
                if match.found[key].isdecimal() and not placeholder.has_star:
                    starts.add(match.found.start(key))
        return starts

    def likely_paths(self, name: str) -> list[str]:
        """Guess the paths that a tensor leads to, for a hint. Values are not respelled."""
        paths = []
        for rule, values in self.values_in(name):
            paths += [
                target.fill(dict.fromkeys(rule.split, "0") | values) for target in rule.targets
            ]
        return paths

    def for_leaf(self, path: str) -> list[Claim]:
        """Return the links that win a leaf's path."""
        claims = []
        first_target: dict[str, str] = {}  # By source name.
        for match in self._targets.winners(path):
            rule, target, values = match.rule, match.name, match.values
            for link in rule.links:
                if link.target is not target:
                    continue
                source = link.source.fill(
                    dict.fromkeys(rule.stacked, "{}") | rule.in_source(values)
                )
                # A narrow rule before a list, for the same tensor and leaf, is an exception to it.
                if first_target.setdefault(source, target.text) == target.text:
                    claims.append(Claim(rule, link, values))
        return claims


def unused_rules(
    rules: Iterable[ParsedRule], winners: set[ParsedRule], names: Sequence[str], *, on_load: bool
) -> list[Fault]:
    """Report the rules that win none of the names on one side."""
    faults: list[Fault] = []
    for rule in rules:
        if rule in winners or rule.optional or not (on_load or rule.targets):
            continue
        if on_load:
            text, regexes = rule.sources[0].text, rule.source_regexes
        else:
            text, regexes = rule.targets[0].text, rule.target_regexes
        taken = [name for name in names if _matches_any(regexes, name)]
        if taken:
            why = f"earlier rules take {first_few(taken)}"
        else:
            close = nearest(text, names, 3, floor=0) if len(faults) < MAX_LISTED else []
            why = f"the nearest are {first_few(close)}" if close else "there is no such name"
        faults.append(
            Fault(FaultKind.VALUE, rule.text, f"wins nothing, and is not optional; {why}")
        )
    return faults


def refuse_all(
    title: str, rule_faults: list[Fault], faults: list[Fault], advice_for: Advice, hint: str = ""
) -> None:
    """Raise one error for the unused rules and every other fault."""
    error = IdleRuleError if rule_faults else MismatchError
    refuse(title, rule_faults + faults, advice_for, error=error, hint=hint)


def _matches_any(regexes: Iterable[re.Pattern[str]], name: str) -> bool:
    return any(regex.fullmatch(name) for regex in regexes)
