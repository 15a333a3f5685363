"""Groups of leaves: named by the user, or by path."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from varpath._core.errors import VarpathError, brief
from varpath._core.index import Index, IndexedTree
from varpath._core.spelling import prefix
from varpath._core.types import Tree
from varpath._select.parts import Part
from varpath._select.patterns import Pattern, matched_subtrees, whole_segments
from varpath._select.resolve import resolve, resolve_each
from varpath._select.selectors import SelectorLike

GroupsLike: TypeAlias = Mapping[str, SelectorLike] | int | str | re.Pattern[str]


class Groups(NamedTuple):
    """Each group's name, the positions of its leaves, and the parts of those not whole."""

    names: Sequence[str]
    members: tuple[Sequence[int], ...]
    parts: Sequence[dict[int, Part]] = ()  # Empty if no group has any.

    @property
    def positions(self) -> list[int]:
        """The positions of the leaves that are in any group, in order."""
        return sorted(set().union(*self.members))


def find_groups(groups: GroupsLike, indexed: IndexedTree[Tree], *, strict: bool = False) -> Groups:
    """Evaluate any form of `groups`."""
    if isinstance(groups, Mapping):
        selections = resolve_each(groups.values(), indexed, strict=strict)
        members = tuple(tuple(selection.positions) for selection in selections)
        parts = [selection.parts for selection in selections]
        return Groups(list(groups), members, parts if any(parts) else ())
    if isinstance(groups, str | re.Pattern):
        resolve(groups, indexed)  # For its error.
    elif not (type(groups) is int and groups >= 0):
        raise VarpathError(
            f"groups is {{name: where}}, a depth of 0 or more, or a pattern, not {brief(groups)}."
        )
    return groups_by_path(indexed.index, groups)


def one_group(where: SelectorLike, indexed: IndexedTree[Tree]) -> Groups:
    """Return a selection as the only group."""
    if where is None:
        return Groups([""], (range(len(indexed.leaves)),))
    return find_groups({"": where}, indexed)


def groups_by_path(index: Index, rule: int | Pattern) -> Groups:
    """Make a group of each path prefix of some depth, or each sub-tree that a pattern matches.

    The groups come in JAX's order.
    """

    def compute() -> Groups:
        members: dict[str, list[int]] = {}
        for i, path in enumerate(index.paths):
            if isinstance(rule, int):
                names = [prefix(path, rule)]
            else:
                names = matched_subtrees(whole_segments(rule), path)
            for name in names:
                members.setdefault(name, []).append(i)
        return Groups(list(members), tuple(map(tuple, members.values())))

    return index.cached(("groups", rule), compute)
