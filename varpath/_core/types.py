"""Names for the types that the whole package passes around, and for one helper of Python's."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias, TypeVar

import chex

# A type checker cannot see into these, so their names are for the reader.
Tree: TypeAlias = Any  # Any pytree, or one node of it.
Leaf: TypeAlias = Any  # Whatever JAX does not open: an array, a number, text, a function.
Key: TypeAlias = Any  # A dict's key, a list's position or an attribute's name.
ArrayIndex: TypeAlias = Any  # What goes between an array's square brackets.
DType: TypeAlias = Any  # NumPy's, or that of a typed PRNG key, which has no public class.

Array: TypeAlias = chex.Array  # NumPy's or JAX's, traced or not.
TreeDef: TypeAlias = chex.PyTreeDef
PRNGKey: TypeAlias = chex.PRNGKey
Length: TypeAlias = Any  # Of an axis: an int, or one of `jax.export`'s symbolic dimensions.
Shape: TypeAlias = tuple[int, ...]
Leaves: TypeAlias = Mapping[str, Leaf]  # By path.
IsLeaf: TypeAlias = Callable[[Tree], bool] | None

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


flattened = itertools.chain.from_iterable  # The items of several lists, one list after another.
