"""`reset`: taking the selected leaves from a fresh tree."""

from __future__ import annotations

from varpath._core.compare import Fixes, refuse
from varpath._core.filling import Options, fill, index_template
from varpath._core.index import index_tree
from varpath._core.prefixes import moved_in_python, refuse_prefix
from varpath._core.types import T, Tree
from varpath._roles.copies import warn_of_stale_copies
from varpath._select.resolve import resolve_some
from varpath._select.selectors import SelectorLike

_FIXES: Fixes = {
    "missing": "Build `fresh` the way the tree was built, so that it has the same paths.",
    "dtype": "To convert dtypes, use transfer(tree, fresh, where=..., cast=True).",
}


def reset(tree: T, /, where: SelectorLike, fresh: Tree) -> T:
    """Take the selected leaves from `fresh`, by path.

    A pattern matches anywhere, so on a train state it resets a layer and its optimizer moments.
    For any other selector, use `with_slots`.

    Args:
        tree: Any pytree. The result keeps its containers and shardings.
        where: The leaves, or parts of leaves, to replace.
        fresh: A tree with those paths, in containers of any type.

    Raises:
        NoMatchError: If `where`, or part of it, matches nothing.
        MismatchError: If `fresh` lacks a selected leaf, or has another shape or dtype there.

    Examples:
        >>> vp.reset({"body": 1.0, "head": 2.0}, "head", {"body": 0.0, "head": 0.0})
        {'body': 1.0, 'head': 0.0}
    """
    indexed = index_template(tree)
    (selection,) = resolve_some([where], indexed)
    expected = indexed.by_path(selection.positions)
    found = index_tree(fresh).by_path()
    found = {indexed.index.unboxed(path): leaf for path, leaf in found.items()} | found
    values, faults = fill(expected, found, Options(allow_extra=True), indexed.alias_paths())
    if faults:
        title = "`fresh` does not match the selected leaves"
        unused = [path for path in found if path not in indexed.index.position]
        refuse_prefix(
            title, faults, unused, lambda c: f"Pass {moved_in_python('fresh', c)} as `fresh`."
        )
        refuse(title, faults, _FIXES, unused)
    warn_of_stale_copies(indexed, values)
    return selection.replace(indexed, values)
