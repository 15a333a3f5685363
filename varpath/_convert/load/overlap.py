"""Filling a leaf from a value that is longer or shorter."""

import operator
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from varpath._convert.rules.pairs import Pairing, numeric_shapes
from varpath._convert.rules.rule_list import Rules
from varpath._core.arrays.host import empty_like, why_masked
from varpath._core.arrays.leaves import NUMERIC, Spec, dtype_of, is_abstract, kind_of, shape_of
from varpath._core.arrays.placement import allow_non_finite, in_device_memory
from varpath._core.arrays.shardings import unshard
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Array, Leaf, Shape, T, Tree
from varpath._select.resolution import whole_leaves
from varpath._select.selection import Axes, Part, Selection
from varpath._select.selectors import SelectorLike


def resizable(where: SelectorLike, indexed: IndexedTree[Tree]) -> Sequence[int]:
    """Evaluate `resize`."""
    if where is None:
        return ()
    return whole_leaves(where, indexed, "Name the leaves that grow.")


def resize_all(
    found: dict[str, Leaf], indexed: IndexedTree[Tree], chosen: Iterable[int]
) -> Selection:
    """Crop and pad values to the template's shapes, in place; return the parts that are real.

    A value that cannot be resized is left for the comparison with the template to report.
    """
    parts = {}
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


def as_in_checkpoint(
    indexed: IndexedTree[T], chosen: Sequence[int], rules: Rules, specs: Mapping[str, Spec | None]
) -> IndexedTree[T]:
    """Put a NumPy array of the size that a checkpoint has in place of each chosen leaf."""
    if not chosen:
        return indexed
    pairing, leaves = Pairing(rules, numeric_shapes(indexed)), list(indexed.leaves)
    shapes = {}
    for i in chosen:
        if shape := pairing.shape_in(specs, indexed.index.paths[i]):
            shapes[i] = shape
    # The checkpoint may have only one of a shared variable's paths.
    for i, shape in indexed.aliases.spread(shapes).items():
        leaves[i] = empty_like(Spec(shape, dtype_of(leaves[i])))
    return indexed.with_leaves(leaves)


def is_longer(leaf: Leaf, source: Leaf) -> bool:
    """Tell whether a leaf has elements that its source lacks."""
    return any(map(operator.gt, shape_of(leaf), shape_of(source)))
