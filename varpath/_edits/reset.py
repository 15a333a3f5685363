"""`reset`: taking the selected leaves from a fresh tree."""

from __future__ import annotations

import inspect

import jax
import numpy as np

from varpath._core.arrays.casts import holds_exactly
from varpath._core.arrays.leaves import (
    FLOATING,
    describe,
    is_abstract,
    is_array,
    is_traced,
    kind_of,
    shape_of,
    spec_of,
)
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import brief, first_few
from varpath._core.tree.index import Index, IndexedTree, index_tree
from varpath._core.tree.prefixes import missed_prefix, moved_in_python
from varpath._core.tree.template import Options, fill, index_template
from varpath._core.types import Array, Leaf, T, Tree
from varpath._roles.copies import parameter_copies, refuse_stale_copies
from varpath._roles.followers import with_followers
from varpath._roles.roles import (
    has_optimizer,
    model_state,
    optimizer_leaves,
    optimizer_state,
    settings,
    weight_mask,
    weights,
)
from varpath._roles.shared_state import check_fresh_slots, check_shared_state
from varpath._roles.states import Optimizers, check_optimizers, find_states
from varpath._select.resolution import resolve
from varpath._select.selection import Part, Selection
from varpath._select.selectors import SelectorLike, as_typed

_ADVICE: Advice = {
    FaultKind.MISSING: "Build `fresh` the way the tree was built, so that it has the same paths.",
    FaultKind.DTYPE: "To convert dtypes, pass transfer(tree, fresh, cast=True, allow_missing=True) "
    "as `fresh`.",
}


def reset(
    tree: T,
    /,
    where: SelectorLike,
    fresh: Tree,
    *,
    when: Array | bool = True,
    optimizers: Optimizers = None,
) -> T:
    """Take the selected leaves from `fresh`, by path.

    What belongs to a weight is reset with it: its optimizer slots, the running statistics of a
    layer whose weights are all reset, and Adam's count if all its moments are.

    Args:
        tree: Any pytree. The result keeps its containers and shardings.
        where: The leaves, or parts of leaves, to replace.
        fresh: A tree with those paths, in containers of any type. Or a function of no arguments
            that builds one, and then runs only when something is reset.
        when: Whether to reset. It may be traced, as `step % 100 == 0` is. With one bool for each
            member of a population, it resets those members.
        optimizers: `{state's path: its parameters' path}`, for a tree that leaves this open, as
            in `with_slots`.

    Raises:
        NoMatchError: If `where`, or part of it, matches nothing.
        MismatchError: If `fresh` lacks a leaf that is reset, or has another shape or dtype there;
            if it is unclear which slots belong to the selected weights; or if an optimizer's
            count is selected with only some of the parameters that it serves.

    Examples:
        >>> vp.reset({"body": 1.0, "head": 2.0}, "head", {"body": 0.0, "head": 0.0})
        {'body': 1.0, 'head': 0.0}
    """
    check_optimizers(optimizers)
    indexed = index_template(tree)
    named = resolve(where, indexed, required=True)
    flags = _as_flags(when)
    selection = _to_reset(indexed, named, flags, optimizers)
    is_function = _is_function(fresh)

    def new_leaves() -> dict[str, Leaf]:
        source = fresh() if is_function else fresh
        return selection.chosen(indexed, _fresh_values(indexed, selection, source, where))

    def old_leaves() -> dict[str, Leaf]:
        return indexed.by_path(selection.positions)

    if is_function and is_traced(flags):
        return indexed.replace(jax.lax.cond(flags.any(), new_leaves, old_leaves))
    if is_traced(flags) or np.any(jax.device_get(flags)):
        return indexed.replace(new_leaves())
    if not is_function:
        new_leaves()  # So that a mistake shows in the first step, and not at the first reset.
    return indexed.replace({})


def _is_function(fresh: object) -> bool:
    """Tell a function from a tree. A module is callable too, but is a pytree."""
    if not (callable(fresh) and jax.tree_util.all_leaves([fresh])):
        return False
    try:
        inspect.signature(fresh).bind()
    except TypeError:
        raise VarpathError(
            f"fresh is a tree, or a function of no arguments that builds one, not {brief(fresh)} "
            "that needs some. Wrap the call, as in `lambda: new_state(key)`."
        ) from None
    return True


def _as_flags(when: Array | bool) -> Array:
    flags = when if is_array(when) else np.asarray(when)
    if kind_of(flags) != "bool":
        raise VarpathError(
            f"when is a bool, or one for each member, not {describe(flags)}. Compare it, as in "
            "`step % 100 == 0`."
        )
    return flags


def _to_reset(
    indexed: IndexedTree[Tree], named: Selection, flags: Array, optimizers: Optimizers
) -> Selection:
    """Add what belongs to the named leaves, check the optimizer's state, and apply `when`."""
    index = indexed.index
    # Plain SGD has no state, but the `step` beside it still follows the members of a population.
    is_for_members = bool(flags.shape or named.parts) and has_optimizer(index)
    has_state = optimizers or optimizer_leaves(index) or is_for_members
    states = find_states(indexed, optimizers) if has_state else None
    selection = with_followers(indexed, states, named)
    if states:
        check_shared_state(states, selection)
        check_fresh_slots(indexed, states, selection)
    refuse_stale_copies(indexed, indexed.by_path(selection.positions), optimizers)
    if flags.shape:
        return with_followers(indexed, states, _only_where(flags, indexed, named))
    return _only_where(flags, indexed, selection) if is_traced(flags) else selection


def _fresh_values(
    indexed: IndexedTree[Tree], selection: Selection, fresh: Tree, where: SelectorLike
) -> dict[str, Leaf]:
    """Return what `fresh` has for the selected leaves, fitted to them, or raise."""
    expected = indexed.by_path(selection.positions)
    found = _by_path_in(indexed.index, index_tree(fresh))
    _widen_slots(indexed, selection, found)
    values, faults = fill(expected, found, Options(allow_extra=True), indexed.path_aliases)
    if not faults:
        return values
    unused = [path for path in found if path not in indexed.index.position]
    change = missed_prefix(expected, unused)
    missing = [fault.path for fault in faults if fault.kind.is_missing]
    if not (change and all(change.apply(path) in found for path in missing)):
        _refuse_lack_of_state(indexed, selection, missing, unused, where)
    hint = ""
    if change:
        hint = f"The paths miss by one prefix. Pass {moved_in_python('fresh', change)} as `fresh`."
    refuse("`fresh` does not match the selected leaves", faults, _ADVICE, unused, hint=hint)
    return values


def _widen_slots(indexed: IndexedTree[Tree], selection: Selection, found: dict[str, Leaf]) -> None:
    """Convert fresh slots to the wider dtype that a float32 gradient has given the tree's."""
    for i in optimizer_leaves(indexed.index).keys() & selection.positions:
        path, slot = indexed.index.paths[i], indexed.leaves[i]
        value: Leaf = found.get(path)
        if is_array(value) and is_array(slot) and value.dtype != slot.dtype:
            is_float = kind_of(value) in FLOATING and kind_of(slot) in FLOATING
            if is_float and holds_exactly(slot.dtype, value.dtype) and not is_abstract(value):
                found[path] = value.astype(slot.dtype)


def _refuse_lack_of_state(
    indexed: IndexedTree[Tree],
    selection: Selection,
    missing: list[str],
    unused: list[str],
    where: SelectorLike,
) -> None:
    """Raise if `fresh` is only a model's weights, or lacks some other state that is reset."""
    index = indexed.index
    state = optimizer_state(index) | model_state(index)
    lacking = [path for path in missing if index.position[path] in state]
    if not lacking:
        return
    advice = (
        "Pass a whole fresh tree, with its optimizer and statistics, built as this one was. For a "
        "train state, that is TrainState.create(apply_fn=model.apply, tx=tx, **model.init(key, x))."
    )
    selected_weights = indexed.by_path(np.flatnonzero(selection.mask & weight_mask(indexed)))
    if selected_weights and not (selection.parts or parameter_copies(indexed)):
        change = missed_prefix(selected_weights, unused)
        source = moved_in_python("fresh", change) if change else "fresh"
        only_weights = as_typed(weights & where)
        advice += (
            f" To replace the weights alone, use transfer(tree, {source}, where={only_weights})."
        )
    raise MismatchError(
        f"`fresh` lacks state that must be reset with the weights ({first_few(lacking)}).\n{advice}"
    )


def _by_path_in(index: Index, source: IndexedTree[Tree]) -> dict[str, Leaf]:
    """Return a tree's leaves, also by the paths that they have where `index` has boxes."""
    leaves = source.by_path()
    if not index.boxes:
        return leaves
    return {index.unboxed(path): leaf for path, leaf in leaves.items()} | leaves


def _only_where(flags: Array, indexed: IndexedTree[Tree], selection: Selection) -> Selection:
    """Keep of a selection the members, or all the elements, for which `when` is true."""
    shape = shape_of(flags)
    # Functions and settings are part of the program, so a traced value cannot choose them.
    arrays = [i for i in selection.positions if spec_of(indexed.leaves[i]) or i in indexed.hidden]
    arrays = sorted(set(arrays) - set(settings(indexed)))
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
    mask = np.zeros_like(selection.mask)
    mask[arrays] = True
    part = Part({tuple(range(len(shape))): flags})
    return selection & Selection(mask, dict.fromkeys(arrays, part))
