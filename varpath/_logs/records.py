"""Taking the stacked outputs of a scan apart, into a record for each step."""

from __future__ import annotations

import jax
import numpy as np

from varpath._core.arrays.batches import shared_batch
from varpath._core.arrays.host import to_host
from varpath._core.arrays.leaves import kind_of, shape_of
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.nodes import Level, Walk, open_container
from varpath._core.types import Leaf, Leaves, Tree
from varpath._json.format import MAX_DEPTH, too_deep


def records_in(tree: Tree, batch_dims: int) -> list[Tree]:
    """Return a tree for each index of the arrays' leading axes."""
    collector = _Arrays()
    collector.visit(tree)
    arrays = collector.arrays
    batch, faults = shared_batch(arrays, dict.fromkeys(arrays, batch_dims))
    if not arrays:
        faults.append(Fault(FaultKind.SHAPE, "", "has no array"))
    refuse(f"the arrays do not share batch_dims={batch_dims} axes", faults)
    for path, array in arrays.items():
        if kind_of(array) != "key" and isinstance(array, jax.Array | jax.core.Tracer):
            arrays[path] = to_host(path, array)  # Once, and not for each record.
    return [_OneRecord(arrays, index).visit(tree) for index in np.ndindex(batch)]


class _Arrays(Walk):
    """Collects the arrays that have axes, in all the containers that JSON opens."""

    def __init__(self) -> None:
        self.arrays: dict[str, Leaf] = {}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        if depth > MAX_DEPTH:
            raise too_deep(path)
        return open_container(node, path)

    def leaf(self, node: Tree, path: str) -> None:
        if shape_of(node):
            self.arrays[path] = node

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> None:
        return None


class _OneRecord(Walk):
    """Rebuilds a tree with one index of each of its arrays."""

    def __init__(self, arrays: Leaves, index: tuple[int, ...]) -> None:
        self.arrays = arrays
        self.index = index

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return open_container(node, path)

    def leaf(self, node: Tree, path: str) -> Tree:
        return self.arrays[path][self.index] if path in self.arrays else node
