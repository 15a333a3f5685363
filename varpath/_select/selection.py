"""What a selector selects in one tree: whole leaves, and parts of leaves."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from varpath._core.arrays.casts import LossyError, convert
from varpath._core.arrays.host import private_copy
from varpath._core.arrays.leaves import (
    NUMPY,
    describe,
    is_abstract,
    is_python_number,
    is_traced,
    jax_dtype,
    spec_of,
)
from varpath._core.arrays.placement import allow_non_finite, in_device_memory, place_like
from varpath._core.arrays.shardings import choose_by, put, sharding_of, unshard
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.messages import at, listing
from varpath._core.tree.aliases import Aliases
from varpath._core.tree.cache import same_structure
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Array, Leaf, Leaves, Shape, T

Axes = tuple[int, ...]  # Some of a leaf's axes, in order.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """The elements that pass any, or all, of some tests. Nothing in it has the leaf's size.

    It is a pytree, so that compiled code takes the flags as arguments and is not keyed on them.
    """

    flags: dict[Axes, Array]  # One bool for each position along some axes, or one for the leaf.
    inner: tuple["Part", ...] = ()
    needs_all: bool = dataclasses.field(default=False, metadata={"static": True})

    def __invert__(self) -> "Part":
        flags = {axes: ~line for axes, line in self.flags.items()}
        return Part(flags, tuple(~part for part in self.inner), not self.needs_all)

    def joined(self, other: "Part", *, needs_all: bool) -> "Part":
        """Return the elements in both parts, or those in either."""
        both = operator.and_ if needs_all else operator.or_
        flags: dict[Axes, Array] = {}
        inner: list[Part] = []
        for part in (self, other):
            is_one_test = len(part.flags) + len(part.inner) == 1
            if part.needs_all != needs_all and not is_one_test:
                inner.append(part)
                continue
            inner += part.inner
            for axes, line in part.flags.items():
                flags[axes] = both(flags[axes], line) if axes in flags else line
        return Part(flags, tuple(inner), needs_all)

    def lines(self) -> Iterator[tuple[Axes, Array]]:
        """Yield every array of flags, with its axes."""
        yield from self.flags.items()
        for part in self.inner:
            yield from part.lines()

    def is_along(self, count: int) -> bool:
        """Tell whether it depends on no axis but the first `count`."""
        return all(axis < count for axes, _ in self.lines() for axis in axes)

    def is_traced(self) -> bool:
        """Tell whether the elements are known only when compiled code runs."""
        return any(is_traced(line) for _, line in self.lines())

    def known(self, path: str) -> "Part":
        """Return the part, for a caller that needs to know its elements now."""
        if self.is_traced():
            raise MismatchError(
                f"{at(path)} is selected by a traced mask, so its elements are not known yet. "
                "Make this call outside jit, or compute with mask(tree, where)."
            )
        return self

    def mask(self, ndim: int) -> Array:
        """Return bools that broadcast against a leaf of `ndim` axes."""
        return self._evaluate(lambda axes, line: expand_to_leaf(unshard(line), axes, ndim))

    def at(self, index: tuple[np.ndarray, ...]) -> Array:
        """Tell which of the elements at some indices are in the part."""
        return self._evaluate(lambda axes, line: line[tuple(index[axis] for axis in axes)])

    def _evaluate(self, test: Callable[[Axes, Array], Array]) -> Array:
        answers = [test(axes, line) for axes, line in self.flags.items()]
        answers += [part._evaluate(test) for part in self.inner]
        return functools.reduce(operator.and_ if self.needs_all else operator.or_, answers)

    def count(self, shape: Shape) -> int:
        """Count the elements. Positions with the same flags are tested once, and weighted."""
        samples, weights = [], []
        for axis, length in enumerate(shape):
            rows = [np.ones(length, bool)]
            for axes, line in self.lines():
                if axis in axes and line.size:
                    with_axis_last = np.moveaxis(line, axes.index(axis), -1)
                    rows += list(with_axis_last.reshape(-1, length))
            table = np.array(rows)
            _, first, repeats = np.unique(table, axis=1, return_index=True, return_counts=True)
            samples.append(first)
            weights.append(repeats.astype(object))
        is_selected = self.at(np.ix_(*samples))
        multiplicity = math.prod(np.ix_(*weights))  # The outer product.
        return int((multiplicity * is_selected).sum())

    def choose(self, path: str, new: Leaf, old: Leaf) -> Leaf:
        """Return `old`, in its place and with its bits, but for `new`'s elements in this part."""
        if is_abstract(old):
            raise MismatchError(
                f"{at(path)} is abstract, so it has no values to keep beside the selected ones. "
                "Fill the whole leaf, or make this call under jax.eval_shape."
            )
        if spec_of(old) is None:
            raise MismatchError(
                f"{at(path)} is {describe(old)}, so a traced mask cannot choose it."
            )
        if isinstance(old, NUMPY) and not (is_traced(new) or self.is_traced()):
            return place_like(np.where(self.mask(old.ndim), np.asarray(new), old), old)
        for leaf in (old, new):
            _refuse_narrowing(path, leaf)
        with allow_non_finite():
            if not is_traced(old):
                new = put(new, sharding_of(old))
            return place_like(_choose(self, private_copy(new), private_copy(old)), old)


def _refuse_narrowing(path: str, leaf: Leaf) -> None:
    """Raise if making a JAX array of a leaf would do more than round its floats."""
    if not (isinstance(leaf, NUMPY) or is_python_number(leaf)):
        return
    values = np.asarray(leaf)
    try:
        convert(values, jax_dtype(values.dtype.newbyteorder("=")))
    except LossyError as error:
        raise MismatchError(
            f"{at(path)}: JAX would narrow {values.dtype}, and {error}. Enable x64, or make this "
            "call outside jit."
        ) from None


def same_part(a: Part | None, b: Part | None) -> bool:
    """Tell whether two parts are known to be the same. `None` stands for a whole leaf."""
    if a is None or b is None:
        return a is b
    if not same_structure(jax.tree.structure(a), jax.tree.structure(b)):
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    if a.is_traced() or b.is_traced():
        return all(x is y for x, y in pairs)
    return all(np.array_equal(x, y) for x, y in pairs)


@jax.jit  # So that no mask of the leaf's size is ever made.
def _choose(part: Part, new: Array, old: Array) -> jax.Array:
    new, old = in_device_memory(new), in_device_memory(old)
    new = put(new, sharding_of(old))
    return choose_by(part.mask(old.ndim), new, old, like=old)


def expand_to_leaf(values: Array, axes: Axes, ndim: int) -> Array:
    """Reshape an array that has some of a leaf's axes, so that it broadcasts against the leaf."""
    lengths = dict(zip(axes, values.shape, strict=True))
    return values.reshape([lengths.get(axis, 1) for axis in range(ndim)])


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """A bool for each leaf that is selected, whole or in part; and those parts, by position."""

    mask: np.ndarray
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)

    @property
    def positions(self) -> list[int]:
        """The positions of the marked leaves, in order."""
        return self.mask.nonzero()[0].tolist()

    def whole_mask(self) -> np.ndarray:
        """Mark the leaves that are selected whole."""
        mask = self.mask.copy()
        mask[list(self.parts)] = False
        return mask

    def whole(self, paths: Sequence[str], advice: str) -> "Selection":
        """Return the selection, unless it has only part of some leaf."""
        if self.parts:
            names = [at(paths[i]) for i in sorted(self.parts)]
            title = "this call takes whole leaves, but along() selects inside these"
            raise VarpathError(listing(title, names, advice))
        return self

    def chosen(self, indexed: IndexedTree[T], values: Leaves) -> dict[str, Leaf]:
        """Return new leaves, with the tree's own elements wherever they are not selected."""
        chosen = dict(values)
        for i, part in self.parts.items():
            path = indexed.index.paths[i]
            if path in values:
                chosen[path] = part.choose(path, values[path], indexed.leaves[i])
        return chosen

    def replace(self, indexed: IndexedTree[T], values: Leaves) -> T:
        """Rebuild a tree with new leaves, of which only the selected elements are used."""
        return indexed.replace(self.chosen(indexed, values))

    def spread(self, aliases: Aliases[int]) -> "Selection":
        """Select at each path of a shared variable what is selected at any."""
        if not aliases:
            return self
        first_of = np.array([aliases.first(i) for i in range(len(self.mask))])
        is_whole = np.isin(first_of, first_of[self.whole_mask()])
        parts: dict[int, Part] = {}
        for i, part in self.parts.items():
            first = aliases.first(i)
            if is_whole[i]:
                continue
            if first in parts and not same_part(parts[first], part):
                part = parts[first].joined(part, needs_all=False)
            parts[first] = part
        is_selected = np.isin(first_of, first_of[self.mask])
        return Selection(is_selected, aliases.spread(parts))

    def __invert__(self) -> "Selection":
        return Selection(~self.whole_mask(), {i: ~part for i, part in self.parts.items()})

    def __and__(self, other: "Selection") -> "Selection":
        mask = self.mask & other.mask
        parts = self._joined_parts(other, needs_all=True)
        return Selection(mask, {i: part for i, part in parts.items() if mask[i]})

    def __or__(self, other: "Selection") -> "Selection":
        parts = self._joined_parts(other, needs_all=False)
        partial = [i for i in parts if not (self._has_whole(i) or other._has_whole(i))]
        return Selection(self.mask | other.mask, {i: parts[i] for i in partial})

    def _has_whole(self, position: int) -> bool:
        return bool(self.mask[position]) and position not in self.parts

    def _joined_parts(self, other: "Selection", *, needs_all: bool) -> dict[int, Part]:
        parts = self.parts | other.parts
        for i in self.parts.keys() & other.parts.keys():
            parts[i] = self.parts[i].joined(other.parts[i], needs_all=needs_all)
        return parts
