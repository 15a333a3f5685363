"""Comparing two trees by path."""

import dataclasses
from typing import get_args

from varpath._core.compare import FaultKind, compare
from varpath._core.errors import at
from varpath._core.leaves import describe
from varpath._core.spelling import natural_order
from varpath._core.tables import Table
from varpath._core.types import Leaves, Tree
from varpath._inspect.elements import Tolerance
from varpath._inspect.pairing import align_selected
from varpath._select.selectors import SelectorLike


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """The result of `diff`. It is falsy when the trees agree, and shows as a table.

    Attributes:
        missing: The paths only in `a`.
        extra: The paths only in `b`.
        shape: The paths whose shapes differ.
        dtype: The paths whose dtypes differ.
        value: The paths that agree in shape and dtype, but not in value.
    """

    missing: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    value: tuple[str, ...] = ()
    _rows: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.shape or self.dtype or self.value)

    def _table(self) -> Table:
        return Table(("path", "a", "b", "difference"), self._rows)

    def __str__(self) -> str:
        return self._table().text() if self else "no differences"

    def __repr__(self) -> str:
        return self._table().short_text() if self else str(self)

    def _repr_html_(self) -> str:
        return self._table().html() if self else str(self)


def diff(
    a: Tree, b: Tree, /, *, where: SelectorLike = None, rtol: float = 0.0, atol: float = 0.0
) -> Diff:
    """Compare two trees by path: which leaves they have, and their shapes, dtypes and values.

    Values agree when `abs(a - b) <= atol + rtol * abs(b)`. NaN equals NaN, 0.0 equals -0.0,
    and an abstract leaf has no value to compare.

    Args:
        a: Any pytree.
        b: Another, in containers of any type.
        where: The leaves, or parts of leaves, to compare: those that it selects in either tree.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Raises:
        NoMatchError: If part of `where` matches nothing in either tree.
        MismatchError: If a value cannot be read here, as under `jit`.

    Examples:
        >>> vp.diff({"b": jnp.zeros(2), "w": jnp.ones(3)}, {"b": jnp.ones(2), "w": jnp.ones(4)})
        path  a             b             difference
        /b    float32 (2,)  float32 (2,)  value, by up to 1: 2 of 2 differ, most at [0]: 0.0 vs 1.0
        /w    float32 (3,)  float32 (4,)  shape
    """
    pairs = align_selected(a, b, where)
    faults = compare(pairs.left, pairs.right)
    unlike = {fault.path for fault in faults}
    comparable = [path for path in pairs.left if path not in unlike and pairs.has_values(path)]
    faults += pairs.value_faults(comparable, lambda x, y: Tolerance(rtol, atol, equal_nan=True))

    rows = []
    for kind, path, detail in sorted(faults, key=lambda fault: natural_order(fault.path)):
        how = f"value, {detail}".rstrip(", ") if kind == "value" else kind
        rows.append((at(path), _side(pairs.left, path), _side(pairs.right, path), how))
    fields = {k: tuple(f.path for f in faults if f.kind == k) for k in get_args(FaultKind)}
    return Diff(**fields, _rows=tuple(rows))


def _side(leaves: Leaves, path: str) -> str:
    return describe(leaves[path]) if path in leaves else "-"
