"""Comparing the paths, shapes and dtypes of two sets of leaves."""

from collections.abc import Callable

from varpath._core.arrays.leaves import describe, is_python_number, kind_of, spec_of
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.types import Leaf, Leaves


def compare_paths(
    expected: Leaves, found: Leaves, is_extra: Callable[[str], bool] | None = lambda path: True
) -> list[Fault]:
    """List the expected paths that were not found, and then the found ones that are extra.

    `is_extra` decides for each found path that is not expected. With `None`, all are ignored.
    """
    faults = [
        Fault(FaultKind.MISSING, p, describe(x)) for p, x in expected.items() if p not in found
    ]
    if is_extra is not None:
        unexpected = (path for path in found if path not in expected)
        faults += [Fault(FaultKind.EXTRA, p, describe(found[p])) for p in unexpected if is_extra(p)]
    return faults


def differences(expected: Leaf, found: Leaf) -> list[FaultKind]:
    """Tell whether two leaves differ in shape, in dtype, or in both."""
    expected_spec, found_spec = spec_of(expected), spec_of(found)
    if expected_spec == found_spec:
        return []
    if expected_spec is None or found_spec is None:
        return [FaultKind.DTYPE]
    kinds = []
    if expected_spec.shape != found_spec.shape:
        kinds.append(FaultKind.SHAPE)
    # A Python number has a kind but no width: a new TrainState's step is 0, a used one's int32.
    if is_python_number(expected) or is_python_number(found):
        has_same_dtype = kind_of(expected) == kind_of(found)
    else:
        has_same_dtype = expected_spec.dtype == found_spec.dtype
    if not has_same_dtype:
        kinds.append(FaultKind.DTYPE)
    return kinds


def compare(expected: Leaves, found: Leaves) -> list[Fault]:
    """List the differences in paths, shapes and dtypes."""
    faults = compare_paths(expected, found)
    for path, leaf in expected.items():
        if path not in found:
            continue
        for kind in differences(leaf, found[path]):
            detail = f"expected {describe(leaf)}, found {describe(found[path])}"
            faults.append(Fault(kind, path, detail))
    return faults
