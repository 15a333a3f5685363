"""What is wrong at a path, and one error for all such faults."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import MAX_LISTED, at, listing, nearest

_EXAMPLES = 3  # How many faults are shown, if their cause is known.


class FaultKind(enum.Enum):
    """What is wrong. A caller gives its advice by kind."""

    MISSING = "missing"
    MISSING_ABSTRACT = "missing, and abstract"  # So the template has no value to keep.
    UNFILLED = "unfilled"  # An abstract leaf that is not selected, or may be missing.
    EXTRA = "extra"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUE = "value"

    @property
    def is_missing(self) -> bool:
        """Whether the source lacks the path."""
        return self in (FaultKind.MISSING, FaultKind.MISSING_ABSTRACT)


Advice = Mapping[FaultKind, str]


class Fault(NamedTuple):
    """One way in which what was found at a path is not what was expected."""

    kind: FaultKind
    path: str
    detail: str
    advice: str | None = None  # Replaces the advice for its kind, where that would not work.


def refuse(
    title: str,
    faults: Sequence[Fault],
    advice_for: Advice | None = None,
    unused: Iterable[str] = (),
    *,
    error: type[MismatchError] = MismatchError,
    hint: str = "",
) -> None:
    """Raise one `MismatchError` for all the faults, if there are any.

    A missing path comes with the nearest of the extra paths and of those `unused`. A `hint` names
    their likely cause, and comes first.
    """
    if not faults:
        return
    spare = [*unused, *(fault.path for fault in faults if fault.kind is FaultKind.EXTRA)]
    # A leaf that differs in both shape and dtype has one line.
    distinct = {(fault.path, fault.detail): fault for fault in faults}
    lines: list[str] = []
    for fault in distinct.values():
        is_shown = len(lines) < MAX_LISTED  # Finding the nearest path is slow.
        lines.append(_line(fault, spare if is_shown else []))
    if "" in spare:
        title += ": it is a single leaf, not a tree. The faults"
    # If one mistake explains the faults, the advice on each of them would only mislead.
    if hint:
        raise error(f"{hint}\n{listing(f'As it is, {title}', lines, most=_EXAMPLES)}")
    raise error(listing(title, lines, *_advice(faults, advice_for or {})))


def _line(fault: Fault, spare: Sequence[str]) -> str:
    place = at(fault.path)
    if fault.kind is FaultKind.EXTRA:
        return f"{place}: extra, found {fault.detail}"
    if not fault.kind.is_missing:
        return f"{place}: {fault.detail}"
    close = nearest(fault.path, spare, floor=0)
    hint = f"; the nearest unused path is {at(close[0])}" if any(close) else ""
    return f"{place}: missing, expected {fault.detail}{hint}"


def _advice(faults: Sequence[Fault], advice_for: Advice) -> list[str]:
    """Return the advice for each kind that occurs, and then that of single faults."""
    kinds = {fault.kind for fault in faults if fault.advice is None}
    sentences = [advice for kind, advice in advice_for.items() if kind in kinds]
    sentences += [fault.advice for fault in faults if fault.advice]
    return list(dict.fromkeys(sentences))
