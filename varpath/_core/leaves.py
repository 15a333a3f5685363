"""What a leaf is: its shape and dtype, and whether it is numbers, text, code or hides arrays."""

import collections
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.errors import FormatError, at, brief, listing
from varpath._core.spelling import join_path
from varpath._core.types import DType, Leaf, Leaves, Shape

Kind = Literal["bool", "int", "float", "complex", "key", "other"]

NUMPY = (np.ndarray, np.generic)
NUMERIC: tuple[Kind, ...] = ("bool", "int", "float", "complex")
FLOATING: tuple[Kind, ...] = ("float", "complex")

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


class Spec(NamedTuple):
    """The shape and dtype of an array, real or abstract, or of a Python number."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


# The two questions below are asked of every leaf, and `isinstance(x, jax.Array)` and
# `jnp.issubdtype` each cost more than flattening it. So the answers are kept by type.
@functools.lru_cache(maxsize=256)
def _is_array_type(cls: type) -> bool:
    arrays = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, *NUMPY)
    return issubclass(cls, arrays) and not issubclass(cls, str)


@functools.lru_cache(maxsize=256)
def dtype_kind(dtype: DType) -> Kind:
    """Classify a dtype. `float0`, strings, dates and objects are "other"."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return "key"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return "complex"
    if jnp.issubdtype(dtype, jnp.integer) and dtype.kind != "m":
        return "int"
    return "bool" if dtype == np.bool_ else "other"


def is_array(leaf: object) -> bool:
    """Tell whether a leaf is a JAX array, a NumPy array or scalar, or an abstract array."""
    cls: type = type(leaf)
    return _is_array_type(cls)


def non_jax_types(leaves: Iterable[object]) -> set[type]:
    """Return the types of the leaves that are not JAX arrays, with one test for each type."""
    types = set(map(type, leaves))
    return {cls for cls in types if not issubclass(cls, jax.Array | jax.core.Tracer)}


def is_python_number(leaf: object) -> bool:
    """Tell whether a leaf is a number with a kind but no dtype of its own."""
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


def is_abstract(leaf: object) -> bool:
    """Tell whether a leaf has a shape but no value."""
    return isinstance(leaf, jax.ShapeDtypeStruct)


def is_traced(leaf: object) -> bool:
    """Tell whether a leaf stands for a value inside `jit`, `grad` or `vmap`."""
    return isinstance(leaf, jax.core.Tracer)


def is_weak(leaf: object) -> bool:
    """Tell whether a leaf takes on the dtype of what it is combined with."""
    return bool(getattr(leaf, "weak_type", is_python_number(leaf)))


def spec_of(leaf: Leaf) -> Spec | None:
    """Return a leaf's shape and dtype; `None` for text, functions and the like."""
    if is_array(leaf):
        dtype = leaf.dtype
        is_native = getattr(dtype, "isnative", True)
        return Spec(leaf.shape, dtype if is_native else dtype.newbyteorder("="))
    for python_type in (bool, int, float, complex):
        if isinstance(leaf, python_type):
            return Spec((), np.dtype(python_type))
    return None


def shape_of(leaf: Leaf) -> Shape:
    """Return an array's shape. Any other leaf has no axes."""
    return leaf.shape if is_array(leaf) else ()


def dtype_of(leaf: Leaf) -> DType:
    """Return the dtype of an array or a Python number."""
    spec = spec_of(leaf)
    assert spec is not None
    return spec.dtype


def kind_of(leaf: Leaf) -> Kind:
    """Classify a leaf by its dtype."""
    if is_array(leaf):
        return dtype_kind(leaf.dtype)
    spec = spec_of(leaf)
    return dtype_kind(spec.dtype) if spec else "other"


def jax_dtype(dtype: DType) -> DType:
    """Return the dtype that JAX would give such values: 32 bits unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def describe(leaf: object) -> str:
    """Say what a leaf is, for a message or a table."""
    return str(spec_of(leaf)) if is_array(leaf) else brief(leaf)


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
