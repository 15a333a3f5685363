"""Where each leaf lies in a flat vector."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.casts import holds_exactly
from varpath._core.arrays.leaves import (
    FLOATING,
    Spec,
    dtype_kind,
    is_array,
    is_weak,
    jax_dtype,
    spec_of,
)
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import brief
from varpath._core.tree.aliases import Aliases
from varpath._core.types import DType, Leaf, Leaves, Shape
from varpath._select.hints import path_hint

Ties = Iterable[Iterable[str]]

_USUAL_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128)


class LeafSlice(NamedTuple):
    """One leaf's slice of the vector."""

    path: str
    shape: Shape
    dtype: DType
    weak: bool
    start: int
    stop: int

    @property
    def length(self) -> int:
        """The number of elements."""
        return self.stop - self.start

    @property
    def ends(self) -> tuple[int, int]:
        """Where it starts and stops. Tied leaves have the same."""
        return self.start, self.stop


@dataclasses.dataclass(frozen=True)
class Packing:
    """The slices of a vector. Compiled code is keyed on this, never on a user's tree."""

    leaf_slices: tuple[LeafSlice, ...]  # One for each leaf, in JAX's order.
    owners: tuple[int, ...]  # The slices that make up the vector: all but the later of a tie.
    dtype: DType

    @functools.cached_property
    def size(self) -> int:
        """The vector's length."""
        return self.leaf_slices[self.owners[-1]].stop if self.owners else 0

    @functools.cached_property
    def owned(self) -> tuple[LeafSlice, ...]:
        """The owners' slices, which tile the vector."""
        return tuple(self.leaf_slices[i] for i in self.owners)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.leaf_slices, self.dtype))

    def __hash__(self) -> int:
        # Every jitted call hashes its packing, so the hash is computed once.
        return self._hash


def lay_out(leaves: Leaves, dtype: DType, ties: Ties, aliases: Aliases[str]) -> Packing:
    """Give each floating leaf a slice, in order."""
    specs = {path: _spec(leaf) for path, leaf in leaves.items()}
    first_of = _joined(list(specs), [*_tied_to(specs, ties).items(), *aliases.first_of.items()])
    leaf_slices: dict[str, LeafSlice] = {}
    owners, stop = [], 0
    for i, (path, spec) in enumerate(specs.items()):
        if path in first_of:
            leaf_slices[path] = leaf_slices[first_of[path]]._replace(path=path)
        else:
            start, stop = stop, stop + math.prod(spec.shape)
            leaf_slices[path] = LeafSlice(path, *spec, is_weak(leaves[path]), start, stop)
            owners.append(i)
    return Packing(tuple(leaf_slices.values()), tuple(owners), _vector_dtype(specs, dtype))


def _spec(leaf: Leaf) -> Spec:
    """Return a floating leaf's spec. A Python number has the dtype that JAX would give it."""
    spec = spec_of(leaf)
    assert spec is not None
    return spec if is_array(leaf) else Spec((), jax_dtype(spec.dtype))


def _tied_to(specs: dict[str, Spec], ties: Ties) -> dict[str, str]:
    """Map each tied path to the first of its group, in JAX's order."""
    order = {path: i for i, path in enumerate(specs)}
    first_of, seen, faults = {}, set(), []
    for tie in ties:
        is_group = isinstance(tie, Iterable) and not isinstance(tie, str)
        group = list(tie) if is_group else []
        if not (is_group and all(isinstance(path, str) for path in group)):
            raise VarpathError(f"ties lists groups of paths, as [('/a', '/b')], not {brief(tie)}.")
        first = min((path for path in group if path in order), key=order.__getitem__, default="")
        for path in group:
            if path not in specs:
                detail = f"is not a leaf of the vector. {path_hint(path, list(specs))}"
                faults.append(Fault(FaultKind.VALUE, path, detail))
            elif path in seen:
                faults.append(Fault(FaultKind.VALUE, path, "is listed twice; merge its groups"))
            elif specs[path] != specs[first]:
                faults.append(
                    Fault(FaultKind.SHAPE, path, f"is {specs[path]}, {first} is {specs[first]}")
                )
            elif path != first:
                first_of[path] = first
            seen.add(path)
    refuse("cannot tie these leaves", faults)
    return first_of


def _joined(paths: list[str], pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Map each path that some pairs link to an earlier one to the first that it is linked to."""
    order = {path: i for i, path in enumerate(paths)}
    groups: dict[str, set[str]] = {}
    for a, b in pairs:
        if a in order:
            group = groups.get(a, {a}) | groups.get(b, {b})
            groups.update(dict.fromkeys(group, group))
    firsts = {path: min(group, key=order.__getitem__) for path, group in groups.items()}
    return {path: first for path, first in firsts.items() if path != first}


def _vector_dtype(specs: dict[str, Spec], asked: DType) -> DType:
    present = {spec.dtype for spec in specs.values()} or {np.dtype(np.float32)}
    if asked is None:
        narrowed = {dtype for dtype in present if jax_dtype(dtype) != dtype}
        advice = "Enable x64, or accept the rounding with dtype=jnp.float32 (or jnp.complex64)."
        _refuse_dtypes("JAX would narrow these leaves", specs, narrowed, advice)
        candidates = [*present, *map(np.dtype, _USUAL_DTYPES)]
        for dtype in present:
            candidates = [wide for wide in candidates if holds_exactly(wide, dtype)]
        return min(candidates, key=lambda dtype: dtype.itemsize)
    dtype = np.dtype(asked)
    if dtype_kind(dtype) not in FLOATING or jax_dtype(dtype) != dtype:
        raise VarpathError(
            f"a vector cannot be {dtype}: it is floating or complex, and 64-bit only with x64 on."
        )
    if dtype_kind(dtype) != "complex":
        imaginary = {each for each in present if dtype_kind(each) == "complex"}
        advice = "Pass a complex dtype, or leave them out with where=..."
        _refuse_dtypes(f"a {dtype} vector cannot hold these leaves", specs, imaginary, advice)
    return dtype


def _refuse_dtypes(title: str, specs: dict[str, Spec], bad: set[DType], advice: str) -> None:
    faults = [
        Fault(FaultKind.DTYPE, path, str(spec)) for path, spec in specs.items() if spec.dtype in bad
    ]
    refuse(title, faults, {FaultKind.DTYPE: advice})
