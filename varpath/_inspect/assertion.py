"""Asserting that two trees are close."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from varpath._core.arrays.leaves import FLOATING, NUMERIC, describe, is_python_number, kind_of
from varpath._core.errors.exceptions import (
    MismatchError,
    NoMatchError,
    VarpathError,
    shown_as_first_base,
)
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import brief
from varpath._core.tree.comparison import compare
from varpath._core.tree.paths import natural_order
from varpath._core.types import Leaf, Tree
from varpath._inspect.diff import AlignedLeaves, align_selected
from varpath._inspect.elements import Tolerance
from varpath._select.selectors import SelectorLike, may_be_empty

_ADVICE: Advice = {FaultKind.DTYPE: "To compare values across dtypes, pass check_dtype=False."}


@shown_as_first_base
class NotCloseError(MismatchError, AssertionError):
    """What `assert_close` raises, so that a test runner counts it as a failure."""


def assert_close(
    actual: Tree,
    expected: Tree,
    /,
    *,
    where: SelectorLike = None,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    equal_nan: bool = False,
) -> None:
    """Raise unless two trees have the same paths, shapes and dtypes, and close values.

    Values are close when `abs(actual - expected) <= atol + rtol * abs(expected)`. By default
    both tolerances are 1e-5 for float32, 1e-7 for float64 and 0 for ints; narrower floats have
    an `rtol` of twice their epsilon and an `atol` of 1e-5. Of two dtypes, the coarser decides.

    Args:
        actual: Any pytree.
        expected: Another, in containers of any type.
        where: The leaves, or parts of leaves, to compare: those that it selects in either tree.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        check_dtype: If false, numbers of different dtypes are compared by value.
        equal_nan: Take NaN for equal to NaN.

    Raises:
        MismatchError: Which is also an `AssertionError`. For each leaf it says how many elements
            differ, and gives the index and both values of the worst one and of the first.
        NoMatchError: If `where` selects nothing, so that nothing would be asserted.

    Examples:
        >>> vp.assert_close({"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([1.0, 2.5])})
        Traceback (most recent call last):
        varpath.MismatchError: the actual tree is not close to the expected:
          /w: by up to 0.5: 1 of 2 differ, most at [1]: 2.0 vs 2.5
    """
    __tracebackhide__ = True  # Has pytest show the caller's line.
    for tolerance in (rtol, atol):
        if tolerance is not None and not tolerance >= 0:
            raise VarpathError(f"a tolerance is 0 or more, not {brief(tolerance)}.")
    pairs = align_selected(actual, expected, where)
    if where is not None and not (pairs.left or pairs.right or may_be_empty(where)):
        raise NoMatchError(
            "`where` selects no leaf, so nothing would be asserted. If that may be, use optional()."
        )
    faults = [
        fault
        for fault in compare(pairs.right, pairs.left)
        if check_dtype or fault.kind is not FaultKind.DTYPE or not _both_numeric(pairs, fault.path)
    ]
    unlike = {fault.path for fault in faults}

    def tolerance_for(a: Leaf, b: Leaf) -> Tolerance:
        tolerance = Tolerance(*max(_default_tolerances(a), _default_tolerances(b)), equal_nan)
        if rtol is not None:
            tolerance = tolerance._replace(rtol=rtol)
        if atol is not None:
            tolerance = tolerance._replace(atol=atol)
        return tolerance

    comparable = [path for path in pairs.left if path not in unlike]
    for kind, path, detail, _ in pairs.value_faults(comparable, tolerance_for):
        sides = f"{describe(pairs.left[path])} differs from {describe(pairs.right[path])}"
        faults.append(Fault(kind, path, detail or sides))
    faults.sort(key=lambda fault: natural_order(fault.path))
    refuse("the actual tree is not close to the expected", faults, _ADVICE, error=NotCloseError)


def _both_numeric(pairs: AlignedLeaves, path: str) -> bool:
    return kind_of(pairs.left[path]) in NUMERIC and kind_of(pairs.right[path]) in NUMERIC


def _default_tolerances(leaf: Leaf) -> tuple[float, float]:
    if kind_of(leaf) not in FLOATING:
        return 0, 0
    info = jnp.finfo(np.float64 if is_python_number(leaf) else leaf.dtype)
    if info.bits >= 64:
        return 1e-7, 1e-7
    return max(2 * float(info.eps), 1e-5), 1e-5
