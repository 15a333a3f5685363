"""What the interpreter knows of an array."""

from typing import NamedTuple, TypeAlias

from varpath._trace.algebra import Dim
from varpath._trace.reasons import Site

# `None` is an axis along which an array is constant, as after a broadcast, or of length 1. It
# suits any order, so one array of zeros does not join the layers that use it.
Dims: TypeAlias = tuple[Dim | None, ...]
LeafAxis: TypeAlias = tuple[int, int]  # A leaf's position in the tree, and one of its axes.
Origins: TypeAlias = tuple[frozenset[LeafAxis], ...]  # For each axis of an array.


class View(NamedTuple):
    """An array that is still the weights of some leaves: reshaped, transposed, cast or sliced.

    For the transpose of leaf 7, the origins are `({(7, 1)}, {(7, 0)})`.
    """

    leaves: tuple[int, ...]
    origins: Origins

    @classmethod
    def of_leaf(cls, position: int, ndim: int) -> "View":
        """Return the view that a leaf has of itself."""
        return cls((position,), tuple(frozenset({(position, axis)}) for axis in range(ndim)))


class Value(NamedTuple):
    """An array in a jaxpr."""

    dims: Dims
    view: View | None = None
    site: Site | None = None  # Where it was computed.
