"""Tracing a function at the old widths, and explaining an input that has the new ones."""

from __future__ import annotations

from collections.abc import Callable, Container

import jax

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import at
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import Array, Tree
from varpath._trace.analysis.program import Program, trace, traced_positions
from varpath._trace.replay.choice import Choice


def trace_at_old_widths(
    fn: Callable[..., Tree], choice: Choice, indexed: IndexedTree[Tree], inputs: IndexedTree[Tree]
) -> Program:
    """Trace `fn` as if the tree had not been cut."""
    try:
        return trace(fn, indexed, inputs, choice.old_shapes)
    except Exception as error:
        if cut_elsewhere := _arrays_cut_elsewhere(fn, choice, indexed, inputs):
            raise MismatchError(
                f"some arrays have the new widths, but take_fn does not know that they count the "
                f"units: {', '.join(cut_elsewhere[:3])}.\nPut them in the tree before the cut, as "
                "a cache or an adapter belongs there, and give that tree to find_units, take and "
                "take_fn."
            ) from error
        raise


def _arrays_cut_elsewhere(
    fn: Callable[..., Tree], choice: Choice, indexed: IndexedTree[Tree], inputs: IndexedTree[Tree]
) -> list[str]:
    """Name the inputs and the added leaves that have a new width, if `fn` takes them at the old."""
    old_length: dict[int, int] = {}
    for path, old in choice.old_shapes.items():
        old_length.update(
            (n, o) for n, o in zip(choice.new_shapes[path], old, strict=True) if n != o
        )

    def at_old_widths(tree: IndexedTree[Tree], known: Container[str]) -> dict[str, Array]:
        arrays = {}
        for path, leaf in tree.by_path(traced_positions(tree)).items():
            if path not in known and not old_length.keys().isdisjoint(leaf.shape):
                shape = [old_length.get(length, length) for length in leaf.shape]
                arrays[path] = jax.ShapeDtypeStruct(shape, leaf.dtype)
        return arrays

    added, given = at_old_widths(indexed, choice.old_shapes), at_old_widths(inputs, ())
    if not (added or given):
        return []
    try:
        trees = index_tree(indexed.replace(added)), index_tree(inputs.replace(given))
        trace(fn, *trees, choice.old_shapes)
    except Exception:
        return []
    # The inputs are the pair `(args, kwargs)`, so their paths start with /0 or /1.
    return [*map(at, added), *(f"the argument {at(path[3:])}" for path in given)]
