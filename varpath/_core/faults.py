"""What is wrong at a path, and one error for all such faults."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from varpath._core.errors import MAX_LISTED, MismatchError, at, listing, nearest

FaultKind = Literal["missing", "extra", "shape", "dtype", "value"]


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
    kinds = {fault.kind for fault in faults if fault.advice is None}
    advice = [advice for kind, advice in (advice_for or {}).items() if kind in kinds]
    advice += dict.fromkeys(fault.advice for fault in faults if fault.advice)
    if "" in spare:
        title += ": it is a single leaf, not a tree. The faults"
    raise error(listing(title, lines, *advice))
