"""Groups of leaves: by name, by the start of their paths, or by the sub-tree that matches."""

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.messages import brief, nearest
from varpath._core.tree.index import Index, IndexedLeaves
from varpath._core.tree.paths import prefix
from varpath._select.hints import selects_any
from varpath._select.matchers import Scope
from varpath._select.patterns import Pattern, matched_subtrees, text_of, whole_segments
from varpath._select.resolution import resolve, resolve_each
from varpath._select.selection import Part, Selection
from varpath._select.selectors import SelectorLike, as_selector, evaluate

GroupsLike: TypeAlias = Mapping[str, SelectorLike] | Sequence[Pattern] | int | Pattern


class Groups(NamedTuple):
    """Each group's name, the positions of its leaves, and the parts of those not whole."""

    names: Sequence[str]
    by_group: tuple[Sequence[int], ...]
    parts: Sequence[dict[int, Part]] = ()  # Empty if no group has any.
    named: int = 0  # How many of the first groups the caller has listed, and so expects.

    @property
    def positions(self) -> list[int]:
        """The positions of the leaves that are in any group, in order."""
        return sorted(set().union(*self.by_group))

    def parts_of(self, number: int) -> dict[int, Part]:
        """Return the parts of one group's leaves that it does not have whole."""
        return self.parts[number] if self.parts else {}

    def within(self, selection: Selection) -> "Groups":
        """Keep only what is selected of each group."""
        by_group, parts_by_group = [], []
        for number, positions in enumerate(self.by_group):
            kept = tuple(i for i in positions if selection.mask[i])
            group_parts = self.parts_of(number)
            parts = {i: group_parts[i] for i in kept if i in group_parts}
            for i in selection.parts.keys() & kept:
                part = selection.parts[i]
                parts[i] = parts[i].joined(part, needs_all=True) if i in parts else part
            by_group.append(kept)
            parts_by_group.append(parts)
        any_parts = parts_by_group if any(parts_by_group) else ()
        return self._replace(by_group=tuple(by_group), parts=any_parts)

    def with_rest(self, name: str, indexed: IndexedLeaves) -> "Groups":
        """Put what no group has in the group of this name, which is added if need be."""
        selections = {}
        for number, positions in enumerate(self.by_group):
            mask = np.zeros(len(indexed.leaves), bool)
            mask[list(positions)] = True
            selections[self.names[number]] = Selection(mask, self.parts_of(number))
        nothing = Selection(np.zeros(len(indexed.leaves), bool))
        rest = ~functools.reduce(operator.or_, selections.values(), nothing).spread(indexed.aliases)
        selections[name] = selections.get(name, nothing) | rest
        by_group = tuple(tuple(selection.positions) for selection in selections.values())
        parts = [selection.parts for selection in selections.values()]
        return Groups(list(selections), by_group, parts if any(parts) else (), self.named)

    def without(self, dropped: Collection[int]) -> "Groups":
        """Take the leaves at some positions out of every group."""
        if not dropped:
            return self
        unwanted = set(dropped)
        by_group = []
        for positions in self.by_group:
            by_group.append(tuple(itertools.filterfalse(unwanted.__contains__, positions)))
        return self._replace(by_group=tuple(by_group))

    def without_aliases(self, indexed: IndexedLeaves) -> "Groups":
        """Keep one path of each shared NNX variable in a group."""
        if not indexed.aliases:
            return self
        return self._replace(
            by_group=tuple(tuple(indexed.aliases.distinct(x)) for x in self.by_group)
        )


def find_groups(
    groups: GroupsLike,
    indexed: IndexedLeaves,
    *,
    fixed_shape: bool = False,
    where: SelectorLike = None,
    default: str | None = None,
) -> Groups:
    """Evaluate any form of `groups`, and keep what `where` selects of each.

    With `fixed_shape`, a group that is empty only because `along` chooses none of some numbered
    layers keeps those layers, with no element selected, as it does when the mask is traced.
    """
    if where is not None:
        selection = resolve(where, indexed, required=True, any_mask=True)
        unrestricted = find_groups(groups, indexed, fixed_shape=fixed_shape, default=default)
        return unrestricted.within(selection)
    if default is not None:
        return find_groups(groups, indexed, fixed_shape=fixed_shape).with_rest(default, indexed)
    if (
        isinstance(groups, list | tuple)
        and groups
        and all(isinstance(x, str | re.Pattern) for x in groups)
    ):
        groups = {text_of(pattern): pattern for pattern in groups}
    if isinstance(groups, Mapping):
        wheres = list(groups.values())
        with checking_order(groups, indexed, "name"):
            selections = resolve_each(wheres, indexed, required=True)
        for number, selection in enumerate(selections):
            if fixed_shape and not selection.mask.any():
                scope = Scope(indexed, keeps_unchosen_layers=True)
                selections[number] = evaluate(as_selector(wheres[number]), scope)
        by_group = tuple(tuple(selection.positions) for selection in selections)
        parts = [selection.parts for selection in selections]
        return Groups(list(groups), by_group, parts if any(parts) else (), named=len(groups))
    if isinstance(groups, str | re.Pattern):
        resolve(groups, indexed)  # For its error.
    elif not (type(groups) is int and groups >= 0):
        raise VarpathError(
            f"groups is {{name: where}}, a depth of 0 or more, a pattern or a list of patterns, "
            f"not {brief(groups)}."
        )
    return groups_by_path(indexed.index, groups)


@contextlib.contextmanager
def checking_order(
    groups: Mapping[Any, SelectorLike], indexed: IndexedLeaves, noun: str
) -> Iterator[None]:
    """Explain a selector that matches nothing, if the dict has its keys and values swapped."""
    try:
        yield
    except NoMatchError as error:
        is_text = all(isinstance(text, str) for pair in groups.items() for text in pair)
        paths = indexed.index.paths
        if not is_text or not all(selects_any(key, paths) for key in groups):
            raise
        # In {"head": "haed"}, the value is only misspelt.
        if any(selects_any(str(x), paths) or nearest(str(x), [key]) for key, x in groups.items()):
            raise
        swapped: dict[object, list[str]] = {}
        for where, name in groups.items():
            swapped.setdefault(name, []).append(where)
        raise type(error)(
            f"the groups are {{{noun}: where}}, but here the keys match leaves, and the values "
            f"match none. Swap them: {swapped}."
        ) from None


def selectors_of(groups: GroupsLike) -> list[SelectorLike]:
    """Return the selector of each group that the caller has listed."""
    if isinstance(groups, Mapping):
        return list(groups.values())
    return list(dict.fromkeys(groups)) if isinstance(groups, list | tuple) else []


def one_group(where: SelectorLike, indexed: IndexedLeaves, *, fixed_shape: bool = False) -> Groups:
    """Return a selection as the only group."""
    if where is None:
        return Groups([""], (range(len(indexed.leaves)),))
    return find_groups({"": where}, indexed, fixed_shape=fixed_shape)


def groups_by_path(index: Index, rule: int | Pattern) -> Groups:
    """Make a group of each path prefix of some depth, or each sub-tree that a pattern matches.

    The groups come in JAX's order.
    """

    def compute() -> Groups:
        by_group: dict[str, list[int]] = {}
        for i, path in enumerate(index.paths):
            if isinstance(rule, int):
                names = [prefix(path, rule)]
            else:
                names = matched_subtrees(whole_segments(rule), path)
            for name in names:
                by_group.setdefault(name, []).append(i)
        return Groups(list(by_group), tuple(map(tuple, by_group.values())))

    return index.cached(("groups", rule), compute)
