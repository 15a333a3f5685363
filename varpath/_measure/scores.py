"""Which leaves count when each unit gets a value of its own."""

from collections.abc import Sequence

from varpath._core.arrays.batches import check_batch_dims
from varpath._core.arrays.leaves import FLOATING, kind_of
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import first_few
from varpath._core.tree.index import IndexedLeaves
from varpath._core.types import Leaf
from varpath._roles.roles import model_state, optimizer_leaves, weight_mask
from varpath._select.groups import Groups
from varpath._units.axes import AxesLike, LeafSpans, checked_axes
from varpath._units.spans import Span
from varpath._units.units import Units


def scored(
    indexed: IndexedLeaves, groups: Groups, keep: AxesLike | None, batch_dims: int
) -> tuple[Groups, LeafSpans | None]:
    """Evaluate `keep`, and take the running statistics out of each group that has weights."""
    if keep is None:
        return groups, None
    check_batch_dims(batch_dims)
    spans = checked_axes(indexed, keep, batch_dims).spans
    statistics = model_state(indexed.index) & spans.keys()
    if not isinstance(keep, Units):
        # A statistic has its channels last. An earlier axis counts layers, which are no units.
        statistics = frozenset(i for i in statistics if _has_last_axis(indexed.leaves[i], spans[i]))
    is_weight = weight_mask(indexed)
    by_group = []
    for positions in groups.by_group:
        _refuse_mixed_with_slots(indexed, [i for i in positions if i in spans])
        if any(is_weight[i] and i in spans for i in positions):
            positions = tuple(i for i in positions if i not in statistics)
        by_group.append(positions)
    return groups._replace(by_group=tuple(by_group)), spans


def _has_last_axis(leaf: Leaf, spans: Sequence[Span]) -> bool:
    return any(span.axis == leaf.ndim - 1 for span in spans)


def _refuse_mixed_with_slots(indexed: IndexedLeaves, positions: Sequence[int]) -> None:
    in_optimizer = optimizer_leaves(indexed.index)
    floating = [i for i in positions if kind_of(indexed.leaves[i]) in FLOATING]
    slots = [indexed.index.paths[i] for i in floating if i in in_optimizer]
    if 0 < len(slots) < len(floating):
        raise MismatchError(
            f"each unit's value would mix its weights with optimizer state: {first_few(slots)}. "
            "Pass where=weights, or anchor the selectors at the parameters, as in "
            "'/params/hidden'. Measure the slots in a call of their own."
        )
