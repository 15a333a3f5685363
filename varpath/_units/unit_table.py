"""`UnitTable`: all the sets of units in a model, and why its other axes have none."""

from __future__ import annotations

import functools
import html
import math
import numbers
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from varpath._core.arrays.leaves import NUMERIC, is_array, kind_of
from varpath._core.errors.exceptions import (
    MismatchError,
    NoMatchError,
    VarpathError,
    shown_as_first_base,
)
from varpath._core.errors.messages import at, brief, first_few, listing, nearest
from varpath._core.public_classes import PublicClass
from varpath._core.tree.index import Index, IndexedLeaves, IndexedTree, Node, without_arrays
from varpath._core.tree.tables import Table
from varpath._core.types import Leaf, Shape, Tree
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike
from varpath._units.spans import by_axis
from varpath._units.units import Units, describe_place, places_of, spans_in_tree


@shown_as_first_base
class _UnknownSetError(NoMatchError, KeyError):
    """A table has no set of some name. As a `KeyError`, it lets `in` and `get` work."""

    __str__ = NoMatchError.__str__  # A KeyError would print the message in quotes.


class UnitTable(Mapping[str, Units], metaclass=PublicClass):
    """The result of `find_units`: a mapping from names to `Units`, in the order of the computation.

    It shows as a table. The weights of a unit are those that go when it is removed, from all
    the layers or members that are stacked in its leaves.
    """

    def __init__(
        self,
        sets: Iterable[Units],
        unused: tuple[str, ...],
        indexed: IndexedTree[Tree],
        reasons: Mapping[str, Sequence[str]],
    ) -> None:
        self._sets = {units.name: units for units in sets}
        self._unused = unused
        self._reasons = reasons  # For each axis of each leaf that is read.
        self._aliases = frozenset(indexed.path_aliases.first_of)
        self._indexed: IndexedLeaves = without_arrays(indexed)

    @property
    def unused(self) -> tuple[str, ...]:
        """The paths of the arrays that `fn` never read, except scalars and optimizer state."""
        return self._unused

    def find(self, where: SelectorLike, axis: int, *, size: int | None = None) -> Units:
        """Return the set on one axis of the selected leaves.

        Args:
            where: One or more leaves of the tree that `find_units` was given.
            axis: Which axis; negative counts from the end.
            size: The number of units, to pick one of several sets on that axis.

        Raises:
            NoMatchError: If `where` matches nothing, or the axis has no such set. If the axis is
                fixed, the message names the operation that fixed it, and the line of your code.
            MismatchError: If there are several sets, which it lists, or a leaf lacks the axis.

        Examples:
            >>> params = {"a": jnp.ones((4, 8)), "b": jnp.ones((8, 2))}
            >>> table = vp.find_units(lambda p, x: x @ p["a"] @ p["b"], params, jnp.ones(4))
            >>> table.find("a", -1)
            8 units, '/a:1', batch_dims=0
            leaf  use       axis  positions
            /a    incoming  1     all
            /b    outgoing  0     all
        """
        sets = self._sets_on(where, axis, size)
        if len(sets) > 1:
            raise MismatchError(_several_sets(sets, axis))
        return next(iter(sets.values()))

    def find_all(self, where: SelectorLike, axis: int, *, size: int | None = None) -> UnitTable:
        """Return the table of all the sets on one axis of the selected leaves.

        Args:
            where: As in `find`. It may select a leaf in every layer.
            axis: As in `find`.
            size: As in `find`.

        Raises:
            NoMatchError: As in `find`, if any of the leaves has no such set.
            MismatchError: If a leaf lacks the axis.

        Examples:
            >>> params = {"a": jnp.ones((4, 8)), "b": jnp.ones((8, 6)), "c": jnp.ones((6, 2))}
            >>> def apply(p, x):
            ...     return x @ p["a"] @ p["b"] @ p["c"]
            >>> list(vp.find_units(apply, params, jnp.ones(4)).find_all("a|b", -1))
            ['/a:1', '/b:1']
        """
        return self._with_only(self._sets_on(where, axis, size))

    def _sets_on(self, where: SelectorLike, axis: int, size: int | None) -> dict[str, Units]:
        if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
            raise VarpathError(f"find(where, axis) takes an int as the axis, not {brief(axis)}.")
        sets: dict[str, Units] = {}
        for path in self._read_paths(where):
            ndim = len(self._reasons[path])
            if not -ndim <= axis < ndim:
                raise MismatchError(f"{at(path)} has {ndim} axes, so it has no axis {axis}.")
            on_axis = self._by_axis.get((path, axis % ndim), {})
            fitting = {name: units for name, units in on_axis.items() if size in (None, units.size)}
            if not fitting:
                raise NoMatchError(self._why_none(path, axis % ndim, size))
            sets |= fitting
        return sets

    def _with_only(self, names: Container[str]) -> UnitTable:
        table = UnitTable.__new__(UnitTable)
        vars(table).update(vars(self))
        vars(table).pop("_by_axis", None)
        table._sets = {name: units for name, units in self.items() if name in names}
        return table

    def _read_paths(self, where: SelectorLike) -> list[str]:
        chosen = whole_leaves(where, self._indexed, "Name the leaves alone.")
        paths = [self._indexed.index.paths[i] for i in chosen]
        read = [path for path in paths if path in self._reasons]
        if read:
            return read
        if not paths:
            raise NoMatchError("`where` selects no leaf.")
        raise NoMatchError(
            f"fn reads none of {first_few(paths)} as weights, so they are in no set."
        )

    @functools.cached_property
    def _by_axis(self) -> dict[tuple[str, int], dict[str, Units]]:
        sets: dict[tuple[str, int], dict[str, Units]] = {}
        for name, units in self.items():
            for place in places_of(units):
                sets.setdefault((place.path, place.span.axis), {})[name] = units
        return sets

    def _why_none(self, path: str, axis: int, size: int | None) -> str:
        subject, reason = f"axis {axis} of {at(path)}", self._reasons[path][axis]
        if others := self._by_axis.get((path, axis)):
            sizes = ", ".join(str(units.size) for units in others.values())
            rest = f" The rest is fixed: {reason}" if reason else ""
            return f"{subject} has no set of {size} units, only of {sizes}.{rest}"
        if reason:
            return f"{subject} is fixed: {reason}"
        return f"{subject} has no set in this table. fn may use fewer than two of its positions."

    def __getitem__(self, name: str) -> Units:
        if name not in self._sets:
            close = nearest(str(name), self._sets, 3, floor=0)
            hint = f"The nearest are {', '.join(map(repr, close))}." if close else "It is empty."
            raise _UnknownSetError(f"the table has no set {brief(name)}. {hint}")
        return self._sets[name]

    def __contains__(self, name: object) -> bool:
        return name in self._sets

    def __iter__(self) -> Iterator[str]:
        return iter(self._sets)

    def __len__(self) -> int:
        return len(self._sets)

    def _weights_per_unit(self, units: Units) -> int:
        """Count the elements that are in some span of a set's first unit."""
        total = 0
        for i, spans in spans_in_tree(units, self._indexed).items():
            if self._indexed.index.paths[i] in self._aliases:
                continue
            shape = self._indexed.leaves[i].shape
            without_it = list(shape)
            for axis, on_axis in by_axis(spans).items():
                positions = [span.positions()[:, 0].ravel() for span in on_axis]
                without_it[axis] -= len(np.unique(np.hstack(positions)))
            total += math.prod(shape) - math.prod(without_it)
        return total

    def _table(self) -> Table:
        rows = []
        for name, units in self.items():
            counts = units.size, len(units.paths), self._weights_per_unit(units), units.batch_dims
            rows.append((name, *(f"{count:,}" for count in counts)))
        return Table(("units", "size", "leaves", "weights per unit", "batch_dims"), rows, numeric=4)

    def __str__(self) -> str:
        return self._table().text() + self._note_on_unused()

    def __repr__(self) -> str:
        return self._table().short_text() + self._note_on_unused()

    def _repr_html_(self) -> str:
        return self._table().html() + html.escape(self._note_on_unused())

    def _note_on_unused(self) -> str:
        return f"\nunused: {first_few(self._unused)}" if self._unused else ""

    def __getstate__(self) -> dict[str, Any]:
        # The tree's containers may not be picklable, so only the names of their classes are kept.
        index = self._indexed.index
        return {
            "sets": list(self.values()),
            "unused": self._unused,
            "reasons": self._reasons,
            "aliases": self._aliases,
            "leaves": dict(zip(index.paths, map(_described, self._indexed.leaves), strict=True)),
            "nodes": [
                (p, cls.__module__, cls.__qualname__, *span) for p, cls, *span in index.nodes
            ],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sets = {units.name: units for units in state["sets"]}
        self._unused, self._reasons = state["unused"], state["reasons"]
        self._aliases = state["aliases"]
        nodes = [
            Node(p, _class_of(module, name), *span) for p, module, name, *span in state["nodes"]
        ]
        leaves = [
            jax.ShapeDtypeStruct(*spec) if spec else None for spec in state["leaves"].values()
        ]
        self._indexed = IndexedLeaves(leaves, Index(state["leaves"], nodes))


def _several_sets(sets: Mapping[str, Units], axis: int) -> str:
    """List sets, each with the places that the others lack."""
    places = {name: set(map(describe_place, places_of(units))) for name, units in sets.items()}
    shared = set.intersection(*places.values())
    lines = []
    for name, units in sets.items():
        different = sorted(places[name] - shared)
        lines.append(f"{name!r}: {units.size:,} units, at {first_few(different)}")
    advice = "Take them all with find_all, or pick one by its name, with table[name]."
    if len({units.size for units in sets.values()}) == len(sets):
        advice += " Or pick it by its number of units, with size=..."
    return listing(f"there are {len(sets)} sets on axis {axis}", lines, advice)


def _described(leaf: Leaf) -> tuple[Shape, str] | None:
    if not is_array(leaf):
        return None
    return leaf.shape, leaf.dtype.name if kind_of(leaf) in NUMERIC else "uint32"


def _class_of(module: str, name: str) -> type:
    """Find a class again, if the program has imported it."""
    holder: Any = sys.modules.get(module)
    for attribute in name.split("."):
        holder = getattr(holder, attribute, None)
    return holder if isinstance(holder, type) else object


def chosen_sets(indices: object, table: UnitTable, batch_dims: int) -> list[tuple[Any, Units]]:
    """Pair each entry of `{name: indices}` with its set."""
    if not isinstance(indices, Mapping):
        raise VarpathError(
            f"with a table, indices is {{name: indices}}, not {brief(indices)}. For one set, pass "
            "table[name] or table.find(where, axis) in place of the table."
        )
    if any(isinstance(name, Units) for name in indices):
        raise VarpathError("the keys of indices are the names of sets, as in {units.name: kept}.")
    if batch_dims:
        raise VarpathError("with a table, leave batch_dims out: the rank of each entry gives it.")
    return [(choice, table[name]) for name, choice in indices.items()]
