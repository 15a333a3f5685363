"""Checking what is to be measured, and measuring every group in compiled code."""

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax

from varpath._core.arrays.batches import check_batch_dims, shared_batch
from varpath._core.arrays.host import private_copy, why_masked
from varpath._core.arrays.leaves import FLOATING, NUMERIC, is_abstract, kind_of, non_jax_types
from varpath._core.arrays.placement import in_device_memory
from varpath._core.errors.exceptions import MismatchError, NoMatchError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.contents import check_measurable
from varpath._core.tree.index import IndexedLeaves
from varpath._core.types import Leaf, T, Tree, flattened
from varpath._measure.reductions import GroupLeaf, operands_of
from varpath._roles.roles import settings
from varpath._select.groups import Groups
from varpath._select.selection import Part
from varpath._units.axes import LeafSpans
from varpath._units.spans import Span

# Leaves up to this many elements are joined and reduced together, which compiles five times
# as fast. Larger ones run faster when reduced where they lie.
JOIN_UP_TO = 2048
# Compile time grows faster than the number of groups in a program.
GROUPS_AT_ONCE = 128


class Measure(NamedTuple):
    """A function of a group's operands, and its setting. Compiled code is keyed on both."""

    function: Callable[..., Tree]
    setting: Hashable = None
    may_join: bool = True  # Joining small leaves changes the order of the operands.


class _CompileKey(NamedTuple):
    """The rest of what compiled code is keyed on. It never includes the user's tree."""

    used: Sequence[int]
    by_group: tuple[Sequence[int], ...]
    kept: tuple[tuple[int, tuple[Span, ...]], ...]
    batch_dims: int
    join_up_to: int


class _GroupKey(NamedTuple):
    """What the compiled code of one group is keyed on."""

    kept: tuple[tuple[Span, ...], ...]
    batch_dims: int
    join_up_to: int


def measure_groups(
    measure: Measure,
    indexed: IndexedLeaves,
    groups: Groups,
    kept: LeafSpans | None = None,
    batch_dims: int = 0,
    other: Sequence[Leaf] | None = None,
) -> list[Tree | None]:
    """Measure each group's floating leaves; `None` for a group with none.

    `other` has a second tree's leaves, at the same positions.
    """
    check_batch_dims(batch_dims)
    groups = groups.without(settings(indexed))
    if batch_dims:
        _check_batches(indexed, groups, batch_dims, kept or {})
    if kept:
        _check_kept(indexed, groups, kept)
    groups = groups.without_aliases(indexed)
    is_one_range = len(groups.by_group) == 1 and isinstance(groups.by_group[0], range)
    used = groups.by_group[0] if is_one_range else tuple(groups.positions)
    columns = [_arguments(indexed.at(used), indexed, used)]
    if other is not None:
        columns.append(_arguments([other[i] for i in used], indexed, used))
    join_up_to = JOIN_UP_TO if measure.may_join and all(map(_on_one_device, columns)) else -1
    plan = _CompileKey(used, groups.by_group, tuple((kept or {}).items()), batch_dims, join_up_to)
    run = _run if len(groups.by_group) <= GROUPS_AT_ONCE else _run_in_batches
    results: list[Tree | None] = run(columns, groups.parts, measure, plan)
    return results


def _run_in_batches(
    columns: list[list[Leaf]], parts: Sequence[dict[int, Part]], measure: Measure, plan: _CompileKey
) -> list[Tree | None]:
    """Measure some groups at a time. Each call numbers its leaves from 0, so like calls match."""
    spans = dict(plan.kept)
    place_of = {i: place for place, i in enumerate(plan.used)}
    results: list[Tree | None] = []
    for start in range(0, len(plan.by_group), GROUPS_AT_ONCE):
        batch = slice(start, start + GROUPS_AT_ONCE)
        used = list(dict.fromkeys(flattened(plan.by_group[batch])))
        number_of = {i: number for number, i in enumerate(used)}
        by_group = [tuple(map(number_of.__getitem__, group)) for group in plan.by_group[batch]]
        kept = _renumbered(spans, number_of)
        batch_plan = plan._replace(
            used=range(len(used)), by_group=tuple(by_group), kept=tuple(kept.items())
        )
        places = [place_of[i] for i in used]
        batch_columns = [list(map(column.__getitem__, places)) for column in columns]
        batch_parts = [_renumbered(group_parts, number_of) for group_parts in parts[batch]]
        results += _run(batch_columns, batch_parts, measure, batch_plan)
    return results


def _renumbered(values: Mapping[int, T], number_of: Mapping[int, int]) -> dict[int, T]:
    return {number_of[i]: values[i] for i in sorted(values.keys() & number_of.keys())}


@functools.partial(jax.jit, static_argnums=(2, 3))
def _run(
    columns: list[list[Leaf]], parts: Sequence[dict[int, Part]], measure: Measure, plan: _CompileKey
) -> list[Tree | None]:
    # Leaves are sorted by dtype here, while tracing, so that a warm call does no work for each.
    floating = {}
    for i, *leaves in zip(plan.used, *columns, strict=True):
        if all(kind_of(leaf) in FLOATING for leaf in leaves):
            floating[i] = tuple(leaves)
    kept = dict(plan.kept)
    results: list[Tree | None] = []
    for number, positions in enumerate(plan.by_group):
        group_parts = parts[number] if parts else {}
        present = [i for i in positions if i in floating]
        if not present:
            results.append(None)
            continue
        form = _GroupKey(tuple(kept.get(i, ()) for i in present), plan.batch_dims, plan.join_up_to)
        group = [floating[i] for i in present]
        results.append(_run_one(group, [group_parts.get(i) for i in present], measure, form))
    return results


@functools.partial(jax.jit, static_argnums=(2, 3))  # Groups of the same shapes are traced once.
def _run_one(
    leaves: list[tuple[Leaf, ...]], parts: list[Part | None], measure: Measure, form: _GroupKey
) -> Tree:
    arrays = [tuple(map(in_device_memory, same_path)) for same_path in leaves]
    by_group = list(map(GroupLeaf, arrays, parts, form.kept))
    return measure.function(
        operands_of(by_group, form.batch_dims, form.join_up_to), measure.setting
    )


def _arguments(leaves: list[Leaf], indexed: IndexedLeaves, used: Sequence[int]) -> list[Leaf]:
    """Make leaves fit to pass to `jit`: checked, and `None` if they are not floating."""
    foreign = non_jax_types(leaves)
    if not foreign:
        return leaves
    places = [place for place, leaf in enumerate(leaves) if type(leaf) in foreign]
    by_path = {indexed.index.paths[used[place]]: leaves[place] for place in places}
    check_measurable(by_path)
    arguments, faults = list(leaves), []
    for place, (path, leaf) in zip(places, by_path.items(), strict=True):
        if kind_of(leaf) not in FLOATING:
            arguments[place] = None
        elif is_abstract(leaf):
            faults.append(Fault(FaultKind.VALUE, path, "is abstract"))
        elif reason := why_masked(leaf):
            faults.append(Fault(FaultKind.VALUE, path, reason))
        else:
            arguments[place] = private_copy(leaf)
    refuse("a measure needs values", faults)
    return arguments


def _on_one_device(leaves: list[Leaf]) -> bool:
    # Joining sharded leaves could gather them, and a tracer does not show its sharding.
    return jax.device_count() == 1 or all(
        leaf is None or (hasattr(leaf, "sharding") and leaf.sharding.num_devices == 1)
        for leaf in leaves
    )


def _floating(indexed: IndexedLeaves, positions: Sequence[int]) -> list[int]:
    return [i for i in positions if kind_of(indexed.leaves[i]) in FLOATING]


def _check_batches(
    indexed: IndexedLeaves, groups: Groups, batch_dims: int, kept: LeafSpans
) -> None:
    faults = []
    for positions in groups.by_group:
        leaves = indexed.by_path(_floating(indexed, positions))
        faults += shared_batch(leaves, dict.fromkeys(leaves, batch_dims))[1]
    for i, spans in kept.items():
        if spans[0].axis < batch_dims:
            faults.append(Fault(FaultKind.VALUE, indexed.index.paths[i], "keep names a batch axis"))
    advice = "Select only the leaves that are stacked or batched."
    refuse(
        f"the leaves do not share batch_dims={batch_dims} axes", faults, {FaultKind.SHAPE: advice}
    )


def _check_kept(indexed: IndexedLeaves, groups: Groups, kept: LeafSpans) -> None:
    faults = []
    for name, positions in zip(groups.names, groups.by_group, strict=True):
        floating = _floating(indexed, positions)
        unnamed = [indexed.index.paths[i] for i in floating if i not in kept]
        if 0 < len(unnamed) < len(floating):
            faults += [Fault(FaultKind.VALUE, path, f"is in group {name!r}") for path in unnamed]
    advice = "Name an axis of each in keep, or give them a group of their own."
    refuse(
        "`keep` names an axis of some leaves of a group, but not of these",
        faults,
        {FaultKind.VALUE: advice},
    )


def why_empty(indexed: IndexedLeaves, positions: Sequence[int]) -> str | None:
    """Explain that a group with no floating leaves has other numbers, if it has."""
    numeric = [i for i in positions if kind_of(indexed.leaves[i]) in NUMERIC]
    if not numeric:
        return None
    paths = first_few([indexed.index.paths[i] for i in numeric])
    return (
        f"only floating and complex arrays are measured, and none is among {paths}. Convert them "
        "with jnp.asarray(x, float). To leave them out, use `where & optional(floating)`."
    )


def refuse_non_floating(indexed: IndexedLeaves, groups: Groups, number: int) -> None:
    """Raise if a group with no floating leaves has other numbers."""
    if reason := why_empty(indexed, groups.by_group[number]):
        raise MismatchError(f"group {groups.names[number]!r}: {reason}")


def by_name(
    groups: Groups, given: object, results: list[Tree | None], empty: Callable[[int], Tree]
) -> dict[str, Tree]:
    """Name the results. A group with no floats is `empty` if the user listed it, or is dropped."""
    named = {}
    for number, (name, result) in enumerate(zip(groups.names, results, strict=True)):
        if result is not None:
            named[name] = result
        elif number < groups.named:
            named[name] = empty(number)
    if not named and isinstance(given, str | re.Pattern):
        raise NoMatchError(f"pattern {given!r} matches no floating or complex leaf.")
    return named
