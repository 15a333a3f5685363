"""A sentence for the error of a load, if one mistake explains most of its faults."""

import collections
from collections.abc import Iterable

from varpath._convert.load.checks import LoadCheck
from varpath._convert.rules.pairs import BlockPair
from varpath._convert.rules.rule import ParsedRule
from varpath._core.tree.prefixes import PrefixChange, missed_prefix, moved_in_python
from varpath._core.types import flattened


def likely_cause(checked: LoadCheck) -> str:
    """Return the sentence, or `""`."""
    if not (checked.faults or checked.rule_faults or not checked.pairs):
        return ""
    return _prefix_of_paths(checked) or _numbers_of_layers(checked) or _prefix_of_names(checked)


def _prefix_of_paths(checked: LoadCheck) -> str:
    targets = flattened(map(checked.rules.likely_paths, checked.unused))
    change = missed_prefix(checked.expected, targets)
    if change is None or checked.pairs:
        return ""
    template = moved_in_python("template", PrefixChange(change.new, change.old))
    return (
        f"The paths miss the rules by one prefix. Pass {template} as the template, or start the "
        "rules' targets as its paths start."
    )


def _needed_pairs(checked: LoadCheck) -> Iterable[BlockPair]:
    return flattened(checked.pairing.pairs.get(path, []) for path in checked.expected)


def _prefix_of_names(checked: LoadCheck) -> str:
    wanted = {_as_path(pair.tensor.name): pair.tensor.name for pair in _needed_pairs(checked)}
    change = missed_prefix(wanted, map(_as_path, checked.source.specs))
    if change is None or len(wanted) < 2:
        return ""
    prefixes = list(checked.rules.optional_prefixes)
    are_paths = next(iter(wanted.values())).startswith("/")
    for start in filter(None, change):
        prefixes.append(start if are_paths else start[1:].replace("/", ".") + ".")
    argument = prefixes[0] if len(prefixes) == 1 else tuple(prefixes)
    return f"The names miss by one prefix. Pass optional_prefix={argument!r} to Conversion."


def _as_path(name: str) -> str:
    return name if name.startswith("/") else "/" + name.replace(".", "/")


def _numbers_of_layers(checked: LoadCheck) -> str:
    """Find a placeholder that is stacked from 0, where the checkpoint's numbers start later."""
    needed = {pair.rule for pair in _needed_pairs(checked)}
    numbers: dict[tuple[ParsedRule, str], set[int]] = collections.defaultdict(set)
    for name in checked.source.specs:
        for rule, values in checked.rules.values_in(name):
            for axis in rule.stacked:
                if rule in needed and not rule.listed(axis):
                    numbers[rule, axis].add(int(values[axis]))
    for (rule, axis), present in numbers.items():
        if 0 not in present:
            listed = "|".join(map(str, sorted(present)))
            return (
                f"{rule.text} stacks {{{axis}}} from 0, but the file starts at {min(present)}. "
                f"List the numbers in the rule's source, as in {{{axis}:{listed}}}."
            )
    return ""
