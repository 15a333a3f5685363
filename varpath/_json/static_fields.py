"""The fields of a dataclass that JAX keeps in the structure, such as `pytree_node=False` ones."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from varpath._core.casting import LossyError
from varpath._core.leaves import describe
from varpath._core.nodes import Level, is_equinox, is_flax
from varpath._core.types import Tree
from varpath._json.decode import (
    AsStored,
    decode_enum_path_or_date,
    has_null_member,
    is_enum_path_or_date,
)
from varpath._json.format import Json, marked_text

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


def is_plain(value: object) -> bool:
    """Tell whether JSON gives a static value back as it was."""
    return is_enum_path_or_date(value) or _is_made_of_scalars(value, list | tuple)


def _is_made_of_scalars(value: Tree, sequences: Any) -> bool:
    if isinstance(value, sequences) and not hasattr(value, "_fields"):
        return all(_is_made_of_scalars(item, type(value)) for item in value)
    return isinstance(value, _SCALARS)


def decode_static(stored: Json, like: object) -> object:
    """Read a static field's value, or raise `LossyError`."""
    has_own_type = isinstance(like, enum.Enum) or is_enum_path_or_date(like)
    if has_own_type and (stored is not None or has_null_member(like)):
        return decode_enum_path_or_date(marked_text(stored) or stored, like)
    return _as_sequences(AsStored().visit(stored), list if isinstance(like, list) else tuple)


def _as_sequences(value: Tree, sequence: type) -> object:
    if isinstance(value, list):
        return sequence(_as_sequences(item, sequence) for item in value)
    if isinstance(value, np.ndarray) and not value.shape:  # From `tag_scalars`.
        return value[()]
    if not isinstance(value, _SCALARS):
        raise LossyError(f"a static field takes a plain value, not {describe(value)}")
    return value


def with_static(
    rebuild: Callable[[list[Tree]], Tree], values: Mapping[str, object], children: list[Tree]
) -> Tree:
    """Rebuild a dataclass, and give it other values in some static fields."""
    node = copy.copy(rebuild(children))
    for name, value in values.items():
        object.__setattr__(node, name, value)
    return node
