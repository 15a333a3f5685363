"""What `Conversion.plan` returns."""

import dataclasses
import functools
import html
import types
from collections.abc import Callable, Sequence

from varpath._convert.load.causes import likely_cause
from varpath._convert.load.checks import LoadCheck
from varpath._core.arrays.leaves import describe, spec_of
from varpath._core.errors.messages import at
from varpath._core.tree.paths import natural_order
from varpath._core.tree.tables import Table


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What a load would do. It shows as a table."""

    loaded: tuple[str, ...]
    kept: tuple[str, ...]
    unused: tuple[str, ...]
    _table: Table = dataclasses.field(compare=False)
    _note: str = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self._table.text() + self._note

    def __repr__(self) -> str:
        return self._table.short_text() + self._note

    def _repr_html_(self) -> str:
        return self._table.html() + html.escape(self._note)

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        # As plain data, so that a stored plan does not depend on this private class.
        lists = {"loaded": self.loaded, "kept": self.kept, "unused": self.unused}
        return functools.partial(types.SimpleNamespace, **lists), ()


def make_plan(checked: LoadCheck) -> Plan:
    """List what a checked load would fill, keep, drop and leave unused."""
    pairs = checked.indexed.path_aliases.spread(checked.pairs)
    arrays = {path: leaf for path, leaf in checked.expected.items() if spec_of(leaf)}

    def tensors(names: Sequence[str]) -> str:
        shown = checked.source.spelled(names[0])
        if len(names) > 1:
            shown += f" and {len(names) - 1} more"
        return f"{shown}: {checked.source.specs[names[0]]}"

    rows = []
    for path in sorted(arrays, key=natural_order):
        names = list(dict.fromkeys(pair.tensor.name for pair in pairs.get(path, [])))
        action = ("load", tensors(names)) if names else ("keep", "")
        rows.append((at(path), describe(arrays[path]), *action))
    for action_name, names in (("drop", checked.dropped), ("unused", checked.unused)):
        rows += [
            ("-", "", action_name, tensors([name])) for name in sorted(names, key=natural_order)
        ]
    loaded = tuple(path for path in arrays if path in pairs)
    kept = tuple(path for path in arrays if path not in pairs)
    unused = tuple(sorted(map(checked.source.spelled, checked.unused)))
    table = Table(("path", "leaf", "action", "tensors"), rows)
    cause = likely_cause(checked)
    return Plan(loaded, kept, unused, table, f"\n\n{cause}" if cause else "")
