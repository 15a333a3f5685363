"""Turning the dimensions of a traced tree's leaves into a table of sets."""

import collections
from collections.abc import Iterable, Mapping

from varpath._core.arrays.leaves import shape_of
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Tree, flattened
from varpath._roles.roles import optimizer_leaves
from varpath._trace.analysis.batch_axes import count_batch_dims
from varpath._trace.analysis.interpreter import Interpreter
from varpath._trace.analysis.uses import Use, Uses
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.values import Dims
from varpath._units.unit_table import UnitTable
from varpath._units.units import Place, Units


def build_table(
    interpreter: Interpreter, indexed: IndexedTree[Tree], dims_of: Mapping[int, Dims]
) -> UnitTable:
    """List the free atoms that are used in some leaf, and say why the other axes have none."""
    paths_of = _paths_read(interpreter.uses, indexed)
    places, leading = _places_of_atoms(interpreter.uses, paths_of, dims_of)
    batch_dims = count_batch_dims(interpreter.joiner, {atom: leading[atom] for atom in places})
    read = frozenset(flattened(paths_of.values()))
    sets = []
    for atom, name in zip(places, _names(places.values()), strict=True):
        sets.append(Units(name, atom.size, batch_dims[atom], tuple(places[atom]), read))

    in_optimizer = optimizer_leaves(indexed.index)
    unused = []
    for i, (path, leaf) in enumerate(indexed.by_path().items()):
        if shape_of(leaf) and path not in read and i not in in_optimizer:
            unused.append(path)
    return UnitTable(sets, tuple(unused), indexed, _reasons(paths_of, dims_of))


def _paths_read(uses: Uses, indexed: IndexedTree[Tree]) -> dict[int, list[str]]:
    """Return the paths of each leaf that is read, in that order. A shared variable has several."""
    paths, in_optimizer = indexed.index.paths, optimizer_leaves(indexed.index)
    paths_of = {i: [paths[i]] for i in uses.read if i not in in_optimizer}
    for later, first in indexed.aliases.first_of.items():
        if first in paths_of:
            paths_of[first].append(paths[later])
    return paths_of


def _places_of_atoms(
    uses: Uses, paths_of: Mapping[int, list[str]], dims_of: Mapping[int, Dims]
) -> tuple[dict[Dim, list[Place]], dict[Dim, list[Dims]]]:
    """Return where each free atom lies in the leaves, and the axes that come before it there."""
    places: dict[Dim, list[Place]] = collections.defaultdict(list)
    leading: dict[Dim, list[Dims]] = collections.defaultdict(list)
    used: set[Dim] = set()
    for i, paths in paths_of.items():
        dims = dims_of[i]
        for axis, dim in enumerate(dims):
            if dim is None:
                continue
            incoming = uses.parts_used((i, axis), Use.INCOMING)
            outgoing = uses.parts_used((i, axis), Use.OUTGOING)
            used.update(incoming, outgoing, uses.parts_used((i, axis), Use.IN_WEIGHTS))
            for atom, span in dim.spans(axis):
                if atom.reason or atom.size == 1:
                    continue
                directions = atom in incoming or atom not in outgoing, atom in outgoing
                places[atom] += [Place(path, len(dims), span, *directions) for path in paths]
                leading[atom].append(dims[:axis])
    # The rows of a table of positions that a short input does not reach are free, but no units.
    return {atom: places[atom] for atom in places if atom in used}, leading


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
        if dim is None:
            return ""
        fixed = [part for part in dim.walk() if part.reason]
        if not fixed:
            return ""
        reason = max(fixed, key=lambda part: part.size).reason
        if id(reason) not in texts:
            texts[id(reason)] = str(reason)
        return texts[id(reason)]

    reasons = {}
    for i, paths in paths_of.items():
        for path in paths:
            reasons[path] = list(map(why, dims_of[i]))
    return reasons
