"""Comparing the paths, shapes and dtypes of two sets of leaves."""

from collections.abc import Callable

from varpath._core.faults import Fault, FaultKind
from varpath._core.leaves import describe, is_python_number, kind_of, spec_of
from varpath._core.types import Leaf, Leaves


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
