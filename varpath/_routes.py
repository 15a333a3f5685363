"""A quicker way to the leaves of nested plain dicts, for callers that rebuild nothing.

Building a treedef and comparing it with the cached one takes three times as long as following
a known structure's keys. (JAX's `flatten_up_to` does that too, but on a mismatch it prints the
sub-tree into its error, which fetches every array from its device.)
"""

import weakref
from typing import Any, NamedTuple

from varpath._index import Flat, Index, flatten
from varpath._leaves import all_jax_arrays

MAX_GUESSES = 32


class _Route(NamedTuple):
    """Steps of (a dict's number, a key). The root is dict 0, and each step to a dict adds one."""

    to_dicts: list[tuple[int, Any]]
    to_leaves: list[tuple[int, Any]]


_ROUTES: weakref.WeakKeyDictionary[Index, _Route | None] = weakref.WeakKeyDictionary()
_GUESSES: dict[frozenset[Any], tuple[_Route, Index]] = {}  # The latest, by top-level keys.


def flatten_to_read(tree: Any) -> Flat[Any]:
    """Return a tree's leaves and index, and maybe no treedef."""
    if type(tree) is not dict:
        return flatten(tree)
    top = frozenset(tree)
    guess = _GUESSES.get(top)
    if guess and (leaves := _follow(guess[0], tree)) is not None:
        return Flat(leaves, None, guess[1])

    flat = flatten(tree)
    index = flat.names
    if index not in _ROUTES:
        _ROUTES[index] = _survey(tree) if all(n.type is dict for n in index.nodes) else None
    if len(_GUESSES) >= MAX_GUESSES:
        _GUESSES.clear()
    if (route := _ROUTES[index]) and all_jax_arrays(flat.leaves):
        _GUESSES[top] = route, index
    else:
        _GUESSES.pop(top, None)
    return flat


def _survey(tree: dict[Any, Any]) -> _Route:
    route = _Route([], [])

    def visit(node: dict[Any, Any], number: int) -> None:
        for key in sorted(node):
            if type(node[key]) is dict:
                route.to_dicts.append((number, key))
                visit(node[key], len(route.to_dicts))
            else:
                route.to_leaves.append((number, key))

    visit(tree, 0)
    return route


def _follow(route: _Route, tree: dict[Any, Any]) -> list[Any] | None:
    """Return the leaves, if the tree has exactly the route's structure and holds only arrays."""
    dicts = [tree]
    try:
        for number, key in route.to_dicts:
            node = dicts[number][key]
            if type(node) is not dict:
                return None
            dicts.append(node)
        leaves = [dicts[number][key] for number, key in route.to_leaves]
    except KeyError:
        return None
    has_no_more = sum(map(len, dicts)) == len(route.to_dicts) + len(leaves)
    return leaves if has_no_more and all_jax_arrays(leaves) else None
