"""Naming the one mistake behind most of a load's faults, in place of the faults themselves."""

import collections
from collections.abc import Sequence

from varpath._convert.load_check import TITLE, LoadCheck
from varpath._convert.rule import ParsedRule
from varpath._core.errors import IdleRuleError, MismatchError, listing
from varpath._core.prefixes import PrefixChange, is_most, main_prefix_change, moved_in_python
from varpath._core.spelling import prefix


def main_cause(checked: LoadCheck) -> str | None:
    """Return a short message, if one prefix or the numbering of layers explains most faults."""
    cause = _prefix_of_paths(checked) or _numbers_of_layers(checked) or _prefix_of_names(checked)
    return listing(TITLE, [cause[0]], cause[1]) if cause else None


def refuse_by_cause(checked: LoadCheck) -> None:
    """Raise for the main cause of a failed load, if it has one."""
    if message := main_cause(checked):
        raise (IdleRuleError if checked.rule_faults else MismatchError)(message)


def _prefix_of_paths(checked: LoadCheck) -> tuple[str, str] | None:
    """Find a start that the template's paths have and the rules' targets lack, or the reverse."""
    claims, rules = checked.pairing.claims, checked.rules
    paths = [path for path in checked.expected if path in claims]
    unclaimed = [path for path in paths if not claims[path]]
    if not is_most(len(unclaimed), len(paths)):
        return None
    ours = _common_starts(unclaimed)
    theirs = _common_starts([name.lookup_key for rule in rules.rules for name in rule.targets])
    changes = [PrefixChange(old, new) for old in ours for new in theirs if old != new]
    for change in sorted(changes, key=lambda change: "".join(change).count("/")):
        found = [path for path in unclaimed if rules.for_leaf(change.apply(path))]
        if is_most(len(found), len(unclaimed)):
            template = moved_in_python("template", PrefixChange(change.new, change.old))
            return (
                f"{len(found):,} paths miss the rules by one prefix. For example, the template has "
                f"{found[0]}, and a rule has {change.apply(found[0])}.",
                f"Pass {template} as the template, or start the rules' targets as its paths start.",
            )
    return None


def _common_starts(paths: Sequence[str]) -> list[str]:
    """Return the sub-trees that hold most of some paths, from the root down."""
    counts = collections.Counter(
        prefix(path, depth) for path in paths for depth in range(1, path.count("/"))
    )
    return ["", *(start for start, count in counts.items() if 2 * count > len(paths))]


def _prefix_of_names(checked: LoadCheck) -> tuple[str, str] | None:
    """Find a start that the checkpoint's names have and the rules' lack, or the reverse."""
    pairs = checked.pairing.pairs
    wanted = {pair.tensor.name: None for path in checked.expected for pair in pairs.get(path, [])}
    missing = {_as_path(name): name for name in wanted if name not in checked.source.specs}
    spare = {_as_path(name): name for name in checked.source.specs if name not in wanted}
    change = main_prefix_change(list(missing), spare)
    if change is None:
        return None
    found = [path for path in missing if change.apply(path) in spare]
    ours, theirs = missing[found[0]], spare[change.apply(found[0])]
    starts = [name[: len(start)] for name, start in zip((ours, theirs), change, strict=True)]
    if not is_most(len(found), len(wanted)):  # Such as one layer's start, which is not optional.
        return None
    prefixes = (*checked.rules.optional_prefixes, *filter(None, starts))
    return (
        f"{len(found):,} names miss by one prefix. For example, a rule asks for {ours}, and the "
        f"checkpoint has {checked.source.spelled(theirs)}.",
        f"Pass optional_prefix={prefixes[0] if len(prefixes) == 1 else prefixes!r} to Conversion.",
    )


def _as_path(name: str) -> str:
    """Spell a name with slashes. Each start then keeps its length: `a.` becomes `/a`."""
    return name if name.startswith("/") else "/" + name.replace(".", "/")


def _numbers_of_layers(checked: LoadCheck) -> tuple[str, str] | None:
    """Find a placeholder that is stacked from 0, where the checkpoint's numbers start later."""
    numbers: dict[tuple[ParsedRule, str], set[int]] = {}
    needed = {
        pair.rule for path in checked.expected for pair in checked.pairing.pairs.get(path, [])
    }
    for name in checked.source.specs:
        for rule in needed.intersection(checked.rules.for_tensor(name)):
            match = next(filter(None, (regex.fullmatch(name) for regex in rule.source_regexes)))
            for axis in (axis for axis in rule.stacked if not rule.listed(axis)):
                numbers.setdefault((rule, axis), set()).add(int(match[axis]))
    for (rule, axis), found in numbers.items():
        if 0 not in found:
            listed = "|".join(map(str, sorted(found)))
            return (
                f"{rule.text} stacks {{{axis}}} from 0, but the file starts at {min(found)}.",
                f"List the numbers in the rule's source, as in {{{axis}:{listed}}}.",
            )
    return None
