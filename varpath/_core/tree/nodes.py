"""Opening a tree's nodes, and walking over them. This is the only code that reads JAX key paths."""

import collections
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from varpath._core.arrays.leaves import is_array
from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.messages import at
from varpath._core.tree.paths import escape, spell, split_path
from varpath._core.types import Key, Tree

# Each kind of JAX key entry keeps the user's key under another name.
_KEY_FIELDS = {
    jax.tree_util.DictKey: "key",
    jax.tree_util.GetAttrKey: "name",
    jax.tree_util.SequenceKey: "idx",
    jax.tree_util.FlattenedIndexKey: "key",
}


class Level(NamedTuple):
    """A node, opened."""

    keys: Sequence[Key]
    children: Sequence[Tree]
    rebuild: Callable[[list[Tree]], Tree]  # New children, to a node of the same type.
    is_box: bool = False  # A box has one child, and adds no segment to its path.

    def names(self, path: str) -> Sequence[str]:
        """Return the text of each key, given the node's path for the error."""
        if set(map(type, self.keys)) <= {str}:
            names: Sequence[str] = self.keys
        else:
            names = [spell(key) for key in self.keys]
        if len(set(names)) < len(names):
            clashing = [
                k for k, name in zip(self.keys, names, strict=True) if names.count(name) > 1
            ]
            raise FormatError(
                f"{at(path)} has keys that spell the same path: {clashing[:6]}. Rename one of them."
            )
        return names


@functools.lru_cache(maxsize=256)
def is_box_type(cls: type) -> bool:
    """Tell whether a class only attaches metadata to a value."""
    return is_flax(cls, "nnx", "Variable") or is_flax(cls, "core.meta", "AxisMetadata")


def is_box(node: Tree) -> bool:
    """Tell whether a node only attaches metadata to a value."""
    cls: type = type(node)
    return is_box_type(cls)


def is_flax(cls: type, module: str, *names: str) -> bool:
    """Tell whether a class is one of Flax's."""
    return _is_from(cls, f"flax.{module}", names)


def is_equinox(cls: type, *names: str) -> bool:
    """Tell whether a class is Equinox's `Module`, or one of the classes in `equinox.nn`."""
    return _is_from(cls, "equinox", names) or _is_from(cls, "equinox.nn", names)


def _is_from(cls: type, module: str, names: Sequence[str]) -> bool:
    # The module may be absent, or slow to import. None of its classes can exist before the
    # program has imported it.
    loaded = sys.modules.get(module)
    return any(issubclass(cls, getattr(loaded, name, ())) for name in names)


def open_node(node: Tree, path: str) -> Level | None:
    """Return a node's children in JAX's order, or `None` if it is a leaf."""
    if type(node) is dict:
        try:
            keys = sorted(node)
        except TypeError:
            raise _unsortable(node, path) from None
        return Level(
            keys, [node[key] for key in keys], lambda new: dict(zip(keys, new, strict=True))
        )

    # Open one level only. JAX asks about the root first, so only the first answer is False. A test
    # such as `child is not node` would not do, since a node may contain itself.
    answers = iter([False])
    try:
        entries, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(answers, True))
    except (TypeError, ValueError):
        if hasattr(node, "keys") and len(set(map(type, node.keys()))) > 1:
            raise _unsortable(node, path) from None
        raise
    if entries and not entries[0][0]:  # A leaf is its own only entry, with an empty key path.
        return None
    keys = [getattr(key, _KEY_FIELDS.get(type(key), ""), key) for (key,), _ in entries]
    rebuild = functools.partial(jax.tree.unflatten, treedef)
    return Level(keys, [child for _, child in entries], rebuild, len(keys) == 1 and is_box(node))


def _unsortable(node: Tree, path: str) -> FormatError:
    types = " and ".join(sorted({type(key).__name__ for key in node.keys()}))  # noqa: SIM118
    return FormatError(
        f"{at(path)} has keys that JAX cannot sort ({types}). "
        "Use keys of one type, or a collections.OrderedDict."
    )


def open_container(node: Tree, path: str) -> Level | None:
    """Open a node for JSON: dicts keep their order, and mappings and dataclasses all count."""
    if type(node) is dict:
        return Level([*node], [*node.values()], lambda new: dict(zip(node, new, strict=True)))
    if type(node) in (bool, int, float, str) or is_array(node):
        return None
    if type(node) is not collections.defaultdict and (level := open_node(node, path)):
        return level
    if isinstance(node, Mapping):
        keys = [*node]
        if isinstance(node, dict):
            return Level(keys, [*node.values()], _refill(node, keys, type(node).__setitem__))
        make: Callable[..., Tree] = type(node)
        return Level(keys, [*node.values()], lambda new: make(dict(zip(keys, new, strict=True))))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        keys = [field.name for field in dataclasses.fields(node)]
        return Level(
            keys, [getattr(node, k) for k in keys], _refill(node, keys, object.__setattr__)
        )
    return None


def _refill(
    node: Tree, keys: list[Key], assign: Callable[..., None]
) -> Callable[[list[Tree]], Tree]:
    def rebuild(children: list[Tree]) -> Tree:
        copied = copy.copy(node)
        for key, child in zip(keys, children, strict=True):
            assign(copied, key, child)
        return copied

    return rebuild


def is_nnx_internal(node: Tree, name: str) -> bool:
    """Tell whether a child is the leafless one that NNX adds to every module."""
    return name == "_pytree__state" and not isinstance(node, dict)


class Walk:
    """Visits every node with its path, children first. As it stands, it rebuilds the tree.

    It is a class, not a nested function, since a function that calls itself is a reference
    cycle, and would keep the tree's arrays alive until the garbage collector ran.
    """

    def visit(self, node: Tree, path: str = "", depth: int = 0) -> Tree:
        """Return the result for a node."""
        level = self.open(node, path, depth)
        if level is None:
            return self.leaf(node, path)
        if level.is_box:
            return self.box(node, path, level, self.visit(level.children[0], path, depth))
        results = []
        for name, child in zip(level.names(path), level.children, strict=True):
            results.append(self.visit(child, f"{path}/{escape(name)}", depth + 1))
        return self.branch(node, path, level, results)

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        """Return a node's children, or `None` to treat it as a leaf."""
        return open_node(node, path)

    def leaf(self, node: Tree, path: str) -> Tree:
        """Return the result for a leaf."""
        return node

    def box(self, node: Tree, path: str, level: Level, result: Tree) -> Tree:
        """Return the result for a box, given that for what it holds."""
        return self.branch(node, path, level, [result])

    def branch(self, node: Tree, path: str, level: Level, results: list[Tree]) -> Tree:
        """Return the result for a container, given those for its children."""
        return level.rebuild(results)


def node_at(tree: Tree, path: str) -> Tree:
    """Return the container at a path that the tree has; for a box, what it holds."""
    node, remaining = tree, list(split_path(path))
    while (level := open_node(node, path)) and (level.is_box or remaining):
        number = 0 if level.is_box else level.names(path).index(remaining.pop(0))
        child = level.children[number]
        if isinstance(node, Mapping) and type(child) is dict:
            # Indexing wraps a FrozenDict's or an nnx.State's inner dicts; flattening does not.
            child = node.get(level.keys[number], child)
        node = child
    return node
