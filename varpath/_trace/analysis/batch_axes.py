"""Which leading axes of a set's leaves hold independent copies of it, as layers or members do.

The units of a set may have another order at each index of an axis, if no value that has those
units ever leaves its index. That holds when every array and operation that has the units also has
that axis exactly once. `h.mean(0)` has it no longer, and a product that mixes members has it twice.

The weights that are gathered for each token have lost their axis of experts. But each token, and
each of its choices, stays with one expert. So the axes of the chosen positions stand in for it.
"""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from varpath._core.types import flattened
from varpath._trace.dimensions.algebra import Dim, Form
from varpath._trace.dimensions.operation import Joiner, Pick
from varpath._trace.dimensions.values import Dims

_Contents: TypeAlias = tuple[set[Dim], collections.Counter[Dim]]


def count_batch_dims(joiner: Joiner, leading: Mapping[Dim, Sequence[Dims]]) -> dict[Dim, int]:
    """Return each atom's `batch_dims`, given the axes before it in each of its leaves."""
    scrambled = set(flattened(dim.walk() for dim in joiner.scrambled))
    candidates = {atom: _shared(axes, scrambled) for atom, axes in leading.items()}
    watched = set(flattened(candidates.values()))
    if not watched:
        return dict.fromkeys(candidates, 0)
    stand_ins = _stand_ins(joiner.picks, scrambled)
    watched.update(flattened(stand_ins.values()))

    @functools.cache
    def contents(dim: Dim) -> _Contents:
        """Return the candidate atoms in a dimension, and how often it has each watched axis."""
        counts = _occurrences(dim)
        atoms = set(filter(candidates.get, counts))
        return atoms, collections.Counter({axis: counts[axis] for axis in watched & counts.keys()})

    def check(space: Dims, only: Dim | None = None) -> None:
        """Drop the candidates that a space lacks, for all its atoms or for those of one axis."""
        atoms: set[Dim] = set()
        counts: collections.Counter[Dim] = collections.Counter()
        for dim in filter(None, space):
            axis_atoms, axis_counts = contents(dim.root())
            atoms |= axis_atoms
            counts.update(axis_counts)
        if only:
            atoms = contents(only.root())[0]
        for atom in atoms:
            for number, axis in enumerate(candidates[atom]):
                count, index_axes = counts[axis], stand_ins.get((atom, axis))
                if index_axes and all(counts[each] == 1 for each in index_axes):
                    count += 1
                if count != 1:
                    candidates[atom] = candidates[atom][:number]
                    break

    for space in joiner.spaces:
        check(space)
    for pick in joiner.picks:
        check(pick.space, only=pick.chosen.dim)
    return {atom: len(axes) for atom, axes in candidates.items()}


def _stand_ins(picks: Iterable[Pick], scrambled: set[Dim]) -> dict[tuple[Dim, Dim], frozenset[Dim]]:
    """Return the axes that stand for an axis of experts, by an atom of their weights and that axis.

    All the weights with that atom must be picked by the same positions, in the same layout.
    """
    ways: dict[tuple[Dim, Dim], set[tuple[object, frozenset[Dim]]]] = collections.defaultdict(set)
    for pick in picks:
        factors = flattened(dim.flattened(Form.PRODUCT) for dim in pick.index_axes if dim)
        way = pick.chosen.source, frozenset(factors)
        for atom in flattened(dim.walk() for dim in pick.window if dim):
            ways[atom, pick.chosen.dim.root()].add(way)
    stand_ins = {}
    for key, ((_, axes), *others) in ways.items():
        if not others and scrambled.isdisjoint(axes):
            stand_ins[key] = axes
    return stand_ins


def _occurrences(dim: Dim) -> collections.Counter[Dim]:
    """Count how often each part occurs in a dimension. Only a factor can count as once."""
    counts: collections.Counter[Dim] = collections.Counter()
    pending = [dim]
    while pending:
        part = pending.pop().root()
        counts[part] += 1
        if part.form is Form.PRODUCT:
            pending += part.parts
            continue
        # An axis that is only one term of a sum does not index the whole array.
        for inner in flattened(term.walk() for term in part.parts):
            counts[inner] += 2
    return counts


def _shared(leading: Sequence[Dims], scrambled: set[Dim]) -> list[Dim]:
    """Return the first axes that all the leaves share, until a reshape has mixed one up."""
    shared = []
    for same in zip(*leading, strict=False):
        roots = {dim and dim.root() for dim in same}
        root = roots.pop()
        # A reshape can regroup the factors of a product so that they only look like the axis.
        if roots or root is None or root in scrambled or root.form is Form.PRODUCT:
            break
        shared.append(root)
    return shared
