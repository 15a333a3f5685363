"""What is reset together with the selected weights, though the selector does not name it."""

import numpy as np

from varpath._core.errors import MismatchError
from varpath._core.index import IndexedTree
from varpath._core.types import Tree
from varpath._roles.roles import model_state
from varpath._roles.states import OptimizerStates
from varpath._roles.with_slots import select_slots
from varpath._select.selection import Selection, same_part

_WITHOUT_SLOTS = (
    "In reset, pass with_slots(where, optimizers=...) to name them. To leave the optimizer as it "
    "is, use transfer(tree, fresh, where=...)."
)


def with_their_slots(
    indexed: IndexedTree[Tree], states: OptimizerStates, selection: Selection
) -> Selection:
    """Add the slots of the selected weights. A selection that has a weight's slots is obeyed."""
    settled = _with_selected_slots(states, selection)
    marks = selection.marks.copy()
    marks[[*settled, *model_state(indexed.index) - states.slots_of.keys()]] = False
    if all(i in states.root_of for i in np.flatnonzero(marks).tolist()):
        return selection
    remaining = selection & Selection(marks)
    try:
        return selection | select_slots(indexed, states, remaining)
    except MismatchError as error:
        raise MismatchError(f"{error}\n{_WITHOUT_SLOTS}") from None


def _with_selected_slots(states: OptimizerStates, selection: Selection) -> set[int]:
    """Return the parameters that have a slot in the selection, with the same elements."""
    settled = set()
    for i in selection.positions:
        for parameter in states.possible_parameters.get(i, ()):
            if same_part(selection.parts.get(i), selection.parts.get(parameter)):
                settled.add(parameter)
    return settled
