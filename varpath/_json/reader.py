"""A whole tree, from parsed JSON and a template."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from varpath._core.arrays.casts import LossyError, in_range
from varpath._core.arrays.leaves import is_array
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.aliases import share
from varpath._core.tree.contents import Content, content_of
from varpath._core.tree.index import index_tree, index_with_holes
from varpath._core.tree.nodes import Level, Walk, open_container
from varpath._core.tree.paths import escape
from varpath._core.tree.template import (
    NO_ALIASES,
    OPTION_ADVICE,
    STRICT,
    Options,
    fill,
    hidden_fault,
    nothing_used,
    with_declared_sharding,
)
from varpath._core.types import Leaf, Tree
from varpath._json.decoder import (
    AsStored,
    decode_enum_path_or_date,
    decode_plain,
    decode_text_array,
    entries_of,
    has_null_member,
    is_enum_path_or_date,
    is_tagged,
)
from varpath._json.format import MAX_DEPTH, Json, marked_text, too_deep
from varpath._json.static_fields import (
    CODE,
    decode_static,
    encode_static,
    static_fields,
    with_static,
)
from varpath._json.text_arrays import is_text_array
from varpath._roles.copies import refuse_stale_copies
from varpath._roles.optimizers import is_lookahead, is_optax_state

_TAKE_ANYTHING = "To take whatever is stored, put ... in place of the template's list or None."
_ABSENT: Json = object()
_PLAIN = frozenset({bool, int, float, str})


class Loaded(NamedTuple):
    """A tree, and a complaint if the document had values and none of them went into it."""

    tree: Tree
    unused: str | None


def load(document: Json, template: Tree, options: Options = STRICT) -> Tree:
    """Fit a parsed document to a template, or list every way in which it does not fit."""
    tree, unused = load_record(document, template, options)
    if unused:
        raise MismatchError(unused)
    return tree


def load_record(document: Json, template: Tree, options: Options) -> Loaded:
    """Load a document even if none of it is used, as may be right for one record of a log."""
    reader = _Reader(options)
    root = reader.visit(_Stored(template, document))
    reader.untyped.check()
    indexed = index_with_holes(template) if reader.has_shared_boxes else None
    aliases = indexed.path_aliases if indexed else NO_ALIASES
    values, faults = fill(reader.expected, reader.found, options, aliases)
    for number, fault in enumerate(faults):
        if fault.kind is FaultKind.EXTRA and fault.path in reader.open_ended:
            faults[number] = fault._replace(advice=_TAKE_ANYTHING)
    refuse("the document does not match the template", reader.faults + faults, OPTION_ADVICE)
    if options.allow_missing and reader.expected.keys() - values.keys() and reader.has_optimizer:
        refuse_stale_copies(index_tree(template), values)
    tree = reader.build(root, reader.expected | values)
    if indexed:
        tree = share(tree, indexed.shared_nodes)
    if values or reader.took_a_value or not (reader.expected and reader.ignored):
        return Loaded(tree, None)
    complaint = nothing_used("the document", reader.expected, reader.ignored)
    return Loaded(tree, f"{complaint} Give the template the document's structure, or pass none.")


class _Stored(NamedTuple):
    """A node of the template, and what is stored for it."""

    template: Tree
    stored: Json


class _Pending(NamedTuple):
    """A leaf whose value is known once the whole document has been checked."""

    path: str


class _Branch:
    """A container, which is built once the values of its leaves are known."""

    def __init__(self, rebuild: Callable[[list[Tree]], Tree], children: list[Tree]) -> None:
        self.rebuild = rebuild
        self.children = children
        self.built: Tree = None


class _Reader(Walk):
    """Goes down a template and a document together, and lists the leaves of both by path."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.untyped = AsStored()
        self.expected: dict[str, Leaf] = {}
        self.found: dict[str, Leaf] = {}
        self.ignored: list[str] = []  # The paths that `allow_extra` passed over.
        self.open_ended: set[str] = set()  # Stored in a list that is too short, or in nothing.
        self.took_a_value = False  # Other than through `found`.
        self.faults: list[Fault] = []
        self.branches: list[_Branch] = []  # Children come before their parent.
        self.boxes: dict[int, Tree] = {}
        self.has_shared_boxes = False
        self.has_optimizer = False

    def open(self, node: _Stored, path: str, depth: int) -> Level | None:
        template, stored = node
        level = None if template is ... else open_container(template, path)
        if level is None:
            return None
        if level.is_box:
            self.has_shared_boxes |= id(template) in self.boxes
            self.boxes[id(template)] = template
            inner = with_declared_sharding(template, level.children[0])
            return level._replace(children=[_Stored(inner, _unbox(inner, stored))])
        if depth == MAX_DEPTH and template is not None:
            raise too_deep(path)

        self.has_optimizer |= is_optax_state(type(template)) or is_lookahead(type(template))
        entries, names = entries_of(stored), level.names(path)
        if entries is None:
            entries = {}
            if stored is not None and stored is not _ABSENT:
                self._extra(stored, path)
                if template is None:
                    self.open_ended.add(path)
        if isinstance(template, list | None):
            self.open_ended.update(f"{path}/{escape(name)}" for name in entries.keys() - names)
        rebuild = level.rebuild
        if type(template) is not dict and (static := static_fields(template, level)):
            entries = dict(entries)
            rebuild = functools.partial(
                with_static, rebuild, self._take_static(static, entries, path)
            )
        for name in sorted(entries.keys() - names):
            self._extra(entries[name], f"{path}/{escape(name)}")
        stored_children = [entries.get(name, _ABSENT) for name in names]
        children = list(map(_Stored, level.children, stored_children))
        return Level(names, children, rebuild)

    def _take_static(
        self, fields: Mapping[str, object], entries: dict[str, Json], path: str
    ) -> dict[str, object]:
        """Read the static fields that are stored, and remove them from `entries`."""
        values = {}
        for name, like in fields.items():
            if name not in entries:
                continue
            if encode_static(like) is CODE:
                if entries[name] is None:  # Such as a train state that was saved with no apply_fn.
                    del entries[name]
                continue
            try:
                values[name] = decode_static(entries.pop(name), like)
                self.took_a_value = True
            except LossyError as error:
                self.faults.append(Fault(FaultKind.VALUE, f"{path}/{name}", str(error)))
        return values

    def branch(self, node: _Stored, path: str, level: Level, results: list[Tree]) -> _Branch:
        self.branches.append(_Branch(level.rebuild, results))
        return self.branches[-1]

    def leaf(self, node: _Stored, path: str) -> Tree:
        template, stored = node
        if type(stored) is type(template) and type(stored) in _PLAIN:  # There is nothing to fit.
            self.took_a_value = True
            return stored
        if (
            type(stored) is float
            and is_array(template)
            and in_range(template.dtype, stored, stored)
        ):
            self.expected[path] = template  # The usual metric, which needs no more checks.
            self.found[path] = np.array(stored, template.dtype)
            return _Pending(path)
        if isinstance(template, str) or is_enum_path_or_date(template):
            stored = marked_text(stored) or stored
        try:
            if template is ... or is_enum_path_or_date(template):
                return self._without_shape(template, stored, path)
            if is_text_array(template) and stored is not _ABSENT:
                self.took_a_value = True
                return decode_text_array(stored, template)
            self._note(template, stored, path)
        except LossyError as error:
            self.faults.append(Fault(FaultKind.VALUE, path, str(error)))
        return _Pending(path)

    def _without_shape(self, template: Leaf, stored: Json, path: str) -> Tree:
        """Read for `...`, an enum, a path or a date, none of which has a shape to check."""
        # Like a function, an enum or a path may have been left out on purpose, or for a null.
        is_hole = stored is None and template is not ... and not has_null_member(template)
        if stored is _ABSENT or is_hole:
            if template is ... and not self.options.allow_missing:
                self.faults.append(Fault(FaultKind.MISSING, path, "any value"))
            return None if template is ... else template
        self.took_a_value = True
        if template is ...:
            return self.untyped.visit(stored, path)
        return decode_enum_path_or_date(stored, template)

    def _note(self, template: Leaf, stored: Json, path: str) -> None:
        content = content_of(template)
        if content is Content.HIDDEN and stored is not _ABSENT:
            self.faults.append(hidden_fault(path, template))
            return
        if is_tagged(stored):
            self.found[path] = self.untyped.array(stored, path, template)
        elif not (stored is _ABSENT or (content is Content.CODE and stored is None)):
            self.found[path] = decode_plain(stored, template, cast=self.options.cast)
        self.expected[path] = template

    def _extra(self, stored: Json, path: str) -> None:
        """Note a stored value that the template has no place for."""
        if self.options.allow_extra:
            self.ignored.append(path)
        else:
            self.found[path] = self.untyped.visit(stored, path)

    def build(self, root: Tree, values: dict[str, Leaf]) -> Tree:
        """Build the result, given the value of each pending leaf."""

        def settled(plan: Tree) -> Tree:
            if type(plan) is _Branch:
                return plan.built
            return values[plan.path] if type(plan) is _Pending else plan

        for branch in self.branches:
            branch.built = branch.rebuild(list(map(settled, branch.children)))
        return settled(root)


def _unbox(inner: Tree, stored: Json) -> Json:
    """Undo the `{"value": ...}` that Flax's state dicts put around a box's contents."""
    if type(stored) is not dict or list(stored) != ["value"] or inner is ...:
        return stored
    level = open_container(inner, "")
    return stored if level and not level.is_box and "value" in level.keys else stored["value"]
