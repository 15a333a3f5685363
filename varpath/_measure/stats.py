"""Statistics of groups of leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import kind_of
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.messages import brief, first_few, nearest
from varpath._core.tree.index import Index, IndexedLeaves, index_tree
from varpath._core.types import Leaves, Tree
from varpath._measure.groups import Measure, by_name, measure_groups, refuse_non_floating
from varpath._measure.reductions import (
    Operand,
    Reduction,
    product,
    reduce_group,
    safe_sqrt,
)
from varpath._measure.safe_roots import root_of_squares
from varpath._measure.scores import scored
from varpath._select.groups import Groups, GroupsLike, find_groups
from varpath._select.selection import Part
from varpath._select.selectors import SelectorLike
from varpath._units.axes import AxesLike

STATS = ("norm", "rms", "max_abs", "nonfinite", "mean", "std", "min", "max", "zeros")


def group_stats(
    tree: Tree,
    /,
    groups: GroupsLike,
    stats: Sequence[str] = ("norm", "rms", "max_abs", "nonfinite"),
    *,
    keep: AxesLike | None = None,
    where: SelectorLike = None,
    batch_dims: int = 0,
    default: str | None = None,
) -> dict[str, dict[str, jax.Array]]:
    """Return statistics of each group's floating and complex elements, taken together.

    They are computed in at least float32. With no elements, `mean` and `std` are NaN, `min` is
    infinity, `max` is minus infinity, and the others are 0.

    Args:
        tree: Any pytree.
        groups: As in `group_norms`.
        stats: Any of `norm`, `rms`, `max_abs`, `mean`, `std`, `min` and `max`; and the counts
            `nonfinite` and `zeros`, which are int32, or float32 for 2**31 elements or more.
        keep: As in `group_norms`.
        where: As in `group_norms`.
        batch_dims: As in `group_norms`.
        default: As in `group_norms`.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If `keep` names part of a group, a named group has numbers but no floats,
            or `min` or `max` is asked of complex leaves.

    Examples:
        >>> grads = {"body": jnp.array([3.0, -4.0]), "head": jnp.array([1.0, jnp.nan])}
        >>> stats = vp.group_stats(grads, 1, ["max_abs", "nonfinite"])
        >>> float(stats["/body"]["max_abs"]), int(stats["/head"]["nonfinite"])
        (4.0, 1)
    """
    names = _checked(stats)
    indexed = index_tree(tree)
    grouping = find_groups(
        groups, indexed, fixed_shape=bool(batch_dims or keep), where=where, default=default
    )
    if {"min", "max"} & {*names}:
        _refuse_complex(indexed, grouping)
    grouping, kept = scored(indexed, grouping, keep, batch_dims)
    results = measure_groups(Measure(_compute, names), indexed, grouping, kept, batch_dims)

    def empty(number: int) -> tuple[jax.Array, ...]:
        refuse_non_floating(indexed, grouping, number)
        return _compute([Operand.empty()], names)

    named = by_name(grouping, groups, results, empty)
    return {name: dict(zip(names, values, strict=True)) for name, values in named.items()}


def statistics_of(
    leaves: Leaves, parts: dict[int, Part], names: tuple[str, ...]
) -> dict[str, jax.Array]:
    """Return the statistics of some floating leaves as one group. `parts` is by their order."""
    indexed = IndexedLeaves(list(leaves.values()), Index(leaves, ()))
    group = Groups([""], (range(len(leaves)),), [parts])
    (values,) = measure_groups(Measure(_compute, names), indexed, group)
    return dict(zip(names, values or (), strict=True))


def _checked(stats: Sequence[str]) -> tuple[str, ...]:
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    for name in names or [None]:
        if name not in STATS:
            close = "".join(f" Did you mean {x!r}?" for x in nearest(str(name), STATS))
            raise VarpathError(f"stats takes {', '.join(STATS)}, not {brief(name)}.{close}")
    return names


def _refuse_complex(indexed: IndexedLeaves, groups: Groups) -> None:
    leaves = indexed.by_path(groups.positions)
    paths = [path for path, leaf in leaves.items() if kind_of(leaf) == "complex"]
    if paths:
        raise MismatchError(f"complex leaves have no min or max: {first_few(paths)}. Use max_abs.")


def _compute(operands: list[Operand], names: tuple[str, ...]) -> tuple[jax.Array, ...]:
    statistics = _Statistics(operands)
    return tuple(getattr(statistics, name) for name in names)


class _Statistics:
    """An attribute for each of `STATS`, which computes only what it needs."""

    def __init__(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.dtype = operands[0].dtype
        shapes = []
        for operand in operands:
            shapes += [leaf.shape[operand.batch_dims :] for (leaf,) in operand.leaves]
        self.total = sum(map(math.prod, shapes))  # For each index of the batch axes.

    @functools.cached_property
    def _norm_and_scale(self) -> tuple[jax.Array, jax.Array]:
        return root_of_squares(self.operands)

    @property
    def _scale(self) -> jax.Array:
        """A factor after which neither sums nor squares overflow or vanish. It is usually 1."""
        return self._norm_and_scale[1]

    @functools.cached_property
    def _count(self) -> jax.Array:
        # Unlike a number from Python, `x ** 0` shows in the trace which axes it counts, so that
        # `take_fn` can follow their width. XLA does not read `x` for it.
        ones = functools.partial(jax.lax.integer_pow, y=0)
        return self._how_many(lambda values: ones(jnp.isnan(values).astype(int))).astype(self.dtype)

    def _how_many(self, test: Callable[[jax.Array], jax.Array]) -> jax.Array:
        dtype = jnp.int32 if self.total < 2**31 else jnp.float32
        counts = reduce_group(
            self.operands, lambda operand: test(operand.values()).astype(dtype), Reduction.SUM
        )
        return counts.astype(dtype)

    def _average(self, f: Callable[[Operand], jax.Array]) -> jax.Array:
        """Average over the elements; 0 if there are none."""
        totals: list[jax.Array] = [
            operand.reduce(f(operand), Reduction.SUM) for operand in self.operands
        ]
        dtype = np.result_type(*(total.dtype for total in totals))  # Some may be complex.
        total = functools.reduce(jnp.add, [total.astype(dtype) for total in totals])
        return total / jnp.maximum(self._count, 1).astype(dtype)

    @functools.cached_property
    def _centre(self) -> jax.Array:
        """The mean of the scaled values."""
        return self._average(lambda operand: operand.scaled(self._scale))

    def _or_nan(self, value: jax.Array) -> jax.Array:
        return jnp.where(self._count > 0, value, jnp.nan)

    def _extreme(self, f: Callable[[Operand], jax.Array], how: Reduction) -> jax.Array:
        # XLA's min and max can drop a NaN, in a large array and between shards. A sum cannot.
        return jnp.where(jnp.isnan(self.norm), jnp.nan, reduce_group(self.operands, f, how))

    @property
    def norm(self) -> jax.Array:
        return self._norm_and_scale[0]

    @property
    def rms(self) -> jax.Array:
        rms, _ = root_of_squares(self.operands, jnp.maximum(self._count, 1))
        return rms

    @property
    def max_abs(self) -> jax.Array:
        return jnp.maximum(self._extreme(lambda operand: abs(operand.values()), Reduction.MAX), 0)

    @property
    def nonfinite(self) -> jax.Array:
        return self._how_many(lambda values: ~jnp.isfinite(values))

    @property
    def zeros(self) -> jax.Array:
        return self._how_many(lambda values: values == 0)

    @property
    def mean(self) -> jax.Array:
        return self._or_nan(self._centre / self._scale.astype(self._centre.dtype))

    @property
    def std(self) -> jax.Array:
        # E[x²] - E[x]² loses all its digits when the mean is far from 0, so the deviations from
        # the mean are squared instead. Their own mean measures the rounding error of the first.
        def deviation(operand: Operand) -> jax.Array:
            values = operand.scaled(self._scale).astype(self._centre.dtype)
            return values - operand.broadcast(self._centre, values)

        drift = self._average(deviation)
        squares = self._average(lambda operand: product(deviation(operand), deviation(operand)))
        variance = jnp.maximum(squares - product(drift, drift), 0)
        return self._or_nan(safe_sqrt(variance) / self._scale)

    @property
    def min(self) -> jax.Array:
        return self._extreme(Operand.values, Reduction.MIN)

    @property
    def max(self) -> jax.Array:
        return self._extreme(Operand.values, Reduction.MAX)
