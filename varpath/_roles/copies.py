"""Optimizers that keep a copy of the parameters, and so would undo a change to them."""

from __future__ import annotations

from collections.abc import Collection

from varpath._core.errors import first_few, warn
from varpath._core.index import Index, IndexedTree
from varpath._core.types import Tree
from varpath._roles.optimizers import PARAMETER_COPIES
from varpath._roles.states import find_states


def warn_of_stale_copies(indexed: IndexedTree[Tree], changed: Collection[str]) -> None:
    """Warn if parameters are replaced, but the copy that their optimizer keeps of them is not."""
    index = indexed.index
    copies = index.cached("parameter copies", lambda: _parameter_copies(index))
    stale = []
    for copy, original in copies:
        if original is None:
            states = find_states(indexed)
            owners = states.nearest_owners(states.slot_tree_at(copy))
        else:
            owners = [original]
        for path in index.paths[index.spans[copy]]:
            suffix = path.removeprefix(copy)
            if path not in changed and any(owner + suffix in changed for owner in owners):
                stale.append(path)
    if stale:
        warn(
            f"the optimizer keeps its own copy of the parameters that this call replaces "
            f"({first_few(stale)}), so its next steps would undo the change. Replace the "
            "parameters outside the train state, and restart the optimizer with tx.init(params). "
            "Or use reset(state, with_slots(where), fresh) with a whole fresh state."
        )


def _parameter_copies(index: Index) -> list[tuple[str, str | None]]:
    """List the sub-trees that copy parameters, each with the original if its place is known."""
    copies: list[tuple[str, str | None]] = []
    for path, cls, start, stop in index.nodes:
        if start == stop or not cls.__module__.startswith("optax."):
            continue
        if cls.__name__ == "LookaheadParams":
            copies.append((f"{path}/slow", f"{path}/fast"))
        elif field := PARAMETER_COPIES.get(cls.__name__):
            copies.append((f"{path}/{field}", None))
    return [(copy, original) for copy, original in copies if index.below(copy)]
