"""Filling an array block by block, with only the shards of this process in memory."""

import bisect
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from varpath._convert.rules.layouts import Positions, as_index, rearrange, shifted
from varpath._convert.rules.pairs import Block
from varpath._core.arrays.host import aligned_empty
from varpath._core.arrays.leaves import NUMPY, is_array, is_traced
from varpath._core.arrays.shardings import lacks_devices, sharding_of
from varpath._core.types import Array, DType, Leaf, Shape

STRIP = 128  # Columns transposed at a time.
# Strips keep what is being read in the processor's cache, and are 2 to 3 times as fast for large
# kernels. A smaller tensor nearly fits in the cache as it is, and there they can cost time.
STRIP_FROM_BYTES = 2**22

Window = tuple[tuple[int, int], ...]  # A start and a stop along each dimension.


class Assembly:
    """An array being filled block by block. Only the shards of this process are held."""

    def __init__(self, shape: Shape, dtype: DType, like: Leaf = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.on_device = is_array(like) and not isinstance(like, NUMPY)
        sharding = None if is_traced(like) else sharding_of(like)
        self.sharding = None if lacks_devices(sharding) else sharding
        indices: Iterable[Sequence[slice] | None] = [None]
        if self.sharding is not None:
            indices = self.sharding.addressable_devices_indices_map(shape).values()
        # Memory is taken up only as blocks are written.
        self.shards: dict[Window, np.ndarray] = {}
        for window in dict.fromkeys(map(self._window, indices)):
            lengths = tuple(stop - start for start, stop in window)
            self.shards[window] = aligned_empty(lengths, dtype)

    def _window(self, index: Sequence[slice] | None) -> Window:
        slices = index or [slice(None)] * len(self.shape)
        return tuple(s.indices(length)[:2] for s, length in zip(slices, self.shape, strict=True))

    def needs(self, block: Block) -> bool:
        """Tell whether any of a block lies in this process's shards."""
        return any(all(_overlap(block.positions, window)) for window in self.shards)

    def write(self, array: np.ndarray, old: Block, new: Block, lengths: Mapping[str, int]) -> None:
        """Copy a block of an array into this one."""
        values = rearrange(_bits(array)[as_index(old.positions)], old.axes, new.axes, lengths)
        for window, shard in self.shards.items():
            inside = _overlap(new.positions, window)
            positions = [
                shifted(line[run.start : run.stop], -start)
                for line, run, (start, _) in zip(new.positions, inside, window, strict=True)
            ]
            _assign(_bits(shard), positions, values[as_index(inside)])

    def difference(self, other: "Assembly") -> list[int] | None:
        """Return the first index at which two assemblies have other bits, if there is one."""
        for window, shard in self.shards.items():
            unequal = _bits(shard) != _bits(other.shards[window])
            if unequal.any():
                index = np.unravel_index(unequal.argmax(), shard.shape)
                return [int(i) + start for i, (start, _) in zip(index, window, strict=True)]
        return None

    def finish(self) -> Array:
        """Return the array. On a CPU, JAX adopts the buffers as they are."""
        if self.sharding is not None:
            return jax.make_array_from_callback(
                self.shape,
                self.sharding,
                lambda index: self.shards[self._window(index)],
                self.dtype,
            )
        (whole,) = self.shards.values()
        return jax.device_put(whole) if self.on_device else whole


def _overlap(block: Sequence[Positions], window: Window) -> list[range]:
    """Return, along each dimension, which of a block's positions lie in a window."""
    return [
        range(bisect.bisect_left(line, start), bisect.bisect_left(line, stop))
        for line, (start, stop) in zip(block, window, strict=True)
    ]


def _assign(array: np.ndarray, block: Sequence[Positions], values: np.ndarray) -> None:
    is_transposed = values.ndim > 1 and values.strides[-1] != values.itemsize
    is_large = values.nbytes >= STRIP_FROM_BYTES
    is_contiguous = all(isinstance(positions, range) for positions in block)
    if not (is_transposed and is_large and is_contiguous):
        array[as_index(block)] = values
        return
    view = array[as_index(block)]
    for start in range(0, values.shape[-1], STRIP):
        view[..., start : start + STRIP] = values[..., start : start + STRIP]


def _bits(array: np.ndarray) -> np.ndarray:
    """View values as plain bits, which NumPy copies faster than bfloat16, and compares exactly."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")
