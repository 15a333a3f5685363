"""A whole tree, from parsed JSON and a template."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from varpath._casting import LossyError
from varpath._decode import decode_array, decode_plain, is_tagged
from varpath._errors import FormatError, at, listing
from varpath._format import MAX_DEPTH, NON_FINITE, too_deep
from varpath._leaves import spec_of
from varpath._match import OPTION_FIXES, Fault, fill, refuse
from varpath._nodes import open_container
from varpath._spelling import escape

_ABSENT: Any = object()
_PLAIN = frozenset({bool, int, float, str})


class _Pending(NamedTuple):
    """A leaf whose value is known once the whole document has been checked."""

    path: str


class _Branch(NamedTuple):
    """A container, to be built then."""

    rebuild: Callable[[list[Any]], Any]
    children: list[Any]


def load(
    document: Any,
    template: Any,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
) -> Any:
    """Fit a parsed document to a template, or list every way in which it does not fit."""
    walk = _Walk(cast, allow_missing, allow_extra)
    plan = walk.visit(template, document, "", 0)
    if walk.malformed:
        raise FormatError(listing("the document has malformed arrays", walk.malformed))
    values, faults = fill(walk.expected, walk.found, cast=cast, allow_missing=allow_missing)
    refuse("the document does not match the template", walk.faults + faults, OPTION_FIXES)
    return _build(plan, walk.expected | values)


def _build(plan: Any, values: dict[str, Any]) -> Any:
    if type(plan) is _Branch:
        return plan.rebuild([x if type(x) in _PLAIN else _build(x, values) for x in plan.children])
    return values[plan.path] if type(plan) is _Pending else plan


def members_of(stored: Any) -> dict[str, Any] | None:
    """Return a stored container's children by key. A list and `{"0": ...}` come out alike."""
    if type(stored) is list:
        return {str(i): item for i, item in enumerate(stored)}
    return stored if type(stored) is dict and not is_tagged(stored) else None


@dataclasses.dataclass
class _Walk:
    """Goes down a template and a document together, and lists the leaves of both by path."""

    cast: bool
    allow_missing: bool
    allow_extra: bool
    expected: dict[str, Any] = dataclasses.field(default_factory=dict)
    found: dict[str, Any] = dataclasses.field(default_factory=dict)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    malformed: list[str] = dataclasses.field(default_factory=list)

    def visit(self, template: Any, stored: Any, path: str, depth: int) -> Any:
        """Return the plan for one node of the template."""
        if template is ...:
            if stored is _ABSENT and not self.allow_missing:
                self.faults.append(Fault("missing", path, "any value"))
            return ... if stored is _ABSENT else self.as_stored(stored, path)
        level = open_container(template, path)
        if level is None:
            return self.leaf(template, stored, path)
        if level.is_box:
            inner = level.children[0]
            return _Branch(level.rebuild, [self.visit(inner, _unbox(inner, stored), path, depth)])
        if depth == MAX_DEPTH and template is not None:
            raise too_deep(path)

        members, names = members_of(stored), level.names(path)
        if members is None:
            members = {}
            if stored is not None and stored is not _ABSENT:
                self.extra(stored, path)
        for name in sorted(members.keys() - names):
            self.extra(members[name], f"{path}/{escape(name)}")
        children = [
            item  # The commonest leaf of a metrics dict needs neither a path nor any work.
            if type(item := members.get(name, _ABSENT)) is type(child) and type(item) in _PLAIN
            else self.visit(child, item, f"{path}/{escape(name)}", depth + 1)
            for name, child in zip(names, level.children, strict=True)
        ]
        return _Branch(level.rebuild, children)

    def leaf(self, template: Any, stored: Any, path: str) -> _Pending:
        """Note a leaf of the template, and what is stored for it."""
        is_code = spec_of(template) is None and not isinstance(template, str)
        try:
            if is_tagged(stored):
                self.found[path] = self.as_stored(stored, path)
            elif not (stored is _ABSENT or (is_code and stored is None)):
                self.found[path] = decode_plain(stored, template, cast=self.cast)
            self.expected[path] = template
        except LossyError as error:
            self.faults.append(Fault("value", path, str(error)))
        return _Pending(path)

    def extra(self, stored: Any, path: str) -> None:
        """Note a stored value that the template has no place for."""
        if not self.allow_extra:
            self.found[path] = self.as_stored(stored, path)

    def as_stored(self, stored: Any, path: str) -> Any:
        """Read a value with no template."""
        if type(stored) is str:
            return NON_FINITE.get(stored, stored)
        if type(stored) is list:
            return [self.as_stored(item, f"{path}/{i}") for i, item in enumerate(stored)]
        if type(stored) is not dict:
            return stored
        if not is_tagged(stored):
            return {
                key: item if type(item) is float else self.as_stored(item, f"{path}/{escape(key)}")
                for key, item in stored.items()
            }
        try:
            return decode_array(stored)
        except LossyError as error:
            self.malformed.append(f"{at(path)}: {error}")
            return None


def _unbox(inner: Any, stored: Any) -> Any:
    """Undo the `{"value": ...}` that Flax's state dicts put around a box's contents."""
    if type(stored) is not dict or list(stored) != ["value"] or inner is ...:
        return stored
    level = open_container(inner, "")
    return stored if level and not level.is_box and "value" in level.keys else stored["value"]
