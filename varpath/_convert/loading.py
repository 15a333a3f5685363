"""Reading a checked checkpoint into leaves, one tensor at a time."""

import collections
import math

import numpy as np

from varpath._convert.assembly import Assembly
from varpath._convert.dtypes import converted
from varpath._convert.load_check import LoadCheck
from varpath._convert.pairing import BlockPair
from varpath._convert.progress import with_progress
from varpath._convert.rule import ParsedRule
from varpath._convert.source import Source
from varpath._core.casting import LossyError
from varpath._core.faults import Fault, FaultKind, refuse
from varpath._core.filling import fit
from varpath._core.leaves import dtype_of, shape_of
from varpath._core.placement import allow_non_finite
from varpath._core.sharing import conflicts
from varpath._core.types import DType, Leaf


def load_values(checked: LoadCheck, source: Source, progress: bool) -> dict[str, Leaf]:
    """Return the new value of each leaf that is filled, or raise for the values at fault."""
    loader = _Loader(checked, source)
    with allow_non_finite():
        for name in with_progress(list(loader.by_tensor), "loading", progress):
            loader.take(name)
    aliases = checked.indexed.path_aliases
    faults = loader.faults + conflicts(aliases, loader.values)
    refuse("the checkpoint's values cannot be loaded", faults)
    return aliases.spread(loader.values)


class _Loader:
    def __init__(self, checked: LoadCheck, source: Source) -> None:
        self.checked = checked
        self.read = source.read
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
                ours, theirs = (self._tensor_at(path, each, index) for each in (first, rule))
                detail = (
                    f"disagrees with {ours} at {index} of {path}, "
                    f"to which {first.text} and {rule.text} tie them"
                )
                self.faults.append(Fault(FaultKind.VALUE, theirs, detail))
        self.values[path] = fit(path, assembly.finish(), self.checked.expected[path])

    def _tensor_at(self, path: str, rule: ParsedRule, index: list[int]) -> str:
        return next(
            pair.tensor.name
            for pair in self.checked.pairs[path]
            if pair.rule is rule
            and all(i in line for i, line in zip(index, pair.leaf.positions, strict=True))
        )


def _largest_tensor(pairs: list[BlockPair]) -> int:
    return max(math.prod(pair.tensor.shape) for pair in pairs)
