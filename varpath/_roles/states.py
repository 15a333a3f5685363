"""Finding the optimizer states in a tree, and the copies of the parameters' structure in them."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from varpath._core.errors import NoMatchError, VarpathError, brief
from varpath._core.index import IndexedTree
from varpath._core.leaves import kind_of, shape_of
from varpath._core.spelling import is_under, parent_of
from varpath._core.types import Shape, Tree
from varpath._roles.optimizers import COUNTERS, SHARED_FIELDS, SHARED_FIELDS_OF, is_optax_state
from varpath._select.hints import path_hint

Optimizers = Mapping[str, str | None] | None


class SlotTree(NamedTuple):
    """A sub-tree of a state, such as Adam's `mu`, that should have a slot for each parameter."""

    path: str
    slots: dict[int, str]  # Each slot's position, and its path below this sub-tree.
    owners: list[str]  # The sub-trees of the parameters that have all those paths.
    params_root: str | None  # Where the state's parameters are known to lie, if anywhere.
    has_candidates: bool  # Whether any sub-tree has those paths, also outside `params_root`.


class OptimizerStates:
    """A tree's optimizer states: optax's, whatever is named `opt_state`, and those declared."""

    def __init__(self, indexed: IndexedTree[Tree], optimizers: Optimizers = None) -> None:
        self.indexed, self.leaves, self.index = indexed, indexed.leaves, indexed.index
        self.declared = self._checked(optimizers)
        self.types = {node.path: node.type for node in self.index.nodes if node.start < node.stop}
        self.optax = {path for path, cls in self.types.items() if is_optax_state(cls)}
        named = [path for path in self.index.spans if path.endswith("/opt_state")]
        declared = [path for path, params_root in self.declared.items() if params_root is not None]
        self.roots: list[str] = []
        self.positions: dict[int, str] = {}  # Each state's leaves, with the path of the state.
        for path in sorted({*self.optax, *named, *declared}, key=lambda path: (len(path), path)):
            below = self.index.below(path)
            if below and below[0] not in self.positions:
                self.roots.append(path)
                self.positions.update(dict.fromkeys(below, path))

    def _checked(self, optimizers: Optimizers) -> dict[str, str | None]:
        check_optimizers(optimizers)
        declared = dict(optimizers or {})
        for path in [*declared, *declared.values()]:
            if path is not None and path not in self.index.spans:
                hint = path_hint(path, list(self.index.spans))
                raise NoMatchError(f"optimizers= names {path!r}, which the tree lacks. {hint}")
        return declared

    @functools.cached_property
    def slot_trees(self) -> list[SlotTree]:
        """The slot trees of every state."""
        return [slot_tree for root in self.roots for slot_tree in self._slot_trees_in(root)]

    def has_no_units(self, position: int) -> bool:
        """Tell whether a leaf is a state's counter, key or setting, or a statistic with no axes."""
        if position not in self.positions:
            return False
        shape = shape_of(self.leaves[position])
        return shape in ((), self.members(position)) or position in self._in_shared_fields

    def members(self, position: int) -> Shape:
        """Return the leading axes that `vmap` gave to the state that a leaf lies in, if any."""
        return self._members.get(self.positions.get(position), ())

    @functools.cached_property
    def _members(self) -> dict[str | None, Shape]:
        """The shape of each state's step counter, which is a scalar unless it was vmapped."""
        members: dict[str | None, Shape] = {}
        for holder in sorted({*self.optax, *self.roots}, reverse=True):  # The outermost wins.
            for field in sorted(COUNTERS):
                i = self.index.position.get(f"{holder}/{field}")
                if i is not None and i in self.positions and kind_of(self.leaves[i]) == "int":
                    members[self.positions[i]] = shape_of(self.leaves[i])
        return members

    @functools.cached_property
    def _in_shared_fields(self) -> set[int]:
        """The positions of the leaves in the fields that `SHARED_FIELDS` lists."""
        fields = [
            f"{path}/{field}"
            for path in self.optax
            for field in SHARED_FIELDS | SHARED_FIELDS_OF.get(self.types[path].__name__, set())
        ]
        return {i for field in fields for i in self.index.below(field)}

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        """The paths in each container that lead to leaves."""
        children: dict[str, list[str]] = {}
        for path in self.index.spans:
            if path and self.index.below(path):
                children.setdefault(parent_of(path), []).append(path)
        return children

    def _slot_trees_in(self, root: str) -> Iterator[SlotTree]:
        pending = [root]
        while pending:
            path = pending.pop()
            if self.is_declared_unrelated(path) or self._in_shared_fields.issuperset(
                self.index.below(path)
            ):
                continue
            if any(is_under(inner, path) for inner in self.optax) or self._declares_below(path):
                pending += self.children.get(path, [])
                continue
            slot_tree = self.slot_tree_at(path)
            # Outside optax's own types, a wrapper and a slot tree look alike, so both are tried.
            if slot_tree.owners or parent_of(path) in self.optax or path not in self.children:
                yield slot_tree
            else:
                pending += self.children[path]

    def _declares_below(self, path: str) -> bool:
        return any(inner != path and is_under(inner, path) for inner in self.declared)

    def _declaration(self, path: str) -> str | None:
        return max((p for p in self.declared if is_under(path, p)), key=len, default=None)

    def is_declared_unrelated(self, path: str) -> bool:
        """Tell whether the caller declared that something belongs to no parameters here."""
        state = self._declaration(path)
        return state is not None and self.declared[state] is None

    def slot_tree_at(self, path: str) -> SlotTree:
        """Read a sub-tree as slots, and find the parameters that they could belong to."""
        slots = {i: self.index.paths[i][len(path) :] for i in self.index.below(path)}
        params_root = self.params_root(path)
        if "" in slots.values():  # A single array has no keys, so it is matched by shape.
            shape = shape_of(self.leaves[next(iter(slots))])
            owners = [p for p, i in self._parameters.items() if shape_of(self.leaves[i]) == shape]
            owners = owners if shape else []
        else:
            first = next(iter(slots.values()))
            candidates = (p for p in self._parameters if p.endswith(first))
            owners = [p.removesuffix(first) for p in candidates]
            owners = [
                o
                for o in owners
                if all(o + suffix in self._parameters for suffix in slots.values())
            ]
        has_candidates = bool(owners)
        if params_root is not None:
            below_root = [o for o in owners if is_under(o, params_root)]
            if params_root in owners:
                below_root = [params_root]
            above_root = [o for o in owners if is_under(params_root, o)]
            owners = below_root or above_root
        fitting = [owner for owner in owners if self.fits(slots, owner)]
        return SlotTree(path, slots, fitting or owners, params_root, has_candidates)

    def fits(self, slots: dict[int, str], owner: str) -> bool:
        """Tell whether each slot has the shape of the parameter at its path below `owner`."""
        return all(
            shape_of(self.leaves[i]) == shape_of(self.leaves[self._parameters[owner + suffix]])
            for i, suffix in slots.items()
        )

    @functools.cached_property
    def _parameters(self) -> dict[str, int]:
        return {path: i for path, i in self.index.position.items() if i not in self.positions}

    def params_root(self, path: str) -> str | None:
        """Return where the parameters of a state are known to lie, if anywhere."""
        state = self._declaration(path)
        if state is not None:
            return self.declared[state]
        holder, found, _ = f"{path}/".partition("/opt_state/")
        return f"{holder}/params" if found and self.index.below(f"{holder}/params") else None


def check_optimizers(optimizers: object) -> None:
    """Refuse an `optimizers` of the wrong kind."""
    if optimizers is None:
        return
    if isinstance(optimizers, Mapping) and all(
        isinstance(state, str) and isinstance(params_root, str | None)
        for state, params_root in optimizers.items()
    ):
        return
    raise VarpathError(
        f"optimizers is {{state's path: its parameters' path}}, not {brief(optimizers)}."
    )
