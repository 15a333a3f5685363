"""`Conversion.load`: checking a checkpoint, and then reading it one tensor at a time."""

import collections
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from varpath._convert.files.source import Source
from varpath._convert.load.causes import likely_cause
from varpath._convert.load.checks import ADVICE, TITLE, LoadCheck, check_load
from varpath._convert.load.init import Init, initialised, with_unfilled
from varpath._convert.load.overlap import as_in_checkpoint, is_longer, resize_all
from varpath._convert.progress import with_progress
from varpath._convert.rules.assembly import Assembly
from varpath._convert.rules.dtypes import converted
from varpath._convert.rules.pairs import BlockPair
from varpath._convert.rules.rule import ParsedRule
from varpath._convert.rules.rule_list import Rules, refuse_all
from varpath._core.arrays.casts import LossyError
from varpath._core.arrays.leaves import dtype_of, shape_of
from varpath._core.arrays.placement import allow_non_finite, place_like
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.aliases import conflicts
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.template import Options, fit
from varpath._core.types import DType, Leaf, Tree
from varpath._roles.copies import refuse_stale_copies


class Request(NamedTuple):
    """What the caller of a load asks for."""

    template: IndexedTree[Tree]
    chosen: Sequence[int]  # The positions of the leaves to fill.
    resized: Sequence[int]  # Those of them that may have another size in the checkpoint.
    options: Options
    init: Init


def load_checkpoint(rules: Rules, source: Source, request: Request, progress: bool) -> Tree:
    """Return the filled template."""
    indexed, resized = request.template, request.resized
    sized = as_in_checkpoint(indexed, resized, rules, source.specs)
    checked = check_load(rules, sized, sized.by_path(request.chosen), source, request.options)
    _refuse_faults(checked, request)
    filled = indexed.path_aliases.spread(checked.pairs)
    refuse_stale_copies(indexed, filled)

    grown = [i for i in resized if is_longer(indexed.leaves[i], sized.leaves[i])]
    indexed = initialised(indexed, filled, grown, request.init)
    values = _read_values(checked, progress)
    overlap = resize_all(values, indexed, resized)
    for path, leaf in indexed.by_path(resized).items():
        if path in values:
            values[path] = place_like(values[path], leaf)
    return overlap.replace(indexed, values)


def _refuse_faults(checked: LoadCheck, request: Request) -> None:
    faults = with_unfilled(checked.faults, request.template, checked.expected, request.init)
    hint = likely_cause(checked)
    refuse_all(TITLE, checked.rule_faults, faults, ADVICE, hint)
    if not checked.pairs:
        raise MismatchError(
            f"nothing would be loaded: no rule leads from {first_few(list(checked.source.specs))} "
            f"to {first_few(list(checked.expected)) or 'a selected leaf'}. {hint or 'See plan().'}"
        )


def _read_values(checked: LoadCheck, progress: bool) -> dict[str, Leaf]:
    """Return the new value of each leaf that is filled, or raise for the values at fault."""
    loader = _Loader(checked)
    with allow_non_finite():
        for name in with_progress(list(loader.by_tensor), "loading", progress):
            loader.take(name)
    aliases = checked.indexed.path_aliases
    faults = loader.faults + conflicts(aliases, loader.values)
    refuse("the checkpoint's values cannot be loaded", faults)
    return aliases.spread(loader.values)


class _Loader:
    def __init__(self, checked: LoadCheck) -> None:
        self.checked = checked
        self.read = checked.source.read
        self.by_tensor: dict[str, list[BlockPair]] = {}
        # The largest tensors are read first, while the result still takes little memory.
        for pairs in sorted(checked.pairs.values(), key=_largest_tensor, reverse=True):
            for pair in pairs:
                self.by_tensor.setdefault(pair.tensor.name, []).append(pair)
        self.waiting = collections.Counter({path: len(p) for path, p in checked.pairs.items()})
        # Each rule of a tie fills a copy of its own, and they are compared when all are full.
        self.assemblies: dict[str, dict[ParsedRule, Assembly]] = {}
        self.values: dict[str, Leaf] = {}
        self.faults: list[Fault] = []

    def take(self, name: str) -> None:
        """Read one tensor, put it wherever it goes, and finish the leaves that are then full."""
        pairs = self.by_tensor[name]
        try:
            self._copy(name, [pair for pair in pairs if self._assembly(pair).needs(pair.leaf)])
        except LossyError as error:
            self.faults.append(Fault(FaultKind.VALUE, name, f"{error}, by {pairs[0].rule.text}"))
            return
        for pair in pairs:
            self.waiting[pair.leaf.name] -= 1
            if not self.waiting[pair.leaf.name]:
                self._finish(pair.leaf.name)

    def _assembly(self, pair: BlockPair) -> Assembly:
        leaf = self.checked.expected[pair.leaf.name]
        copies = self.assemblies.setdefault(pair.leaf.name, {})
        if pair.rule not in copies:
            copies[pair.rule] = Assembly(shape_of(leaf), dtype_of(leaf), leaf)
        return copies[pair.rule]

    def _copy(self, name: str, pairs: list[BlockPair]) -> None:
        if not pairs:
            return
        tensor = self.read(name)
        prepared: dict[tuple[ParsedRule, DType], np.ndarray] = {}
        for pair in pairs:
            assembly = self._assembly(pair)
            key = (pair.rule, assembly.dtype)
            if key not in prepared:
                on_load = pair.rule.functions[0] if pair.rule.functions else None
                prepared[key] = converted(tensor, assembly.dtype, on_load)
            assembly.write(prepared[key], pair.tensor, pair.leaf, pair.lengths)

    def _finish(self, path: str) -> None:
        (first, assembly), *others = self.assemblies.pop(path).items()
        for rule, other in others:
            index = assembly.difference(other)
            if index is not None:
                name, other_name = (self._tensor_at(path, each, index) for each in (first, rule))
                detail = (
                    f"disagrees with {name} at {index} of {path}, "
                    f"to which {first.text} and {rule.text} tie them"
                )
                self.faults.append(Fault(FaultKind.VALUE, other_name, detail))
        self.values[path] = fit(path, assembly.finish(), self.checked.expected[path])

    def _tensor_at(self, path: str, rule: ParsedRule, index: list[int]) -> str:
        for pair in self.checked.pairs[path]:
            is_inside = all(map(operator.contains, pair.leaf.positions, index))
            if pair.rule is rule and is_inside:
                return pair.tensor.name
        raise AssertionError("Each element of a finished leaf comes from some tensor.")


def _largest_tensor(pairs: list[BlockPair]) -> int:
    return max(math.prod(pair.tensor.shape) for pair in pairs)
