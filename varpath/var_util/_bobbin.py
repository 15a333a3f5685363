"""bobbin's functions, built on the rest of the package."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from varpath._core.arrays.leaves import NUMERIC, is_array, kind_of, spec_of
from varpath._core.errors.exceptions import FormatError, MismatchError
from varpath._core.tree.index import index_tree
from varpath._core.tree.nodes import Level, Walk, is_nnx_internal, open_container
from varpath._core.tree.paths import split_path
from varpath._core.types import IsLeaf, Leaf, T, Tree
from varpath._inspect.summary import size
from varpath._json.decoder import entries_of
from varpath._json.documents import errors_naming, parse_text
from varpath._json.format import MAX_BYTES, NON_FINITE, Json, too_deep
from varpath._json.parser import parse
from varpath._json.reader import load
from varpath._json.storage import File, check_file, read_bytes, write_bytes
from varpath._json.writer import Style, dump


def flatten_with_paths(node: Tree, *, is_leaf: IsLeaf = None) -> Iterator[tuple[str, Leaf]]:
    """Iterate over the `(path, leaf)` pairs of a tree.

    Examples:
        >>> next(var_util.flatten_with_paths({"a": [1, 2]}))
        ('/a/0', 1)
    """
    return iter(index_tree(node, is_leaf).by_path().items())


def nested_vars_to_paths(node: Tree, *, pathsep: str = "/", is_leaf: IsLeaf = None) -> Tree:
    """Replace each leaf by its path. With another `pathsep`, keys are not escaped.

    Examples:
        >>> var_util.nested_vars_to_paths({"a": [1]}, pathsep=".")
        {'a': ['.a.0']}
    """
    indexed = index_tree(node, is_leaf)
    paths = indexed.index.paths
    if pathsep == "/":
        return indexed.with_values(paths)
    return indexed.with_values(pathsep.join(["", *split_path(path)]) for path in paths)


def dump_pytree_json(tree: Tree) -> str:
    """Write a tree in the layout of `flax.serialization.to_state_dict`, which bobbin reads.

    Raises:
        FormatError: As `to_json` does.

    Examples:
        >>> print(var_util.dump_pytree_json({"pair": (1, float("nan"))}))
        {"pair":{"0":1,"1":NaN}}
    """
    return dump(_state_dict(tree), Style(bare_nan=True)).decode()


def write_pytree_json_file(path: File, tree: Tree) -> None:
    """Write `dump_pytree_json(tree)` to a path, atomically, or to a URL.

    Examples:
        >>> var_util.write_pytree_json_file("state.json", {"step": 3})
    """
    check_file(path)
    write_bytes(path, None, dump_pytree_json(tree).encode())


def parse_pytree_json(json_str: str | bytes, template: T) -> T:
    """Read JSON into a template's structure. Its leaves may be `0`, and shapes may differ.

    Arrays are NumPy, in the stored dtype. A stored scalar takes the dtype of a template leaf
    that has one.

    Raises:
        FormatError: If the text is not JSON, or holds a malformed array.
        MismatchError: If it lacks part of the template.

    Examples:
        >>> var_util.parse_pytree_json('{"pair": {"0": 1, "1": 0.5}}', {"pair": (0, np.float32(0))})
        {'pair': (1, array(0.5, dtype=float32))}
    """
    return _restore(parse_text(json_str), template)


def read_pytree_json_file(path: File, template: T) -> T:
    """Read a path or a URL as `parse_pytree_json` reads text.

    Examples:
        >>> var_util.write_pytree_json_file("state.json", {"step": 3})
        >>> var_util.read_pytree_json_file("state.json", {"step": 0})
        {'step': 3}
    """
    with errors_naming(path):
        return _restore(parse(read_bytes(path, None, MAX_BYTES)), template)


def summarize_shape(tree: Tree) -> str:
    """Describe a tree with a line for each node, two spaces a level.

    Examples:
        >>> print(var_util.summarize_shape({"params": {"w": np.ones((3, 4))}, "unused": None}))
        params:
          w: (3, 4) dtype=float64
        unused: None
        <BLANKLINE>
    """
    text: str = _Outliner().visit(_state_dict(tree))
    return text[1:] if text.startswith("\n") else text.strip()


def total_dimensionality(tree: Tree) -> int:
    """Count the elements of a tree's numeric leaves.

    Examples:
        >>> var_util.total_dimensionality({"w": np.ones((3, 4)), "step": 0})
        13
    """
    return size(tree)


def _state_dict(tree: Tree) -> Tree:
    from flax import serialization  # Slow to import, and needed only here.

    try:
        return serialization.to_state_dict(tree)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise FormatError(f"Flax cannot make a state dict of this tree: {error}") from None


def _restore(document: Json, template: T) -> T:
    from flax import serialization

    state = load(document, _StructureTemplate().visit((_state_dict(template), document)))
    try:
        restored: T = serialization.from_state_dict(template, state)
    except ValueError as error:
        raise MismatchError(f"the document does not match the template: {error}") from None
    return restored


class _StructureTemplate(Walk):
    """Makes a template that asks only for the structure, and for the dtypes of scalars.

    Its nodes are pairs: the template's node, and what is stored for it.
    """

    def open(self, node: tuple[Tree, Json], path: str, depth: int) -> Level | None:
        template, stored = node
        level = None if template is None else open_container(template, path)
        if level is None:
            return None
        members = entries_of(stored) or {}
        items = [stored] if level.is_box else map(members.get, level.names(path))
        return level._replace(children=list(zip(level.children, items, strict=True)))

    def leaf(self, node: tuple[Leaf, Json], path: str) -> Leaf:
        template, stored = node
        is_text = isinstance(stored, str)
        is_scalar = isinstance(stored, int | float) or (is_text and stored in NON_FINITE)
        if is_scalar and is_array(template) and kind_of(template) in NUMERIC:
            return np.zeros((), template.dtype)
        if callable(template) or (isinstance(template, str) and is_text):
            return template
        return ...

    def branch(self, node: tuple[Tree, Json], path: str, level: Level, results: list[Tree]) -> Tree:
        template, stored = node
        loose = level.rebuild(results)
        if type(template) is not dict:
            return loose
        # Flax judges the keys that the template lacks, as it does for bobbin: a dict ignores them.
        others = (entries_of(stored) or {}).keys() - level.names(path)
        return dict.fromkeys(others, ...) | loose


class _Outliner(Walk):
    """Gives, for each node, what follows its key's colon, to the end of its last line."""

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return None if node is None else open_container(node, path)

    def leaf(self, node: Leaf, path: str) -> str:
        spec = spec_of(node)
        return f" {spec.shape} dtype={spec.dtype}\n" if spec else f" {node!r}\n"

    def box(self, node: Tree, path: str, level: Level, result: str) -> str:
        return result

    def branch(self, node: Tree, path: str, level: Level, results: list[str]) -> str:
        indent = "  " * path.count("/")
        pairs = zip(level.names(path), results, strict=True)
        lines = [
            f"{indent}{name}:{text}" for name, text in pairs if not is_nnx_internal(node, name)
        ]
        return "\n" + "".join(lines)
