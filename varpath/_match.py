"""The one by-path comparison, under `reset`, `transfer`, `diff`, JSON and the flat view."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from varpath._casting import LossyError, convert
from varpath._errors import MAX_LISTED, MismatchError, at, listing, nearest
from varpath._leaves import (
    NUMERIC,
    NUMPY,
    describe,
    is_abstract,
    is_array,
    is_python_number,
    is_traced,
    jax_dtype,
    kind_of,
    spec_of,
)
from varpath._placement import place_like, to_host

FaultKind = Literal["missing", "extra", "shape", "dtype", "value"]
Leaves = Mapping[str, Any]

OPTION_FIXES: dict[FaultKind, str] = {
    "missing": "To keep the template's value where there is none, pass allow_missing=True.",
    "extra": "To ignore what the template has no place for, pass allow_extra=True.",
    "dtype": "To convert to the template's dtypes, pass cast=True.",
}


class Fault(NamedTuple):
    """One way in which what was found at a path is not what was expected."""

    kind: FaultKind
    path: str
    detail: str


def compare_paths(expected: Leaves, found: Leaves) -> list[Fault]:
    """List the paths that only one side has."""
    missing = [Fault("missing", p, describe(x)) for p, x in expected.items() if p not in found]
    return missing + [Fault("extra", p, describe(x)) for p, x in found.items() if p not in expected]


def differences(expected: Any, found: Any) -> list[FaultKind]:
    """Tell whether two leaves differ in shape, in dtype, or in both."""
    ours, theirs = spec_of(expected), spec_of(found)
    if ours is None or theirs is None:
        return [] if ours is theirs else ["dtype"]
    kinds: list[FaultKind] = [] if ours.shape == theirs.shape else ["shape"]
    # A Python number has a kind but no width: a new TrainState's step is 0, a used one's int32.
    loose = is_python_number(expected) or is_python_number(found)
    same = kind_of(expected) == kind_of(found) if loose else ours.dtype == theirs.dtype
    return kinds if same else [*kinds, "dtype"]


def compare(expected: Leaves, found: Leaves) -> list[Fault]:
    """List the differences in paths, shapes and dtypes."""
    return compare_paths(expected, found) + [
        Fault(kind, path, f"expected {describe(leaf)}, found {describe(found[path])}")
        for path, leaf in expected.items()
        if path in found
        for kind in differences(leaf, found[path])
    ]


def fill(
    expected: Leaves,
    found: Leaves,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
) -> tuple[dict[str, Any], list[Fault]]:
    """Fit the found values to the expected leaves; return them by path, and the faults."""
    faults = []
    for fault in compare(expected, found):
        leaf = expected.get(fault.path)
        if fault.kind == "missing":
            if is_abstract(leaf) and allow_missing:
                fault = unfilled(fault.path)
            elif allow_missing or (spec_of(leaf) is None and not isinstance(leaf, str)):
                continue  # A function is part of the model, not something a source would hold.
        elif fault.kind == "extra" and allow_extra:
            continue
        elif fault.kind == "dtype" and not {kind_of(leaf), kind_of(found[fault.path])} <= {
            *NUMERIC
        }:
            fault = fault._replace(kind="value")
        elif fault.kind == "dtype" and cast:
            continue
        faults.append(fault)

    values, at_fault = {}, {fault.path for fault in faults}
    for path, leaf in expected.items():
        if path in found and path not in at_fault:
            try:
                values[path] = _fit(path, found[path], leaf)
            except LossyError as error:
                faults.append(Fault("value", path, str(error)))
    return values, faults


def unfilled(path: str) -> Fault:
    """Report an abstract leaf that would be returned as it is."""
    return Fault("value", path, "nothing fills it, and an abstract leaf has no value to keep")


def _fit(path: str, value: Any, like: Any) -> Any:
    ours, theirs = spec_of(like), spec_of(value)
    if ours is None or theirs is None:
        return value
    if is_abstract(value):
        raise LossyError("the source's leaf is abstract, so it has no value")
    if is_array(like) and not isinstance(like, NUMPY) and jax_dtype(ours.dtype) != ours.dtype:
        raise LossyError(f"JAX would narrow {ours.dtype}; enable x64, or use a NumPy template")
    if is_python_number(like):
        if is_traced(value):
            return value
        if kind_of(value) != kind_of(like):
            value = convert(to_host(path, value), ours.dtype)
        return value.item() if isinstance(value, NUMPY) else value
    if ours.dtype != theirs.dtype:
        traced = is_traced(value)
        value = value.astype(ours.dtype) if traced else convert(_numbers(path, value), ours.dtype)
    return place_like(value, like)


def _numbers(path: str, value: Any) -> np.ndarray:
    array = to_host(path, value)
    if array.dtype == object:
        raise LossyError(f"{describe(value)} does not fit in 64 bits")
    return array


def refuse(
    title: str,
    faults: Sequence[Fault],
    fixes: Mapping[FaultKind, str] | None = None,
    unused: Iterable[str] = (),
) -> None:
    """Raise one `MismatchError` for all the faults, if there are any.

    A missing path comes with the nearest of the extra paths and of those `unused`.
    """
    if not faults:
        return
    spare = [*unused, *(fault.path for fault in faults if fault.kind == "extra")]
    lines: list[str] = []
    # A leaf that differs in both shape and dtype has one line.
    for (path, detail), kind in {fault[1:]: fault.kind for fault in faults}.items():
        if kind == "missing":
            close = nearest(path, spare, floor=0) if len(lines) < MAX_LISTED else []
            hint = f"; the nearest unused path is {close[0]}" if any(close) else ""
            lines.append(f"{at(path)}: missing, expected {detail}{hint}")
        elif kind == "extra":
            lines.append(f"{at(path)}: extra, found {detail}")
        else:
            lines.append(f"{at(path)}: {detail}")
    kinds = {fault.kind for fault in faults}
    advice = [fix for kind, fix in (fixes or {}).items() if kind in kinds]
    if "" in spare:
        title += ": it is a single leaf, not a tree. The faults"
    raise MismatchError(listing(title, lines, *advice))
