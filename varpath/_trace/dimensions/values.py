"""What the interpreter knows of an array."""

from typing import NamedTuple, TypeAlias

from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.sites import Site

# `None` is an axis along which an array is constant, as after a broadcast, or of length 1. It
# suits any order, so one array of zeros does not join the layers that use it.
Dims: TypeAlias = tuple[Dim | None, ...]
LeafAxis: TypeAlias = tuple[int, int]  # A leaf's position in the tree, and one of its axes.
Origins: TypeAlias = tuple[frozenset[LeafAxis], ...]  # For each axis of an array.


class Lineage(NamedTuple):
    """Which leaves' weights an array still stands for.

    Attributes:
        leaves: Those that are read if the array is used.
        origins: For each axis, the axes of leaves whose zeros give zeros there. For the transpose
            of leaf 7 they are `({(7, 1)}, {(7, 0)})`, and so they are for half of that.
        is_computed: Whether more was done than to reshape, transpose, cast, slice or join.
        absorbed: The other axes that went into it, such as those of a mask.
        is_trained: Whether it comes from weights, and not only from state or integers.
    """

    leaves: tuple[int, ...]
    origins: Origins
    is_computed: bool = False
    absorbed: frozenset[tuple[LeafAxis, Dim]] = frozenset()
    is_trained: bool = True

    @classmethod
    def of_leaf(cls, position: int, ndim: int, is_trained: bool) -> "Lineage":
        """Return the lineage of a leaf itself."""
        origins = tuple(frozenset({(position, axis)}) for axis in range(ndim))
        return cls((position,), origins, is_trained=is_trained)


class Chosen(NamedTuple):
    """Positions along a dimension, which `top_k` or `argmax` has chosen.

    `source` is the same for two arrays if one is the other, reshaped, transposed or broadcast.
    """

    dim: Dim
    source: object


class Wrapped(NamedTuple):
    """Chosen positions plus the axis's length, as indexing computes in case they are negative."""

    dim: Dim


class IndexVectors(NamedTuple):
    """Indices into several axes, side by side on the last axis. Some are chosen positions."""

    components: tuple[Chosen | None, ...]


class Counting(NamedTuple):
    """The numbers 0, 1, 2, ... along a dimension."""

    dim: Dim


class AllFalse(NamedTuple):
    """The answer to whether chosen positions are negative."""

    is_known: bool = True


Meaning: TypeAlias = Chosen | Wrapped | IndexVectors | Counting | AllFalse


class Value(NamedTuple):
    """An array in a jaxpr."""

    dims: Dims
    lineage: Lineage | None = None
    site: Site | None = None  # Where it was computed.
    has_input: bool = False  # Whether it depends on the inputs of the function.
    is_draw: bool = False  # Whether it is random numbers, not yet combined with other arrays.
    meaning: Meaning | None = None  # Of its elements, if they are positions.
