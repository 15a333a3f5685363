"""Counts and tables of what a tree holds. Only shapes are read, so abstract trees do."""

import math
from collections.abc import Sequence
from typing import Any

from varpath._errors import VarpathError, at, brief
from varpath._index import flatten
from varpath._leaves import NUMERIC, is_array, kind_of, measurable, spec_of
from varpath._selectors import SelectorLike, positions
from varpath._spelling import natural_order, prefix
from varpath._table import table


def size(tree: Any, /, *, where: SelectorLike = None) -> int:
    """Count the elements of the selected numeric leaves. A scalar is 1.

    Args:
        tree: Any pytree. PRNG keys, text and functions count for nothing.
        where: The leaves to count; all by default.

    Raises:
        NoMatchError: If part of `where` matches nothing.

    Examples:
        >>> vp.size({"w": jnp.ones((3, 4)), "step": 0})
        13
    """
    flat = flatten(tree)
    return sum(map(_count, measurable(flat.by_path(positions(where, flat))).values()))


def summarize(tree: Any, /, *, where: SelectorLike = None, depth: int | None = None) -> str:
    """Tabulate the selected leaves: path, shape, dtype, count and bytes, then the totals.

    Args:
        tree: Any pytree.
        where: The leaves to show; all by default.
        depth: Merge the leaves that share a path prefix of this many segments.

    Raises:
        NoMatchError: If part of `where` matches nothing.

    Examples:
        >>> print(vp.summarize({"layer_10": jnp.ones((30, 40)), "layer_2": jnp.ones(3)}))
        path       shape     dtype    count  bytes
        /layer_2   (3,)      float32      3     12
        /layer_10  (30, 40)  float32  1,200  4,800
        total      2 leaves           1,203  4,812
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise VarpathError(f"depth counts path segments; it cannot be {brief(depth)}.")
    flat = flatten(tree)
    chosen = measurable(flat.by_path(positions(where, flat)))
    groups: dict[str, list[Any]] = {}
    for path in sorted(chosen, key=natural_order):
        groups.setdefault(path if depth is None else prefix(path, depth), []).append(chosen[path])
    rows = [["path", "shape", "dtype", "count", "bytes"]]
    for path, leaves in groups.items():
        spec = spec_of(leaves[0])
        shape = (str(spec.shape) if spec else "") if path in chosen else _how_many(leaves)
        dtypes = ", ".join(dict.fromkeys(map(_dtype_name, leaves)))
        rows.append([at(path), shape, dtypes, *_totals(leaves)])
    everything = list(chosen.values())
    return table([*rows, ["total", _how_many(everything), "", *_totals(everything)]], numeric=2)


def _count(leaf: Any) -> int:
    return math.prod(getattr(leaf, "shape", ())) if kind_of(leaf) in NUMERIC else 0


def _dtype_name(leaf: Any) -> str:
    return str(leaf.dtype) if is_array(leaf) else type(leaf).__name__


def _how_many(leaves: Sequence[Any]) -> str:
    return "1 leaf" if len(leaves) == 1 else f"{len(leaves):,} leaves"


def _totals(leaves: Sequence[Any]) -> list[str]:
    specs = filter(None, map(spec_of, leaves))
    stored = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    return [f"{sum(map(_count, leaves)):,}", f"{stored:,}"]
