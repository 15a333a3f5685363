"""einops patterns whose axes may be placeholders: their lengths, and each name's block."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import einops
import numpy as np

from varpath._core.errors.exceptions import VarpathError
from varpath._core.types import ArrayIndex, Shape, flattened

AxisGroups = tuple[tuple[str, ...], ...]  # For each dimension of an array, the axes that it joins.
Positions = Sequence[int] | np.ndarray  # Along one dimension, ascending.

_REST = "..."


class LayoutError(Exception):
    """A shape does not fit a layout. The caller adds the path and the rule."""


class AxisLayout(NamedTuple):
    """The axes of a checkpoint's tensor, and those of a leaf."""

    source: AxisGroups
    target: AxisGroups

    def for_rank(self, ndim: int) -> "AxisLayout":
        """Replace `...` by as many axes as a leaf of this rank needs."""
        has_rest = (_REST,) in self.target
        named = len(self.target) - self.target.count((_REST,))
        extra = ndim - named
        if extra < 0 or (extra and not has_rest):
            raise LayoutError(f"the layout gives it {named} axes")
        rest = [(f"rest{i}axis",) for i in range(extra)]

        def spelled_out(groups: AxisGroups) -> AxisGroups:
            if (_REST,) not in groups:
                return groups
            place = groups.index((_REST,))
            return (*groups[:place], *rest, *groups[place + 1 :])

        return AxisLayout(spelled_out(self.source), spelled_out(self.target))

    def lengths(self, shape: Shape, known: Mapping[str, int]) -> dict[str, int]:
        """Work out every axis's length from a leaf's shape."""
        lengths = dict(known)
        for group, total in zip(self.target, shape, strict=True):
            unknown = [axis for axis in group if axis not in lengths]
            product = math.prod(lengths.get(axis, 1) for axis in group)
            if unknown:
                lengths[unknown[0]] = total // product
            if math.prod(lengths[axis] for axis in group) != total:
                given = ", ".join(f"{axis}={known[axis]}" for axis in group if axis in known)
                raise LayoutError(
                    f"a length of {total} is not ({' '.join(group)}) with {given or 1}"
                )
        return lengths


def shape_of_groups(groups: AxisGroups, lengths: Mapping[str, int]) -> Shape:
    """Return the shape of an array whose dimensions join these axes."""
    return tuple(math.prod(map(lengths.__getitem__, group)) for group in groups)


def parse_layout(
    text: str | None, stacked: Sequence[str], split: Sequence[str], known: set[str]
) -> AxisLayout:
    """Parse and check a layout.

    `stacked` are the placeholders that only the source has, so they are axes of the leaf alone.
    `split` are those that only the target has. `known` are the axes whose length is given.
    """
    if text is None:
        text = f"{' '.join(split)} ... -> {' '.join(stacked)} ..."
    if not isinstance(text, str) or text.count("->") != 1:
        raise VarpathError("a layout is an einops pattern with one arrow, as in 'o i -> i o'")
    layout = AxisLayout(*map(_parse_side, text.split("->")))
    left, right = set(flattened(layout.source)), set(flattened(layout.target))
    _check_one_sided(right - left, stacked, "right")
    _check_one_sided(left - right, split, "left")
    if unused := sorted(known - left - right):
        raise VarpathError(f"sizes names {unused[0]!r}, which is not an axis")
    for group in layout.target:
        unknown = [axis for axis in group if axis not in known]
        if len(unknown) > 1:
            raise VarpathError(
                f"a leaf's shape cannot give the lengths of both {unknown[0]!r} and "
                f"{unknown[1]!r}; pass sizes={{{unknown[0]!r}: ...}}"
            )
    _check_with_einops(layout, {*stacked, *split})
    return layout


def _check_one_sided(axes: set[str], placeholders: Sequence[str], side: str) -> None:
    """Check that the axes which only one side has are the placeholders that only one name has."""
    for name in placeholders:
        if name not in axes:
            raise VarpathError(
                f"{{{name}}} is in one name only, so it is an axis, and must be on the "
                f"{side} of the layout alone"
            )
    if lost := sorted(axes - set(placeholders)):
        raise VarpathError(
            f"axis {lost[0]!r} is on the {side} of the layout alone, and is no placeholder "
            "of the other name, so the rule cannot be reversed"
        )


def _parse_side(text: str) -> AxisGroups:
    item = r"\(([\w\s]*)\)|(\w+|\.\.\.)"
    if re.sub(item, "", text).strip():
        raise VarpathError(f"{text.strip()!r} is not axes, groups of axes in brackets, and '...'")
    groups = []
    for inside, alone in re.findall(item, text):
        words = (inside or alone).split()
        groups.append(tuple(word for word in words if word != "1"))
    axes = list(flattened(groups))
    if len(set(axes)) < len(axes):
        raise VarpathError(f"{text.strip()!r} names an axis twice")
    return tuple(groups)


def _check_with_einops(layout: AxisLayout, fixed: set[str]) -> None:
    concrete = layout.for_rank(len(layout.target))
    ones = dict.fromkeys(set(flattened(concrete.source)) - fixed, 1)
    try:
        rearrange(np.zeros((1,) * len(concrete.source)), concrete.source, concrete.target, ones)
    except einops.EinopsError as error:
        raise VarpathError(
            f"einops refuses the layout: {str(error).splitlines()[-1].strip()}"
        ) from None


def rearrange(
    block: np.ndarray, old: AxisGroups, new: AxisGroups, lengths: Mapping[str, int]
) -> np.ndarray:
    """Rearrange one block. `lengths` lacks the placeholders' axes, which are 1 long in it."""
    # einops takes lengths as keywords, beside its own `tensor` and `pattern`. So axes are renamed.
    names = {axis: f"{axis}_axis" if axis.isidentifier() else axis for axis in lengths}

    def spelled(groups: AxisGroups) -> str:
        brackets = []
        for group in groups:
            axes = " ".join(names[axis] for axis in group if axis in names)
            brackets.append(f"({axes})")
        return " ".join(brackets)

    # The outer axis is for scalars, which einops would not keep as arrays.
    pattern = f"() {spelled(old)} -> () {spelled(new)}"
    renamed = {names[axis]: length for axis, length in lengths.items()}
    return einops.rearrange(block[None], pattern, **renamed)[0, ...]


def block_of(
    groups: AxisGroups, lengths: Mapping[str, int], fixed: Mapping[str, int]
) -> list[Positions]:
    """Return, for each dimension, the positions at which the placeholders have these values."""
    block: list[Positions] = []
    for group in groups:
        shape = [lengths[axis] for axis in group]
        if fixed.keys().isdisjoint(group):
            block.append(range(math.prod(shape)))
            continue
        index = tuple(fixed.get(axis, slice(None)) for axis in group)
        positions = np.ravel(np.arange(math.prod(shape)).reshape(shape)[index])
        is_contiguous = len(positions) and positions[-1] - positions[0] + 1 == len(positions)
        block.append(range(positions[0], positions[-1] + 1) if is_contiguous else positions)
    return block


def shifted(positions: Positions, offset: int) -> Positions:
    """Add an offset to each position."""
    if isinstance(positions, range):
        return range(positions.start + offset, positions.stop + offset)
    moved: np.ndarray = np.asarray(positions) + offset
    return moved


def as_index(block: Sequence[Positions]) -> ArrayIndex:
    """Return a NumPy index for a block: slices if it is contiguous, which copy nothing."""
    runs = [positions for positions in block if isinstance(positions, range)]
    if len(runs) == len(block):
        return (*(slice(run.start, run.stop) for run in runs), ...)
    return np.ix_(*(np.asarray(positions, int) for positions in block))
