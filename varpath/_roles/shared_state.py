"""Checking that a reset leaves an optimizer's shared state, such as its count, right for all."""

import itertools

import numpy as np

from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import parent_of
from varpath._core.types import Tree
from varpath._roles.optimizers import is_branch, states_that_start_at_zero
from varpath._roles.states import OptimizerStates
from varpath._select.selection import Selection, same_part


def check_shared_state(states: OptimizerStates, selection: Selection) -> None:
    """Raise if shared state is reset with some, but not all, of the parameters that it serves."""
    is_whole = selection.whole_mask()
    shared = []
    for i in np.flatnonzero(is_whole).tolist():
        if i in states.root_of and i not in states.possible_parameters:
            shared.append((i, parent_of(states.index.paths[i])))
    for root in states.roots:
        shared += [(i, root) for i in states.step_beside(root) if is_whole[i]]

    faults = []
    for i, holder in shared:
        path = states.index.paths[i]
        if not states.is_declared_unrelated(holder) and (
            kept := _left_out(states, holder, selection)
        ):
            faults.append(Fault(FaultKind.VALUE, path, f"also serves {first_few(kept)}"))
    advice = (
        "Leave the shared state out, as `where & weights` does. To restart it for every layer, "
        "reset it in a call of its own."
    )
    title = "this optimizer state is shared with parameters that are not reset"
    refuse(title, faults, {FaultKind.VALUE: advice})


def _left_out(states: OptimizerStates, holder: str, selection: Selection) -> list[str]:
    """Return what the state in `holder` serves and is not reset, if some of what it serves is."""
    optimizer = _optimizer_around(states, holder)
    is_whole = selection.whole_mask()
    for served in _served_slots(states, optimizer) or _served_weights(states, optimizer):
        if any(selection.mask[positions].any() for positions in served):
            kept = [positions[0] for positions in served if not is_whole[positions].any()]
            if kept:
                return [states.index.paths[i] for i in kept]
    return []


def _optimizer_around(states: OptimizerStates, holder: str) -> str:
    """Go up from a state to the first container that has slots, or to the end of its optimizer.

    A schedule's count lies in `/opt_state/1`, and serves the moments in `/opt_state/0`.
    """
    index, path = states.index, holder
    while path and not _served_slots(states, path) and not is_branch(states.types.get(path)):
        parent = parent_of(path)
        is_inside = all(i in states.root_of for i in index.below(parent))
        leaves_root = path in states.roots and states.types[parent] is not tuple
        if leaves_root or not is_inside:
            break
        path = parent
    return path


_Served = list[list[int]]  # For each parameter of one model, the leaves that show if it is reset.


def _served_slots(states: OptimizerStates, optimizer: str) -> list[_Served]:
    """Return an optimizer's slots, if it has any, by the parameters that they are for."""
    slots: dict[tuple[int, ...], list[int]] = {}
    for i in states.index.below(optimizer):
        if i in states.possible_parameters:
            slots.setdefault(tuple(states.possible_parameters[i]), []).append(i)
    return [list(slots.values())] if slots else []


def _served_weights(states: OptimizerStates, optimizer: str) -> list[_Served]:
    """Return the weights of each model that an optimizer with no slots may serve."""
    index = states.index
    if is_branch(states.types.get(optimizer)):
        # The labels are not stored. Only the sole branch without slots shows which are its own.
        branches = [node.path for node in index.nodes if is_branch(node.type)]
        if sum(not _served_slots(states, branch) for branch in branches) > 1:
            return []
    models = [states.params_root(optimizer)]
    if models == [None]:
        models = list(states.children[parent_of(optimizer)])
    served = []
    for model in models:
        weights = set(states.weights_under(model or ""))
        served.append([[i] for i in sorted(weights - states.slots_of.keys())])
    return served


def check_fresh_slots(
    indexed: IndexedTree[Tree], states: OptimizerStates, selection: Selection
) -> None:
    """Raise if slots are reset without the count that their optimizer needs to set them up."""
    index = indexed.index
    faults = []
    for path in index.cached(states_that_start_at_zero, lambda: states_that_start_at_zero(indexed)):
        slots = [i for i in index.below(path) if i in states.possible_parameters]
        counts = index.below(f"{path}/count")
        for count, slot in itertools.product(counts, slots):
            if selection.mask[slot] and not _covers(selection, count, slot):
                faults.append(Fault(FaultKind.VALUE, path, f"is a {states.types[path].__name__}"))
    advice = (
        "Give the layer an optimizer of its own, with optax.multi_transform and the layer's name "
        "as its label. That name then selects its count too."
    )
    title = "this optimizer sets its slots up when its count is 0, but the count is not reset"
    refuse(title, faults, {FaultKind.VALUE: advice})


def _covers(selection: Selection, count: int, slot: int) -> bool:
    """Tell whether a count is reset for every member for which some of a slot is."""
    part = selection.parts.get(count)
    is_alike = part is None or same_part(part, selection.parts.get(slot))
    return bool(selection.mask[count]) and is_alike
