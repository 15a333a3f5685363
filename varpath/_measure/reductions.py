"""The reduction under every measure: a group's leaves, as operands that reduce to one shape."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import kind_of
from varpath._core.arrays.shardings import choose_by, is_explicit, sharding_of, unshard
from varpath._core.types import Array, DType, flattened
from varpath._select.selection import Part, expand_to_leaf
from varpath._units.spans import Span

# XLA's time to compile a concatenation grows faster than its number of operands.
MAX_JOINED = 128


class Reduction(enum.Enum):
    """A way to reduce: over axes, over operands, and the value that changes nothing."""

    SUM = (jnp.sum, jnp.add, 0)
    MAX = (jnp.max, jnp.maximum, -math.inf)
    MIN = (jnp.min, jnp.minimum, math.inf)


class GroupLeaf(NamedTuple):
    """One leaf of a group, from each tree that is measured, and what counts of it."""

    leaves: tuple[jax.Array, ...]
    part: Part | None
    kept: tuple[Span, ...]


class Operand(NamedTuple):
    """A leaf, or several small ones that are joined before they are reduced."""

    leaves: Sequence[tuple[jax.Array, ...]]
    mask: Array | None  # Broadcasts against the leaf; `None` if every element counts.
    kept: Span | None
    batch_dims: int
    dtype: DType  # Real, and at least float32.

    @classmethod
    def empty(cls) -> "Operand":
        """Return an operand with no elements."""
        leaves = [(jnp.zeros(0),)]
        return cls(leaves, mask=None, kept=None, batch_dims=0, dtype=np.dtype(np.float32))

    def values(self, tree: int = 0) -> jax.Array:
        """Return one tree's values, widened. Those that do not count are 0, even if NaN."""
        arrays = [_widened(leaves[tree], self.dtype) for leaves in self.leaves]
        if len(arrays) > 1:
            apart = self.batch_dims  # The axes that are not joined.
            if self.kept is not None:
                apart += 1
            rows = [x.reshape(*x.shape[:apart], math.prod(x.shape[apart:])) for x in arrays]
            return jax.lax.concatenate(rows, apart)
        return self.masked(arrays[0], 0)

    def masked(self, values: jax.Array, other: float) -> jax.Array:
        """Put `other` at the elements that do not count."""
        if self.mask is None:
            return values
        return choose_by(self.mask, values, jnp.asarray(other, values.dtype), like=values)

    def reduce(self, values: jax.Array, how: Reduction) -> Array:
        """Reduce the elements that count, to the batch axes and one value for each unit."""
        over_axes, _, neutral = how.value
        axes = list(range(self.batch_dims, values.ndim))
        if self.kept is None:
            return over_axes(self.masked(values, neutral), tuple(axes), initial=neutral)
        axes.remove(self.kept.axis)
        line = over_axes(self.masked(values, neutral), tuple(axes), initial=neutral)
        return over_axes(self.kept.by_unit(unshard(line, self.batch_dims)), (-3, -1))

    def broadcast(self, reduced: jax.Array, values: jax.Array) -> jax.Array:
        """Make a result of `reduce` broadcast against the values."""
        axes, reduced = tuple(range(self.batch_dims)), unshard(reduced)
        if self.kept is not None:
            reduced, axes = jnp.asarray(self.kept.spread(reduced)), (*axes, self.kept.axis)
        return jnp.asarray(expand_to_leaf(reduced, axes, values.ndim))

    def times(self, values: jax.Array, factors: jax.Array) -> jax.Array:
        """Multiply the values by a factor for each element of the result."""
        return values * self.broadcast(factors, values).astype(values.dtype)

    def scaled(self, factors: jax.Array, tree: int = 0) -> jax.Array:
        """Return one tree's values, times a factor for each element of the result."""
        return self.times(self.values(tree), factors)


def operands_of(group: Sequence[GroupLeaf], batch_dims: int, join_up_to: int) -> list[Operand]:
    """Lay out a group. Leaves of up to `join_up_to` elements are joined, if they count whole."""
    arrays = flattened(group_leaf.leaves for group_leaf in group)
    is_wide = any(jnp.finfo(array.dtype).bits == 64 for array in arrays)
    dtype = np.dtype(np.float64 if is_wide else np.float32)
    operands: list[Operand] = []
    small: dict[tuple[object, Span | None], list[tuple[jax.Array, ...]]] = {}
    for leaves, part, kept in group:
        shape = leaves[0].shape
        is_sharded = any(is_explicit(sharding_of(x)) for x in leaves)
        if math.prod(shape[batch_dims:]) <= join_up_to and not (part or kept[1:] or is_sharded):
            by_row = Span(batch_dims, kept[0].units) if kept else None
            if kept:
                leaves = tuple(kept[0].rows(x, batch_dims) for x in leaves)
            small.setdefault((tuple(map(kind_of, leaves)), by_row), []).append(leaves)
            continue
        mask = part.mask(len(shape)) if part else None
        for number, span in enumerate(kept or [None]):
            span_mask = _without_diagonal(mask, len(shape), kept[:number], span) if span else mask
            operands.append(Operand([leaves], span_mask, span, batch_dims, dtype))
    for (_, by_row), alike in small.items():
        for start in range(0, len(alike), MAX_JOINED):
            joined = alike[start : start + MAX_JOINED]
            operands.append(Operand(joined, None, by_row, batch_dims, dtype))
    return operands


def _without_diagonal(mask: Array, ndim: int, earlier: Sequence[Span], span: Span) -> Array:
    """Leave out the elements where a unit's row meets its column, so that they count once."""

    def unit_numbers(span: Span) -> Array:
        # As a JAX array, so that the comparison is compiled and no mask is stored as a constant.
        return expand_to_leaf(jnp.asarray(span.unit_numbers()), (span.axis,), ndim)

    for other in earlier:
        apart = unit_numbers(span) != unit_numbers(other)
        mask = apart if mask is None else mask & apart
    return mask


def _widened(leaf: jax.Array, dtype: DType) -> jax.Array:
    return leaf.astype(np.result_type(dtype, np.complex64) if kind_of(leaf) == "complex" else dtype)


def reduce_group(
    operands: Sequence[Operand], f: Callable[[Operand], jax.Array], how: Reduction
) -> jax.Array:
    """Reduce a function of each operand's elements over a whole group."""
    over_pieces = how.value[1]
    total: jax.Array = functools.reduce(over_pieces, [p.reduce(f(p), how) for p in operands])
    return total


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply element by element, taking a complex number for a pair of real ones."""
    if kind_of(a) == kind_of(b) == "complex":
        return a.real * b.real + a.imag * b.imag
    return jnp.square(a) if a is b else a.real * b.real


def safe_sqrt(total: jax.Array) -> jax.Array:
    """Take a square root whose gradient at 0 is 0."""
    # The inner `where` keeps the square root's infinite slope at 0 out of the gradient.
    return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))


def sum_of_squares(operands: Sequence[Operand]) -> jax.Array:
    """Return a group's squared norm."""
    totals = []
    for operand in operands:
        if len(operand.leaves) > 1:
            totals.append(_joined_squares(operand.leaves, operand._replace(leaves=())))
        else:
            totals.append(_dot(operand, 0, 0))
    total: jax.Array = functools.reduce(jnp.add, totals)
    return total


def _dot(operand: Operand, left: int, right: int) -> Array:
    a = operand.values(left)
    return operand.reduce(product(a, a if left == right else operand.values(right)), Reduction.SUM)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _joined_squares(leaves: Sequence[tuple[jax.Array, ...]], form: Operand) -> Array:
    return _dot(form._replace(leaves=leaves), 0, 0)


@_joined_squares.defjvp
def _joined_squares_jvp(
    form: Operand, primals: Array, tangents: Array
) -> tuple[jax.Array, jax.Array]:
    # The derivative is taken leaf by leaf. That of the concatenation would have to be split
    # again, and XLA would compile a kernel for each slice.
    pairs = zip(*primals, *tangents, strict=True)
    dots = [_dot(form._replace(leaves=[(*x, *dx)]), 0, 1) for x, dx in pairs]
    return _joined_squares(primals[0], form), 2 * functools.reduce(jnp.add, dots)
