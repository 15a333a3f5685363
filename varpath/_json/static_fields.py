"""The fields of a dataclass that JAX keeps in the structure, such as `pytree_node=False` ones."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.casts import LossyError
from varpath._core.arrays.leaves import describe
from varpath._core.errors.messages import brief
from varpath._core.tree.nodes import Level, is_equinox, is_flax, open_container
from varpath._core.tree.paths import spell
from varpath._core.types import Key, Tree
from varpath._json.decoder import (
    AsStored,
    decode_enum_path_or_date,
    entries_of,
    has_null_member,
    is_enum_path_or_date,
)
from varpath._json.format import MAX_DEPTH, Json, marked_text, stored_dtype, too_deep

CODE: Any = object()  # Stands for a static value that is part of the program, and is not stored.

_COLLECTIONS = (list, tuple, set, frozenset)
_SCALARS = (bool, int, float, str, type(None), np.integer, np.floating, np.bool_)


def static_fields(node: Tree, level: Level) -> dict[str, object]:
    """Return the fields that a dataclass does not show to JAX. A module's are its structure."""
    if level.is_box or not dataclasses.is_dataclass(node):
        return {}
    if is_equinox(type(node), "Module") or is_flax(type(node), "nnx", "Pytree"):
        return {}
    names = [field.name for field in dataclasses.fields(node)]
    if not set(names).issuperset(level.keys):  # It names its children in a way of its own.
        return {}
    return {name: getattr(node, name, ...) for name in names if name not in level.keys}


def encode_static(value: Tree, depth: int = 0) -> Tree:
    """Return what to write for a static value, or `CODE`. A dict loses its entries of code."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, _SCALARS) or is_enum_path_or_date(value):
        return value
    if _is_dtype(value):
        return np.dtype(value).name
    if _is_collection(value):
        in_order = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        items = [encode_static(item, depth + 1) for item in in_order]
        return CODE if any(item is CODE for item in items) else items
    members = _members_of(value)
    if members is None:
        return CODE
    encoded = {key: encode_static(member, depth + 1) for key, member in members.items()}
    plain = {key: member for key, member in encoded.items() if member is not CODE}
    return plain if plain or not members else CODE


def _is_dtype(value: Tree) -> bool:
    is_numpy_class = isinstance(value, type) and value in np.sctypeDict.values()
    is_dtype = is_numpy_class or isinstance(value, np.dtype | type(jnp.float32))
    return is_dtype and stored_dtype(np.dtype(value).name) is not None


def _is_collection(value: object) -> bool:
    return isinstance(value, _COLLECTIONS) and not hasattr(value, "_fields")


def _members_of(value: Tree) -> dict[Key, Tree] | None:
    """Open a mapping, a named tuple or a config. A module is callable, and so is code."""
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value) or not (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
        return None
    level = open_container(value, "")
    assert level is not None
    return dict(zip(level.keys, level.children, strict=True)) | static_fields(value, level)


def decode_static(stored: Json, like: Tree, sequence: type = tuple) -> Tree:
    """Read a static value in the types of the template's `like`, or raise `LossyError`.

    A list for which the template shows no type becomes a `sequence`.
    """
    has_own_type = isinstance(like, enum.Enum) or is_enum_path_or_date(like)
    if has_own_type and (stored is not None or has_null_member(like)):
        return decode_enum_path_or_date(marked_text(stored) or stored, like)
    if _is_dtype(like) and stored is not None:
        return _decode_dtype(stored, like)
    if type(stored) is list:
        return _decode_collection(stored, like, sequence)
    if (entries := entries_of(stored)) is not None:
        return _decode_members(entries, like, sequence)
    value = AsStored().visit(stored)
    if isinstance(value, np.ndarray) and not value.shape:  # From `tag_scalars`.
        return value[()]
    if not isinstance(value, _SCALARS):
        raise LossyError(f"a static field takes a plain value, not {describe(value)}")
    return value


def _decode_dtype(stored: Json, like: Tree) -> Tree:
    dtype = stored_dtype(stored)
    if dtype is None:
        raise LossyError(f"{brief(stored)} is not the name of a dtype that JAX has")
    if isinstance(like, np.dtype):
        return dtype
    return getattr(jnp, dtype.name) if isinstance(like, type(jnp.float32)) else dtype.type


def _decode_collection(items: list[Json], like: Tree, sequence: type) -> Tree:
    examples = list(like) if _is_collection(like) else []
    if _is_collection(like):
        sequence = next(cls for cls in _COLLECTIONS if isinstance(like, cls))
    # Items of one type show that of any number of items. Otherwise each shows its own place's.
    if len(set(map(type, examples))) == 1:
        examples += examples[-1:] * len(items)
    examples += [None] * len(items)
    inner = list if sequence is list else tuple
    pairs = zip(items, examples, strict=False)
    return sequence(decode_static(item, example, inner) for item, example in pairs)


def _decode_members(entries: Mapping[str, Json], like: Tree, sequence: type) -> Tree:
    if like is None:
        like = {}
    elif type(like) is dict:
        sequence = list
    members = _members_of(like)
    if members is None:
        raise LossyError(f"expected {describe(like)}, found an object")
    key_of = {spell(key): key for key in members}
    has_int_keys = set(map(type, members)) == {int}
    values = {key: member for key, member in members.items() if encode_static(member) is CODE}
    for name, entry in entries.items():
        is_number = has_int_keys and name.removeprefix("-").isdecimal()
        key = key_of.get(name, int(name) if is_number else name)
        if key in values or (key not in members and not isinstance(like, Mapping)):
            raise LossyError(f"the template has no place for a value of {name!r}")
        values[key] = decode_static(entry, members.get(key), sequence)
    if isinstance(like, dict):
        mapping = copy.copy(like)  # With its type, and the factory of a defaultdict.
        mapping.clear()
        mapping.update(values)
        return mapping
    make: Callable[..., Tree] = type(like)
    if isinstance(like, Mapping):
        return make(values)
    return make(**members | values) if isinstance(like, tuple) else _with_fields(like, values)


def with_static(
    rebuild: Callable[[list[Tree]], Tree], values: Mapping[str, object], children: list[Tree]
) -> Tree:
    """Rebuild a dataclass, and give it other values in some static fields."""
    return _with_fields(rebuild(children), values)


def _with_fields(node: Tree, values: Mapping[str, object]) -> Tree:
    node = copy.copy(node)
    for name, value in values.items():
        object.__setattr__(node, name, value)
    return node
