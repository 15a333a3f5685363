"""Reading and replacing leaves by path, and listing them as plain dicts."""

from __future__ import annotations

from collections.abc import Mapping

from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.messages import MAX_LISTED, brief, first_few, listing
from varpath._core.tree.index import index_tree
from varpath._core.tree.keys import keys_by_path, nest
from varpath._core.tree.nodes import node_at
from varpath._core.tree.paths import joined_names
from varpath._core.types import IsLeaf, Leaf, Leaves, T, Tree
from varpath._select.hints import path_hint
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike


def flatten_with_paths(
    tree: Tree, /, where: SelectorLike = None, *, is_leaf: IsLeaf = None
) -> list[tuple[str, Leaf]]:
    """List the leaves with their paths, in JAX's order.

    Args:
        tree: Any pytree.
        where: The leaves to list; all by default.
        is_leaf: Marks containers to treat as leaves, as in `jax.tree.flatten`.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        FormatError: If two keys spell one path, or a dict's keys cannot be sorted.

    Examples:
        >>> vp.flatten_with_paths({"layers": [{"w": 1}, {"w": 2}], "unused": None})
        [('/layers/0/w', 1), ('/layers/1/w', 2)]
    """
    indexed = index_tree(tree, is_leaf)
    if where is None:
        return list(zip(indexed.index.paths, indexed.leaves, strict=True))
    return list(indexed.by_path(whole_leaves(where, indexed)).items())


def path_tree(tree: Tree, /, *, is_leaf: IsLeaf = None) -> Tree:
    """Replace each leaf by its path.

    Args:
        tree: Any pytree.
        is_leaf: Marks containers to treat as leaves.

    Examples:
        >>> vp.path_tree({"a": (1, 2)})
        {'a': ('/a/0', '/a/1')}
    """
    indexed = index_tree(tree, is_leaf)
    return indexed.with_values(indexed.index.paths)


def get(tree: Tree, path: str, /) -> Tree:
    """Return the leaf or sub-tree at a path; for a box, what it holds.

    Args:
        tree: Any pytree.
        path: A literal path, not a pattern.

    Raises:
        NoMatchError: If the tree has no such path.

    Examples:
        >>> vp.get({"layers": [{"w": 1}, {"w": 2}]}, "/layers/1")
        {'w': 2}
    """
    if not isinstance(path, str):
        raise VarpathError(
            f"get(tree, path) takes the tree and then a path such as '/a/b', not {brief(path)}. "
            "join_path(*keys) builds one."
        )
    indexed = index_tree(tree)
    index = indexed.index
    if path in index.position:
        return indexed.leaves[index.position[path]]
    if path not in index.slices:
        raise NoMatchError(f"the tree has no path {path!r}. {path_hint(path, list(index.slices))}")
    return node_at(tree, path)


def update(tree: T, values: Leaves, /) -> T:
    """Replace leaves by path. The new values may have any shape.

    Args:
        tree: Any pytree.
        values: `{leaf path: new value}`.

    Raises:
        NoMatchError: If a key of `values` is not the path of a leaf.

    Examples:
        >>> vp.update({"a": 1, "b": [2, 3]}, {"/b/0": 9})
        {'a': 1, 'b': [9, 3]}
    """
    if not isinstance(values, Mapping):
        raise VarpathError(f"update(tree, values) takes {{path: value}}, not {brief(values)}.")
    indexed = index_tree(tree)
    index = indexed.index
    unknown = [path for path in values if path not in index.position]
    if unknown:
        lines = [repr(path) for path in unknown]
        for i, path in enumerate(unknown[:MAX_LISTED]):
            if path in index.slices:
                below = first_few(index.paths[index.slices[path]]) or "none"
                lines[i] += f" is a sub-tree, not a leaf. Its leaves: {below}."
            else:
                lines[i] += f" is not in the tree. {path_hint(str(path), index.paths)}"
        raise NoMatchError(listing("update() takes the paths of leaves", lines))
    return indexed.replace(values)


def to_dict(tree: Tree, /, where: SelectorLike = None, *, sep: str | None = None) -> Tree:
    """Return the selected leaves as plain nested dicts, with their original keys.

    There are no boxes and no holes in the result, which is what `nnx.update` needs.

    Args:
        tree: Any pytree. A list's keys are its positions; a bare leaf is returned as it is.
        where: The leaves to keep; all by default.
        sep: Give one flat dict instead, whose names are the keys joined by this, unescaped.
            `transfer(..., sep=)` reads it back.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        FormatError: If two leaves would have one name.

    Examples:
        >>> vp.to_dict({"layers": [{"b": 0, "w": 1}, {"b": 2}]}, where="w")
        {'layers': {0: {'w': 1}}}
        >>> vp.to_dict({"loss": 0.5, "grad": {"/head": 2.0}}, sep="/")
        {'grad/head': 2.0, 'loss': 0.5}
    """
    indexed = index_tree(tree)
    kept = indexed.by_path(whole_leaves(where, indexed))
    if sep is None:
        keys = keys_by_path(indexed)
        return nest((keys[path], leaf) for path, leaf in kept.items())
    return {name: kept[path] for name, path in joined_names(kept, sep).items()}
