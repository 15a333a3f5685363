"""bobbin's functions, as a thin skin over the rest."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from varpath._dump import dump
from varpath._encode import Style
from varpath._errors import FormatError, MismatchError
from varpath._files import naming
from varpath._format import MAX_BYTES, NON_FINITE, too_deep
from varpath._index import IsLeaf, flatten
from varpath._json import parse_text
from varpath._leaves import NUMERIC, is_array, kind_of, spec_of
from varpath._load import load, members_of
from varpath._nodes import is_bookkeeping, open_container
from varpath._parse import parse
from varpath._spelling import split_path
from varpath._storage import File, check_file, read_bytes, write_bytes
from varpath._summary import size

T = TypeVar("T")


def flatten_with_paths(node: Any, *, is_leaf: IsLeaf = None) -> Iterator[tuple[str, Any]]:
    """Iterate over the `(path, leaf)` pairs of a tree.

    Examples:
        >>> next(var_util.flatten_with_paths({"a": [1, 2]}))
        ('/a/0', 1)
    """
    return iter(flatten(node, is_leaf).by_path().items())


def nested_vars_to_paths(node: Any, *, pathsep: str = "/", is_leaf: IsLeaf = None) -> Any:
    """Replace each leaf by its path. With another `pathsep`, keys are not escaped.

    Examples:
        >>> var_util.nested_vars_to_paths({"a": [1]}, pathsep=".")
        {'a': ['.a.0']}
    """
    _, treedef, index = flatten(node, is_leaf)
    if pathsep == "/":
        return treedef.unflatten(index.paths)
    return treedef.unflatten(pathsep.join(["", *split_path(path)]) for path in index.paths)


def dump_pytree_json(tree: Any) -> str:
    """Write a tree in the layout of `flax.serialization.to_state_dict`, which bobbin reads.

    Raises:
        FormatError: As `to_json` does.

    Examples:
        >>> print(var_util.dump_pytree_json({"pair": (1, float("nan"))}))
        {"pair":{"0":1,"1":NaN}}
    """
    return dump(_state_dict(tree), Style(bare_nan=True)).decode()


def write_pytree_json_file(path: File, tree: Any) -> None:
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
    return _restore(parse_text(json_str), template)  # type: ignore[no-any-return]


def read_pytree_json_file(path: File, template: T) -> T:
    """Read a path or a URL as `parse_pytree_json` reads text.

    Examples:
        >>> var_util.write_pytree_json_file("state.json", {"step": 3})
        >>> var_util.read_pytree_json_file("state.json", {"step": 0})
        {'step': 3}
    """
    with naming(path):
        return _restore(parse(read_bytes(path, None, MAX_BYTES)), template)  # type: ignore[no-any-return]


def summarize_shape(tree: Any) -> str:
    """Describe a tree with a line for each node, two spaces a level.

    Examples:
        >>> print(var_util.summarize_shape({"params": {"w": np.ones((3, 4))}, "unused": None}))
        params:
          w: (3, 4) dtype=float64
        unused: None
        <BLANKLINE>
    """
    text = _outline(_state_dict(tree), "")
    return text[1:] if text.startswith("\n") else text.strip()


def total_dimensionality(tree: Any) -> int:
    """Count the elements of a tree's numeric leaves.

    Examples:
        >>> var_util.total_dimensionality({"w": np.ones((3, 4)), "step": 0})
        13
    """
    return size(tree)


def _state_dict(tree: Any) -> Any:
    from flax import serialization  # Slow to import, and needed only here.

    try:
        return serialization.to_state_dict(tree)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise FormatError(f"Flax cannot make a state dict of this tree: {error}") from None


def _restore(document: Any, template: Any) -> Any:
    from flax import serialization

    state = load(document, _loosened(_state_dict(template), document))
    try:
        return serialization.from_state_dict(template, state)
    except ValueError as error:
        raise MismatchError(f"the document does not match the template: {error}") from None


def _loosened(node: Any, stored: Any) -> Any:
    """Make a template that asks only for the structure, and for the dtypes of scalars."""
    level = None if node is None else open_container(node, "")
    if level is None:
        is_scalar = isinstance(stored, int | float) or (
            type(stored) is str and stored in NON_FINITE
        )
        if is_scalar and is_array(node) and kind_of(node) in NUMERIC:
            return np.zeros((), node.dtype)
        keep = callable(node) or (isinstance(node, str) and isinstance(stored, str))
        return node if keep else ...
    if level.is_box:
        return level.rebuild([_loosened(level.children[0], stored)])
    members, names = members_of(stored) or {}, level.names("")
    children = map(_loosened, level.children, map(members.get, names))
    loose = level.rebuild(list(children))
    # Flax judges the keys that the template lacks, as it does for bobbin: a dict ignores them.
    return dict.fromkeys(members.keys() - names, ...) | loose if type(node) is dict else loose


def _outline(node: Any, indent: str) -> str:
    """Return what follows a key's colon, to the end of that node's last line."""
    level = None if node is None else open_container(node, "")
    if level is None:
        spec = spec_of(node)
        return f" {spec.shape} dtype={spec.dtype}\n" if spec else f" {node!r}\n"
    if level.is_box:
        return _outline(level.children[0], indent)
    return "\n" + "".join(
        f"{indent}{name}:{_outline(child, indent + '  ')}"
        for name, child in zip(level.names(""), level.children, strict=True)
        if not is_bookkeeping(node, name)
    )
