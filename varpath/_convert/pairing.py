"""Which block of which tensor goes with which block of which leaf, from the leaves' shapes alone.

Loading and exporting use the same blocks, in opposite directions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from varpath._convert.layouts import AxisGroups, LayoutError, Positions, block_of, shifted
from varpath._convert.rule import Cut, Link, ParsedRule, Values, combinations
from varpath._core.compare import Fault
from varpath._core.types import Shape


class Block(NamedTuple):
    """Some elements of a tensor or a leaf."""

    name: str  # The tensor's name, or the leaf's path.
    shape: Shape  # Of all of it.
    positions: Sequence[Positions]
    axes: AxisGroups


class BlockPair(NamedTuple):
    """Two blocks with the same elements."""

    rule: ParsedRule
    tensor: Block
    leaf: Block
    lengths: Mapping[str, int]  # Of the axes that are not placeholders.


class Rules:
    """A list of rules. On each side the first that matches wins, with those tied to it."""

    def __init__(self, rules: Sequence[ParsedRule]) -> None:
        self.rules = rules

    def for_tensor(self, name: str) -> list[ParsedRule]:
        """Return the rules that win a tensor's name."""
        matches = [
            (rule, source.text)
            for rule in self.rules
            for source, regex in zip(rule.sources, rule.source_regexes, strict=True)
            if regex.fullmatch(name)
        ]
        return [rule for rule, text in matches if text == matches[0][1]]

    def for_leaf(self, path: str) -> list[tuple[ParsedRule, Link, Values]]:
        """Return the links that win a leaf's path, each with its placeholders' values."""
        matches = [
            (rule, link, match.groupdict())
            for rule in self.rules
            for target, regex in zip(rule.targets, rule.target_regexes, strict=True)
            if (match := regex.fullmatch(path))
            for link in rule.links
            if link.target is target
        ]
        return [match for match in matches if match[1].target.text == matches[0][1].target.text]


class Pairing:
    """The pairs of blocks for every leaf that a rule wins, and why some leaves have none."""

    def __init__(self, rules: Rules, shapes: Mapping[str, Shape]) -> None:
        self.pairs: dict[str, list[BlockPair]] = {}
        self.faults: dict[str, Fault] = {}
        self.claims = {path: rules.for_leaf(path) for path in shapes}
        # A numbered placeholder of the target has as many values as the tree has leaves for.
        self._counts: dict[object, int] = {}
        for claims in self.claims.values():
            for rule, _, values in claims:
                for axis in rule.split:
                    key = _count_key(rule, values, axis)
                    count = rule.number_of(axis, values[axis]) + 1
                    self._counts[key] = max(count, self._counts.get(key, 0))
        for path, claims in self.claims.items():
            for rule, link, values in claims:
                try:
                    pairs = list(self._pairs(rule, link, values, path, shapes[path]))
                except LayoutError as error:
                    detail = f"shape {shapes[path]} does not fit {rule.text}: {error}"
                    self.faults[path] = Fault("shape", path, detail)
                else:
                    self.pairs.setdefault(path, []).extend(pairs)

    def _pairs(
        self, rule: ParsedRule, link: Link, values: Values, path: str, shape: Shape
    ) -> Iterator[BlockPair]:
        layout = rule.layout.for_rank(len(shape))
        counted = {axis: self._counts[_count_key(rule, values, axis)] for axis in rule.split}
        lengths = layout.lengths(_piece_of(shape, link.target_cut), counted | rule.sizes)
        piece = tuple(math.prod(lengths[axis] for axis in group) for group in layout.source)
        tensor_shape = _whole_of(piece, link.source_cut)

        leaf_indices = {axis: rule.number_of(axis, values[axis]) for axis in rule.split}
        for axis, index in leaf_indices.items():
            if index >= lengths[axis]:
                raise LayoutError(f"sizes gives {axis} only {lengths[axis]} values")
        in_tensor = _placed(block_of(layout.source, lengths, leaf_indices), link.source_cut)
        free = {a: n for a, n in lengths.items() if a not in (*rule.stacked, *rule.split)}
        for indices in combinations(rule.stacked, lengths):
            name = link.source.fill(rule.in_source(values) | rule.spell(indices))
            in_leaf = _placed(block_of(layout.target, lengths, indices), link.target_cut)
            tensor = Block(name, tensor_shape, in_tensor, layout.source)
            yield BlockPair(rule, tensor, Block(path, shape, in_leaf, layout.target), free)


def _count_key(rule: ParsedRule, values: Values, axis: str) -> object:
    return rule, axis, *(values[name] for name in rule.carried)


def _resized(shape: Shape, cut: Cut, old: int, new: int, what: str) -> Shape:
    if not -len(shape) <= cut.axis < len(shape):
        raise LayoutError(f"{what} has no axis {cut.axis} to split")
    if shape[cut.axis] != old:
        raise LayoutError(
            f"split makes axis {cut.axis} of {what} {old} long, not {shape[cut.axis]}"
        )
    axis = cut.axis % len(shape)
    return (*shape[:axis], new, *shape[axis + 1 :])


def _piece_of(shape: Shape, cut: Cut | None) -> Shape:
    return _resized(shape, cut, cut.total, cut.length, "the leaf") if cut else shape


def _whole_of(shape: Shape, cut: Cut | None) -> Shape:
    return _resized(shape, cut, cut.length, cut.total, "its piece of the tensor") if cut else shape


def _placed(block: list[Positions], cut: Cut | None) -> list[Positions]:
    if cut:
        block[cut.axis] = shifted(block[cut.axis], cut.start)
    return block


def uncovered(pairs: Sequence[BlockPair]) -> bool:
    """Tell whether some pairs of one rule leave part of their tensor without a leaf."""
    covered = sum(math.prod(map(len, pair.tensor.positions)) for pair in pairs)
    return covered < math.prod(pairs[0].tensor.shape)
