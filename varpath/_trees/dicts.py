"""A tree as plain dicts."""

from varpath._core.dicts import joined_names, keys_by_path, nest
from varpath._core.index import index_tree
from varpath._core.types import Tree
from varpath._select.resolve import whole_leaves
from varpath._select.selectors import SelectorLike


def to_dict(tree: Tree, /, *, where: SelectorLike = None, sep: str | None = None) -> Tree:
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
