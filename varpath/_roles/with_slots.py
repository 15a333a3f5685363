"""`with_slots`: a selection, together with the optimizer's state for it."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import FaultKind, refuse
from varpath._core.tree.index import IndexedLeaves
from varpath._roles.roles import has_optimizer
from varpath._roles.slots import REINITIALISE_OPTIMIZER, follow
from varpath._roles.states import Optimizers, OptimizerStates, check_optimizers, find_states
from varpath._select.matchers import Scope
from varpath._select.selection import Part, Selection, same_part
from varpath._select.selectors import Selector, SelectorLike, as_selector, build, evaluate


def with_slots(where: SelectorLike, /, *, optimizers: Optimizers = None) -> Selector:
    """Select what `where` does, and the optimizer slots of those parameters.

    Args:
        where: Any selector. If it takes part of a parameter, so it does of each slot.
        optimizers: `{state's path: its parameters' path}`, for a tree that leaves this open.
            In a train state, `params` owns `opt_state`. `None` says that a state has no
            parameters in the tree.

    Raises:
        MismatchError: When it is used, if the tree has no optimizer state, if a slot may be
            affected and has no certain owner, or if part of a parameter is selected and its slot
            has another shape.

    Examples:
        >>> params = {"b": jnp.ones(2), "w": jnp.ones(3)}
        >>> state = {"params": params, "opt_state": optax.trace(0.9).init(params)}
        >>> list(vp.to_dict(state, where=vp.with_slots("/params/w"), sep="/"))
        ['opt_state/trace/w', 'params/w']
    """
    check_optimizers(optimizers)
    inner, declared = as_selector(where), dict(optimizers or {})
    select = functools.partial(_select_with_slots, inner, declared)
    keywords = {"optimizers": declared} if declared else {}
    return build(select, with_slots, inner, **keywords)


def _select_with_slots(inner: Selector, optimizers: Optimizers, scope: Scope) -> Selection:
    selection = evaluate(inner, scope.for_all_leaves())
    if not (optimizers or has_optimizer(scope.indexed.index)):
        raise MismatchError(
            "with_slots() finds no optimizer state: the tree has none of optax's, and no key "
            "named opt_state. Pass the model and its optimizer's state in one tree. Name any other "
            "optimizer with optimizers={state's path: its parameters' path}. For the parameters "
            "alone, leave with_slots() out."
        )
    states = find_states(scope.indexed, optimizers)
    return selection | select_slots(scope.indexed, states, selection)


def select_slots(
    indexed: IndexedLeaves,
    states: OptimizerStates,
    selection: Selection,
    obeyed: Container[int] = (),
) -> Selection:
    """Select in each slot the elements that are selected in its parameter."""
    changes = {i: _Selected(selection.parts.get(i)) for i in selection.positions}
    followed, faults = follow(indexed, states, changes, obeyed)
    refuse(
        "cannot select these units in the slots", faults, {FaultKind.SHAPE: REINITIALISE_OPTIMIZER}
    )
    mask = np.zeros_like(selection.mask)
    mask[list(followed)] = True
    return Selection(mask, {i: change.part for i, change in followed.items() if change.part})


class _Selected(NamedTuple):
    """The selected elements of one leaf, as a `Change`."""

    part: Part | None

    @property
    def is_whole(self) -> bool:
        return self.part is None

    def same_as(self, other: _Selected) -> bool:
        return same_part(self.part, other.part)

    def on_members(self, count: int) -> _Selected | None:
        return self if count and self.part and self.part.is_along(count) else None
