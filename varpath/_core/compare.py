"""Comparing leaves by path, and reporting every difference in one error."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from varpath._core.errors import (
    MAX_LISTED,
    MismatchError,
    VarpathError,
    at,
    brief,
    listing,
    nearest,
)
from varpath._core.leaves import describe, is_python_number, kind_of, shape_of, spec_of
from varpath._core.types import H, Leaf, Leaves, Shape

FaultKind = Literal["missing", "extra", "shape", "dtype", "value"]
Fixes = Mapping[FaultKind, str]


class Fault(NamedTuple):
    """One way in which what was found at a path is not what was expected."""

    kind: FaultKind
    path: str
    detail: str
    fix: str | None = None  # Replaces the advice for its kind, where that would not work.


def compare_paths(
    expected: Leaves, found: Leaves, is_extra: Callable[[str], bool] | None = lambda path: True
) -> list[Fault]:
    """List the expected paths that were not found, and then the found ones that are extra.

    `is_extra` decides for each found path that is not expected. With `None`, all are ignored.
    """
    faults = [Fault("missing", p, describe(x)) for p, x in expected.items() if p not in found]
    if is_extra is not None:
        unexpected = (path for path in found if path not in expected)
        faults += [Fault("extra", p, describe(found[p])) for p in unexpected if is_extra(p)]
    return faults


def differences(expected: Leaf, found: Leaf) -> list[FaultKind]:
    """Tell whether two leaves differ in shape, in dtype, or in both."""
    ours, theirs = spec_of(expected), spec_of(found)
    if ours == theirs:
        return []
    if ours is None or theirs is None:
        return ["dtype"]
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


def refuse(
    title: str,
    faults: Sequence[Fault],
    fixes: Fixes | None = None,
    unused: Iterable[str] = (),
    *,
    error: type[MismatchError] = MismatchError,
) -> None:
    """Raise one `MismatchError` for all the faults, if there are any.

    A missing path comes with the nearest of the extra paths and of those `unused`.
    """
    if not faults:
        return
    spare = [*unused, *(fault.path for fault in faults if fault.kind == "extra")]
    lines: list[str] = []
    # A leaf that differs in both shape and dtype has one line.
    for (path, detail), kind in {(f.path, f.detail): f.kind for f in faults}.items():
        if kind == "missing":
            close = nearest(path, spare, floor=0) if len(lines) < MAX_LISTED else []
            hint = f"; the nearest unused path is {close[0]}" if any(close) else ""
            lines.append(f"{at(path)}: missing, expected {detail}{hint}")
        elif kind == "extra":
            lines.append(f"{at(path)}: extra, found {detail}")
        else:
            lines.append(f"{at(path)}: {detail}")
    kinds = {fault.kind for fault in faults if fault.fix is None}
    advice = [fix for kind, fix in (fixes or {}).items() if kind in kinds]
    advice += dict.fromkeys(fault.fix for fault in faults if fault.fix)
    if "" in spare:
        title += ": it is a single leaf, not a tree. The faults"
    raise error(listing(title, lines, *advice))


def most_common(values: Iterable[H], default: H) -> H:
    """Return the commonest value, the first in a tie. Errors then name the others."""
    counts = collections.Counter(values)
    return max(counts, key=counts.__getitem__, default=default)


def check_batch_dims(batch_dims: object) -> None:
    """Refuse a `batch_dims` that is no count."""
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise VarpathError(f"batch_dims counts leading axes; it cannot be {brief(batch_dims)}.")


def shared_batch(leaves: Leaves, counts: Mapping[str, int]) -> tuple[Shape, list[Fault]]:
    """Return the batch shape, given each leaf's count of leading axes, and who lacks it."""
    leading = {path: shape_of(leaf)[: counts[path]] for path, leaf in leaves.items()}
    long_enough = {path: shape for path, shape in leading.items() if len(shape) == counts[path]}
    batch = most_common(long_enough.values(), ())
    faults = []
    for path, leaf in leaves.items():
        if long_enough.get(path) != batch:
            wanted = f"leading axes {batch}" if long_enough else f"{counts[path]} or more axes"
            faults.append(Fault("shape", path, f"expected {wanted}, found {describe(leaf)}"))
    return batch, faults
