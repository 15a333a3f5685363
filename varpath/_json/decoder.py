"""Reading leaves from parsed JSON, with a template's leaf or with none."""

import datetime
import enum
import itertools
import pathlib
import struct

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.casts import (
    LossyError,
    convert,
    exact_integers,
    refuse_rounded_integers,
)
from varpath._core.arrays.leaves import (
    FLOATING,
    NUMERIC,
    describe,
    dtype_kind,
    is_array,
    kind_of,
    spec_of,
)
from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.messages import at, brief, listing
from varpath._core.limits import MAX_AXES, MAX_EMPTY_EXTENT, empty_extent
from varpath._core.tree.nodes import Level, Walk, open_container
from varpath._core.types import DType, Leaf, Shape, Tree
from varpath._json.format import (
    NON_FINITE,
    TAG,
    TEXT_DTYPE,
    Json,
    marked_text,
    stored_dtype,
    with_non_finite,
)
from varpath._json.text_arrays import is_text_array, text_array


def is_tagged(stored: Json) -> bool:
    """Tell whether a parsed value claims to be an array."""
    return type(stored) is dict and TAG in stored


def decode_array(stored: dict[str, Json], like: Leaf = None) -> Leaf:
    """Read a tagged value as NumPy, a typed PRNG key or text; raise `LossyError` if malformed."""
    if (text := marked_text(stored)) is not None:
        return text
    fields = stored.keys() - {"shape", "prng"}
    if stored[TAG] is not True or fields != {TAG, "dtype", "data"}:
        raise LossyError(
            f'an array has "{TAG}": true, "dtype", "data", and maybe "shape" or "prng"'
        )
    dtype = stored_dtype(stored["dtype"])
    if stored["dtype"] == TEXT_DTYPE:
        array = text_array(*_flattened(stored["data"]))
    elif dtype is None:
        raise LossyError(f"{brief(stored['dtype'])} is not the name of a dtype that JAX has")
    elif dtype_kind(dtype) == "complex":
        array = _read_numbers(stored["data"], jnp.finfo(dtype).dtype)
        if array.size and array.shape[-1:] != (2,):
            raise LossyError("each element of a complex array is a pair, [re, im]")
        array = array.view(dtype)[..., 0] if array.size else array.astype(dtype)
    else:
        array = _read_numbers(stored["data"], dtype)
    if "shape" in stored:
        array = _with_shape(array, stored["shape"])
    return _as_key(array, stored["prng"], like) if "prng" in stored else array


def decode_plain(stored: Json, like: Leaf, *, cast: bool) -> Leaf:
    """Read an untagged value as the template's leaf `like` asks, or raise `LossyError`."""
    spec = spec_of(like)
    if isinstance(like, str) and type(stored) is str:
        return _as_type_of(like, stored)
    if isinstance(like, str):
        raise LossyError(f"expected text, found {_show(stored)}")
    if spec is None or dtype_kind(spec.dtype) not in NUMERIC or type(stored) is dict:
        advice = "; to take what is stored, put ... in the template" if spec is None else ""
        raise LossyError(f"expected {describe(like)}, found {_show(stored)}{advice}")
    if isinstance(like, int) and not isinstance(like, bool) and type(stored) is int:
        return _as_type_of(like, stored)  # Of any size.
    array = _read_numbers(stored, spec.dtype, cast=cast)
    must_be_exact = dtype_kind(spec.dtype) in FLOATING and not cast
    if must_be_exact and not _all_below(array, exact_integers(spec.dtype)):
        integers = [item for item in _flattened(stored)[0] if type(item) is int]
        refuse_rounded_integers(integers, spec.dtype)
    if not (is_array(like) or array.ndim):
        return _as_type_of(like, array.item())
    return array.reshape(spec.shape) if _is_empty_form(array, spec.shape) else array


def decode_text_array(stored: Json, like: np.ndarray) -> np.ndarray:
    """Read text in the shape of `like`, or raise `LossyError`. The longest item sets the width."""
    array = np.asarray(
        decode_array(stored) if is_tagged(stored) else text_array(*_flattened(stored))
    )
    if not is_text_array(array) or array.shape != like.shape:
        raise LossyError(f"expected text of shape {like.shape}, found {describe(array)}")
    return array.astype(like.dtype) if like.dtype.kind == "T" else array


def _all_below(array: np.ndarray, limit: int) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((np.abs(array.astype(np.complex128)) < limit).all())


def is_enum_path_or_date(like: Leaf) -> bool:
    """Tell whether a template's leaf is an enum, a path or a date, stored as a value or text."""
    kinds = (enum.Enum, pathlib.PurePath, datetime.date, datetime.time)
    return isinstance(like, kinds) and not isinstance(like, str | int | float)


def has_null_member(like: Leaf) -> bool:
    """Tell whether a leaf is of an enum for which a stored null is a value."""
    return isinstance(like, enum.Enum) and any(member.value is None for member in type(like))


def decode_enum_path_or_date(value: object, like: Leaf) -> Leaf:
    """Restore an enum, a path or a date, or raise `LossyError`."""
    if isinstance(like, enum.Enum):
        return _as_type_of(like, _tuples_for_lists(value, type(like)))
    if not isinstance(value, str):
        raise LossyError(f"expected a {type(like).__name__} as text, found {_show(value)}")
    if isinstance(like, pathlib.PurePath):
        return type(like)(value)
    try:
        return type(like).fromisoformat(value)
    except ValueError as error:
        raise LossyError(f"{brief(value)} is not a {type(like).__name__}: {error}") from None


def _tuples_for_lists(value: object, cls: type[enum.Enum]) -> object:
    """Find the member whose value was a tuple, which JSON stores as a list."""
    stored_alike = (m.value for m in cls if type(m.value) is tuple and [*m.value] == value)
    return next(stored_alike, value)


def _as_type_of(like: Leaf, value: Json) -> Leaf:
    try:
        return type(like)(value)
    except ValueError as error:  # An enum without this member.
        raise LossyError(str(error)) from None


def _read_numbers(data: Json, dtype: DType, *, cast: bool = False) -> np.ndarray:
    """Read nested lists as an array. NumPy alone would take text, null and bools for numbers."""
    kind = dtype_kind(dtype)
    shape: list[int] = []
    items = [data]
    while list in (types := set(map(type, items))):
        _add_axis(shape, items, types)
        if kind == "float" and (packed := _pack_rows(items)) is not None:
            return convert(packed.reshape(shape), dtype)
        items = list(itertools.chain.from_iterable(items))

    if str in types:
        items = with_non_finite(items)
        types = set(map(type, items))
    allowed: set[type] = {bool} if kind == "bool" else {int, float}
    if cast:
        allowed = {bool, int, float}
    if not types <= allowed:
        i = next(i for i, item in enumerate(items) if type(item) not in allowed)
        advice = "; pass cast=True to convert" if type(items[i]) in (bool, int, float) else ""
        raise LossyError(f"{_show(items[i])}{_place(i, shape)} does not fit {dtype}{advice}")
    if kind == "int":
        return _integers(items, shape, dtype, all_ints=types == {int})
    try:
        wide = np.fromiter(items, np.float64, len(items))
    except OverflowError:
        raise LossyError(f"a number is too large for {dtype}") from None
    return convert(wide.reshape(shape), dtype)


def _flattened(data: Json) -> tuple[list[Json], list[int]]:
    """Return the items of nested lists, and their shape."""
    shape: list[int] = []
    items = [data]
    while list in (types := set(map(type, items))):
        _add_axis(shape, items, types)
        items = list(itertools.chain.from_iterable(items))
    return items, shape


def _add_axis(shape: list[int], rows: list[Json], types: set[type]) -> None:
    """Append the length of some rows to a shape, if they are all lists of that length."""
    if len(types) > 1 or len(set(map(len, rows))) > 1:
        raise LossyError(f"the lists at depth {len(shape)} differ in length")
    if len(shape) == MAX_AXES:
        raise LossyError(f"an array has at most {MAX_AXES} axes")
    shape.append(len(rows[0]))


def _pack_rows(rows: list[list[Json]]) -> np.ndarray | None:
    """Read rows that hold nothing but numbers, four times as fast as testing each item's type."""
    try:
        pack = struct.Struct(f"{len(rows[0])}d").pack
        values = np.frombuffer(bytearray().join(itertools.starmap(pack, rows)))
    except (struct.error, OverflowError):
        return None
    may_be_bools = ((values == 0) | (values == 1)).any()
    if may_be_bools and bool in set(map(type, itertools.chain.from_iterable(rows))):
        return None
    return values


def _integers(items: list[Json], shape: list[int], dtype: DType, *, all_ints: bool) -> np.ndarray:
    """Read ints without passing through floats, which would round those past 2**53."""
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if not (all_ints and low <= min(items) and max(items) <= high):
        for i, item in enumerate(items):
            # From 2**53 on, the parser may have rounded the digits to make a float of them.
            whole = type(item) is not float or (item.is_integer() and abs(item) < 2**53)
            if not (whole and low <= item <= high):
                raise LossyError(f"{_show(item)}{_place(i, shape)} does not fit {dtype}")
        items = list(map(int, items))
    return np.array(items, np.int64 if low else np.uint64).astype(dtype).reshape(shape)


def _is_empty_form(array: np.ndarray, shape: Shape) -> bool:
    """Tell whether empty nested lists are a way to write this shape."""
    return array.size == 0 and 0 in shape and array.shape in ((0,), shape[: array.ndim])


def _with_shape(array: np.ndarray, shape: Json) -> np.ndarray:
    is_list = type(shape) is list and len(shape) <= MAX_AXES
    if not (is_list and all(type(length) is int and length >= 0 for length in shape)):
        raise LossyError('"shape" is a list of lengths')
    if tuple(shape) == array.shape:
        return array
    if _is_empty_form(array, tuple(shape)) and empty_extent(shape) <= MAX_EMPTY_EXTENT:
        return array.reshape(shape)
    raise LossyError(f'"shape" does not fit the data, which has shape {array.shape}')


def _as_key(data: np.ndarray, name: Json, like: Leaf) -> jax.Array:
    if not (isinstance(name, str) and data.dtype == np.uint32):
        raise LossyError('a PRNG key has uint32 data, and "prng" names its implementation')
    implementation = name
    if kind_of(like) == "key":
        # JAX finds only its own implementations by name. A custom one comes from the template.
        custom = _implementation_of(like)
        implementation = custom if str(custom) == name else name
    try:
        key: jax.Array = jax.random.wrap_key_data(jnp.asarray(data), impl=implementation)
    except (TypeError, ValueError):
        raise LossyError(
            f"JAX has no {brief(name)} key with data of shape {data.shape}; for a custom "
            "implementation, give the template such a key"
        ) from None
    return key


def _implementation_of(key: Leaf) -> Leaf:
    seen = []  # While tracing, so that an abstract key will do.
    jax.eval_shape(lambda traced: seen.append(jax.random.key_impl(traced)), key)
    return seen[0]


def _place(i: int, shape: list[int]) -> str:
    if not shape:
        return ""
    return f" at {list(map(int, np.unravel_index(i, shape)))}"


def _show(stored: Json) -> str:
    """Name a parsed value in JSON's own terms."""
    names = {
        type(None): "null",
        dict: "an object",
        list: "a list",
        bool: str(stored is True).lower(),
    }
    return names.get(type(stored)) or ("the text " if type(stored) is str else "") + brief(stored)


def entries_of(stored: Json) -> dict[str, Json] | None:
    """Return a stored container's children by key. A list and `{"0": ...}` come out alike."""
    if type(stored) is list:
        return {str(i): item for i, item in enumerate(stored)}
    return stored if type(stored) is dict and not is_tagged(stored) else None


class AsStored(Walk):
    """Reads stored values, and collects the malformed arrays among them."""

    def __init__(self) -> None:
        self.malformed: list[str] = []

    def open(self, node: Json, path: str, depth: int) -> Level | None:
        """Open lists, and objects that are not arrays."""
        if type(node) is list:
            # A list of numbers may be very long, and a walk would spell the path of each.
            if set(map(type, node)).isdisjoint((str, list, dict)):
                return None
            return Level(range(len(node)), node, list)
        if type(node) is not dict or is_tagged(node):
            return None
        return open_container(node, path)

    def leaf(self, node: Json, path: str) -> Leaf:
        """Read one value."""
        if type(node) is str:
            return NON_FINITE.get(node, node)
        return self.array(node, path) if is_tagged(node) else node

    def array(self, stored: Json, path: str, like: Leaf = None) -> Tree:
        """Read a tagged array; `None` if it is malformed."""
        try:
            return decode_array(stored, like)
        except LossyError as error:
            self.malformed.append(f"{at(path)}: {error}")
            return None

    def check(self) -> None:
        """Raise if any array was malformed."""
        if self.malformed:
            raise FormatError(listing("the document has malformed arrays", self.malformed))
