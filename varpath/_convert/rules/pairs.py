"""Which block of which tensor goes with which block of which leaf, from the leaves' shapes alone.

Loading and exporting use the same blocks, in opposite directions.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from varpath._convert.rules.layouts import (
    AxisGroups,
    AxisLayout,
    LayoutError,
    Positions,
    as_index,
    block_of,
    shape_of_groups,
    shifted,
)
from varpath._convert.rules.rule import (
    Cut,
    Link,
    ParsedRule,
    Values,
    combinations,
    without_prefixes,
)
from varpath._convert.rules.rule_list import Rules
from varpath._core.arrays.leaves import NUMERIC, Spec, kind_of, shape_of
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Shape, Tree, flattened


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
    spelling: str  # The tensor's name as the rule spells it, with any optional prefix.


class Pairing:
    """The pairs of blocks for every leaf that a rule wins, and why some leaves have none.

    Take the rule `("h.{layer}.w", "/w", "o i -> layer i o")` and a leaf `/w` of shape `(2, 3, 4)`.
    The layout gives the lengths `layer=2`, `i=3` and `o=4`, so there are two pairs. The first joins
    all of `h.0.w`, of shape `(4, 3)`, to `w[0:1]`, and the second `h.1.w` to `w[1:2]`.
    """

    def __init__(self, rules: Rules, shapes: Mapping[str, Shape]) -> None:
        self.rules = rules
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
                    self.faults[path] = Fault(FaultKind.SHAPE, path, detail)
                else:
                    self.pairs.setdefault(path, []).extend(pairs)

    def _layout(
        self, rule: ParsedRule, link: Link, values: Values, shape: Shape
    ) -> tuple[AxisLayout, dict[str, int]]:
        """Return a rule's layout for a leaf of some shape, and the length of each axis."""
        layout = rule.layout.for_rank(len(shape))
        counted = {axis: self._counts[_count_key(rule, values, axis)] for axis in rule.split}
        return layout, layout.lengths(_piece_of(shape, link.target_cut), counted | rule.sizes)

    def shape_in(self, specs: Mapping[str, Spec | None], path: str) -> Shape | None:
        """Return the other shape that a checkpoint gives a leaf, if its overlap can be copied."""
        if not self.pairs.get(path) or path in self.faults:
            return None
        shape = self.pairs[path][0].leaf.shape
        for rule, link, values in self.claims[path]:
            layout, lengths = self._layout(rule, link, values, shape)
            stored = self._lengths_in(specs, rule, link, values, layout, lengths)
            if not stored:
                continue
            # In a fused axis such as `(heads dim)`, only the first factor may change size.
            inner_axes = flattened(group[1:] for group in layout.target)
            if any(stored[axis] != lengths[axis] for axis in inner_axes):
                return None
            sizes = list(shape_of_groups(layout.target, stored))
            if link.target_cut:
                sizes[link.target_cut.axis] += link.target_cut.total - link.target_cut.length
            return None if tuple(sizes) == shape else tuple(sizes)
        return None

    def _lengths_in(
        self,
        specs: Mapping[str, Spec | None],
        rule: ParsedRule,
        link: Link,
        values: Values,
        layout: AxisLayout,
        lengths: Mapping[str, int],
    ) -> dict[str, int] | None:
        """Read the lengths of a rule's axes from a checkpoint, where they are certain."""

        def spec_at(indices: Mapping[str, int]) -> Spec | None:
            spelling = _spelling(rule, link, values, dict.fromkeys(rule.stacked, 0) | dict(indices))
            return specs.get(without_prefixes(spelling, self.rules.optional_prefixes))

        first = spec_at({})
        if first is None or len(first.shape) != len(layout.source):
            return None
        stored = dict(lengths)
        for axis in set(rule.stacked) - rule.sizes.keys():
            stored[axis] = next(i for i in itertools.count() if spec_at({axis: i}) is None)
        cuts = [cut for cut in (link.source_cut, link.target_cut) if cut]
        given = {*rule.sizes, *rule.split}
        for cut in cuts:  # `split` gives the length along its axis.
            given.update((layout.source if link.source_cut else layout.target)[cut.axis])
        for group, total in zip(layout.source, first.shape, strict=True):
            free = [axis for axis in group if axis not in given]
            others = math.prod(lengths[axis] for axis in group if axis in given)
            if len(free) == 1 and total % others == 0:
                stored[free[0]] = total // others
        return stored

    def _pairs(
        self, rule: ParsedRule, link: Link, values: Values, path: str, shape: Shape
    ) -> Iterator[BlockPair]:
        layout, lengths = self._layout(rule, link, values, shape)
        piece = shape_of_groups(layout.source, lengths)
        tensor_shape = _whole_of(piece, link.source_cut)

        leaf_indices = {axis: rule.number_of(axis, values[axis]) for axis in rule.split}
        for axis, index in leaf_indices.items():
            if index >= lengths[axis]:
                raise LayoutError(f"sizes gives {axis} only {lengths[axis]} values")
        in_tensor = _placed(block_of(layout.source, lengths, leaf_indices), link.source_cut)
        free = {a: n for a, n in lengths.items() if a not in (*rule.stacked, *rule.split)}
        for indices in combinations(rule.stacked, lengths):
            spelling = _spelling(rule, link, values, indices)
            name = without_prefixes(spelling, self.rules.optional_prefixes)
            in_leaf = _placed(block_of(layout.target, lengths, indices), link.target_cut)
            tensor = Block(name, tensor_shape, in_tensor, layout.source)
            yield BlockPair(
                rule, tensor, Block(path, shape, in_leaf, layout.target), free, spelling
            )


def _spelling(rule: ParsedRule, link: Link, values: Values, indices: Mapping[str, int]) -> str:
    return link.source.prefix + link.source.fill(rule.in_source(values) | rule.spell(indices))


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


def coverage(pairs: Sequence[BlockPair]) -> tuple[int, int]:
    """Return the least and the most times that some pairs of one rule cover a tensor's elements."""
    shape = pairs[0].tensor.shape
    if not math.prod(shape):
        return 1, 1
    if any(pair.tensor.shape != shape for pair in pairs):  # The caller reports this.
        return 1, 1
    blocks = [pair.tensor.positions for pair in pairs]
    # Only the axes along which some block is not whole need to be counted.
    axes = []
    for axis, length in enumerate(shape):
        if any(len(block[axis]) < length for block in blocks):
            axes.append(axis)
    counts = np.zeros([shape[axis] for axis in axes], np.int32)
    for block in blocks:
        counts[as_index([block[axis] for axis in axes])] += 1
    return int(counts.min()), int(counts.max())


def numeric_shapes(indexed: IndexedTree[Tree]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the leaves that a rule can be about."""
    leaves = indexed.by_path().items()
    return {path: shape_of(leaf) for path, leaf in leaves if kind_of(leaf) in NUMERIC}
