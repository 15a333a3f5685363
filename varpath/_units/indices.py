"""The units that a user chooses, as ints or bools, for a whole leaf or for each layer in it."""

import operator
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import describe, is_traced, shape_of
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.tree.index import IndexedLeaves
from varpath._core.types import Array
from varpath._units.axes import UnitAxes, span_fault

IndicesLike: TypeAlias = Array | Sequence[int] | Sequence["IndicesLike"]  # Bools are ints too.

_SAME_BATCH = "With batch_dims, name only leaves whose leading axes count the layers or members."
FILL_VALUE = (
    "In an array, a negative index may be a fill value. To count from the end, pass Python's "
    "ints, as with indices.tolist()"
)


class Indices:
    """Checked indices, which compare and hash by value unless they are traced.

    `place` says in messages what they are for. A `batch_dims` of `None` is read from their rank.
    """

    def __init__(self, indices: Array, batch_dims: int | None, place: str) -> None:
        self.is_list = isinstance(indices, list)  # Which has no dtype to say that it is no mask.
        is_one_array = isinstance(indices, tuple) and len(indices) == 1 and shape_of(indices[0])
        if is_one_array and not batch_dims:
            raise VarpathError(
                "indices is a tuple of one array, as jnp.where(mask) returns. Pass the mask itself."
            )
        self.array = _as_array(indices, place)
        if is_traced(self.array) and (self.array.dtype != bool or not self.array.ndim):
            raise VarpathError(
                f"along(..., {place}) was given traced {describe(self.array)}. Traced indices "
                "cannot be checked, so pass one bool for each unit: "
                "jnp.zeros(units, bool).at[indices].set(True)."
            )
        # In an array, -1 may be a fill value, as from jnp.nonzero(mask, size=..., fill_value=-1).
        self.counts_from_end = _holds_python_ints(indices) and bool((self.array < 0).any())
        self.batch_dims: int = self.array.ndim - 1
        if batch_dims is not None and batch_dims != self.batch_dims:
            raise VarpathError(
                f"the indices for {place} are {describe(self.array)}, but batch_dims={batch_dims} "
                f"takes {batch_dims + 1}-dimensional ones. {self._advice_on_rank()}"
            )

    def _advice_on_rank(self) -> str:
        if not self.batch_dims:
            return "To choose the same units in every layer, leave batch_dims out."
        return f"To give each layer or member its own units, pass batch_dims={self.batch_dims}."

    def typed(self) -> object:
        """Return indices that mean the same, as plain values where those keep the dtype."""
        if is_traced(self.array) or not self.array.size:
            return self.array
        if (self.array < 0).any() and not self.counts_from_end:
            return self.array
        return self.array.tolist() if self.is_list else tuple(self.array.tolist())

    def refuse_mask_of_ints(self, units: int) -> None:
        """Raise for a list with a 0 or a 1 for each unit, which may be a mask or indices."""
        if not self.is_list or self.array.dtype == bool:
            return
        if self.array.shape[-1] == units > 2 and np.isin(self.array, (0, 1)).all():
            raise MismatchError(
                "the indices are a list of a 0 or a 1 for each unit, so they name units 0 and 1 "
                "only. For a mask, pass bools, as with np.array(x, bool); for indices, pass a "
                "tuple or an array of ints."
            )

    def flags(self, units: int) -> Array:
        """Return one bool for each unit, on the last axis."""
        if self.array.dtype == bool:
            return self.array
        self.refuse_mask_of_ints(units)
        flags = np.zeros((*self.array.shape[:-1], units), bool)
        np.put_along_axis(flags, self.array, True, -1)
        return flags

    def kept(self, units: int) -> np.ndarray:
        """Return the units' numbers, on the last axis. Each layer must have equally many."""
        chosen = np.asarray(self.array)
        if chosen.dtype != bool:
            return np.where(chosen < 0, chosen + units, chosen)
        return chosen.nonzero()[-1].reshape(*chosen.shape[:-1], chosen.sum(-1).max(initial=0))

    def faults(
        self, indexed: IndexedLeaves, axes: UnitAxes, *, equally_many: bool = False
    ) -> list[Fault]:
        """Report the leaves that these indices do not fit."""
        batch = self.array.shape[:-1]
        faults = []
        for i, spans in axes.spans.items():
            path, shape = indexed.index.paths[i], shape_of(indexed.leaves[i])
            if shape[: len(batch)] != batch:
                detail = f"expected the indices' leading axes {batch}, found {shape}"
                faults.append(Fault(FaultKind.VALUE, path, detail, _SAME_BATCH))
            elif spans[0].axis < len(batch):
                detail = f"axis {spans[0].axis} is one of the batch_dims={len(batch)} leading axes"
                faults.append(Fault(FaultKind.VALUE, path, detail))
        problem = self._problem(axes.units)
        if equally_many and not problem:
            problem = self._unequal_counts()
        if problem:
            for i, spans in axes.spans.items():
                faults += [span_fault(indexed, i, span, problem) for span in spans]
        return faults

    def _problem(self, units: int) -> str:
        if self.array.dtype == bool:
            length = self.array.shape[-1]
            return "" if length == units else f"but the mask has {length}"
        first = -units if self.counts_from_end else 0
        outside = self.array[(self.array < first) | (self.array >= units)]
        if not outside.size:
            return ""
        problem = f"so index {outside[0]} is out of range; they run from {first} to {units - 1}"
        return f"{problem}. {FILL_VALUE}" if outside[0] < 0 <= first else problem

    def _unequal_counts(self) -> str:
        counts = np.unique(self.array.sum(-1))
        if self.array.dtype != bool or len(counts) < 2:
            return ""
        return (
            f"and its layers would keep from {counts[0]} to {counts[-1]} of them, but each must "
            "keep equally many; take the first of argsort(-scores) for each"
        )

    def _key(self) -> Hashable:
        if is_traced(self.array):
            return id(self.array)
        return self.array.shape, self.array.dtype, self.array.tobytes(), self.counts_from_end

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indices) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ([self.typed()], 0)  # A pickle holds the plain indices.

    def __repr__(self) -> str:
        if is_traced(self.array) or self.array.size > 16:
            return f"<{describe(self.array)}>"
        return repr(self.array.tolist())


def _holds_python_ints(indices: object) -> bool:
    if isinstance(indices, list | tuple):
        return all(map(_holds_python_ints, indices))
    return type(indices) in (int, range)


def _as_array(indices: Array, place: str) -> Array:
    """Return indices as an array. Concrete ones are copied, and must be ints or bools."""
    if is_traced(indices):
        return indices
    if isinstance(indices, list | tuple) and any(map(is_traced, jax.tree.leaves(indices))):
        return jnp.array(indices)
    try:
        chosen = np.array(indices)
    except ValueError:
        raise MismatchError(
            f"the indices for {place} have rows of unequal lengths. In take(), each layer must "
            "keep equally many units. In along(), pass one bool for each layer and unit."
        ) from None
    if not chosen.ndim or (chosen.size and chosen.dtype.kind not in "iub"):
        raise VarpathError(f"indices is a sequence of ints or bools, not {describe(indices)}.")
    return chosen if chosen.dtype == bool else chosen.astype(np.int64)
