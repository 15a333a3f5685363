"""Counts and tables of what a tree holds. Without `stats` only shapes are read."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax

from varpath._core.arrays.leaves import (
    FLOATING,
    NUMERIC,
    is_array,
    is_traced,
    kind_of,
    shape_of,
    spec_of,
)
from varpath._core.arrays.placement import allow_non_finite
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief
from varpath._core.tree.contents import check_measurable
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.paths import natural_order
from varpath._core.tree.tables import Table
from varpath._core.types import Leaf, Tree
from varpath._measure.stats import statistics_of
from varpath._roles.roles import settings
from varpath._select.groups import Groups, groups_by_path
from varpath._select.resolution import resolve
from varpath._select.selection import Part
from varpath._select.selectors import SelectorLike

_STATS = ("mean", "std", "min", "max", "nonfinite")
_EVERY_SEGMENT = 2**30  # A depth at which each leaf is its own group.


class _Entry(NamedTuple):
    """A selected leaf, and the part of it if it is not whole."""

    path: str
    leaf: Leaf
    part: Part | None

    def elements(self) -> int:
        if self.part is None:
            return math.prod(shape_of(self.leaf))
        return self.part.known(self.path).count(shape_of(self.leaf))

    def numbers(self) -> int:
        return self.elements() if kind_of(self.leaf) in NUMERIC else 0

    def bytes(self) -> int:
        spec = spec_of(self.leaf)
        return self.elements() * int(spec.dtype.itemsize) if spec else 0

    def dtype(self) -> str:
        return str(self.leaf.dtype) if is_array(self.leaf) else type(self.leaf).__name__

    def shape(self) -> str:
        if spec_of(self.leaf) is None:
            return ""
        return f"part of {shape_of(self.leaf)}" if self.part else str(shape_of(self.leaf))


def _entries(indexed: IndexedTree[Tree], where: SelectorLike) -> dict[int, _Entry]:
    selection = resolve(where, indexed)
    group = Groups([""], (selection.positions,), [selection.parts])
    group = group.without(settings(indexed)).without_aliases(indexed)
    (positions,), (parts,) = group.by_group, group.parts or [{}]
    check_measurable(indexed.by_path(positions))
    paths, leaves = indexed.index.paths, indexed.leaves
    return {i: _Entry(paths[i], leaves[i], parts.get(i)) for i in positions}


def size(tree: Tree, /, where: SelectorLike = None) -> int:
    """Count the selected elements of the numeric leaves. A scalar is 1.

    Args:
        tree: Any pytree. PRNG keys, text, functions and settings count for nothing.
        where: The leaves, or parts of leaves, to count; all by default.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        FormatError: If a leaf is an object with arrays in it that JAX does not see.

    Examples:
        >>> vp.size({"w": jnp.ones((3, 4)), "step": 0})
        13
    """
    return sum(entry.numbers() for entry in _entries(index_tree(tree), where).values())


class Summary(str):
    """Text that shows as a table at a prompt and in a notebook."""

    table: Table

    def __repr__(self) -> str:
        return self.table.short_text()

    def _repr_html_(self) -> str:
        return self.table.html()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def summarize(
    tree: Tree, /, *, where: SelectorLike = None, depth: int | None = None, stats: bool = False
) -> str:
    """Tabulate the selected leaves: path, shape, dtype, count and bytes, then the totals.

    The result is a `str`. A prompt shows its first 50 rows, and Jupyter shows it as HTML.

    Args:
        tree: Any pytree; abstract too, without `stats`.
        where: The leaves, or parts of leaves, to show; all by default.
        depth: Merge the leaves that share a path prefix of this many segments.
        stats: Add the mean, deviation, range and non-finite count of the floating leaves.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If `stats` is asked of leaves that are abstract or traced.

    Examples:
        >>> vp.summarize({"layer_10": jnp.ones((30, 40)), "layer_2": jnp.ones(3)})
        path       shape     dtype    count  bytes
        /layer_2   (3,)      float32      3     12
        /layer_10  (30, 40)  float32  1,200  4,800
        total      2 leaves           1,203  4,812
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise VarpathError(f"depth counts path segments; it cannot be {brief(depth)}.")
    indexed = index_tree(tree)
    entries = _entries(indexed, where)
    groups = groups_by_path(indexed.index, _EVERY_SEGMENT if depth is None else depth)
    by_group = dict(zip(groups.names, groups.by_group, strict=True))
    rows, nonfinite = [], 0
    for name in sorted(by_group, key=natural_order):
        shown = [entries[i] for i in by_group[name] if i in entries]
        shown.sort(key=lambda entry: natural_order(entry.path))
        if shown:
            shape = shown[0].shape() if shown[0].path == name else _how_many(shown)
            dtypes = ", ".join(dict.fromkeys(entry.dtype() for entry in shown))
            rows.append([at(name), shape, dtypes, *_totals(shown)])
            if stats:
                values = _stats(shown)
                rows[-1] += _cells(values)
                nonfinite += int(values.get("nonfinite", 0))
    everything = list(entries.values())
    header = ["path", "shape", "dtype", "count", "bytes", *(_STATS if stats else ())]
    total = ["total", _how_many(everything), "", *_totals(everything)]
    if stats:
        total += _cells({"nonfinite": nonfinite})
    table = Table(header, rows, [total], numeric=len(header) - 3)
    summary = Summary(table.text())
    summary.table = table
    return summary


def _how_many(entries: list[_Entry]) -> str:
    return "1 leaf" if len(entries) == 1 else f"{len(entries):,} leaves"


def _totals(entries: list[_Entry]) -> list[str]:
    return [f"{sum(map(_Entry.numbers, entries)):,}", f"{sum(map(_Entry.bytes, entries)):,}"]


def _stats(entries: list[_Entry]) -> dict[str, Leaf]:
    """Measure a row. A call for each row lets rows of one shape share compiled code."""
    floating = [entry for entry in entries if kind_of(entry.leaf) in FLOATING]
    if not sum(map(_Entry.elements, floating)):
        return {}
    traced = [
        Fault(FaultKind.VALUE, entry.path, "is traced")
        for entry in floating
        if is_traced(entry.leaf)
    ]
    refuse("a table needs values", traced, {FaultKind.VALUE: "Inside jit, use group_stats()."})
    is_real = all(kind_of(entry.leaf) == "float" for entry in floating)
    names = tuple(name for name in _STATS if is_real or name not in ("min", "max"))
    leaves = {entry.path: entry.leaf for entry in floating}
    parts = {i: entry.part for i, entry in enumerate(floating) if entry.part}
    with allow_non_finite():
        values = jax.device_get(statistics_of(leaves, parts, names))
    return {name: value.item() for name, value in values.items()}


def _cells(values: dict[str, Leaf]) -> list[str]:
    cells = {name: f"{value:.3g}" for name, value in values.items()}
    if "nonfinite" in values:
        cells["nonfinite"] = f"{int(values['nonfinite']):,}"
    return [cells.get(name, "") for name in _STATS]
