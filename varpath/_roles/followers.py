"""What is reset together with the selected weights, though the selector does not name it."""

import contextlib
from collections.abc import Container
from typing import NamedTuple

import jax
import numpy as np

from varpath._core.errors import MismatchError, at, first_few
from varpath._core.index import IndexedTree
from varpath._core.nodes import is_equinox, node_at
from varpath._core.spelling import parent_of, shared_depth
from varpath._core.types import Tree
from varpath._roles.roles import model_state, optimizer_leaves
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


class _Stateful(NamedTuple):
    """An Equinox layer, and one thing that it keeps in a `State`."""

    layer: str
    candidates: list[list[int]]  # Its leaves in each of the nearest `State`s that has it.


def with_their_state(
    indexed: IndexedTree[Tree], selection: Selection, available: Container[str]
) -> Selection:
    """Add the running statistics of the Equinox layers that are selected whole.

    Those whose paths are not `available` are left out.
    """
    index = indexed.index
    stateful = index.cached(_Stateful, lambda: _stateful_layers(indexed))
    if not stateful:
        return selection
    is_whole = selection.whole_marks()
    marks = np.zeros_like(is_whole)
    for layer, candidates in stateful:
        is_named = any(selection.marks[positions].any() for positions in candidates)
        if is_named or not is_whole[index.spans[layer]].all():
            continue
        if len(candidates) > 1:
            states = first_few([index.paths[positions[0]] for positions in candidates])
            raise MismatchError(
                f"the running statistics of {at(layer)} could be any of {states}. Select the right "
                "ones too, or reset each model with its own state, in a call of its own."
            )
        marks[candidates[0]] = [index.paths[i] in available for i in candidates[0]]
    return selection | Selection(marks)


def _stateful_layers(indexed: IndexedTree[Tree]) -> list[_Stateful]:
    index = indexed.index
    states = [node.path for node in index.nodes if is_equinox(node.type, "State")]
    if not states:
        return []
    # With its position in place of each leaf, a state tells us which leaves an index stands for.
    numbered = indexed.with_values(range(len(indexed.leaves)))
    stateful = []
    for node in index.nodes:
        layer = parent_of(node.path)
        if not (is_equinox(node.type, "StateIndex") and index.below(layer)):
            continue
        if index.below(layer)[0] in optimizer_leaves(index):
            continue
        by_depth: dict[int, list[list[int]]] = {}
        for state in states:
            with contextlib.suppress(KeyError):  # It is another model's state.
                positions = jax.tree.leaves(
                    node_at(numbered, state).get(node_at(numbered, node.path))
                )
                by_depth.setdefault(shared_depth(state, layer), []).append(positions)
        if by_depth:
            stateful.append(_Stateful(layer, by_depth[max(by_depth)]))
    return stateful
