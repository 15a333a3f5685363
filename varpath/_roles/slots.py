"""Finding the parameter that each optimizer slot belongs to. An ambiguous case is an error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping

from varpath._core.compare import Fault, Fixes, refuse
from varpath._core.errors import at, first_few
from varpath._core.index import IndexedTree
from varpath._core.leaves import describe, shape_of
from varpath._core.spelling import is_under, parent_of
from varpath._core.types import T, Tree
from varpath._roles.states import (
    Optimizers,
    OptimizerStates,
    SlotTree,
    check_optimizers,
    find_states,
)
from varpath._select.matchers import Scope
from varpath._select.selection import Selection, same_part
from varpath._select.selectors import Selector, SelectorLike, as_selector, build, evaluate

REINITIALISE_OPTIMIZER = (
    "Change the parameters alone, and initialise this optimizer again from them."
)
_DECLARE = (
    "Name its parameters with optimizers={state's path: its parameters' path}, or with "
    "None for the parameters' path if they are not in this tree."
)


def affected_slots(
    states: OptimizerStates,
    changes: Mapping[int, T],
    same: Callable[[T, T], bool],
    done: Container[str] = (),
) -> dict[int, int]:
    """Map the position of each slot of a changed parameter to that of the parameter.

    `changes` says what is done to each selected leaf. A slot may have several possible owners,
    if the `same` is done to all of them. The states in `done` are passed over.
    """
    parameters = [i for i in changes if i not in states.root_of]
    owner_of: dict[int, int] = {}
    faults: list[Fault] = []
    for parameter in parameters:
        for slot in states.slots_of.get(parameter, ()):
            if slot.position in owner_of or states.root_of[slot.position] in done:
                continue
            # If a possible owner is not selected, the slot would keep its own selection.
            outcomes = [i if i in changes else slot.position for i in slot.parameters]
            if all(i in changes and same(changes[i], changes[parameter]) for i in outcomes):
                owner_of[slot.position] = parameter
            else:
                owners = first_few(states.nearest_owners(slot.slot_tree), 4)
                faults.append(
                    Fault("value", slot.slot_tree.path, f"could belong to any of {owners}")
                )
    for slot_tree in states.unmatched:
        if states.root_of[min(slot_tree.suffixes)] not in done:
            faults += _check_unmatched(slot_tree, [states.index.paths[i] for i in parameters])
    faults += _check_lookalikes(states, changes)
    advice: Fixes = {"value": _DECLARE, "shape": REINITIALISE_OPTIMIZER}
    refuse("cannot tell which slots go with the selection", faults, advice)
    return owner_of


def _check_unmatched(slot_tree: SlotTree, changed: list[str]) -> list[Fault]:
    """Report state that has no parameters' structure, if it may depend on a changed one."""
    if slot_tree.params_root is not None:
        changed = [path for path in changed if is_under(path, slot_tree.params_root)]
    keys = set("".join(slot_tree.suffixes.values()).split("/"))
    names = {key for key in keys if key and not key.isdecimal()}
    if names:  # Its keys name the parameters that it may depend on.
        changed = [path for path in changed if path.rpartition("/")[2] in names]
    if not changed:
        return []
    detail = f"is not laid out like any parameters, but may depend on {first_few(changed)}"
    faults = [Fault("shape", slot_tree.path, detail)]
    # optimizers= helps only if the state may belong to other parameters than those assumed.
    if slot_tree.params_root is None or slot_tree.has_candidates:
        faults.append(Fault("value", slot_tree.path, detail))
    return faults


def _check_lookalikes(states: OptimizerStates, changed: Container[int]) -> Iterator[Fault]:
    """Report a named tuple that may be the state of someone's own optimizer."""
    if not states.lookalikes:
        return
    index = states.index
    # A type that holds a selected leaf is a container of parameters, or is being changed anyway.
    containers = set()
    for node in index.nodes:
        if hasattr(node.type, "_fields") and any(i in changed for i in index.below(node.path)):
            containers.add(node.type)
    for slot_tree in states.lookalikes:
        if states.types[parent_of(slot_tree.path)] in containers:
            continue
        for owner in slot_tree.owners:
            paths = [owner + suffix for suffix in slot_tree.suffixes.values()]
            if any(index.position[path] in changed for path in paths):
                detail = f"is laid out like {at(owner)}, so it may be an optimizer's state"
                yield Fault("value", slot_tree.path, detail)
                break


def slot_shape_faults(indexed: IndexedTree[Tree], owners: Mapping[int, int]) -> list[Fault]:
    """Report the slots whose elements do not line up with their parameter's."""
    paths, leaves = indexed.index.paths, indexed.leaves
    return [
        Fault(
            "shape",
            paths[slot],
            f"this slot is {describe(leaves[slot])}, "
            f"but {at(paths[owner])} is {describe(leaves[owner])}",
        )
        for slot, owner in sorted(owners.items())
        if shape_of(leaves[slot]) != shape_of(leaves[owner])
    ]


def with_slots(where: SelectorLike, /, *, optimizers: Optimizers = None) -> Selector:
    """Select what `where` does, and the optimizer slots of those parameters.

    Args:
        where: Any selector. If it takes part of a parameter, so it does of each slot.
        optimizers: `{state's path: its parameters' path}`, for a tree that leaves this open.
            In a train state, `params` owns `opt_state`. `None` says that a state has no
            parameters in the tree.

    Raises:
        MismatchError: When it is used, if a slot may be affected and has no certain owner, or
            if part of a parameter is selected and its slot has another shape.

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
    states = find_states(scope.indexed, optimizers)
    changes = {i: selection.parts.get(i) for i in selection.positions}
    marks, parts, in_part = scope.nothing(), {}, {}
    for slot, owner in affected_slots(states, changes, same_part).items():
        if owner not in selection.parts:
            marks[slot] = True
            continue
        part = selection.parts[owner]
        members = range(len(states.members(slot)))
        if members and all(axis in members for axes, _ in part.lines() for axis in axes):
            marks[slot], parts[slot] = True, part  # Every slot has these axes, whatever its shape.
        elif not states.has_no_units(slot):
            marks[slot], parts[slot], in_part[slot] = True, part, owner
    faults = slot_shape_faults(scope.indexed, in_part)
    refuse("cannot select these units in the slots", faults, {"shape": REINITIALISE_OPTIMIZER})
    return selection | Selection(marks, parts)
