"""What a leaf holds: numbers, text, code, or arrays that it hides from JAX."""

import collections
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from varpath._core.arrays.leaves import is_array, is_python_number, kind_of
from varpath._core.errors.exceptions import FormatError
from varpath._core.errors.messages import at, brief, listing
from varpath._core.tree.paths import join_path
from varpath._core.types import Leaf, Leaves

HOW_TO_REGISTER = (
    "Convert another library's array with np.asarray(x), and read a mutable reference with x[...]. "
    "For an NNX model of references, pass nnx.with_vars(model, ref=False), and for one of hijax "
    "variables add hijax=False. "
    "Register a class as a pytree: a dataclass with jax.tree_util.register_dataclass, any other "
    "with jax.tree_util.register_pytree_with_keys. For an NNX module with pytree=False, pass "
    "nnx.state(module)."
)


# What these hold is part of the program, not of the model's variables.
_OPAQUE = (
    type,
    types.ModuleType,
    functools.partial,
    enum.Enum,
    str,
    bytes,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
)


class Content(enum.Enum):
    """What a leaf holds, for the functions that count, fill and store."""

    NUMBERS = enum.auto()  # An array, real or abstract, or a Python number.
    TEXT = enum.auto()
    CODE = enum.auto()  # A function, or any other object that holds no arrays, such as a config.
    HIDDEN = enum.auto()  # An object with arrays in it that JAX does not see.


def content_of(leaf: Leaf) -> Content:
    """Classify a leaf."""
    if is_array(leaf) or is_python_number(leaf):
        return Content.NUMBERS
    if isinstance(leaf, str):
        return Content.TEXT
    if any(_holds_numbers(part) for _, part in contents(leaf)):
        return Content.HIDDEN
    return Content.CODE


def hidden_arrays(leaf: Leaf, path: str) -> dict[str, Leaf]:
    """Return the shapes and dtypes that an object hides, by the paths that they would have."""
    arrays = {}
    for below, part in contents(leaf):
        if _holds_numbers(part):
            described = jax.ShapeDtypeStruct(part.shape, part.dtype) if _is_ref(part) else part
            arrays[path + below] = described
    return arrays


def contents(leaf: Leaf) -> Iterator[tuple[str, Leaf]]:
    """Yield an object and everything in its items and attributes, with paths from it."""
    queue = collections.deque([("", leaf)])
    opened: dict[int, object] = {}  # Holding each object keeps its id from being used again.
    while queue:
        path, part = queue.popleft()
        yield path, part
        if id(part) not in opened and _may_open(part):
            opened[id(part)] = part
            queue.extend(
                (path + join_path(key), child) for key, child in _items_and_attributes(part)
            )


def _is_ref(part: object) -> bool:
    return isinstance(part, jax.Ref)


def holds_references(leaf: Leaf) -> bool:
    """Tell whether a leaf is a mutable `jax.Ref` or hijax variable of NNX, or has one in it."""
    hijax = getattr(sys.modules.get("flax.nnx.variablelib"), "HijaxVariable", ())
    return any(_is_ref(part) or issubclass(type(part), hijax) for _, part in contents(leaf))


def _holds_numbers(part: Leaf) -> bool:
    if is_array(part):
        is_scalar = isinstance(part, np.generic)  # In a config, np.float32(0.1) is a setting.
        return not is_scalar and kind_of(part) != "other"
    return not isinstance(part, _OPAQUE) and hasattr(part, "dtype") and hasattr(part, "shape")


def _may_open(part: object) -> bool:
    if part is None or isinstance(part, _OPAQUE) or is_python_number(part) or is_array(part):
        return False
    is_function = inspect.isroutine(part) or "__wrapped__" in getattr(part, "__dict__", ())
    return not (is_function or _is_ref(part))


def _items_and_attributes(part: object) -> Iterator[tuple[object, object]]:
    if isinstance(part, Mapping):
        yield from part.items()
    elif isinstance(part, list | tuple | set | frozenset | collections.deque):
        yield from enumerate(part)
    yield from getattr(part, "__dict__", {}).items()
    for cls in type(part).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if inspect.ismemberdescriptor(slot):
                    yield name, getattr(part, name, None)


def refuse_hidden(leaves: Leaves) -> None:
    """Raise if any of these leaves hides arrays."""
    hidden = [
        f"{at(path)}: {brief(leaf)}"
        for path, leaf in leaves.items()
        if content_of(leaf) is Content.HIDDEN
    ]
    if hidden:
        title = "these hold numbers, but are neither pytrees nor JAX or NumPy arrays"
        raise FormatError(listing(title, hidden, HOW_TO_REGISTER))


def check_measurable(leaves: Leaves) -> None:
    """Raise if a leaf has numbers that would silently count for nothing."""
    if "" in leaves and content_of(leaves[""]) is not Content.NUMBERS:
        raise FormatError(
            f"{brief(leaves[''])} is not a pytree, so JAX sees no leaves in it. Pass a model's "
            "variables, or register the class with jax.tree_util."
        )
    refuse_hidden(leaves)
