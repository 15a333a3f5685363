"""Finding the parameter that each optimizer slot belongs to. An ambiguous case is an error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping

from varpath._core.compare import Fault, refuse
from varpath._core.errors import at, first_few
from varpath._core.index import IndexedTree
from varpath._core.leaves import FLOATING, describe, kind_of, shape_of
from varpath._core.spelling import common_subtree, is_under, parent_of
from varpath._core.types import T, Tree
from varpath._roles.states import Optimizers, OptimizerStates, SlotTree, check_optimizers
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
    position = states.index.position
    changed = [states.index.paths[i] for i in changes if i not in states.positions]
    found, faults = {}, []
    for slot_tree in states.slot_trees if changed else []:
        if states.positions[next(iter(slot_tree.slots))] in done:
            continue
        if not slot_tree.owners:
            faults += _check_unmatched_state(states, slot_tree, changed)
            continue
        owners = nearest_owners(slot_tree, states.slot_trees)
        for slot, suffix in slot_tree.slots.items():
            parameters = [position[owner + suffix] for owner in owners]
            hit = [i for i in parameters if i in changes]
            if not hit:
                continue
            # If a possible owner is not selected, the slot would keep its own selection.
            outcomes = [i if i in changes else slot for i in parameters]
            if all(i in changes and same(changes[i], changes[hit[0]]) for i in outcomes):
                found[slot] = hit[0]
            else:
                detail = f"could belong to any of {first_few(owners, 4)}"
                faults.append(Fault("value", slot_tree.path, detail))
                break
    faults += _check_custom_states(states, changes)
    refuse(
        "cannot tell which slots go with the selection",
        faults,
        {"value": _DECLARE, "shape": REINITIALISE_OPTIMIZER},
    )
    return found


def parameters_of(states: OptimizerStates, root: str) -> list[int]:
    """Return the positions of the parameters that a state may belong to."""
    index = states.index

    def owned_by(path: str) -> list[int]:
        return [
            index.position[owner + suffix]
            for slot_tree in states.slot_trees
            if slot_tree.owners and is_under(slot_tree.path, path)
            for owner in nearest_owners(slot_tree, states.slot_trees)
            for suffix in slot_tree.slots.values()
        ]

    # A schedule's state has no slots. It goes with the other states of its `optax.chain`.
    is_in_chain = states.types.get(parent_of(root)) is tuple
    if owned := owned_by(root) or (owned_by(parent_of(root)) if is_in_chain else []):
        return owned
    members = states.members(index.below(root)[0])
    return [
        i
        for i in index.below(states.params_root(root) or "")
        if i not in states.positions
        and kind_of(states.leaves[i]) in FLOATING
        and shape_of(states.leaves[i])[: len(members)] == members
    ]


def _closeness(a: str, b: str) -> int:
    return common_subtree([a, b]).count("/")


def nearest_owners(slot_tree: SlotTree, slot_trees: list[SlotTree]) -> list[str]:
    """Rule out the farther owners that have an optimizer of their own, nearer to them."""
    best = max((_closeness(slot_tree.path, owner) for owner in slot_tree.owners), default=0)

    def is_taken(owner: str) -> bool:
        ours = _closeness(slot_tree.path, owner)
        others = (other for other in slot_trees if owner in other.owners)
        return ours < best and any(_closeness(other.path, owner) > ours for other in others)

    return [owner for owner in slot_tree.owners if not is_taken(owner)]


def _check_unmatched_state(
    states: OptimizerStates, slot_tree: SlotTree, changed: list[str]
) -> list[Fault]:
    """Report state that has no parameters' structure, if it may depend on a changed one."""
    if all(map(states.has_no_units, slot_tree.slots)):
        return []
    if slot_tree.params_root is not None:
        changed = [path for path in changed if is_under(path, slot_tree.params_root)]
    names = {
        key
        for suffix in slot_tree.slots.values()
        for key in suffix.split("/")
        if not key.isdecimal()
    }
    if names - {""}:  # Its keys name the parameters that it may depend on.
        changed = [path for path in changed if path.rpartition("/")[2] in names]
    if not changed:
        return []
    detail = f"is not laid out like any parameters, but may depend on {first_few(changed)}"
    faults = [Fault("shape", slot_tree.path, detail)]
    # optimizers= helps only if the state may belong to other parameters than those assumed.
    if slot_tree.params_root is None or slot_tree.has_candidates:
        faults.append(Fault("value", slot_tree.path, detail))
    return faults


def _check_custom_states(states: OptimizerStates, changes: Mapping[int, object]) -> Iterator[Fault]:
    """Report a named tuple that looks like the state of someone's own optimizer."""
    index = states.index
    tuples = [node for node in index.nodes if hasattr(node.type, "_fields")]
    # A type that holds a selected leaf is a container of parameters, or is being changed anyway.
    selected = {n.type for n in tuples if any(i in changes for i in range(n.start, n.stop))}
    for node in tuples:
        if (
            node.type in selected
            or node.start in states.positions
            or states.is_declared_unrelated(node.path)
        ):
            continue
        for field in states.children.get(node.path, []):
            if field in index.position and "State" not in node.type.__name__:
                continue  # A single array may have a parameter's shape by chance.
            slot_tree = states.slot_tree_at(field)
            for owner in slot_tree.owners:
                parameters = [index.position[owner + suffix] for suffix in slot_tree.slots.values()]
                if states.fits(slot_tree.slots, owner) and any(i in changes for i in parameters):
                    detail = f"is laid out like {at(owner)}, so it may be an optimizer's state"
                    yield Fault("value", field, detail)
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
    states = OptimizerStates(scope.indexed, optimizers)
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
