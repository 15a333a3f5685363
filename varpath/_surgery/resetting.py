"""`reset`: taking the selected leaves from a fresh tree."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from varpath._core.errors import VarpathError
from varpath._core.faults import Advice, Fault, FaultKind, refuse
from varpath._core.filling import Options, fill, index_template
from varpath._core.index import Index, IndexedTree, index_tree
from varpath._core.leaves import describe, is_array, is_traced, kind_of, shape_of, spec_of
from varpath._core.prefixes import missed_prefix, moved_in_python
from varpath._core.types import Array, Leaf, Leaves, T, Tree
from varpath._roles.copies import refuse_stale_copies
from varpath._roles.followers import with_their_slots, with_their_state
from varpath._roles.roles import optimizer_leaves, settings
from varpath._roles.shared_state import check_fresh_slots, check_shared_state
from varpath._roles.states import find_states
from varpath._roles.with_slots import declared_optimizers
from varpath._select.resolve import resolve_some
from varpath._select.selection import Part, Selection
from varpath._select.selectors import SelectorLike

_ADVICE: Advice = {
    FaultKind.MISSING: "Build `fresh` the way the tree was built, so that it has the same paths.",
    FaultKind.DTYPE: "To convert dtypes, use transfer(tree, fresh, where=..., cast=True).",
}


def reset(tree: T, /, where: SelectorLike, fresh: Tree, *, when: Array | bool = True) -> T:
    """Take the selected leaves from `fresh`, by path.

    A weight's optimizer slots are reset with it, unless `fresh` has no optimizer state. An Equinox
    layer's running statistics follow it in the same way.

    Args:
        tree: Any pytree. The result keeps its containers and shardings.
        where: The leaves, or parts of leaves, to replace.
        fresh: A tree with those paths, in containers of any type.
        when: Whether to reset. It may be traced, as `step % 100 == 0` is. With one bool for each
            member of a population, it resets those members.

    Raises:
        NoMatchError: If `where`, or part of it, matches nothing.
        MismatchError: If `fresh` lacks a selected leaf, or has another shape or dtype there;
            if it is unclear which slots belong to the selected weights; or if an optimizer's
            count is selected with only some of the parameters that it serves.

    Examples:
        >>> vp.reset({"body": 1.0, "head": 2.0}, "head", {"body": 0.0, "head": 0.0})
        {'body': 1.0, 'head': 0.0}
    """
    indexed = index_template(tree)
    (selection,) = resolve_some([where], indexed)
    source = index_tree(fresh)
    found = _by_path_in(indexed.index, source)
    selection = with_their_state(indexed, selection, found)
    declared = declared_optimizers(where)
    if declared or optimizer_leaves(indexed.index):
        states = find_states(indexed, declared)
        if optimizer_leaves(source.index) or _has_any(found, indexed.index, states.root_of):
            selection = with_their_slots(indexed, states, selection)
        check_shared_state(states, selection)
        check_fresh_slots(indexed, states, selection)
    expected = indexed.by_path(selection.positions)
    values, faults = fill(expected, found, Options(allow_extra=True), indexed.path_aliases)
    if faults:
        title = "`fresh` does not match the selected leaves"
        unused = [path for path in found if path not in indexed.index.position]
        hint = ""
        if change := missed_prefix(expected, unused):
            hint = (
                f"The paths miss by one prefix. Pass {moved_in_python('fresh', change)} as `fresh`."
            )
        refuse(title, faults, _ADVICE, unused, hint=hint)
    refuse_stale_copies(indexed, values)
    if when is not True:
        selection = selection & _chosen_by(when, indexed, selection)
        values = {p: values[p] for p in indexed.by_path(selection.positions) if p in values}
    return selection.replace(indexed, values)


def _by_path_in(index: Index, source: IndexedTree[Tree]) -> dict[str, Leaf]:
    """Return a tree's leaves, also by the paths that they have where `index` has boxes."""
    leaves = source.by_path()
    if not index.boxes:
        return leaves
    return {index.unboxed(path): leaf for path, leaf in leaves.items()} | leaves


def _has_any(found: Leaves, index: Index, positions: Iterable[int]) -> bool:
    return any(index.paths[i] in found for i in positions)


def _chosen_by(when: Array | bool, indexed: IndexedTree[Tree], selection: Selection) -> Selection:
    """Select the members, or all the elements, for which `when` is true."""
    flags = when if is_array(when) else np.asarray(when)
    if kind_of(flags) != "bool":
        raise VarpathError(
            f"when is a bool, or one for each member, not {describe(flags)}. Compare it, as in "
            "`step % 100 == 0`."
        )
    shape = shape_of(flags)
    # Functions and settings are part of the program, so a traced value cannot choose them.
    arrays = [i for i in selection.positions if spec_of(indexed.leaves[i])]
    arrays = sorted(set(arrays) - set(settings(indexed)))
    if not (shape or is_traced(flags)):
        return Selection(np.full_like(selection.marks, bool(flags)))
    faults = []
    for path, leaf in indexed.by_path(arrays).items():
        if shape_of(leaf)[: len(shape)] != shape:
            faults.append(Fault(FaultKind.SHAPE, path, f"is {describe(leaf)}"))
    advice = "Select only the leaves whose leading axes count the members."
    refuse(
        f"`when` has shape {shape}, but these do not start with it",
        faults,
        {FaultKind.SHAPE: advice},
    )
    marks = np.zeros_like(selection.marks)
    marks[arrays] = True
    return Selection(marks, dict.fromkeys(arrays, Part({tuple(range(len(shape))): flags})))
