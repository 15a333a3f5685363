"""Splitting a vector into leaves, for a given layout.

XLA compiles a kernel for each slice whose offset it knows: 9 s for 1,024 leaves. If the offsets
are arguments instead, the leaves of one shape share a kernel. So outside a trace, a layout with
many like leaves is split that way. Inside one, known offsets differentiate better.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from varpath._core.leaves import dtype_kind, is_traced, jax_dtype
from varpath._core.placement import for_computing, unshard, weaken
from varpath._core.types import Array
from varpath._vector.layout import Layout, Stretch

SHARED_SPLIT_FROM = 32  # The number of leaves.
RUN_SIDE = 32  # A run has up to the square of this many leaves.

_NO_MESH = jax.sharding.AbstractMesh((), ())


def split(vector: Array, layout: Layout, *, cast: bool) -> list[jax.Array]:
    """Cut a `(*batch, size)` vector into one array for each stretch."""
    runs = None if is_traced(vector) else _runs(layout, SHARED_SPLIT_FROM, RUN_SIDE)
    if runs is None:
        leaves: list[jax.Array] = _split(vector, layout, cast)
        return leaves
    vector = jax.numpy.asarray(vector)  # Moved once, not for each run.
    return [leaf for run in runs for leaf in _split_run(vector, run.offsets(), run.forms, cast)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _split(vector: jax.Array, layout: Layout, cast: bool) -> list[jax.Array]:
    axis = vector.ndim - 1
    vector = unshard(for_computing(vector), axis)
    lengths = [stretch.length for stretch in layout.owned]
    pieces = jax.lax.split(vector, lengths, axis) if lengths else []
    piece_at = {stretch.span: piece for stretch, piece in zip(layout.owned, pieces, strict=True)}
    return [_as_leaf(piece_at[stretch.span], stretch, cast) for stretch in layout.stretches]


class _Offsets(NamedTuple):
    """A run's offsets, as arguments that XLA cannot see through.

    Passing one for each leaf would cost a third of a warm call. So they lie in a square table,
    and a leaf looks its own up by row and column: 33 arguments for 1,024 leaves.
    """

    table: jax.Array
    numbers: list[jax.Array]  # 0, 1, 2, ...: as constants, they would tell the kernels apart.


class _Run:
    """Consecutive leaves that one compiled call cuts out. Compile time outgrows their number."""

    def __init__(self, stretches: tuple[Stretch, ...], layout: Layout) -> None:
        self._starts = [stretch.start for stretch in stretches]
        self._offsets: _Offsets | None = None
        # With no paths or offsets in it, so that like runs share their compiled code.
        forms = tuple(s._replace(path="", start=0, stop=s.length) for s in stretches)
        self.forms = Layout(forms, (), layout.dtype)

    def offsets(self) -> _Offsets:
        """Return the offsets, which stay on the device unless someone frees all its arrays."""
        if self._offsets is None or any(x.is_deleted() for x in jax.tree.leaves(self._offsets)):
            side = math.isqrt(len(self._starts) - 1) + 1
            table = np.resize(np.array(self._starts, np.int32), (side, side))
            numbers = list(np.arange(side, dtype=np.int32))
            # They outlive this call, so they must belong to no trace and no mesh.
            with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(_NO_MESH):
                self._offsets = _Offsets(*jax.device_put((table, numbers)))
        return self._offsets


@functools.lru_cache(maxsize=16)
def _runs(layout: Layout, least_leaves: int, run_side: int) -> list[_Run] | None:
    """Divide a layout into runs; `None` if sharing kernels would not pay."""
    stretches = layout.stretches
    kernels = len({(stretch.shape, stretch.dtype) for stretch in stretches})
    if len(stretches) < max(least_leaves, 4 * kernels):
        return None
    if layout.size >= 2**31:  # The offsets are int32.
        return None
    length = run_side**2
    return [_Run(stretches[i : i + length], layout) for i in range(0, len(stretches), length)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _split_run(vector: jax.Array, offsets: _Offsets, forms: Layout, cast: bool) -> list[jax.Array]:
    vector = unshard(for_computing(vector), vector.ndim - 1)
    leaves = []
    for i, form in enumerate(forms.stretches):
        row, column = divmod(i, len(offsets.numbers))
        cell = (offsets.numbers[row], offsets.numbers[column])
        leaves.append(_as_leaf(_piece(vector, offsets.table, cell, form.length), form, cast))
    return leaves


@functools.partial(jax.jit, static_argnums=3)
def _piece(
    vector: jax.Array, table: jax.Array, cell: tuple[Array, Array], length: int
) -> jax.Array:
    offset = jax.lax.dynamic_slice(table, cell, (1, 1), allow_negative_indices=False).reshape(())
    axis = vector.ndim - 1
    return jax.lax.dynamic_slice_in_dim(vector, offset, length, axis, allow_negative_indices=False)


def _as_leaf(piece: jax.Array, stretch: Stretch, cast: bool) -> jax.Array:
    leaf = piece.reshape(piece.shape[:-1] + stretch.shape)
    if not cast:
        return leaf
    if dtype_kind(leaf.dtype) == "complex" and dtype_kind(stretch.dtype) != "complex":
        leaf = leaf.real
    leaf = leaf.astype(jax_dtype(stretch.dtype))
    return weaken(leaf) if stretch.weak else leaf
