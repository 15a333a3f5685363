"""Finding a set that is already known among the dimensions of another trace."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from varpath._core.errors.exceptions import NoMatchError
from varpath._core.errors.messages import at
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Tree
from varpath._trace.analysis.batch_axes import count_batch_dims
from varpath._trace.dimensions.algebra import Dim, concatenation, product
from varpath._trace.dimensions.operation import Joiner
from varpath._trace.dimensions.values import Dims
from varpath._trace.replay.new_widths import why_no_set
from varpath._trace.replay.recorder import Recorder
from varpath._units.spans import Span
from varpath._units.units import Units, places_of


class KnownSet(NamedTuple):
    """A set, and its spans by the paths of their leaves."""

    units: Units
    spans: Mapping[str, tuple[Span, ...]]


def locate(joiner: Joiner, dims_of: Mapping[str, Dims], sets: Sequence[KnownSet]) -> list[Dim]:
    """Return an atom for each set, which lies wherever the set does. Raise if it is not free."""
    joiner.site = None
    atoms = [Dim(known.units.size) for known in sets]
    for atom, known in zip(atoms, sets, strict=True):
        for path in filter(dims_of.__contains__, known.spans):
            for span in known.spans[path]:
                joiner.merge([(dims_of[path][span.axis],), (_around(atom, span),)])
    for atom, known in zip(atoms, sets, strict=True):
        if reason := why_no_set(atom):
            raise NoMatchError(
                f"{known.units.name!r} is no set in fn, whose result may depend on the order of "
                f"these units: {reason}"
            )
    return [atom.root() for atom in atoms]


def _around(atom: Dim, span: Span) -> Dim:
    """Return the dimension of a whole axis, in which an atom lies at a span."""
    dim = product(atom, Dim(span.inner))
    for outer, before, after in span.frames:
        terms = [Dim(before), product(Dim(outer), dim), Dim(after)]
        dim = concatenation([term for term in terms if term.size])
    return dim


def batch_axes_of(
    recorder: Recorder,
    atoms: Sequence[Dim],
    sets: Sequence[KnownSet],
    dims_of: Mapping[str, Dims],
    indexed: IndexedTree[Tree],
) -> list[Dims]:
    """Return, for each set, the leading axes along which this trace keeps its units apart."""
    read = {indexed.index.paths[i] for i in recorder.uses.read}
    leading: dict[Dim, list[Dims]] = collections.defaultdict(list)
    for atom, known in zip(atoms, sets, strict=True):
        for place in places_of(known.units):
            if known.units.batch_dims and place.path in read:
                leading[atom].append(dims_of[place.path][: place.span.axis])
    counts = count_batch_dims(recorder.joiner, leading)
    axes = []
    for atom, known in zip(atoms, sets, strict=True):
        if atom in leading:
            axes.append(leading[atom][0][: counts[atom]])
        else:  # Nothing reads the set, so nothing mixes its members.
            axes.append((None,) * known.units.batch_dims)
    return axes


def refuse_other_places(
    atoms: Sequence[Dim], sets: Sequence[KnownSet], dims_of: Mapping[str, Dims]
) -> None:
    """Raise if the trace ties a set to positions that are not the set's, and so are not cut."""
    set_of: dict[Dim, KnownSet] = {}
    for atom, known in zip(atoms, sets, strict=True):
        if set_of.setdefault(atom, known) is not known:
            _refuse_tied(known, f"those of {set_of[atom].units.name!r}")
    for path, dims in dims_of.items():
        traced: collections.Counter[tuple[Dim, int]] = collections.Counter()  # Positions of a unit.
        for axis, dim in enumerate(dims):
            if dim is None:
                continue
            for atom, span in dim.spans(axis):
                if atom in set_of:
                    traced[atom, axis] += span.outer * span.inner
        for (atom, axis), count in traced.items():
            spans = [span for span in set_of[atom].spans.get(path, ()) if span.axis == axis]
            if count != sum(span.outer * span.inner for span in spans):
                _refuse_tied(set_of[atom], f"axis {axis} of {at(path)}")


def _refuse_tied(known: KnownSet, other: str) -> None:
    raise NoMatchError(
        f"{known.units.name!r} is no set in fn, which also ties its units to {other}. Call "
        "find_units on a function that uses all the arrays that fn does."
    )
