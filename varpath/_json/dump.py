"""A whole tree, to JSON."""

import math

import orjson

from varpath._core.casting import LossyError
from varpath._core.errors import FormatError, VarpathError, at, brief, listing
from varpath._core.leaves import NUMERIC, kind_of
from varpath._core.nodes import Level, is_nnx_internal, open_container
from varpath._core.types import Tree
from varpath._core.walk import Walk
from varpath._json.encode import NoFormError, Style, check_text, encode_leaf, plain_form
from varpath._json.format import MAX_DEPTH, TAG, Json, too_deep


def dump(tree: Tree, style: Style) -> bytes:
    """Write a tree as UTF-8, or list every leaf that cannot be written."""
    if not (style.default is None or callable(style.default)):
        raise VarpathError(f"default is a function, such as str, not {brief(style.default)}.")
    writer = _Writer(style)
    document = writer.visit(tree)
    if writer.faults:
        raise FormatError(listing("cannot write as JSON", writer.faults))
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 if style.indent else 0)


class _Writer(Walk):
    """Turns a tree into what orjson writes faithfully."""

    def __init__(self, style: Style) -> None:
        self.style = style
        self.faults: list[str] = []
        self.depth = 0  # Of the node opened last.

    def is_done(self, child: Tree) -> bool:
        return type(child) is float and math.isfinite(child)  # The usual leaf of a metrics dict.

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        self.depth = depth
        level = None if node is None else open_container(node, path)
        if level and depth >= MAX_DEPTH and not level.is_box:
            raise too_deep(path)
        return level

    def leaf(self, node: Tree, path: str) -> Json:
        if node is None:
            return None
        try:
            return encode_leaf(node, self.style)
        except NoFormError as error:
            return self._substitute(node, path, error)
        except LossyError as error:
            self.faults.append(f"{at(path)}: {error}")
            return None

    def _substitute(self, leaf: Tree, path: str, error: NoFormError) -> Json:
        """Write what stands for a leaf with no form of its own."""
        other, reason = plain_form(leaf), str(error)
        if other is leaf and self.style.default:
            try:
                other = self.style.default(leaf)
                reason = f"default returned {brief(leaf)} unchanged"
            except TypeError as refusal:  # How such a function declines, as in the standard json.
                reason = f"default refuses {brief(leaf)}: {refusal}"
        if other is leaf:
            self.faults.append(f"{at(path)}: {reason}")
            return None
        try:
            return self.visit(other, path, self.depth)
        except RecursionError:
            raise FormatError(f"{at(path)}: default never returns what JSON can hold.") from None

    def box(self, node: Tree, path: str, level: Level, result: Json) -> Json:
        return result

    def branch(self, node: Tree, path: str, level: Level, results: list[Json]) -> Json:
        if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
            is_row = self.style.indent and all(map(_is_number, level.children))
            if is_row and dict not in map(type, results):
                return orjson.Fragment(orjson.dumps(results))  # So that it stays on one line.
            return results
        names = level.names(path)
        members = dict(zip(names, results, strict=True))
        try:
            check_text("".join(names))
        except LossyError as error:
            self.faults.append(f"{at(path)}: {error}")
        if TAG in members:
            self.faults.append(f"{path}/{TAG}: this key is reserved for arrays; rename it")
        if type(node) is dict:
            return members
        return {name: x for name, x in members.items() if not is_nnx_internal(node, name)}


def _is_number(leaf: Tree) -> bool:
    return leaf is None or kind_of(leaf) in NUMERIC
