"""Refusing a norm into which a pattern has put a weight together with its own slot."""

import itertools
import re
from collections.abc import Mapping, Sequence

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import at
from varpath._core.tree.index import IndexedLeaves
from varpath._roles.roles import optimizer_leaves
from varpath._roles.states import find_states
from varpath._roles.with_slots import with_slots
from varpath._select.groups import Groups
from varpath._select.matchers import Regex
from varpath._select.selectors import Selector, SelectorLike, as_typed, calls_in


def refuse_slots_by_the_way(
    indexed: IndexedLeaves,
    groups: Groups,
    where: SelectorLike,
    own: Sequence[SelectorLike] = (),
) -> None:
    """Raise if a group has a weight and its slot because a slot's path ends like its weight's.

    `where` limits every group. The first groups also have a selector of their `own`.
    """
    in_optimizer = optimizer_leaves(indexed.index)
    if not in_optimizer:
        return
    for positions, selector in itertools.zip_longest(groups.by_group, own):
        patterns = _patterns_unless_slots_are_meant([selector, where])
        if not (patterns and 0 < len(in_optimizer.keys() & positions) < len(positions)):
            continue
        possible = find_states(indexed).possible_parameters
        if not (mixed := _weight_and_slot(possible, positions)):
            continue
        for pattern in patterns:
            if _weight_and_slot(possible, Regex(pattern).mask_of(indexed).nonzero()[0].tolist()):
                weight, slot = (at(indexed.index.paths[i]) for i in mixed)
                shown = "..." if where is None else as_typed(where)
                only_weights = "weights" if where is None else f"weights & {shown}"
                raise MismatchError(
                    f"one norm would hold both {weight} and its optimizer slot {slot}, since "
                    f"{as_typed(pattern)} matches slots too. For the weights alone, pass "
                    f"where={only_weights}. If the slots are meant, pass where=with_slots({shown})."
                )


def _patterns_unless_slots_are_meant(wheres: list[SelectorLike]) -> list[str | re.Pattern[str]]:
    patterns = []
    for function, args, _ in calls_in([where for where in wheres if where is not None]):
        if function is with_slots:
            return []
        if function is Selector:
            items = args[0] if isinstance(args[0], tuple) else args
            patterns += [item for item in items if isinstance(item, str | re.Pattern)]
    return patterns


def _weight_and_slot(
    possible_parameters: Mapping[int, Sequence[int]], positions: Sequence[int]
) -> tuple[int, int] | None:
    """Find among some leaves a weight and a slot of it."""
    present = set(positions)
    for slot in positions:
        for weight in present.intersection(possible_parameters.get(slot, ())):
            return weight, slot
    return None
