"""Between a sub-tree for each layer, and one sub-tree whose leaves have an axis of layers."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from varpath._core.arrays.host import why_masked
from varpath._core.arrays.leaves import describe, shape_of, spec_of
from varpath._core.arrays.rearrangement import rearranged, take_along
from varpath._core.arrays.shardings import sharding_of
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import brief, first_few
from varpath._core.tree.comparison import compare
from varpath._core.tree.contents import refuse_hidden
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.keys import Keys, keys_by_path, nest
from varpath._core.tree.paths import common_subtree, join_path, prefix
from varpath._core.types import Key, Leaf, Tree
from varpath._select.patterns import (
    Pattern,
    first_span,
    matched_subtrees,
    numbered,
    spelling_for,
    whole_segments,
)
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike
from varpath._units.along import numbered_leaves
from varpath._units.axes import Axis, LeafAxes, resolve_axes


class _Tail(str):
    """A later piece of a key with `/` in it, such as the `w` of `blocks/w`."""


def stack(tree: Tree, /, layers: Pattern, name: str, *, axis: int = 0) -> Tree:
    r"""Stack numbered sub-trees into one, as `nn.scan` lays them out. Returns plain dicts.

    Args:
        tree: Any pytree, concrete or abstract. Layers are stacked wherever they are found, so in
            an optimizer's slots too.
        layers: A regex with one group of digits, such as `r"block_(\d+)"` or `r"layers/(\d+)"`.
        name: The key that takes their place.
        axis: Where the new axis goes.

    Raises:
        NoMatchError: If `layers` matches nothing.
        MismatchError: If a number from 0 up is missing, the layers differ in paths, shapes or
            dtypes, or `name` is taken.

    Examples:
        >>> vp.stack({"b0": {"w": np.array([1, 2])}, "b1": {"w": np.array([3, 4])}}, r"b(\d+)", "b")
        {'b': {'w': array([[1, 2],
               [3, 4]])}}
    """
    if not (isinstance(layers, str | re.Pattern) and isinstance(name, str) and name):
        raise VarpathError(
            r"stack(tree, layers, name) takes a regex such as r'block_(\d+)', and a key."
        )
    indexed = index_tree(tree)
    whole_leaves(numbered(layers), indexed)  # For its error.
    layer_of = numbered_leaves(indexed.index, layers)
    refuse_hidden(indexed.by_path(layer_of))
    keys = keys_by_path(indexed)
    placed: list[tuple[Keys, Leaf]] = []
    stacks: dict[
        Keys, dict[int, dict[Keys, str]]
    ] = {}  # By new keys, layer, and keys in the layer.
    faults = []
    for i, path in enumerate(indexed.index.paths):
        if i not in layer_of:
            placed.append((keys[path], indexed.leaves[i]))
            continue
        pieces = _pieces(keys[path], layers, path)
        first, number = first_span(layers, spelling_for(layers, path))
        # A list's name goes with its positions, if the pattern has it.
        is_position = str(pieces[number]).isdecimal() and first < number
        start = number - 1 if is_position else number
        new = _renamed(pieces, start, number + 1, name.split("/"))
        layer = stacks.setdefault(new, {}).setdefault(layer_of[i], {})
        other = layer.setdefault(pieces[number + 1 :], path)
        if other != path:
            faults.append(Fault(FaultKind.VALUE, path, f"has the number of {other}"))

    leaves = indexed.by_path()
    others = [leaf_keys for leaf_keys, _ in placed]
    new_subtrees = []
    for new, by_layer in stacks.items():
        new_subtrees += _subtrees_at(new, next(iter(by_layer.values())))
        if problems := _layer_faults(new[: -len(name.split("/"))], by_layer, leaves, axis):
            faults += problems
            continue
        for inner in by_layer[0]:
            column = [leaves[by_layer[n][inner]] for n in range(len(by_layer))]
            placed.append((_joined((*new, *inner)), _stacked(column, axis)))
    faults += _name_clashes(new_subtrees, others)
    refuse("cannot stack these layers", faults)
    return nest(placed)


def _layer_faults(
    parent: Keys, by_layer: dict[int, dict[Keys, str]], leaves: dict[str, Leaf], axis: int
) -> list[Fault]:
    absent = [str(layer) for layer in range(len(by_layer)) if layer not in by_layer]
    if absent:
        detail = f"has layers up to {max(by_layer)}, but not {first_few(absent)}"
        return [Fault(FaultKind.VALUE, join_path(*_joined(parent)), detail)]
    faults = []
    for path in by_layer[0].values():
        ndim = len(shape_of(leaves[path]))
        if spec_of(leaves[path]) and not -ndim - 1 <= axis <= ndim:
            faults.append(
                Fault(FaultKind.VALUE, path, f"{describe(leaves[path])} cannot get an axis {axis}")
            )
    for layer, paths in sorted(by_layer.items()):
        for inner in by_layer[0].keys() - paths.keys():
            faults.append(
                Fault(FaultKind.VALUE, by_layer[0][inner], f"has nothing like it in layer {layer}")
            )
        for inner, path in paths.items():
            if inner not in by_layer[0]:
                faults.append(Fault(FaultKind.VALUE, path, "has nothing like it in layer 0"))
                continue
            model = leaves[by_layer[0][inner]]
            faults += compare({path: model}, {path: leaves[path]})
            if spec_of(model) is None and model != leaves[path]:
                faults.append(
                    Fault(FaultKind.VALUE, path, "is not an array, and differs from layer 0's")
                )
            elif reason := why_masked(leaves[path]):
                faults.append(Fault(FaultKind.VALUE, path, reason))
    return faults


def _stacked(column: list[Leaf], axis: int) -> Leaf:
    first, spec = column[0], spec_of(column[0])
    if spec is None:  # The same function or text in every layer.
        return first
    axis %= len(spec.shape) + 1
    shape = (*spec.shape[:axis], len(column), *spec.shape[axis:])
    sharding = _sharding_with_axis(first, axis)
    return rearranged(
        column, shape, sharding, lambda *xs: np.stack(xs, axis), lambda *xs: jnp.stack(xs, axis)
    )


def unstack(tree: Tree, /, where: SelectorLike, name: str, *, axis: int = 0) -> Tree:
    """Give each layer of a stacked sub-tree a sub-tree of its own. Returns plain dicts.

    Args:
        tree: Any pytree, concrete or abstract.
        where: A pattern, for each sub-tree that it matches; or any other selector of all the
            leaves of one sub-tree.
        name: The keys that take its place, with `{}` for the number: `"block_{}"`, or
            `"layers/{}"` for a list's positions.
        axis: The axis of layers.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If the leaves lack the axis or differ in its length, or a name is taken.

    Examples:
        >>> vp.unstack({"b": {"w": np.array([[1, 2], [3, 4]])}}, "b", "b{}")
        {'b0': {'w': array([1, 2])}, 'b1': {'w': array([3, 4])}}
    """
    if not (isinstance(name, str) and name.count("{}") == 1):
        raise VarpathError(
            f"name has one {{}} for the number, as in 'block_{{}}', not {brief(name)}."
        )
    indexed = index_tree(tree)
    chosen = indexed.by_path(whole_leaves(where, indexed, "Unstack all layers, then select some."))
    refuse_hidden(chosen)
    keys = keys_by_path(indexed)
    placed = [(keys[path], leaf) for path, leaf in indexed.by_path().items() if path not in chosen]
    others = [leaf_keys for leaf_keys, _ in placed]
    new_subtrees, faults = [], []
    for subtree, paths in _subtrees(indexed, where, list(chosen)).items():
        count, problems = _count_layers(indexed, paths, axis)
        faults += problems
        pieces = {path: _pieces(keys[path], where, path) for path in paths}
        depth = subtree.count("/")
        if len(pieces[paths[0]]) > len(keys[paths[0]]):
            depth += subtree.count("~1")
        inner = {path: pieces[path][depth:] for path in paths}
        if problems:
            continue
        for layer in range(count):
            names = [_numbered_key(key, layer) for key in name.split("/")]
            new = _renamed(pieces[paths[0]], max(depth - 1, 0), depth, names)
            new_subtrees += _subtrees_at(new, inner.values())
            for path in paths:
                placed.append((_joined((*new, *inner[path])), _layer_of(chosen[path], layer, axis)))
    refuse("cannot unstack these leaves", faults + _name_clashes(new_subtrees, others))
    return nest(placed)


def _numbered_key(key: str, layer: int) -> Key:
    return layer if key == "{}" else key.replace("{}", str(layer))


def _subtrees(
    indexed: IndexedTree[Tree], where: SelectorLike, paths: list[str]
) -> dict[str, list[str]]:
    """Group the selected leaves by the sub-tree whose key gives way to the layers' keys."""
    if isinstance(where, str | re.Pattern):
        groups: dict[str, list[str]] = {}
        for path in paths:
            groups.setdefault(matched_subtrees(whole_segments(where), path)[0], []).append(path)
        return groups
    subtree = common_subtree(paths)
    if not paths or len(indexed.index.below(subtree)) != len(paths):
        raise MismatchError("`where` must select all of one sub-tree. For several, pass a pattern.")
    return {subtree: paths}


def _count_layers(
    indexed: IndexedTree[Tree], paths: list[str], axis: int
) -> tuple[int, list[Fault]]:
    leaves = indexed.by_path(indexed.index.position[path] for path in paths)
    arrays = [path for path in paths if spec_of(leaves[path])] or paths
    named: LeafAxes = {indexed.index.position[path]: (Axis(axis),) for path in arrays}
    (_, count), faults = resolve_axes(indexed, named)
    wanted, at_fault = f"layers along axis {axis}", arrays
    if count:
        wanted, at_fault = f"{count} {wanted}", [fault.path for fault in faults]
    details = {path: f"expected {wanted}, found {describe(leaves[path])}" for path in at_fault}
    return count, [Fault(FaultKind.SHAPE, path, detail) for path, detail in details.items()]


def _layer_of(leaf: Leaf, layer: int, axis: int) -> Leaf:
    if spec_of(leaf) is None:
        return leaf
    axis %= leaf.ndim
    return take_along(leaf, layer, axis, _sharding_without_axis(leaf, axis))


def _sharding_with_axis(leaf: Leaf, axis: int) -> Sharding | None:
    """Return a leaf's sharding, with an unsharded axis put in."""
    sharding = sharding_of(leaf)
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = _entry_for_each_axis(sharding, leaf.ndim)
    entries.insert(axis, None)
    return sharding.update(spec=PartitionSpec(*entries))


def _sharding_without_axis(leaf: Leaf, axis: int) -> Sharding | None:
    """Return a leaf's sharding, with an axis taken out."""
    sharding = sharding_of(leaf)
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = _entry_for_each_axis(sharding, leaf.ndim)
    del entries[axis]
    return sharding.update(spec=PartitionSpec(*entries))


def _entry_for_each_axis(sharding: NamedSharding, ndim: int) -> list[Any]:
    return [*sharding.spec, *[None] * (ndim - len(sharding.spec))]


def _pieces(keys: Keys, pattern: SelectorLike, path: str) -> Keys:
    """Split the keys that have `/` in them, if that is how a pattern matches their path."""
    if not isinstance(pattern, str | re.Pattern) or spelling_for(pattern, path) == path:
        return keys
    pieces: list[Key] = []
    for key in keys:
        head, *tails = key.split("/") if isinstance(key, str) else [key]
        pieces += [head, *map(_Tail, tails)]
    return tuple(pieces)


def _renamed(pieces: Keys, start: int, stop: int, names: Sequence[Key]) -> Keys:
    """Return the pieces before `stop`, with `names` from `start` on. A flat key stays flat."""
    first, *others = names
    if any(isinstance(piece, _Tail) for piece in pieces[start : stop + 1]):
        first = _Tail(first) if isinstance(pieces[start], _Tail) else str(first)
        others = list(map(_Tail, others))
    return (*pieces[:start], first, *others)


def _joined(pieces: Keys) -> Keys:
    """Join each piece of a key with `/` in it to the piece before it."""
    keys: list[Key] = []
    for piece in pieces:
        keys.append(f"{keys.pop()}/{piece}" if isinstance(piece, _Tail) else piece)
    return tuple(keys)


def _subtrees_at(new: Keys, inner: Iterable[Keys]) -> list[Keys]:
    """Return the keys of a new sub-tree. Where a flat key goes on, each ending is one."""
    tails = (itertools.takewhile(lambda key: isinstance(key, _Tail), keys) for keys in inner)
    return list(dict.fromkeys(_joined((*new, *tail)) for tail in tails))


def _name_clashes(subtrees: Sequence[Keys], others: Sequence[Keys]) -> list[Fault]:
    """Report the new sub-trees that would land on another, or on or in a leaf that stays."""

    def at_and_above(path: str) -> set[str]:
        return {prefix(path, depth) for depth in range(path.count("/") + 1)}

    leaves = {join_path(*keys) for keys in others}
    occupied = set().union(*map(at_and_above, leaves))
    counts = collections.Counter(join_path(*keys) for keys in subtrees)
    return [
        Fault(FaultKind.VALUE, path, "would hold two things; choose another name")
        for path, count in counts.items()
        if count > 1 or path in occupied or leaves & at_and_above(path)
    ]
