"""Where the units lie along one axis of a leaf, and how to spread, reduce and cut along it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import is_traced
from varpath._core.arrays.shardings import unshard
from varpath._core.types import Array


class Frame(NamedTuple):
    """A block of positions that repeats `outer` times, with other positions on either side."""

    outer: int = 1
    before: int = 0
    after: int = 0


class Span(NamedTuple):
    """The positions of some units along one axis of a leaf.

    Each unit has `inner` neighbouring positions, and all the units form one block. The first frame
    repeats that block and places it, the second does so with the result, and so on. For example,
    channels that are concatenated and then flattened take two frames.
    """

    axis: int  # Counted from 0.
    units: int
    inner: int = 1
    frames: tuple[Frame, ...] = ()

    @property
    def length(self) -> int:
        """The length of the whole axis."""
        length = self.units * self.inner
        for outer, before, after in self.frames:
            length = before + outer * length + after
        return length

    @property
    def outer(self) -> int:
        """How many times the block of units occurs."""
        return math.prod(frame.outer for frame in self.frames)

    def spread(self, values: Array, fill: float = 0) -> Array:
        """Turn one value for each unit, on the last axis, into one for each position.

        The positions that belong to no unit get `fill`.
        """
        if self.length == self.units:
            return values
        arrays = jnp if is_traced(values) else np
        *batch, _ = values.shape
        line = arrays.repeat(unshard(values, len(batch)), self.inner, -1)
        for outer, before, after in self.frames:
            blocks = arrays.broadcast_to(line[..., None, :], (*batch, outer, line.shape[-1]))
            line = blocks.reshape(*batch, outer * line.shape[-1])
            if before or after:
                widths = [(0, 0)] * len(batch) + [(before, after)]
                line = arrays.pad(line, widths, constant_values=np.array(fill, line.dtype))
        return line

    def by_unit(self, line: Array) -> Array:
        """Turn the last axis into `(outer, units, inner)`, and drop the other positions."""
        *batch, _ = line.shape
        blocks = line.reshape(*batch, 1, self.length)
        for outer, before, after in reversed(self.frames):
            *_, count, length = blocks.shape
            inside = blocks[..., before : length - after]
            blocks = inside.reshape(*batch, count * outer, inside.shape[-1] // outer)
        return blocks.reshape(*batch, self.outer, self.units, self.inner)

    def rows(self, leaf: Array, batch_dims: int) -> Array:
        """Rearrange a leaf as `(*batch, units, weights)`, with a row for each unit."""
        blocks = self.by_unit(jnp.moveaxis(leaf, self.axis, -1))
        rows = jnp.moveaxis(blocks, -2, batch_dims)
        return rows.reshape(*rows.shape[: batch_dims + 1], math.prod(rows.shape[batch_dims + 1 :]))

    def positions(self) -> np.ndarray:
        """Return the units' positions, in the shape `(outer, units, inner)`."""
        return np.asarray(self.by_unit(np.arange(self.length)))

    def unit_numbers(self) -> np.ndarray:
        """Return the unit at each position, or -1 where there is none."""
        return np.asarray(self.spread(np.arange(self.units), -1))


def by_axis(spans: Iterable[Span]) -> dict[int, list[Span]]:
    """Group a leaf's spans by their axis."""
    grouped: dict[int, list[Span]] = {}
    for span in spans:
        grouped.setdefault(span.axis, []).append(span)
    return grouped


def cut_positions(cuts: Sequence[tuple[Span, np.ndarray]]) -> np.ndarray:
    """Return an axis's positions in their new order, given the units to keep of some of its spans.

    Spans may lie side by side, or inside one another's units. If the units to keep have leading
    axes, for a choice in each layer, so has the result.
    """
    batch = max((kept.shape[:-1] for _, kept in cuts), key=len)
    if not math.prod(batch):  # There are no layers, so only the length matters.
        length = len(_cut_line([(span, np.zeros(kept.shape[-1], int)) for span, kept in cuts]))
        return np.zeros((*batch, length), int)
    lines = []
    for index in np.ndindex(batch):
        of_this_layer = [(span, kept[index[: kept.ndim - 1]]) for span, kept in cuts]
        lines.append(_cut_line(of_this_layer))
    return np.reshape(lines, (*batch, len(lines[0])))


def _cut_line(cuts: Sequence[tuple[Span, np.ndarray]]) -> np.ndarray:
    # A span that lies inside another's units has the smaller `inner`. Cutting the outer span first
    # moves the inner span's blocks whole, so they can still be found by their first position.
    ordered = sorted(cuts, key=lambda cut: -cut[0].inner)
    order = np.arange(ordered[0][0].length)
    for span, kept in ordered:
        if not span.units:
            continue
        offsets = (kept[:, None] * span.inner + np.arange(span.inner)).ravel()
        if span.units * span.inner == len(order) == span.length:  # The span is the whole axis.
            order = order[offsets]
            continue
        starts = np.flatnonzero(np.isin(order, span.positions()[:, 0, 0]))
        is_outside = np.ones(len(order), bool)
        is_outside[starts[:, None] + np.arange(span.units * span.inner)] = False
        outside = np.flatnonzero(is_outside)
        blocks = order[starts[:, None] + offsets].ravel()
        places = np.searchsorted(outside, starts).repeat(len(offsets))
        order = np.insert(order[outside], places, blocks)
    return order
