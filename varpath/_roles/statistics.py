"""The layers that keep running statistics: in NNX's `BatchStat`, `batch_stats` or a `State`."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from varpath._core.arrays.leaves import shape_of
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import at, first_few
from varpath._core.tree.index import Index, IndexedTree
from varpath._core.tree.nodes import is_equinox, is_flax, node_at
from varpath._core.tree.paths import parent_of, shared_depth
from varpath._core.types import Tree
from varpath._roles.roles import model_state, optimizer_leaves, state_collections, weight_mask


class StatefulLayer(NamedTuple):
    """A layer's weights and its running statistics, by position.

    A layer that has no weights has all its leaves in their place, so that its name selects it.
    """

    path: str
    weights: list[int]
    candidates: list[list[int]]  # Several of Equinox's `State`s may be equally near to it.

    def statistics(self, index: Index) -> list[int]:
        """Return the positions of the statistics, or raise if the tree leaves them open."""
        if len(self.candidates) > 1:
            states = first_few([index.paths[positions[0]] for positions in self.candidates])
            raise MismatchError(
                f"the running statistics of {at(self.path)} could be any of {states}. Select the "
                "right ones too, or pass each model with its own state, in a call of its own."
            )
        return self.candidates[0]

    def batch_dims(self, indexed: IndexedTree[Tree]) -> int:
        """Count the leading axes that weights and statistics share, before that of the channels."""
        weights = [shape_of(indexed.leaves[i]) for i in self.weights]
        statistics = [shape_of(indexed.leaves[i]) for i in self.candidates[0]]
        count = min(max(map(len, weights)), max(map(len, statistics))) - 1
        while count > 0 and len({shape[:count] for shape in weights + statistics}) > 1:
            count -= 1
        return max(count, 0)


def stateful_layers(indexed: IndexedTree[Tree]) -> list[StatefulLayer]:
    """Return each layer that directly holds running statistics."""
    index = indexed.index

    def find() -> list[tuple[str, list[list[int]]]]:
        by_layer: dict[str, list[int]] = {}
        for layer, position in _flax_statistics(index):
            by_layer.setdefault(layer, []).append(position)
        in_flax = [(layer, [positions]) for layer, positions in by_layer.items()]
        return [*in_flax, *_equinox_statistics(indexed)]

    found = index.cached(stateful_layers, find)
    if not found:
        return []
    is_weight = weight_mask(indexed)
    layers = []
    for path, candidates in found:
        if leaves := list(index.below(path)):
            weights = [i for i in leaves if is_weight[i]]
            layers.append(StatefulLayer(path, weights or leaves, candidates))
    return layers


def _flax_statistics(index: Index) -> Iterator[tuple[str, int]]:
    """Yield each statistic with its layer. In linen, `batch_stats/X` belongs to `params/X`."""
    in_collections = set()
    for collection in state_collections(index):
        holder, _, key = collection.rpartition("/")
        if key == "batch_stats":
            for i in model_state(index).intersection(index.below(collection)):
                in_collections.add(i)
                yield f"{holder}/params{parent_of(index.paths[i]).removeprefix(collection)}", i
    for node in index.nodes:
        if is_flax(node.type, "nnx", "BatchStat"):
            for i in model_state(index).intersection(index.below(node.path)) - in_collections:
                yield parent_of(node.path), i


def _equinox_statistics(indexed: IndexedTree[Tree]) -> Iterator[tuple[str, list[list[int]]]]:
    """Yield each `StateIndex`'s layer, and its leaves in each of the nearest `State`s."""
    index = indexed.index
    states = [node.path for node in index.nodes if is_equinox(node.type, "State")]
    if not states:
        return
    # With its position in place of each leaf, a state tells us which leaves an index stands for.
    numbered = indexed.with_values(range(len(indexed.leaves)))
    for node in index.nodes:
        layer = parent_of(node.path)
        if not (is_equinox(node.type, "StateIndex") and index.below(layer)):
            continue
        if index.below(layer)[0] in optimizer_leaves(index):
            continue
        by_depth: dict[int, list[list[int]]] = {}
        for state in states:
            with contextlib.suppress(KeyError):  # It is another model's state.
                stored = node_at(numbered, state).get(node_at(numbered, node.path))
                if positions := jax.tree.leaves(stored):
                    by_depth.setdefault(shared_depth(state, layer), []).append(positions)
        if by_depth:
            yield layer, by_depth[max(by_depth)]
