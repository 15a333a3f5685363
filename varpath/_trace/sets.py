"""Turning the dimensions of a traced tree's leaves into a table of sets."""

import collections
from collections.abc import Iterable, Mapping

from varpath._core.index import IndexedTree
from varpath._core.leaves import shape_of
from varpath._core.types import Tree
from varpath._roles.states import optimizer_leaves
from varpath._trace.algebra import Dim
from varpath._trace.batch_axes import count_batch_dims
from varpath._trace.interpreter import Interpreter
from varpath._trace.uses import Use
from varpath._trace.values import Dims
from varpath._units.unit_table import UnitTable
from varpath._units.units import Place, Units


def build_table(
    interpreter: Interpreter, indexed: IndexedTree[Tree], dims_of: Mapping[int, Dims]
) -> UnitTable:
    """List the free atoms that are used in some leaf, and say why the other axes have none."""
    uses, in_optimizer = interpreter.uses, optimizer_leaves(indexed.index)
    paths = indexed.index.paths
    paths_of = {i: [paths[i]] for i in uses.read if i not in in_optimizer}
    for later, first in indexed.aliases.first_of.items():
        paths_of.get(first, []).append(paths[later])

    places: dict[Dim, list[Place]] = {}
    leading: dict[Dim, list[Dims]] = {}
    used: set[Dim] = set()
    for i, own_paths in paths_of.items():
        dims = dims_of[i]
        for axis, dim in enumerate(dims):
            spans = list(dim.spans(axis)) if dim else []
            incoming = uses.parts_used((i, axis), Use.INCOMING)
            outgoing = uses.parts_used((i, axis), Use.OUTGOING)
            used.update(incoming, outgoing, uses.parts_used((i, axis), Use.IN_WEIGHTS))
            for atom, span in spans:
                if atom.reason is None and atom.size > 1:
                    directions = atom in incoming or atom not in outgoing, atom in outgoing
                    own = [Place(path, len(dims), span, *directions) for path in own_paths]
                    places.setdefault(atom, []).extend(own)
                    leading.setdefault(atom, []).append(dims[:axis])
    # The rows of a table of positions that a short input does not reach are free, but no units.
    places = {atom: own for atom, own in places.items() if atom in used}

    read = frozenset(path for own in paths_of.values() for path in own)
    batch_dims = count_batch_dims(interpreter.joiner, {atom: leading[atom] for atom in places})
    sets = [
        Units(name, atom.size, batch_dims[atom], tuple(places[atom]), read)
        for atom, name in zip(places, _names(places.values()), strict=True)
    ]
    unused = [
        path
        for i, (path, leaf) in enumerate(indexed.by_path().items())
        if shape_of(leaf) and path not in read and i not in in_optimizer
    ]
    return UnitTable(sets, tuple(unused), indexed, _reasons(paths_of, dims_of))


def _names(sets: Iterable[list[Place]]) -> list[str]:
    """Name each set by its first leaf and axis, and number those that then have one name."""
    plain = [f"{places[0].path}:{places[0].span.axis}" for places in sets]
    totals, seen = collections.Counter(plain), collections.Counter[str]()
    names = []
    for name in plain:
        names.append(f"{name}#{seen[name]}" if totals[name] > 1 else name)
        seen[name] += 1
    return names


def _reasons(
    paths_of: Mapping[int, list[str]], dims_of: Mapping[int, Dims]
) -> dict[str, list[str]]:
    """Return, for each axis of each leaf that is read, why some of it is fixed; or else ""."""
    texts: dict[int, str] = {}  # Finding a line is slow, and many axes have one reason.

    def why(dim: Dim | None) -> str:
        fixed = [part for part in dim.walk() if part.reason] if dim else []
        if not fixed:
            return ""
        reason = max(fixed, key=lambda part: part.size).reason
        if id(reason) not in texts:
            texts[id(reason)] = str(reason)
        return texts[id(reason)]

    reasons = {i: list(map(why, dims_of[i])) for i in paths_of}
    return {path: reasons[i] for i, own in paths_of.items() for path in own}
