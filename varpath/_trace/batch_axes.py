"""Which leading axes of a set's leaves hold independent copies of it, as layers or members do.

The units of a set may have another order at each index of an axis, if no value that has those
units ever leaves its index. That holds when every array and operation that has the units also has
that axis exactly once. `h.mean(0)` has it no longer, and a product that mixes members has it twice.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from varpath._core.types import flattened
from varpath._trace.algebra import Dim, Form
from varpath._trace.operation import Joiner
from varpath._trace.values import Dims

_Contents: TypeAlias = tuple[set[Dim], collections.Counter[Dim]]


def count_batch_dims(joiner: Joiner, leading: Mapping[Dim, Sequence[Dims]]) -> dict[Dim, int]:
    """Return each atom's `batch_dims`, given the axes before it in each of its leaves."""
    scrambled = set(flattened(dim.walk() for dim in joiner.scrambled))
    candidates = {atom: _shared(axes, scrambled) for atom, axes in leading.items()}
    watched = set(flattened(candidates.values()))
    if not watched:
        return dict.fromkeys(candidates, 0)

    @functools.cache
    def contents(dim: Dim) -> _Contents:
        """Return the candidate atoms in a dimension, and how often it has each watched axis."""
        counts = _occurrences(dim)
        atoms = set(filter(candidates.get, counts))
        return atoms, collections.Counter({axis: counts[axis] for axis in watched & counts.keys()})

    for space in joiner.spaces:
        by_axis = [contents(dim.root()) for dim in space if dim]
        for atom in set(flattened(atoms for atoms, _ in by_axis)):
            for number, axis in enumerate(candidates[atom]):
                if sum(counts[axis] for _, counts in by_axis) != 1:
                    candidates[atom] = candidates[atom][:number]
                    break
    return {atom: len(axes) for atom, axes in candidates.items()}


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
    """Return the first axes that all the leaves share, while those can be followed."""
    shared = []
    for same in zip(*leading, strict=False):
        roots = {dim and dim.root() for dim in same}
        root = roots.pop()
        # A reshape can regroup the factors of a product so that they only look like the axis.
        if roots or root is None or root in scrambled or root.form is Form.PRODUCT:
            break
        shared.append(root)
    return shared
