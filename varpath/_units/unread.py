"""Arrays that the model's function does not read, and that may count its units all the same."""

from collections.abc import Container, Mapping

import numpy as np

from varpath._core.arrays.leaves import shape_of
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.index import IndexedLeaves
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike
from varpath._units.cuts import Cuts

_ADVICE = (
    "If they count the units, call find_units on a function that reads them too. It can run the "
    "model in both its modes, or a target network beside the online one: "
    "jax.vmap(apply, (0, None))(jax.tree.map(lambda *w: jnp.stack(w), online, target), x).\n"
    "If they do not, name them in take's `leave`, as in leave=exact(*table.unused)."
)


def left_alone(indexed: IndexedLeaves, leave: SelectorLike, cuts: Mapping[int, Cuts]) -> set[int]:
    """Return the positions that `leave` selects. Raise if one of them is cut."""
    if leave is None:
        return set()
    positions = whole_leaves(leave, indexed, "`leave` names whole leaves.", required=True)
    paths = indexed.index.paths
    faults = [Fault(FaultKind.VALUE, paths[i], "counts the units") for i in positions if i in cuts]
    advice = "`leave` is only for arrays that fn does not read."
    refuse("`leave` names leaves that must be cut", faults, {FaultKind.VALUE: advice})
    return set(positions)


def refuse_unread(
    indexed: IndexedLeaves,
    read: Container[str],
    cuts: Mapping[int, Cuts],
    settled: Container[int],
) -> None:
    """Raise if an array that is neither read nor `settled` has an axis as long as a cut one."""
    unread = {}
    for i, path in enumerate(indexed.index.paths):
        if path not in read and i not in cuts and i not in settled:
            unread[path] = shape_of(indexed.leaves[i])
    if not any(unread.values()):
        return
    cuts_of_model = {i: cuts[i] for i in cuts if i not in settled}
    leaf_of_length = _changed_lengths(indexed, cuts_of_model)
    faults = []
    for path, shape in unread.items():
        if lengths := [length for length in shape if length in leaf_of_length]:
            detail = f"{shape} has an axis of {lengths[0]}, as {leaf_of_length[lengths[0]]} has"
            faults.append(Fault(FaultKind.VALUE, path, detail))
    title = "fn does not read these arrays, so nothing shows whether they count the units"
    refuse(title, faults, {FaultKind.VALUE: _ADVICE})


def _changed_lengths(indexed: IndexedLeaves, cuts: Mapping[int, Cuts]) -> dict[int, str]:
    """Return the lengths of the axes that are cut or reordered, each with a leaf that has one."""
    leaf_of_length: dict[int, str] = {}
    for i, leaf_cuts in cuts.items():
        for axis, positions in leaf_cuts.items():
            length = shape_of(indexed.leaves[i])[axis]
            if positions.shape[-1] != length or (positions != np.arange(length)).any():
                leaf_of_length.setdefault(length, indexed.index.paths[i])
    return leaf_of_length
