"""Comparing two trees by path."""

import dataclasses
from typing import Any, get_args

import numpy as np

from varpath._errors import at
from varpath._index import flatten
from varpath._leaves import (
    FLOATING,
    describe,
    is_abstract,
    is_array,
    is_python_number,
    kind_of,
    spec_of,
)
from varpath._match import Fault, FaultKind, compare, refuse
from varpath._placement import to_host, why_unreadable
from varpath._selectors import SelectorLike, marked, resolve
from varpath._spelling import natural_order
from varpath._table import table


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """The result of `diff`. It is falsy when the trees agree, and prints as a table.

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

    def __repr__(self) -> str:
        header = ("path", "a", "b", "difference")
        return table([header, *self._rows]) if self else "no differences"


def diff(
    a: Any, b: Any, /, *, where: SelectorLike = None, rtol: float = 0.0, atol: float = 0.0
) -> Diff:
    """Compare two trees by path: which leaves they have, and their shapes, dtypes and values.

    Values agree when `abs(a - b) <= atol + rtol * abs(b)`. NaN equals NaN, and an abstract
    leaf has no value to compare.

    Args:
        a: Any pytree.
        b: Another, in containers of any type.
        where: The paths to compare: those that it selects in either tree.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Raises:
        NoMatchError: If part of `where` matches nothing in either tree.
        MismatchError: If a value cannot be read here, as under `jit`.

    Examples:
        >>> vp.diff({"b": jnp.zeros(2), "w": jnp.ones(3)}, {"b": jnp.ones(2), "w": jnp.ones(4)})
        path  a             b             difference
        /b    float32 (2,)  float32 (2,)  value, by up to 1
        /w    float32 (3,)  float32 (4,)  shape
    """
    flats = flatten(a), flatten(b)
    paths = flats[0].names.paths + flats[1].names.paths
    chosen = {paths[i] for i in marked(resolve([where], *flats)[0])}
    left, right = ({p: x for p, x in flat.by_path().items() if p in chosen} for flat in flats)

    faults = compare(left, right)
    unlike = {fault.path for fault in faults}
    pairs = {
        path: (x, right[path])
        for path, x in left.items()
        if path not in unlike and not (is_abstract(x) or is_abstract(right[path]))
    }
    reasons = [(p, why_unreadable(x)) for p, pair in pairs.items() for x in pair if is_array(x)]
    refuse("cannot compare values", [Fault("value", p, why) for p, why in reasons if why])
    for path, (x, y) in pairs.items():
        if how := _value_difference(path, x, y, rtol, atol):
            faults.append(Fault("value", path, how))

    def side(leaves: dict[str, Any], path: str) -> str:
        return describe(leaves[path]) if path in leaves else "-"

    rows = tuple(
        (at(path), side(left, path), side(right, path), detail if kind == "value" else kind)
        for kind, path, detail in sorted(faults, key=lambda fault: natural_order(fault.path))
    )
    fields = {k: tuple(f.path for f in faults if f.kind == k) for k in get_args(FaultKind)}
    return Diff(**fields, _rows=rows)


def _value_difference(path: str, a: Any, b: Any, rtol: float, atol: float) -> str | None:
    """Say how two leaves of one shape and dtype differ, if they do."""
    if a is b:
        return None
    kind = kind_of(a)
    if spec_of(a) is None:
        return None if np.array_equal(a, b) else "value"
    x, y = to_host(path, a), to_host(path, b)
    if kind in ("key", "other"):
        return None if np.array_equal(x, y) else "value"
    with np.errstate(all="ignore"):
        if kind in FLOATING:
            # As in JAX, a Python float takes the other's precision.
            x = x.astype(y.dtype) if is_python_number(a) else x
            y = y.astype(x.dtype) if is_python_number(b) else y
        unequal = (x != y) & ((x == x) | (y == y))
        # Python's ints are exact, where int64 would wrap and float64 round.
        wide = {"float": np.float64, "complex": np.complex128}.get(kind, object)
        x, y = x[unequal].astype(wide), y[unequal].astype(wide)
        gap = np.abs(x - y).astype(np.float64)
        apart = ~np.isfinite(gap) | (gap > atol + rtol * np.abs(y).astype(np.float64))
    return f"value, by up to {gap[apart].max():.3g}" if apart.any() else None
