"""Writing a tree as JSON."""

import datetime
import enum
import functools
import json
import math
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
import orjson

from varpath._core.arrays.casts import LossyError
from varpath._core.arrays.host import private_copy, why_unreadable
from varpath._core.arrays.leaves import NUMERIC, describe, dtype_kind, is_array, kind_of
from varpath._core.errors.exceptions import FormatError, VarpathError
from varpath._core.errors.messages import at, brief, listing
from varpath._core.limits import MAX_AXES, MAX_EMPTY_EXTENT, empty_extent
from varpath._core.tree.nodes import Level, Walk, is_nnx_internal, open_container
from varpath._core.types import DType, Leaf, Tree
from varpath._json.format import (
    MAX_DEPTH,
    NON_FINITE,
    TAG,
    TEXT_DTYPE,
    Json,
    stored_dtype,
    too_deep,
)
from varpath._json.static_fields import CODE, encode_static, static_fields
from varpath._json.text_arrays import is_text_array

Default = Callable[[Leaf], object] | None

_FLOAT32 = np.dtype(np.float32)
# The one float32 whose shortest digits, read as a double and then narrowed, give its neighbour.
_TWICE_ROUNDED = np.uint32(0x15AE43FD).view(np.float32)


class Style(NamedTuple):
    """The writer's options."""

    indent: bool = False
    tag_scalars: bool = False
    bare_nan: bool = False  # Not strict JSON, but the only spelling that bobbin reads as a float.
    default: Default = None


class NoFormError(LossyError):
    """A leaf is of a type that JSON has no form for. A `default` function may give it one."""


def plain_form(leaf: Leaf) -> object:
    """Return the value or text that stands for an enum, a path or a date; else the leaf."""
    if isinstance(leaf, enum.Enum):
        return leaf.value
    if isinstance(leaf, pathlib.PurePath):
        return str(leaf)
    if isinstance(leaf, datetime.date | datetime.time):
        return leaf.isoformat()
    return leaf


def encode_leaf(leaf: Leaf, style: Style) -> Json:
    """Return what orjson should write for a leaf, or raise `LossyError`."""
    if is_array(leaf):
        return _encode_array(leaf, style)
    if isinstance(leaf, bool):
        return leaf
    if isinstance(leaf, float):
        return float(leaf) if math.isfinite(leaf) else orjson.Fragment(_name(leaf, style))
    if isinstance(leaf, int):
        if leaf.bit_length() > 14_000:  # Python itself refuses to print or read 4,300 digits.
            raise LossyError(f"{describe(leaf)} is too long")
        return int(leaf) if leaf.bit_length() < 64 else orjson.Fragment(str(int(leaf)))
    if isinstance(leaf, str):
        text = check_text(str.__str__(leaf))
        if text in NON_FINITE and not style.bare_nan:  # Unmarked, it would be read as a float.
            return {TAG: True, "dtype": TEXT_DTYPE, "data": text}
        return text
    if isinstance(leaf, complex):
        return _encode_array(np.asarray(leaf), style)
    raise NoFormError(f"{describe(leaf)} has no JSON form; {_how_to_convert(leaf)}")


def _how_to_convert(leaf: Leaf) -> str:
    """Suggest a `default` that keeps a leaf's contents, which `str` would not."""
    if callable(leaf):
        return "to store only the arrays, pass select(tree, jax.Array)"
    if hasattr(leaf, "__array__"):
        return "to store its numbers, pass default=np.asarray"
    if isinstance(leaf, bytes):
        return "to store it as text, pass default=bytes.hex"
    if isinstance(leaf, Mapping):
        return "to store its items, pass default=dict"
    if isinstance(leaf, Iterable):
        return "to store its items, pass default=list"
    if getattr(leaf, "__dict__", None):
        return "to store its attributes, pass default=vars"
    return "pass as default= a function that turns it into numbers, text, lists or dicts"


def check_text(text: str) -> str:
    """Return text that UTF-8 can hold, or raise `LossyError`."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LossyError(f"{describe(text)} holds a lone surrogate, which is not text") from None
    return text


def _encode_array(leaf: Leaf, style: Style) -> Json:
    if reason := why_unreadable(leaf):
        raise LossyError(reason)
    if isinstance(leaf, np.ma.MaskedArray):
        raise LossyError("is a masked array, and would lose its mask; store its filled() values")
    if is_text_array(leaf):
        return _encode_text_array(leaf)
    if leaf.dtype == _FLOAT32 and not (leaf.shape or style.tag_scalars):
        # The usual metric. `_write_numbers` takes five times as long.
        scalar = np.asarray(leaf)[()]
        if abs(scalar) < 2**24 and abs(scalar) != _TWICE_ROUNDED:
            return orjson.Fragment(orjson.dumps(scalar, option=orjson.OPT_SERIALIZE_NUMPY))
    is_key = kind_of(leaf) == "key"
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    array = array if array.dtype.isnative else private_copy(array)
    name = _dtype_name(array.dtype)
    is_complex = dtype_kind(array.dtype) == "complex"
    if array.ndim == 0 and not (style.tag_scalars or is_complex):
        # A reader without a template sees only the digits. The shortest ones that restore the
        # float32 2**30 spell 1073741800, so a whole number is written in full.
        if kind_of(array) == "float" and abs(float(array)) < 2**53 and float(array).is_integer():
            return float(array)
        return _write_numbers(array, style)

    tagged: dict[str, Json] = {TAG: True, "dtype": name, "data": []}
    if array.size:
        if is_complex and array.ndim == MAX_AXES:
            raise LossyError(f"a complex array has at most {MAX_AXES - 1} axes")
        pairs = np.stack([array.real, array.imag], -1) if is_complex else array
        tagged["data"] = _rows(pairs, 2 if is_complex else 1, style)
    elif empty_extent(array.shape) > MAX_EMPTY_EXTENT:
        raise LossyError(f"{describe(array)} is empty, but its other axes are too long")
    else:
        tagged["shape"] = orjson.Fragment(orjson.dumps(array.shape))
    if is_key:
        tagged["prng"] = str(jax.random.key_impl(leaf))
    return tagged


def _encode_text_array(array: np.ndarray) -> Json:
    check_text("".join(array.ravel().tolist()))
    tagged = {TAG: True, "dtype": TEXT_DTYPE, "data": array.tolist() if array.size else []}
    return tagged if array.size else tagged | {"shape": array.shape}


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: DType) -> str:
    if stored_dtype(dtype.name) is None:
        raise NoFormError(
            f"an array of dtype {dtype} has no JSON form; to convert it, pass default="
        )
    return str(dtype.name)


def _rows(array: np.ndarray, row_ndim: int, style: Style) -> Json:
    """Nest lists down to the rows, which orjson then leaves on one line each."""
    if style.indent and array.ndim > row_ndim:
        return [_rows(inner, row_ndim, style) for inner in array]
    return _write_numbers(array, style)


def _write_numbers(array: np.ndarray, style: Style) -> orjson.Fragment:
    """Write real numbers in the shortest digits that restore them, as float32 or wider."""
    kind = dtype_kind(array.dtype)
    if kind == "float" and array.itemsize < 4:
        # Fewer digits would restore these too, but other tools would take 1230 for 1232.
        with np.errstate(invalid="ignore"):  # From a signalling NaN.
            array = array.astype(np.float32)
    elif kind == "int" and array.dtype.kind not in "iu":
        array = array.astype(np.int8)  # orjson knows no ints under 8 bits.
    # orjson takes only contiguous arrays of one axis or more, in NumPy's own spelling of a dtype.
    plain = np.require(array, array.dtype.str, ["C", "A"]).view(array.dtype.str)
    text = orjson.dumps(plain if plain.ndim else plain[()], option=orjson.OPT_SERIALIZE_NUMPY)
    if kind != "float":
        return orjson.Fragment(text)
    if array.dtype == np.float32 and (np.abs(array) == _TWICE_ROUNDED).any():
        text = text.replace(b"7.038531e-26", b"7.0385307e-26")
    finite = np.isfinite(array)
    if not finite.all():  # orjson wrote null for each of these, in order.
        names = tuple(_name(value, style) for value in array[~finite].tolist())
        text = text.replace(b"null", b"%b") % names
    return orjson.Fragment(text)


def _name(value: float, style: Style) -> bytes:
    name = json.dumps(value).encode()  # NaN, Infinity or -Infinity.
    return name if style.bare_nan else b'"%b"' % name


def dump(tree: Tree, style: Style) -> bytes:
    """Write a tree as UTF-8, or list every leaf that cannot be written."""
    if not (style.default is None or callable(style.default)):
        raise VarpathError(f"default is a function, such as list, not {brief(style.default)}.")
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

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        self.depth = depth
        level = None if node is None else open_container(node, path)
        if level and depth >= MAX_DEPTH and not level.is_box:
            raise too_deep(path)
        if level is None or type(node) is dict:
            return level
        encoded = {name: encode_static(x) for name, x in static_fields(node, level).items()}
        static = {name: value for name, value in encoded.items() if value is not CODE}
        if not static:
            return level
        return level._replace(
            keys=[*level.keys, *static], children=[*level.children, *static.values()]
        )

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
        entries = dict(zip(names, results, strict=True))
        try:
            check_text("".join(names))
        except LossyError as error:
            self.faults.append(f"{at(path)}: {error}")
        if TAG in entries:
            self.faults.append(f"{path}/{TAG}: this key is reserved for arrays; rename it")
        if type(node) is dict:
            return entries
        return {name: x for name, x in entries.items() if not is_nnx_internal(node, name)}


def _is_number(leaf: Tree) -> bool:
    return leaf is None or kind_of(leaf) in NUMERIC
