"""Filling a leaf from a value that is longer or shorter."""

import jax.numpy as jnp
import numpy as np

from varpath._core.index import IndexedTree
from varpath._core.leaves import NUMERIC, is_abstract, kind_of, shape_of
from varpath._core.placement import allow_non_finite, in_device_memory, unshard, why_masked
from varpath._core.types import Array, Leaf, Shape, Tree
from varpath._select.resolve import whole_leaves
from varpath._select.selection import Axes, Part, Selection
from varpath._select.selectors import SelectorLike


def resize_all(
    found: dict[str, Leaf], indexed: IndexedTree[Tree], where: SelectorLike
) -> Selection:
    """Crop and pad values to the template's shapes, in place; return the parts that are real.

    A value that cannot be resized is left for the comparison with the template to report.
    """
    parts = {}
    chosen = () if where is None else whole_leaves(where, indexed, "Name the leaves that grow.")
    for i in chosen:
        path, wanted = indexed.index.paths[i], shape_of(indexed.leaves[i])
        value = found.get(path)
        shape = shape_of(value)
        if shape == wanted or len(shape) != len(wanted):
            continue
        if kind_of(value) not in NUMERIC or is_abstract(value) or why_masked(value):
            continue
        with allow_non_finite():
            found[path] = _crop_and_pad(value, wanted)
        grown = [axis for axis in range(len(shape)) if shape[axis] < wanted[axis]]
        if grown:
            flags: dict[Axes, Array] = {
                (axis,): np.arange(wanted[axis]) < shape[axis] for axis in grown
            }
            parts[i] = Part(flags, needs_all=True)
    return Selection(np.ones(len(indexed.leaves), bool), parts)


def _crop_and_pad(value: Array, shape: Shape) -> Array:
    if not isinstance(value, np.ndarray):
        value = unshard(in_device_memory(value))
    cropped = value[tuple(map(slice, shape))]
    widths = [(0, wanted - length) for wanted, length in zip(shape, cropped.shape, strict=True)]
    arrays = np if isinstance(value, np.ndarray) else jnp
    # The padding is never used. It is ones, since every dtype can hold a one.
    return arrays.pad(cropped, widths, constant_values=np.ones((), value.dtype))
