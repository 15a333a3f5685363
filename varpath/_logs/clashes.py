"""The error for a log whose records do not fit into one row for each step."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.messages import brief
from varpath._core.tree.paths import join_path
from varpath._logs.cells import Cells, subset
from varpath._logs.steps import Clash, Steps
from varpath._select.selectors import SelectorLike, as_selector, exact

ReadMore = Callable[[list[str]], Mapping[str, Cells]]  # Gives columns that `where` has left out.

MAX_LEFT_OUT = 3  # With more columns than this at fault, leaving them out is no way on.


def refuse_clashes(
    steps: Steps,
    kept: Mapping[str, Cells],
    where: SelectorLike,
    read_more: ReadMore,
    array_of: Mapping[str, str],
) -> None:
    """Raise if a record goes back, or a row has two values in a column that is kept."""

    def place(record: int) -> str:
        cells = kept[steps.keys[-1]]
        (step,) = cells.values[cells.rows == record].tolist()
        return f"{steps.keys[-1]} {brief(step)}"

    if clash := steps.first_return():
        earlier, later = _lines(steps, clash)
        problem = (
            f"line {later} goes back to {place(clash.later)}, after line {earlier} has logged "
            f"{clash.column!r} for {place(clash.earlier)}."
        )
        ways_on = [
            "If the run was resumed there, pass rewind=True, which drops the abandoned steps.",
            "If records only arrive out of order, pass rewind=False, which sorts them.",
        ]
    elif overwrites := _overwrites(steps, kept):
        clash = min(overwrites)
        earlier, later = _lines(steps, clash)
        problem = (
            f"lines {earlier} and {later} give {clash.column!r} two values for "
            f"{place(clash.later)}."
        )
        ways_on = ["To keep only the last value, as after a resume, pass rewind=True."]
        ways_on += _leave_out(steps, kept, overwrites, where, array_of)
    else:
        return
    if label := _column_of_runs(steps, kept, read_more):
        ways_on.insert(0, f"If {label!r} tells runs apart, pass by={(label, *steps.keys)!r}.")
    ways_on.append("For one row for each record, leave out by=.")
    raise MismatchError("\n".join([problem, *ways_on]))


def _lines(steps: Steps, clash: Clash) -> list[int]:
    lines = np.concatenate(steps.writes.lines)
    return [int(lines[clash.earlier]), int(lines[clash.later])]


def _overwrites(steps: Steps, columns: Mapping[str, Cells]) -> list[Clash]:
    return list(filter(None, map(steps.first_overwrite, columns, columns.values())))


def _leave_out(
    steps: Steps,
    kept: Mapping[str, Cells],
    overwrites: Sequence[Clash],
    where: SelectorLike,
    array_of: Mapping[str, str],
) -> list[str]:
    """Suggest a `where` without the columns that have two values, if any others are left."""
    at_fault = {array_of.get(clash.column, clash.column) for clash in overwrites}
    others = {array_of.get(name, name) for name in kept} - at_fault - set(steps.keys)
    if not others or len(at_fault) > MAX_LEFT_OUT:
        return []
    rest = ~exact(*(join_path(*name.split("/")) for name in sorted(at_fault)))
    narrower = rest if where is None else as_selector(where) & rest
    return [f"To read only the other columns, pass where={narrower!r}."]


def _column_of_runs(steps: Steps, kept: Mapping[str, Cells], read_more: ReadMore) -> str | None:
    """Find the column of ints or text, with the fewest values, that ends all clashes as a key."""
    complete = []
    for name, pieces in steps.writes.leaves.items():
        is_everywhere = steps.has_key[np.concatenate(pieces)].sum() == steps.has_key.sum()
        if is_everywhere and name not in steps.keys:
            complete.append(name)
    columns = {**read_more([name for name in complete if name not in kept]), **kept}
    counts = {}
    for name in filter(columns.__contains__, complete):
        values = subset(columns[name], steps.has_key[columns[name].rows]).values.tolist()
        types = set(map(type, values))
        if types == {int} or all(issubclass(cls, str) for cls in types):
            counts[name] = len(set(values))
    for name in sorted(counts, key=counts.__getitem__):
        finer = Steps((name, *steps.keys), columns, len(steps.has_key), steps.writes)
        if not (finer.first_return() or _overwrites(finer, kept)):
            return name
    return None
