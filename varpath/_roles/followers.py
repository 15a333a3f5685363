"""What is reset together with the selected weights, though the selector does not name it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from varpath._core.arrays.leaves import is_traced, shape_of
from varpath._core.errors.exceptions import MismatchError
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Tree
from varpath._roles.optimizers import bias_correction_counts
from varpath._roles.roles import model_state
from varpath._roles.states import OptimizerStates
from varpath._roles.statistics import stateful_layers
from varpath._roles.with_slots import select_slots
from varpath._select.selection import Part, Selection, same_part

_WITHOUT_SLOTS = "To leave the optimizer as it is, use transfer(tree, fresh, where=...)."


class _Dependents(NamedTuple):
    """Some leaves that are reset if all of some others are, for each index of the batch axes."""

    positions: Sequence[int]
    on: Sequence[int]
    batch_dims: int


def with_followers(
    indexed: IndexedTree[Tree], states: OptimizerStates | None, selection: Selection
) -> Selection:
    """Add the running statistics, the slots and the counts that belong to the selected weights."""
    selection = _with_dependents(indexed, selection, _statistics(indexed, selection))
    if states is None:
        return selection
    selection = _with_slots(indexed, states, selection)
    return _with_dependents(indexed, selection, _counts(states))


def _statistics(indexed: IndexedTree[Tree], selection: Selection) -> list[_Dependents]:
    dependents = []
    for layer in stateful_layers(indexed):
        if not selection.mask[layer.weights].all():
            continue
        is_named = any(selection.mask[positions].any() for positions in layer.candidates)
        if len(layer.candidates) == 1 or not is_named:
            statistics = layer.statistics(indexed.index)
            dependents.append(_Dependents(statistics, layer.weights, layer.batch_dims(indexed)))
    return dependents


def _counts(states: OptimizerStates) -> list[_Dependents]:
    index = states.index
    dependents = []
    for state, count in index.cached(bias_correction_counts, lambda: bias_correction_counts(index)):
        moments = [i for i in index.below(state) if i in states.possible_parameters]
        if moments:
            dependents.append(_Dependents([count], moments, len(states.shapes[count])))
    return dependents


def _with_dependents(
    indexed: IndexedTree[Tree], selection: Selection, dependents: Sequence[_Dependents]
) -> Selection:
    mask, parts = np.zeros_like(selection.mask), {}
    for each in dependents:
        if not selection.mask[each.on].all():
            continue
        if selection.parts.keys().isdisjoint(each.on):
            mask[each.positions] = True
        elif part := _selected_in_all(indexed, selection, each):
            mask[each.positions] = True
            parts.update(dict.fromkeys(each.positions, part))
    if not mask.any():
        return selection
    return selection | Selection(mask, parts).spread(indexed.aliases)


def _selected_in_all(
    indexed: IndexedTree[Tree], selection: Selection, dependents: _Dependents
) -> Part | None:
    """Return the indices of the batch axes at which all of some leaves are selected, if any."""
    batch_axes = tuple(range(dependents.batch_dims))
    parts = {i: selection.parts[i] for i in dependents.on if i in selection.parts}
    first = next(iter(parts.values()))
    if first.is_along(len(batch_axes)) and all(same_part(first, part) for part in parts.values()):
        return first
    batch = shape_of(indexed.leaves[dependents.positions[0]])[: len(batch_axes)]
    flags = np.ones(batch, bool)
    for i, part in parts.items():
        ndim = len(shape_of(indexed.leaves[i]))
        other_axes = tuple(range(len(batch_axes), ndim))
        flags = flags & part.mask(ndim).all(other_axes)
        if not (is_traced(flags) or flags.any()):
            return None
    return Part({batch_axes: flags})


def _with_slots(
    indexed: IndexedTree[Tree], states: OptimizerStates, selection: Selection
) -> Selection:
    # Where the owner of a slot is unclear, a selection that has a weight's slots is obeyed.
    obeyed = set(model_state(indexed.index) - states.slots_of.keys())
    for i in selection.positions:
        for parameter in states.possible_parameters.get(i, ()):
            if same_part(selection.parts.get(i), selection.parts.get(parameter)):
                obeyed.add(parameter)
    try:
        return selection | select_slots(indexed, states, selection, obeyed)
    except MismatchError as error:
        raise MismatchError(f"{error}\n{_WITHOUT_SLOTS}") from None
