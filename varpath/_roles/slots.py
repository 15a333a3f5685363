"""Giving each optimizer slot what its parameter gets. An ambiguous case is an error."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Protocol, Self, TypeVar

from varpath._core.arrays.leaves import describe, shape_of
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import at, first_few
from varpath._core.tree.index import IndexedLeaves
from varpath._core.tree.paths import is_under, parent_of
from varpath._roles.states import (
    OptimizerStates,
    SlotTree,
)

REINITIALISE_OPTIMIZER = (
    "Change the parameters alone, and initialise this optimizer again from them."
)
_DECLARE = (
    "Name its parameters with optimizers={state's path: its parameters' path}, or with "
    "None for the parameters' path if they are not in this tree."
)


class Change(Protocol):
    """What a call does to one leaf: which elements it selects, or along which axes it cuts."""

    @property
    def is_whole(self) -> bool:
        """Whether it is done to all elements alike, and so suits a leaf of any shape."""

    def same_as(self, other: Self) -> bool:
        """Tell whether two changes are known to be the same."""

    def on_members(self, count: int) -> Self | None:
        """Return what is done to whole members, which the first `count` axes index, if anything."""


C = TypeVar("C", bound=Change)


def follow(
    indexed: IndexedLeaves,
    states: OptimizerStates,
    changes: Mapping[int, C],
    obeyed: Container[int] = (),
) -> tuple[dict[int, C], list[Fault]]:
    """Return what is done to the optimizers' leaves, and the slots whose shape does not allow it.

    Take three members under `vmap`, with a kernel of shape `(3, 4, 8)`, moments of that shape, and
    a count of shape `(3,)`. A change along axis 2 goes to the moments alone. A change along axis 0
    goes to the count too, if all the parameters have it, and to slots of any other shape.

    It is no error if the slots of a parameter in `obeyed` are uncertain: they are left alone.
    """
    followed, done = _follow_members(states, changes)
    needs_same_shape = {}
    for slot, parameter in _owners(states, changes, done, obeyed).items():
        change = changes[parameter]
        on_members = change.on_members(len(states.members(slot)))
        if change.is_whole or (on_members and on_members.same_as(change)):
            followed[slot] = change
        elif not states.has_no_units(slot):
            followed[slot] = change
            needs_same_shape[slot] = parameter
        elif on_members:  # A statistic with one value for each member.
            followed[slot] = on_members
    faults = slot_shape_faults(indexed, needs_same_shape)
    paths = states.index.paths
    for slot in sorted(states.projected & needs_same_shape.keys()):
        parameter = needs_same_shape[slot]
        if states.shapes[slot] == states.shapes[parameter]:
            detail = f"holds a projection of {at(paths[parameter])}, not its elements"
            faults.append(Fault(FaultKind.SHAPE, paths[slot], detail))
    return followed, faults


def _follow_members(
    states: OptimizerStates, changes: Mapping[int, C]
) -> tuple[dict[int, C], set[str]]:
    """Give all of a vmapped optimizer what all its parameters get along the axes of members.

    Also return the states whose parameters get nothing else.
    """
    followed: dict[int, C] = {}
    done = set()
    for root in [*states.roots, *states.stateless_roots]:
        members = states.members_by_root.get(root, ())
        if not members or states.is_declared_unrelated(root):
            continue
        parameters = states.parameters_of[root]
        if not (parameters and all(i in changes for i in parameters)):
            continue
        first, *others = [changes[i].on_members(len(members)) for i in parameters]
        if not (first and all(other and other.same_as(first) for other in others)):
            continue
        for i in [*states.index.below(root), *states.step_beside(root)]:
            if states.shapes[i][: len(members)] == members:
                followed[i] = first
        if all(changes[i].same_as(first) for i in parameters):
            done.add(root)
    return followed, done


def _owners(
    states: OptimizerStates, changes: Mapping[int, C], done: Container[str], obeyed: Container[int]
) -> dict[int, int]:
    """Map the position of each slot of a changed parameter to that of the parameter.

    A slot may have several possible owners, if the same is done to all of them. The states in
    `done` are passed over.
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
            if all(i in changes and changes[i].same_as(changes[parameter]) for i in outcomes):
                owner_of[slot.position] = parameter
            elif parameter not in obeyed:
                owners = first_few(states.nearest_owners(slot.slot_tree), 4)
                faults.append(
                    Fault(FaultKind.VALUE, slot.slot_tree.path, f"could belong to any of {owners}")
                )
    in_doubt = [i for i in parameters if i not in obeyed]
    for slot_tree in states.unmatched:
        if states.root_of[min(slot_tree.suffixes)] in done:
            continue
        possible = states.weights_under(slot_tree.params_root or "")
        if possible and all(i in changes and changes[i].is_whole for i in possible):
            owner_of.update(dict.fromkeys(slot_tree.suffixes, possible[0]))
        else:
            faults += _check_unmatched(slot_tree, [states.index.paths[i] for i in in_doubt])
    faults += _check_lookalikes(states, {i for i in changes if i not in obeyed})
    advice: Advice = {FaultKind.VALUE: _DECLARE, FaultKind.SHAPE: REINITIALISE_OPTIMIZER}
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
    faults = [Fault(FaultKind.SHAPE, slot_tree.path, detail)]
    # optimizers= helps only if the state may belong to other parameters than those assumed.
    if slot_tree.params_root is None or slot_tree.has_candidates:
        faults.append(Fault(FaultKind.VALUE, slot_tree.path, detail))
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
                yield Fault(FaultKind.VALUE, slot_tree.path, detail)
                break


def slot_shape_faults(indexed: IndexedLeaves, owners: Mapping[int, int]) -> list[Fault]:
    """Report the slots whose elements do not line up with their parameter's."""
    paths, leaves = indexed.index.paths, indexed.leaves
    return [
        Fault(
            FaultKind.SHAPE,
            paths[slot],
            f"this slot is {describe(leaves[slot])}, "
            f"but {at(paths[owner])} is {describe(leaves[owner])}",
        )
        for slot, owner in sorted(owners.items())
        if shape_of(leaves[slot]) != shape_of(leaves[owner])
    ]
