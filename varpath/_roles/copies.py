"""Optimizers that keep a copy of the parameters, and so would undo a change to them."""

from __future__ import annotations

from collections.abc import Container

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import first_few
from varpath._core.tree.index import Index, IndexedLeaves
from varpath._roles.optimizers import PARAMETER_COPIES, is_lookahead, is_optax_state
from varpath._roles.states import Optimizers, find_states


def refuse_stale_copies(
    indexed: IndexedLeaves, changed: Container[str], optimizers: Optimizers = None
) -> None:
    """Raise if parameters are replaced, but the copy that their optimizer keeps of them is not."""
    stale = []
    for copy, originals in parameter_copies(indexed, optimizers).items():
        if copy not in changed and any(original in changed for original in originals):
            stale.append(copy)
    if stale:
        raise MismatchError(
            f"the optimizer keeps its own copy of the parameters that this call replaces "
            f"({first_few(stale)}), so its next steps would undo the change. Replace the "
            "parameters outside the train state, and restart the optimizer with tx.init(params). "
            "Or use reset(state, where, fresh) with a whole fresh state."
        )


def parameter_copies(indexed: IndexedLeaves, optimizers: Optimizers = None) -> dict[str, list[str]]:
    """Map the path of each copy of a parameter to the paths that the original may have."""
    index = indexed.index
    copies = {}
    for subtree, original in index.cached(parameter_copies, lambda: _copied_subtrees(index)):
        owners = [original]
        if original is None:
            states = find_states(indexed, optimizers)
            if states.is_declared_unrelated(subtree):
                continue
            owners = list(states.nearest_owners(states.slot_tree_at(subtree)))
        for path in index.paths[index.slices[subtree]]:
            copies[path] = [f"{owner}{path.removeprefix(subtree)}" for owner in owners]
    return copies


def _copied_subtrees(index: Index) -> list[tuple[str, str | None]]:
    """List the sub-trees that copy parameters, each with the original if its place is known."""
    copies: list[tuple[str, str | None]] = []
    for node in index.nodes:
        if is_lookahead(node.type):
            copies.append((f"{node.path}/slow", f"{node.path}/fast"))
        elif is_optax_state(node.type) and node.type.__name__ in PARAMETER_COPIES:
            copies.append((f"{node.path}/{PARAMETER_COPIES[node.type.__name__]}", None))
    return [(subtree, original) for subtree, original in copies if index.below(subtree)]
