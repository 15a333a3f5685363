"""A whole tree, to JSON."""

import math
from typing import Any

import orjson

from varpath._casting import LossyError
from varpath._encode import Style, check_text, encode_leaf
from varpath._errors import FormatError, at, listing
from varpath._format import MAX_DEPTH, TAG, too_deep
from varpath._leaves import NUMERIC, kind_of
from varpath._nodes import is_bookkeeping, open_container
from varpath._spelling import escape


def dump(tree: Any, style: Style) -> bytes:
    """Write a tree as UTF-8, or list every leaf that cannot be written."""
    faults: list[str] = []
    document = _visit(tree, "", 0, style, faults)
    if faults:
        raise FormatError(listing("cannot write as JSON", faults))
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 if style.indent else 0)


def _visit(node: Any, path: str, depth: int, style: Style, faults: list[str]) -> Any:
    if node is None:
        return None
    level = open_container(node, path)
    try:
        if level is None:
            return encode_leaf(node, style)
        names = level.names(path)
        check_text("".join(names))
    except LossyError as error:
        faults.append(f"{at(path)}: {error}")
        return None
    if level.is_box:
        return _visit(level.children[0], path, depth, style, faults)
    if depth == MAX_DEPTH:
        raise too_deep(path)

    members = {
        name: child  # The commonest leaf of a metrics dict needs neither a path nor any work.
        if type(child) is float and math.isfinite(child)
        else _visit(child, f"{path}/{escape(name)}", depth + 1, style, faults)
        for name, child in zip(names, level.children, strict=True)
        if type(child) is float or not is_bookkeeping(node, name)
    }
    if TAG in members:
        faults.append(f"{path}/{TAG}: this key is reserved for arrays; rename it")
    if not isinstance(node, list | tuple) or hasattr(node, "_fields"):
        return members
    items = list(members.values())
    if style.indent and dict not in map(type, items) and all(map(_is_number, level.children)):
        return orjson.Fragment(orjson.dumps(items))  # A row of numbers stays on one line.
    return items


def _is_number(leaf: Any) -> bool:
    return leaf is None or kind_of(leaf) in NUMERIC
