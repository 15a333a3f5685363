"""`Units`: one set of interchangeable units, and the places in a tree that count them."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from varpath._core.arrays.leaves import describe, shape_of
from varpath._core.errors.exceptions import MismatchError, NoMatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, first_few, listing
from varpath._core.public_classes import PublicClass
from varpath._core.tree.index import IndexedLeaves
from varpath._core.tree.paths import is_under, split_path
from varpath._core.tree.prefixes import PrefixChange, missed_prefix
from varpath._core.tree.tables import Table
from varpath._core.types import Leaf
from varpath._units.spans import Frame, Span


class Place(NamedTuple):
    """A span of one leaf that counts a set's units, and how the model uses it."""

    path: str
    ndim: int
    span: Span
    is_incoming: bool
    is_outgoing: bool

    def fits(self, leaf: Leaf) -> bool:
        """Tell whether a leaf has the rank and the length that this place was found in."""
        shape = shape_of(leaf)
        return len(shape) == self.ndim and shape[self.span.axis] == self.span.length


@dataclasses.dataclass(frozen=True, repr=False)
class Units(metaclass=PublicClass):
    """One set of interchangeable units, with every axis that counts them. `find_units` makes it.

    Pass it wherever `axes` or `keep=` is taken. It can be a static argument of `jit`.

    Attributes:
        name: Its key in the table: its first leaf and axis, and a number if those are shared.
        size: The number of units.
        batch_dims: How many leading axes of its leaves hold independent copies of it, as the
            layers of a scan or the members of an ensemble do.
    """

    name: str
    size: int
    batch_dims: int
    _places: tuple[Place, ...]
    _read: frozenset[str] = dataclasses.field(compare=False)  # The paths that the function reads.
    _is_whole: bool = True

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of its leaves, in the order of the computation, with no optimizer slots."""
        return tuple(dict.fromkeys(place.path for place in self._places))

    @property
    def incoming(self) -> "Units":
        """Its axes that have a use other than `outgoing`, such as its kernel's and its bias's."""
        return self._only(place for place in self._places if place.is_incoming)

    @property
    def outgoing(self) -> "Units":
        """Its axes that a product or a convolution sums over, such as the next kernel's."""
        return self._only(place for place in self._places if place.is_outgoing)

    def _only(self, places: Iterable[Place]) -> "Units":
        return dataclasses.replace(self, _places=tuple(places), _is_whole=False)

    def rebase(self, old: str, new: str) -> "Units":
        """Replace the start of the paths that have it, to use the set on another tree.

        Args:
            old: The start of some of its paths, or `""` for all of them.
            new: What to put there.

        Raises:
            NoMatchError: If `old` starts no path that the function reads.

        Examples:
            >>> variables = {"params": {"a": jnp.ones((4, 8)), "b": jnp.ones((8, 2))}}
            >>> def apply(variables, x):
            ...     return x @ variables["params"]["a"] @ variables["params"]["b"]
            >>> hidden = vp.find_units(apply, variables, jnp.ones(4)).find("a", -1)
            >>> hidden.rebase("/params", "").paths
            ('/a', '/b')
        """
        for path in (old, new):
            split_path(path)  # For its error.
        if not any(is_under(path, old) for path in self._read):
            raise NoMatchError(f"no path starts with {old!r}. The set has {first_few(self.paths)}.")
        change = PrefixChange(old, new)
        if len(set(map(change.apply, self.paths))) < len(self.paths):
            raise MismatchError(f"rebase({old!r}, {new!r}) would give two leaves one path.")
        places = tuple(place._replace(path=change.apply(place.path)) for place in self._places)
        read = frozenset(map(change.apply, self._read))
        return dataclasses.replace(self, _places=places, _read=read)

    def _table(self) -> Table:
        rows = [
            (at(place.path), _direction(place), str(place.span.axis), _positions_text(place.span))
            for place in self._places
        ]
        return Table(("leaf", "use", "axis", "positions"), rows)

    def _as_argument(self) -> str:
        return f"<units {self.name}>"

    def _title(self) -> str:
        return f"{self.size:,} units, '{at(self.name)}', batch_dims={self.batch_dims}"

    def __str__(self) -> str:
        return f"{self._title()}\n{self._table().text()}"

    def __repr__(self) -> str:
        return f"{self._title()}\n{self._table().short_text()}"

    def __getstate__(self) -> dict[str, Any]:
        # As plain data, so that a pickle does not depend on the private classes.
        places = [
            (path, ndim, (*span[:3], list(map(tuple, span.frames))), *directions)
            for path, ndim, span, *directions in self._places
        ]
        return vars(self) | {"_places": places}

    def __setstate__(self, state: dict[str, Any]) -> None:
        places = []
        for path, ndim, (axis, units, inner, frames), *directions in state["_places"]:
            span = Span(axis, units, inner, tuple(Frame(*frame) for frame in frames))
            places.append(Place(path, ndim, span, *directions))
        vars(self).update(state, _places=tuple(places))


def _direction(place: Place) -> str:
    names = []
    if place.is_incoming:
        names.append("incoming")
    if place.is_outgoing:
        names.append("outgoing")
    return ", ".join(names)


def _positions_text(span: Span) -> str:
    """Describe a span's positions, from the units outwards."""
    steps = [f"{span.inner} for each unit"] if span.inner > 1 else []
    length = span.units * span.inner
    for outer, before, after in span.frames:
        if outer > 1:
            steps.append(f"{outer} times")
        stop = before + outer * length
        length = stop + after
        if before or after:
            steps.append(f"{before}:{stop} of {length}")
    return ", ".join(steps) or "all"


def describe_place(place: Place) -> str:
    """Say where some units lie, for a message."""
    return f"{place.path}:{place.span.axis} ({_positions_text(place.span)})"


def places_of(units: Units) -> tuple[Place, ...]:
    """Return the spans of a set, with their paths."""
    return units._places


def check_use(units: Units, batch_dims: int, *, is_cut: bool) -> None:
    """Refuse a choice of units for which the model would not compute the same function."""
    if is_cut and not units._is_whole:
        raise VarpathError(
            "take() must cut every axis of a set, so it refuses `incoming` and `outgoing`. "
            "Pass the set itself."
        )
    if batch_dims > units.batch_dims:
        raise MismatchError(
            f"the set {units.name!r} has batch_dims={units.batch_dims}, so a choice cannot have "
            f"{batch_dims} leading axes: its layers or members share these units. Choose the "
            "same units for all of them."
        )


def part_in_tree(units: Units, indexed: IndexedLeaves, batch_dims: int) -> Units:
    """Fit a set to a tree of gradients, which may lack leaves, and have an axis of examples."""
    places = []
    for place in units._places:
        if place.path not in indexed.index.position:
            continue
        extra = len(shape_of(indexed.leaves[indexed.index.position[place.path]])) - place.ndim
        if 0 < extra <= batch_dims:
            shifted = place.span._replace(axis=place.span.axis + extra)
            place = place._replace(ndim=place.ndim + extra, span=shifted)
        places.append(place)
    return units._only(places) if places else units  # With none, the whole set gives the error.


def spans_in_tree(units: Units, indexed: IndexedLeaves) -> dict[int, tuple[Span, ...]]:
    """Return a set's spans in a tree, by the position of their leaf."""
    position = indexed.index.position
    missing = [path for path in units.paths if path not in position]
    if missing:
        title = f"the tree lacks leaves of the set {units.name!r}"
        raise MismatchError(listing(title, missing, _advice_on_paths(units, indexed)))
    spans: dict[int, tuple[Span, ...]] = {}
    faults = []
    for place in units._places:
        i, span = position[place.path], place.span
        spans[i] = (*spans.get(i, ()), span)
        if not place.fits(indexed.leaves[i]):
            expected = f"{place.ndim} axes, with {span.length} positions on axis {span.axis}"
            detail = f"expected {expected}, found {describe(indexed.leaves[i])}"
            faults.append(Fault(FaultKind.SHAPE, place.path, detail))
    advice = "If the model has been cut since, call find_units again, on the new one."
    title = f"the set {units.name!r} was found in leaves of other shapes"
    refuse(title, faults, {FaultKind.SHAPE: advice})
    return spans


def _advice_on_paths(units: Units, indexed: IndexedLeaves) -> str:
    unread = (path for path in indexed.index.paths if path not in units._read)
    if change := missed_prefix(units.paths, unread):
        return f"The paths miss by a prefix. Use units.rebase({change.old!r}, {change.new!r})."
    return "Pass the tree that find_units was given, or call find_units on this one."


def paths_read(units: Units) -> frozenset[str]:
    """Return the paths of all the leaves that a set's function reads."""
    return units._read
