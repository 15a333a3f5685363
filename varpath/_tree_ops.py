"""Mapping over, splitting and labelling the selected leaves of a tree."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from varpath._errors import MismatchError, VarpathError, at, brief, listing
from varpath._index import Flat, IsLeaf, flatten, flatten_with_holes
from varpath._match import Fault, compare_paths, refuse
from varpath._nodes import is_box_type, open_node
from varpath._selectors import SelectorLike, first_match, positions
from varpath._spelling import escape

T = TypeVar("T")


def tree_map(
    f: Callable[..., Any],
    tree: T,
    /,
    *rest: Any,
    where: SelectorLike = None,
    is_leaf: IsLeaf = None,
) -> T:
    """Apply `f(leaf, *others)` to the selected leaves; the others stay as they are.

    Args:
        f: Takes a leaf, then the leaf at the same path in each of `rest`.
        tree: Any pytree. The result has its structure.
        *rest: More trees, matched by path. They may lack the unselected leaves.
        where: The leaves to change; all by default.
        is_leaf: Marks containers to treat as leaves, in every tree.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If one of `rest` lacks a selected path, or has a path that `tree` lacks.

    Examples:
        >>> vp.tree_map(lambda x: x * 10, {"bias": 1, "kernel": 2}, where="kernel")
        {'bias': 1, 'kernel': 20}
    """
    return _map(f, tree, rest, where, is_leaf, with_path=False)


def tree_map_with_path(
    f: Callable[..., Any],
    tree: T,
    /,
    *rest: Any,
    where: SelectorLike = None,
    is_leaf: IsLeaf = None,
) -> T:
    """Apply `f(path, leaf, *others)` to the selected leaves; otherwise like `tree_map`.

    Examples:
        >>> vp.tree_map_with_path(lambda path, x: f"{path}={x}", {"a": [1]})
        {'a': ['/a/0=1']}
    """
    return _map(f, tree, rest, where, is_leaf, with_path=True)


def _map(
    f: Callable[..., Any],
    tree: T,
    rest: Sequence[Any],
    where: SelectorLike,
    is_leaf: IsLeaf,
    *,
    with_path: bool,
) -> T:
    if not callable(f):
        raise VarpathError(f"the function comes first, then the tree, but found {brief(f)} there.")
    flat = flatten(tree, is_leaf)
    chosen = positions(where, flat)
    columns: list[Sequence[Any]] = [flat.names.paths, flat.leaves] if with_path else [flat.leaves]
    for number, other in enumerate(rest, 2):
        columns.append(_align(flat, chosen, flatten(other, is_leaf), number))
    leaves = list(flat.leaves)
    results = map(f, *([column[i] for i in chosen] for column in columns))
    for i, result in zip(chosen, results, strict=True):
        leaves[i] = result
    return flat.rebuild(leaves)


def _align(flat: Flat[Any], chosen: Sequence[int], other: Flat[Any], number: int) -> list[Any]:
    """Return the other tree's leaves in the first one's order."""
    if other.names.paths == flat.names.paths:
        return other.leaves
    found = other.by_path()
    faults = [
        fault
        for fault in compare_paths(flat.by_path(chosen), found)
        if fault.kind == "missing" or fault.path not in flat.names.spans
    ]
    swapped = "A selector is passed by keyword, as where=..." if list(found) == [""] else ""
    fix = swapped or "To map over part of the first tree, pass where=..."
    refuse(f"tree {number} does not match the first", faults, {"missing": fix})
    return [found.get(path) for path in flat.names.paths]


def select(tree: T, /, where: SelectorLike) -> T:
    """Keep the selected leaves, with `None` in place of the others.

    Args:
        tree: Any pytree.
        where: The leaves to keep.

    Raises:
        NoMatchError: If part of `where` matches nothing.

    Examples:
        >>> vp.select({"bias": 1, "kernel": 2}, "kernel")
        {'bias': None, 'kernel': 2}
    """
    flat = flatten(tree)
    return _part(flat, first_match([where], flat), 0)


def partition(tree: T, /, *wheres: SelectorLike) -> tuple[T, ...]:
    """Split a tree into one part for each selector, and then the rest.

    Args:
        tree: Any pytree.
        *wheres: Selectors. A leaf goes to the first that takes it.

    Raises:
        NoMatchError: If part of a selector matches nothing.

    Examples:
        >>> vp.partition({"bias": 1, "kernel": 2}, "kernel")
        ({'bias': None, 'kernel': 2}, {'bias': 1, 'kernel': None})
    """
    flat = flatten(tree)
    winners = first_match(wheres, flat)
    return tuple(_part(flat, winners, number) for number in (*range(len(wheres)), None))


def _part(flat: Flat[T], winners: list[int | None], number: int | None) -> T:
    pairs = zip(flat.leaves, winners, strict=True)
    return flat.rebuild([leaf if winner == number else None for leaf, winner in pairs])


def combine(*parts: T) -> T:
    """Put the parts of a tree together again, by path: the inverse of `partition`.

    Args:
        *parts: Trees with `None` holes. The result has the structure of the first
            one that has a place for every value.

    Raises:
        MismatchError: If two parts have a value at one path, or none has a place for all.

    Examples:
        >>> vp.combine({"bias": None, "kernel": 2}, {"bias": 1, "kernel": None})
        {'bias': 1, 'kernel': 2}
    """
    if not parts:
        raise VarpathError("combine() needs at least one part.")
    flats = [flatten_with_holes(part) for part in parts]
    values: dict[str, Any] = {}
    faults = []
    for number, flat in enumerate(flats, 1):
        for path, leaf in flat.by_path().items():
            if leaf is not None and path in values:
                faults.append(Fault("value", path, f"part {number} has a second value for it"))
            elif leaf is not None:
                values[path] = leaf
    home = next((flat for flat in flats if values.keys() <= flat.names.position.keys()), flats[0])
    faults += [fault for fault in compare_paths(home.by_path(), values) if fault.kind == "extra"]
    fix = "Make the parts with partition(), or with select() and selectors that do not overlap."
    refuse("the parts do not fit together", faults, {"value": fix})
    return home.replace(values)


def to_dict(tree: Any, /, *, where: SelectorLike = None) -> Any:
    """Return the selected leaves as plain nested dicts, with their original keys.

    There are no boxes and no holes in the result, which is what `nnx.update` needs.

    Args:
        tree: Any pytree. A list's keys are its positions; a bare leaf is returned as it is.
        where: The leaves to keep; all by default.

    Raises:
        NoMatchError: If part of `where` matches nothing.

    Examples:
        >>> vp.to_dict({"layers": [{"b": 0, "w": 1}, {"b": 2}]}, where="w")
        {'layers': {0: {'w': 1}}}
    """
    flat = flatten(tree)
    kept = flat.by_path(positions(where, flat))

    def visit(node: Any, path: str) -> Any:
        if path in flat.names.position or (level := open_node(node, path)) is None:
            return kept.get(path)
        if level.is_box:
            return visit(level.children[0], path)
        items = zip(level.keys, level.names(path), level.children, strict=True)
        inner = ((key, visit(child, f"{path}/{escape(name)}")) for key, name, child in items)
        return {key: value for key, value in inner if value is not None} or None

    result = visit(tree, "")
    return {} if result is None else result


def mask(tree: Any, /, where: SelectorLike) -> Any:
    """Replace each leaf, or the box around it, by whether it is selected.

    Args:
        tree: Any pytree. The result has its containers, as optax requires.
        where: The leaves that become `True`.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If only some of the leaves in one box are selected.

    Examples:
        >>> vp.mask({"bias": 1.0, "kernel": 2.0}, "kernel")
        {'bias': False, 'kernel': True}
    """
    flat = flatten(tree)
    return _in_place_of_boxes(tree, flat, [won == 0 for won in first_match([where], flat)])


def labels(
    tree: Any, /, groups: Mapping[Any, SelectorLike], *, default: Hashable | None = None
) -> Any:
    """Replace each leaf, or the box around it, by its group's label, for `multi_transform`.

    Args:
        tree: Any pytree.
        groups: `{label: where}`. A leaf gets the first label whose selector takes it.
        default: The label of the leaves that no group takes.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If a leaf is in no group and there is no `default`.

    Examples:
        >>> vp.labels({"body": 1.0, "head": 2.0}, {"train": "head"}, default="frozen")
        {'body': 'frozen', 'head': 'train'}
    """
    if not isinstance(groups, Mapping):
        raise VarpathError(f"labels(tree, groups) takes {{label: where}}, not {brief(groups)}.")
    flat = flatten(tree)
    winners = first_match(groups.values(), flat)
    if default is None and None in winners:
        bare = [
            at(path) for path, won in zip(flat.names.paths, winners, strict=True) if won is None
        ]
        raise MismatchError(listing("no group covers", bare, "Add a group, or pass default=..."))
    names = list(groups)
    return _in_place_of_boxes(tree, flat, [default if w is None else names[w] for w in winners])


def _in_place_of_boxes(tree: Any, flat: Flat[Any], values: list[Any]) -> Any:
    """Rebuild a tree from one value for each leaf, with no boxes around them.

    `nnx.Optimizer` shows optax boxed parameters at first and bare ones later. A value in
    place of the box is the only form that is a prefix of both.
    """
    if not any(is_box_type(node.type) for node in flat.names.nodes):
        return flat.rebuild(values)
    units, treedef = jax.tree.flatten(tree, lambda node: is_box_type(type(node)))  # type: ignore[arg-type]
    stop, faults = 0, []
    for i, unit in enumerate(units):
        start, stop = stop, stop + len(jax.tree.leaves(unit))
        if len(set(values[start:stop])) > 1:
            detail = "shares a box with leaves that are selected differently"
            faults.append(Fault("value", flat.names.paths[start], detail))
        elif start < stop:
            units[i] = values[start]
    refuse("a box takes one value", faults, {"value": "Select the whole box."})
    return jax.tree.unflatten(treedef, units)
