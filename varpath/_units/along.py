"""`along`: the selector of some layers or units, stacked in a leaf or numbered in paths."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping

from varpath._core.arrays.batches import check_batch_dims
from varpath._core.arrays.leaves import is_traced
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at
from varpath._core.tree.index import Index
from varpath._roles.roles import model_state, optimizer_leaves
from varpath._roles.states import find_states
from varpath._select.matchers import Regex, Scope
from varpath._select.patterns import Pattern, before_number, numbered, numbers_in
from varpath._select.selection import Part, Selection
from varpath._select.selectors import Selector, as_selector, build, evaluate
from varpath._units.axes import (
    AXIS_ADVICE,
    AxesLike,
    Axis,
    find_axes,
    parse_axes,
    resolve_axes,
    selectors_in,
)
from varpath._units.indices import FILL_VALUE, Indices, IndicesLike
from varpath._units.spans import by_axis
from varpath._units.unit_table import UnitTable, chosen_sets
from varpath._units.units import Units, check_use


def along(
    indices: IndicesLike | Mapping[str, IndicesLike],
    axes: AxesLike | UnitTable | Pattern,
    *,
    batch_dims: int = 0,
) -> Selector:
    r"""Select some layers or units, inside the leaves that hold them.

    Args:
        indices: Ints, or one bool for each unit. Bools may be traced. In a list, a negative int
            counts from the end. With a table, `{name: indices}`.
        axes: `{where: axis}`, a `Units` or a `UnitTable`, as in `take`. A leaf named along two
            axes has both its rows and its columns selected. For layers that are not stacked, a
            regex with one group of digits, such as `r"block_(\d+)"`.
        batch_dims: How many leading axes of the named leaves count layers or members. `indices`
            then has those axes too, and gives each its own units. With a set or a table you can
            leave it out, since the rank of the indices gives it.

    Raises:
        VarpathError: If ints are traced, or an argument is of the wrong kind.
        MismatchError: When it is used, if an axis does not exist, the axes' lengths differ, a
            mask has another length, or an index is out of range.

    Examples:
        >>> tree = {"blocks": jnp.ones((3, 2)), "head": jnp.ones(2)}
        >>> vp.tree_map(jnp.zeros_like, tree, where=vp.along([0, 2], {"blocks": 0}))["blocks"]
        Array([[0., 0.],
               [1., 1.],
               [0., 0.]], dtype=float32)
    """
    check_batch_dims(batch_dims)
    if isinstance(axes, UnitTable):
        pairs = chosen_sets(indices, axes, batch_dims)
        return as_selector(
            [_along_set(Indices(choice, None, units.name), units) for choice, units in pairs]
        )
    if isinstance(axes, Units):
        return _along_set(Indices(indices, batch_dims or None, axes.name), axes)
    chosen = Indices(indices, batch_dims, repr(axes))
    if isinstance(axes, str | re.Pattern):
        if batch_dims:
            raise VarpathError("batch_dims is for stacked leaves, so axes must be {where: axis}.")
        return build(functools.partial(_select_layers, chosen, numbered(axes)), along, chosen, axes)
    parsed = parse_axes(axes)
    typed = {}
    for where, entry in parsed.items():
        plain = tuple(map(_as_typed, entry))
        typed[where] = plain if len(plain) > 1 else plain[0]
    return _along_axes(chosen, parsed, typed)


def _as_typed(axis: Axis) -> int | Axis:
    return axis.axis if axis == Axis(axis.axis) else axis


def _along_set(chosen: Indices, units: Units) -> Selector:
    check_use(units, chosen.batch_dims, is_cut=False)
    return _along_axes(chosen, units, units)


def _along_axes(chosen: Indices, axes: AxesLike, typed: object) -> Selector:
    keywords = {"batch_dims": chosen.batch_dims} if chosen.batch_dims else {}
    return build(functools.partial(_select_units, chosen, axes), along, chosen, typed, **keywords)


def _select_units(chosen: Indices, axes: AxesLike, scope: Scope) -> Selection:
    """Select units along axes."""
    states, scope = find_states(scope.indexed), scope.for_all_leaves()
    selections = [evaluate(selector, scope) for selector in selectors_in(axes)]
    unit_axes, faults = resolve_axes(
        scope.indexed, find_axes(scope.indexed, states, axes, selections)
    )
    faults += chosen.faults(scope.indexed, unit_axes)
    refuse("cannot select these units", faults, AXIS_ADVICE)
    mask = scope.nothing()
    mask[list(unit_axes.spans)] = True
    if not unit_axes.spans:
        return Selection(mask)
    flags = chosen.flags(unit_axes.units)

    # Spans that are laid out alike share their flags, so that equal parts are seen to be equal.
    spread = functools.cache(lambda span: span.spread(flags, False))
    line = functools.cache(lambda spans: functools.reduce(operator.or_, map(spread, spans)))
    parts = {}
    for i, spans in unit_axes.spans.items():
        lines = {}
        for axis, on_axis in by_axis(spans).items():
            lines[(*range(chosen.batch_dims), axis)] = line(
                tuple(span._replace(axis=0) for span in on_axis)
            )
        parts[i] = Part(lines)
    return Selection(mask, parts)


def _select_layers(chosen: Indices, pattern: Pattern, scope: Scope) -> Selection:
    """Select the layers whose number is in their path."""
    Regex(pattern).select(scope)  # So that a miss is reported.
    layer_of = numbered_leaves(scope.indexed.index, pattern)
    mask = scope.nothing()
    if not layer_of:
        return Selection(mask)
    _check_layers(chosen, pattern, scope.indexed.index, layer_of)
    if chosen.counts_from_end:
        _check_one_stack(pattern, scope.indexed.index, layer_of)
    flags = chosen.flags(max(layer_of.values()) + 1)
    if not (is_traced(flags) or scope.keeps_unchosen_layers):
        mask[list(layer_of)] = flags[list(layer_of.values())]
        return Selection(mask)
    # Whether a leaf is selected is not known yet, so it is a part: one flag for all of it.
    mask[list(layer_of)] = True
    lines = {layer: Part({(): flags[layer]}) for layer in set(layer_of.values())}
    return Selection(mask, {i: lines[layer] for i, layer in layer_of.items()})


def _check_layers(
    chosen: Indices, pattern: Pattern, index: Index, layer_of: dict[int, int]
) -> None:
    indices, present = chosen.array, set(layer_of.values())
    if indices.dtype == bool:
        if len(indices) == max(present) + 1:
            return
        problem = f"the mask has {len(indices)} bools; give one for each number from 0"
    else:
        from_the_end = range(-len(present), 0) if chosen.counts_from_end else ()
        absent = sorted(set(indices.tolist()) - present - set(from_the_end))
        if not absent:
            return
        problem = f"index {absent[0]} is out of range"
        if absent[0] < 0 and not chosen.counts_from_end:
            problem += f". {FILL_VALUE}"
    last = index.paths[max(layer_of, key=layer_of.__getitem__)]
    raise MismatchError(
        f"{pattern!r} finds {len(present)} layers, numbered {min(present)} to "
        f"{max(present)} ({at(last)}), but {problem}."
    )


def _check_one_stack(pattern: Pattern, index: Index, layer_of: dict[int, int]) -> None:
    """Raise unless it is clear which layers are the last ones."""
    # An optimizer or the statistics may serve only some of a stack's layers.
    followers = optimizer_leaves(index).keys() | model_state(index)
    stacks: dict[str, set[int]] = {}
    for i in sorted(layer_of.keys() - followers) or layer_of:
        stacks.setdefault(before_number(pattern, index.paths[i]), set()).add(layer_of[i])
    every_layer = set(range(min(layer_of.values()), max(layer_of.values()) + 1))
    for stack, layers in stacks.items():
        if absent := every_layer - layers:
            raise MismatchError(
                f"a negative index counts from the end of one stack with no gap, but {pattern!r} "
                f"finds layers up to {max(every_layer)}, and there is no "
                f"{at(f'{stack}{min(absent)}')}. Give the layers' own numbers, or a pattern that "
                "matches one stack."
            )


def numbered_leaves(index: Index, pattern: Pattern) -> dict[int, int]:
    """Return the layer of each leaf that a pattern with one group of digits matches."""

    def compute() -> dict[int, int]:
        layer_of, faults = {}, []
        for i, path in enumerate(index.paths):
            numbers = numbers_in(pattern, path)
            if len(numbers) > 1:
                faults.append(Fault(FaultKind.VALUE, path, f"has the numbers {numbers}"))
            elif numbers:
                layer_of[i] = numbers[0]
        advice = "Anchor the pattern, so that it matches once in a path."
        refuse(f"{pattern!r} gives a leaf more than one layer", faults, {FaultKind.VALUE: advice})
        return layer_of

    return index.cached(("layers", pattern), compute)
