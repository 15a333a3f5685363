"""Everything that can be known to be wrong with a load before a value is read."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from varpath._convert.files.source import Source
from varpath._convert.rules.pairs import Block, BlockPair, Pairing, coverage, numeric_shapes
from varpath._convert.rules.rule import ParsedRule
from varpath._convert.rules.rule_list import Rules, unused_rules
from varpath._core.arrays.host import empty_like
from varpath._core.arrays.leaves import (
    NUMERIC,
    Spec,
    dtype_kind,
    dtype_of,
    is_python_number,
    kind_of,
)
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import MAX_LISTED, first_few, nearest
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.template import OPTION_ADVICE, Options, check, is_sharding, sharding_fault
from varpath._core.types import Leaves, Tree, flattened

TITLE = "the checkpoint does not match the template"
ADVICE: Advice = OPTION_ADVICE | {
    FaultKind.SHAPE: "To transpose or reshape, give the rule a layout."
}
_RESIZE = (
    "To copy the overlap of a longer or shorter leaf, such as a vocabulary, pass resize=where."
)


class LoadCheck(NamedTuple):
    """How a checkpoint's names and shapes compare with those that a template asks for."""

    rules: Rules
    indexed: IndexedTree[Tree]
    expected: Leaves  # The selected leaves.
    source: Source
    pairing: Pairing
    pairs: Mapping[str, list[BlockPair]]  # For each leaf that will be filled.
    dropped: list[str]  # The tensors that a rule drops.
    unused: list[str]  # The other tensors that go nowhere.
    rule_faults: list[Fault]
    faults: list[Fault]


def check_load(
    rules: Rules, indexed: IndexedTree[Tree], expected: Leaves, source: Source, options: Options
) -> LoadCheck:
    """Find out what a load would fill, and what is wrong with it, without reading a value."""
    shardings = [path for path, leaf in expected.items() if is_sharding(leaf)]
    refuse(TITLE, [sharding_fault(path) for path in shardings if rules.for_leaf(path)])
    pairing = Pairing(rules, numeric_shapes(indexed))
    checker = _Checker(pairing, indexed, expected, source.specs, options)
    rule_faults = checker.idle_rules()
    checker.check_leaves()
    checker.check_tensors()
    # A fused tensor would otherwise be reported once for each of its leaves.
    firsts: dict[tuple[FaultKind, str], Fault] = {}
    for fault in checker.faults:
        firsts.setdefault((fault.kind, fault.path), fault._replace(path=source.spelled(fault.path)))
    outcome = checker.pairs, checker.dropped, checker.unused, rule_faults, list(firsts.values())
    return LoadCheck(rules, indexed, expected, source, pairing, *outcome)


class _Checker:
    """Goes through the leaves and then the tensors, and collects their pairs and faults."""

    def __init__(
        self,
        pairing: Pairing,
        indexed: IndexedTree[Tree],
        expected: Leaves,
        specs: Mapping[str, Spec | None],
        options: Options,
    ) -> None:
        self.pairing, self.indexed, self.expected = pairing, indexed, expected
        self.specs, self.options = specs, options
        self.winners = {name: pairing.rules.for_tensor(name) for name in specs}
        self.by_tensor: dict[str, list[BlockPair]] = {}
        for pair in filter(self._is_offered, flattened(pairing.pairs.values())):
            self.by_tensor.setdefault(pair.tensor.name, []).append(pair)
        self.dropped = [n for n, rules in self.winners.items() if rules and not rules[0].targets]
        self.unused = sorted(specs.keys() - self.by_tensor.keys() - set(self.dropped))
        self.pairs: dict[str, list[BlockPair]] = {}
        self.faults: list[Fault] = []

    def idle_rules(self) -> list[Fault]:
        """Report the rules that win no tensor, though they lead to a selected leaf."""
        excused = set(flattened(self.winners.values())) | self._unselected_rules()
        return unused_rules(self.pairing.rules.rules, excused, list(self.specs), on_load=True)

    def _is_offered(self, pair: BlockPair) -> bool:
        return pair.rule in self.winners.get(pair.tensor.name, ())

    def _unselected_rules(self) -> set[ParsedRule]:
        """Return the rules that lead only to leaves which `where` leaves out."""
        selected: set[ParsedRule] = set()
        unselected: set[ParsedRule] = set()
        for path, claims in self.pairing.claims.items():
            rules = {claim.rule for claim in claims}
            if path in self.expected:
                selected |= rules
            else:
                unselected |= rules
        return unselected - selected

    def check_leaves(self) -> None:
        """Find the tensors of each selected leaf."""
        aliases = self.indexed.path_aliases
        offered = {
            path for path, pairs in self.pairing.pairs.items() if any(map(self._is_offered, pairs))
        }
        loaded_variables = {aliases.first(path) for path in offered if path in self.expected}
        for path, leaf in self.expected.items():
            if path in self.pairing.faults:
                self.faults.append(self.pairing.faults[path])
            elif path in offered:
                self._check_pairs(path)
            elif aliases.first(path) not in loaded_variables:
                self._report_absent(path, check({path: leaf}, {}, self.options))

    def _report_absent(self, path: str, faults: list[Fault]) -> None:
        """Report a leaf for which the checkpoint has nothing, by the names that it should have."""
        pairs = self.pairing.pairs.get(path)
        for fault in faults:
            if not fault.kind.is_missing:
                self.faults.append(fault)
            elif pairs:
                self.faults.append(self._missing(pairs, fault.kind)._replace(advice=fault.advice))
            else:
                self.faults.append(
                    fault._replace(detail=f"{fault.detail}, but no rule has it as a target")
                )

    def _missing(self, pairs: Sequence[BlockPair], kind: FaultKind) -> Fault:
        first = pairs[0]
        name = first.tensor.name
        detail = f"{first.tensor.shape} for {first.leaf.name}, by {first.rule.text}"
        if len(pairs) > 1:
            detail += f", as are {len(pairs) - 1} more like it"
        if name in self.specs:
            detail += f"; the earlier {self.winners[name][0].text} takes it"
        elif not kind.is_missing and len(self.faults) < MAX_LISTED:
            close = nearest(name, self.unused or self.specs, 3, floor=0)
            detail += f"; the nearest names are {first_few(close)}"
        return Fault(kind, name, detail if kind.is_missing else f"missing, expected {detail}")

    def _check_pairs(self, path: str) -> None:
        leaf, kept = self.expected[path], []
        by_rule: dict[ParsedRule, list[BlockPair]] = {}
        for pair in self.pairing.pairs[path]:
            by_rule.setdefault(pair.rule, []).append(pair)
        for rule, pairs in by_rule.items():
            absent = [pair for pair in pairs if not self._is_offered(pair)]
            if len(absent) < len(pairs):  # No option allows a leaf to be filled only in part.
                self.faults += [self._missing([pair], FaultKind.VALUE) for pair in absent]
                kept += [pair for pair in pairs if self._is_offered(pair)]
            elif not (rule.optional or self.options.allow_missing):  # One name of a tie.
                self.faults.append(self._missing(absent, FaultKind.MISSING))
        for pair in kept:
            self.faults += self._mismatches(pair)
        self.faults += check({path: leaf}, {path: leaf}, self.options)  # Whether JAX can hold it.
        self.pairs[path] = kept

    def _mismatches(self, pair: BlockPair) -> list[Fault]:
        """Compare a tensor with what its leaf needs, as `transfer` would compare two leaves."""
        leaf, name = self.expected[pair.leaf.name], pair.tensor.name
        spec = self.specs[name]
        place = f"for {pair.leaf.name}, by {pair.rule.text}"
        if spec is None or dtype_kind(spec.dtype) not in NUMERIC:
            return [
                Fault(FaultKind.VALUE, name, f"is not an array of numbers that JAX has, {place}")
            ]
        dtype = dtype_of(leaf)
        if is_python_number(leaf) and kind_of(leaf) == dtype_kind(spec.dtype):
            dtype = spec.dtype  # It has a kind, but no width.
        wanted, found = empty_like(Spec(pair.tensor.shape, dtype)), empty_like(spec)
        faults = check({name: wanted}, {name: found}, self.options)
        advice_for = (
            {FaultKind.SHAPE: _RESIZE} if faults and self._differs_in_length(pair.leaf) else {}
        )
        return [
            f._replace(detail=f"{f.detail}, {place}", advice=advice_for.get(f.kind)) for f in faults
        ]

    def _differs_in_length(self, leaf: Block) -> bool:
        """Tell whether the checkpoint is longer or shorter along one axis, as a vocabulary is."""
        shape = self.pairing.shape_in(self.specs, leaf.name) or leaf.shape
        return sum(map(operator.ne, shape, leaf.shape)) == 1

    def _shadowed(self) -> list[Fault]:
        """Report the rules that win a tensor, but lose its leaf to an earlier rule."""
        faults = []
        rules = flattened(self.winners[name] for name in self.unused)
        for rule in dict.fromkeys(rules):
            for path, claims in self.pairing.claims.items():
                is_target = any(regex.fullmatch(path) for regex in rule.target_regexes)
                is_unfilled = path in self.expected and path not in self.pairs
                if is_target and is_unfilled and rule not in [claim.rule for claim in claims]:
                    detail = (
                        f"is a target of {rule.text}, but the earlier {claims[0].rule.text} takes "
                        "it; put the narrower rule first"
                    )
                    faults.append(Fault(FaultKind.VALUE, path, detail))
        return faults

    def check_tensors(self) -> None:
        """Report the tensors that would be used only in part, twice, or not at all."""
        self.faults += self._shadowed()
        # The tensors of a leaf that is at fault, or not selected, are not extra.
        excused = set()
        for path, claims in self.pairing.claims.items():
            for claim in claims:
                if path in self.pairing.faults or (
                    claim.rule.stacked and path not in self.expected
                ):
                    excused.add(claim.rule)
        for name in self.unused:
            rules = self.winners[name]
            if not (self.options.allow_extra or excused.intersection(rules)):
                why = "no rule matches it"
                if rules:
                    why = f"the template has no place for it by {rules[0].text}"
                self.faults.append(Fault(FaultKind.EXTRA, name, f"{self.specs[name]}; {why}"))
        for name, pairs in self.by_tensor.items():
            rule = pairs[0].rule
            by_rule = [pair for pair in pairs if pair.rule is rule]
            least, most = coverage(by_rule)
            if most > 1:
                paths = first_few([pair.leaf.name for pair in by_rule])
                why = f"is the name of each of {paths}, by {rule.text}"
                self.faults.append(Fault(FaultKind.VALUE, name, why))
            elif least < 1 and not (self.options.allow_extra or rule in excused):
                why = f"the template has no place for part of it by {rule.text}"
                self.faults.append(Fault(FaultKind.EXTRA, name, f"{self.specs[name]}; {why}"))
