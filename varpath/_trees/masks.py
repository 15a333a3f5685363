"""Describing a tree's leaves for other libraries: masks, labels, layer numbers and NNX filters."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from varpath._core.arrays.leaves import is_python_number, shape_of
from varpath._core.arrays.placement import with_weak_type
from varpath._core.arrays.shardings import why_unplaceable
from varpath._core.errors.exceptions import IdleRuleError, MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief, listing
from varpath._core.tree.aliases import same_value
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.nodes import is_box
from varpath._core.types import Key, Leaf, Shape, Tree
from varpath._select.first_match import first_match
from varpath._select.groups import checking_order
from varpath._select.matchers import variables_of
from varpath._select.patterns import Pattern, numbered
from varpath._select.resolution import refuse_empty, resolve, resolve_each, whole_leaves
from varpath._select.selection import expand_to_leaf
from varpath._select.selectors import SelectorLike
from varpath._units.along import numbered_leaves
from varpath._units.axes import AxesLike, checked_axes
from varpath._units.spans import by_axis

_ONE_VALUE = (
    "A leaf gets one value. To treat its layers or units differently, use mask(), "
    "layer_numbers(), or tree_map(..., where=along(...)) on the updates."
)


def mask(tree: Tree, /, where: SelectorLike) -> Tree:
    """Replace each leaf, or the box around it, by whether it is selected.

    Args:
        tree: Any pytree. The result has its containers, as optax requires.
        where: The leaves that become `True`. A leaf that is selected in part becomes a bool
            array that broadcasts against it.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If only some of the leaves in one box are selected.

    Examples:
        >>> vp.mask({"bias": 1.0, "kernel": 2.0}, "kernel")
        {'bias': False, 'kernel': True}
    """
    indexed = index_tree(tree)
    selection = resolve(where, indexed)
    values = selection.mask.tolist()
    for i, part in selection.parts.items():
        values[i] = part.mask(len(shape_of(indexed.leaves[i]))).copy()
    return _in_place_of_boxes(indexed, values)


def labels(
    tree: Tree, /, groups: Mapping[Any, SelectorLike], *, default: Hashable | None = None
) -> Tree:
    """Replace each leaf, or the box around it, by its group's label, for `multi_transform`.

    Args:
        tree: Any pytree.
        groups: `{label: where}`. A leaf gets the first label whose selector takes it.
        default: The label of the leaves that no group takes.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a leaf is in no group and there is no `default`; or a group wins no
            leaf, unless it is `optional` or matches everything.

    Examples:
        >>> vp.labels({"body": 1.0, "head": 2.0}, {"train": "head"}, default="frozen")
        {'body': 'frozen', 'head': 'train'}
    """
    if not isinstance(groups, Mapping):
        raise VarpathError(f"labels(tree, groups) takes {{label: where}}, not {brief(groups)}.")
    indexed = index_tree(tree)
    with checking_order(groups, indexed, "label"):
        winners = _winners(list(groups.values()), indexed)
    if default is None:
        _refuse_uncovered(indexed, winners, "group")
    return _in_place_of_boxes(indexed, _values_of(winners, list(groups), default))


def assign(
    tree: Tree,
    /,
    rules: Iterable[tuple[SelectorLike, object]] | Mapping[Any, object],
    *,
    default: object = ...,
) -> Tree:
    """Replace each leaf, or the box around it, by the value of the first rule that takes it.

    Args:
        tree: Any pytree, concrete or abstract.
        rules: `[(where, value), ...]` or `{where: value}`. A `PartitionSpec` or a sharding is
            checked against the rank and lengths of each leaf that gets it.
        default: The value of the leaves that no rule takes.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a leaf has no rule and there is no `default`; a rule wins no leaf,
            unless it is `optional` or matches everything; or a sharding does not fit.

    Examples:
        >>> vp.assign({"bias": 1.0, "kernel": 2.0}, {"kernel": 0.1}, default=0.0)
        {'bias': 0.0, 'kernel': 0.1}
    """
    pairs = _pairs(rules)
    indexed = index_tree(tree)
    winners = _winners([where for where, _ in pairs], indexed)
    if default is ...:
        _refuse_uncovered(indexed, winners, "rule")
    values = _values_of(winners, [value for _, value in pairs], default)
    faults = []
    for (path, leaf), value in zip(indexed.by_path().items(), values, strict=True):
        if reason := _why_unfit(value, shape_of(leaf)):
            faults.append(Fault(FaultKind.SHAPE, path, reason))
    refuse(
        "these shardings do not fit",
        faults,
        {FaultKind.SHAPE: "Give these leaves an earlier rule."},
    )
    return _in_place_of_boxes(indexed, values)


def _winners(wheres: Sequence[SelectorLike], indexed: IndexedTree[Tree]) -> list[int | None]:
    selections = resolve_each(wheres, indexed)
    for where, selection in zip(wheres, selections, strict=True):
        if not selection.mask.any():
            refuse_empty(where, indexed, IdleRuleError)
    return first_match(wheres, selections, indexed, _ONE_VALUE)


def _pairs(rules: object) -> list[tuple[SelectorLike, object]]:
    if isinstance(rules, Mapping):
        return list(rules.items())
    pairs: list[Any] = list(rules) if isinstance(rules, Iterable) else [rules]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise VarpathError(f"rules is a list of (where, value), but has {brief(pair)}.")
    return pairs


def _why_unfit(value: Leaf, shape: Shape) -> str | None:
    if isinstance(value, NamedSharding):
        return why_unplaceable(shape, value.spec, value.mesh.shape)
    if isinstance(value, PartitionSpec):  # Its lengths are known only under a mesh.
        return why_unplaceable(shape, value, jax.sharding.get_abstract_mesh().shape)
    return None


def layer_numbers(tree: Tree, /, axes: AxesLike | Pattern, *, default: object = None) -> Tree:
    r"""Replace each leaf, or the box around it, by the number of its layer.

    Args:
        tree: Any pytree, concrete or abstract.
        axes: `{where: axis}` for stacked layers: each such leaf gets an array that broadcasts
            against it. For others, a regex with one group of digits: each gets an int.
        default: The number of the leaves that are in no layer.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a leaf is in no layer and there is no `default`, or the axes do not
            exist or differ in length.

    Examples:
        >>> vp.layer_numbers({"block_9": 1.0, "head": 1.0}, r"block_(\d+)", default=10)
        {'block_9': 9, 'head': 10}
        >>> vp.layer_numbers({"blocks": jnp.ones((2, 8))}, {"blocks": 0})["blocks"].tolist()
        [[0], [1]]
    """
    indexed = index_tree(tree)
    numbers: Mapping[int, object]
    if isinstance(axes, str | re.Pattern):
        resolve(numbered(axes), indexed)  # For its error.
        numbers = numbered_leaves(indexed.index, axes)
    else:
        numbers = _stacked_numbers(indexed, axes, default)
    values = [numbers.get(i, default) for i in range(len(indexed.leaves))]
    _refuse_uncovered(indexed, values, "layer")
    return _in_place_of_boxes(indexed, values)


def _stacked_numbers(
    indexed: IndexedTree[Tree], axes: AxesLike, default: Any
) -> dict[int, jax.Array]:
    numbers, faults = {}, []
    for i, spans in checked_axes(indexed, axes, batch_dims=0).spans.items():
        path = indexed.index.paths[i]
        if len(by_axis(spans)) > 1:
            faults.append(Fault(FaultKind.VALUE, path, "is named along several axes"))
            continue
        line = np.max([span.unit_numbers() for span in spans], axis=0)
        if (line < 0).any():
            if not is_python_number(default):
                advice = "Pass a number as default=, for the positions outside the span."
                faults.append(Fault(FaultKind.VALUE, path, "has positions in no layer", advice))
                continue
            line = np.where(line < 0, default, line)
        line = expand_to_leaf(line, (spans[0].axis,), indexed.leaves[i].ndim)
        # Weakly typed, as an int is, so that `update * 0.9 ** numbers` keeps its dtype.
        numbers[i] = with_weak_type(jnp.asarray(line))
    refuse("a leaf has one axis of layers", faults)
    return numbers


def _values_of(winners: list[int | None], values: list[object], default: object) -> list[object]:
    return [default if winner is None else values[winner] for winner in winners]


def _refuse_uncovered(indexed: IndexedTree[Tree], values: Sequence[object], noun: str) -> None:
    bare = [at(path) for path, x in zip(indexed.index.paths, values, strict=True) if x is None]
    if bare:
        raise MismatchError(
            listing(f"no {noun} covers", bare, f"Add a {noun}, or pass default=...")
        )


def _in_place_of_boxes(indexed: IndexedTree[Tree], values: Sequence[object]) -> Tree:
    """Rebuild a tree from one value for each leaf, with no boxes around them.

    `nnx.Optimizer` shows optax boxed parameters at first and bare ones later. A value in
    place of the box is the only form that is a prefix of both.
    """
    if not indexed.index.boxes:
        return indexed.with_values(values)
    items, treedef = jax.tree.flatten(indexed.tree, is_box)
    stop, faults = 0, []
    for i, item in enumerate(items):
        start, stop = stop, stop + len(jax.tree.leaves(item))
        if not all(_alike(values[start], value) for value in values[start + 1 : stop]):
            detail = "shares a box with leaves that are selected differently"
            faults.append(Fault(FaultKind.VALUE, indexed.index.paths[start], detail))
        elif start < stop:
            items[i] = values[start]
    refuse("a box takes one value", faults, {FaultKind.VALUE: "Select the whole box."})
    return jax.tree.unflatten(treedef, items)


def _alike(a: object, b: object) -> bool:
    return same_value(a, b) or (isinstance(a, str | tuple) and type(a) is type(b) and a == b)


def nnx_filter(model: Tree, /, where: SelectorLike) -> Callable[[tuple[Key, ...], Tree], bool]:
    """Make a filter for `nnx.state`, `nnx.split`, `nnx.DiffState` and `wrt=`.

    The selector is evaluated now, so a typo raises here. The filter is hashable, and holds
    paths only: it serves this model, its copies and its gradients.

    Args:
        model: An NNX module or state.
        where: The variables that pass. A shared one passes if any of its paths is selected.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If only some of the leaves in one variable are selected.

    Examples:
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> list(nnx.state(model, vp.nnx_filter(model, "kernel")))
        ['kernel']
    """
    from flax.nnx import filterlib  # Slow to import, and needed only here.

    indexed = index_tree(model)
    advice = "A filter passes whole variables. To freeze units, zero their updates with tree_map()."
    chosen = set(whole_leaves(where, indexed, advice, required=True))
    passing, faults = [], []
    for path, (keys, _) in variables_of(indexed).items():
        answers = {i in chosen for i in indexed.index.below(path)}
        if len(answers) > 1:
            faults.append(Fault(FaultKind.VALUE, path, "only some of its leaves are selected"))
        elif True in answers:
            passing.append(keys)
    refuse("a filter passes whole variables", faults)
    return filterlib.PathIn(*passing)
