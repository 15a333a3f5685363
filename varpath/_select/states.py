"""Finding the optimizer states in a tree, and the copies of the parameters' structure in them."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from varpath._core.errors import NoMatchError, VarpathError, brief
from varpath._core.index import IndexedTree
from varpath._core.leaves import shape_of
from varpath._core.spelling import lies_in
from varpath._core.types import Tree
from varpath._select.patterns import path_hint

Optimizers = Mapping[str, str | None] | None

# Fields of optax's states that do not follow the parameters. Other scalars need no listing.
_BOOKKEEPING = frozenset(
    {"count", "key", "rng_key", "ns_coeffs", "weights_memory", "hyperparams", "hyperparams_states"}
)
_BOOKKEEPING_OF = {"MechanicState": frozenset("rmvs")}


class Mirror(NamedTuple):
    """A sub-tree of a state, such as Adam's `mu`, that should have a slot for each parameter."""

    path: str
    slots: dict[int, str]  # Each slot's position, and its path from the mirror.
    owners: list[str]  # The sub-trees of the parameters that have all those paths.
    home: str | None  # Where the state's parameters are known to lie, if anywhere.


def parent_of(path: str) -> str:
    """Return the path of the container that something lies in."""
    return path.rpartition("/")[0]


def _is_optax_state(cls: type) -> bool:
    return cls.__module__.startswith("optax.") and cls.__name__ != "LookaheadParams"


class States:
    """A tree's optimizer states: optax's, whatever is named `opt_state`, and those declared."""

    def __init__(self, indexed: IndexedTree[Tree], optimizers: Optimizers = None) -> None:
        self.leaves, self.index = indexed.leaves, indexed.index
        self.declared = self._checked(optimizers)
        self.types = {node.path: node.type for node in self.index.nodes if node.start < node.stop}
        self.optax = {path for path, cls in self.types.items() if _is_optax_state(cls)}
        named = [path for path in self.index.spans if path.endswith("/opt_state")]
        declared = [path for path, home in self.declared.items() if home is not None]
        self.roots: list[str] = []
        self.inside: set[int] = set()  # The positions of all the states' leaves.
        for path in sorted({*self.optax, *named, *declared}, key=lambda path: (len(path), path)):
            below = self.index.below(path)
            if below and below[0] not in self.inside:
                self.roots.append(path)
                self.inside.update(below)

    def _checked(self, optimizers: Optimizers) -> dict[str, str | None]:
        check_optimizers(optimizers)
        declared = dict(optimizers or {})
        for path in [*declared, *declared.values()]:
            if path is not None and path not in self.index.spans:
                hint = path_hint(path, list(self.index.spans))
                raise NoMatchError(f"optimizers= names {path!r}, which the tree lacks. {hint}")
        return declared

    @functools.cached_property
    def mirrors(self) -> list[Mirror]:
        """The mirrors of every state."""
        return [mirror for root in self.roots for mirror in self._mirrors_in(root)]

    def is_bookkeeping(self, position: int) -> bool:
        """Tell whether a leaf is a state's counter, key or setting, or a statistic with no axes."""
        if position not in self.inside:
            return False
        return not shape_of(self.leaves[position]) or position in self._listed

    @functools.cached_property
    def _listed(self) -> set[int]:
        """The positions of the leaves in bookkeeping fields."""
        fields = [
            f"{path}/{field}"
            for path in self.optax
            for field in _BOOKKEEPING | _BOOKKEEPING_OF.get(self.types[path].__name__, set())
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

    def _mirrors_in(self, root: str) -> Iterator[Mirror]:
        pending = [root]
        while pending:
            path = pending.pop()
            if self.is_excused(path) or self._listed.issuperset(self.index.below(path)):
                continue
            if any(lies_in(inner, path) for inner in self.optax) or self._declares_below(path):
                pending += self.children.get(path, [])
                continue
            mirror = self.mirror_at(path)
            # Outside optax's own types, we cannot tell a wrapper from a mirror except by trying.
            if mirror.owners or parent_of(path) in self.optax or path not in self.children:
                yield mirror
            else:
                pending += self.children[path]

    def _declares_below(self, path: str) -> bool:
        return any(inner != path and lies_in(inner, path) for inner in self.declared)

    def _declaration(self, path: str) -> str | None:
        return max((p for p in self.declared if lies_in(path, p)), key=len, default=None)

    def is_excused(self, path: str) -> bool:
        """Tell whether the caller declared that something belongs to no parameters here."""
        state = self._declaration(path)
        return state is not None and self.declared[state] is None

    def mirror_at(self, path: str) -> Mirror:
        """Read a sub-tree as a mirror, and find the parameters that it could belong to."""
        slots = {i: self.index.paths[i][len(path) :] for i in self.index.below(path)}
        home = self._home(path)
        if "" in slots.values():  # One bare array: only its shape says anything.
            shape = shape_of(self.leaves[next(iter(slots))])
            owners = [p for p, i in self._parameters.items() if shape_of(self.leaves[i]) == shape]
            owners = owners if shape else []
        else:
            first = next(iter(slots.values()))
            ends_alike = (p for p in self._parameters if p.endswith(first))
            owners = [p.removesuffix(first) for p in ends_alike]
            owners = [
                o for o in owners if all(o + end in self._parameters for end in slots.values())
            ]
        if home is not None:
            at_home = [home] if home in owners else [o for o in owners if lies_in(o, home)]
            around = [o for o in owners if lies_in(home, o)]
            owners = at_home or around
        fitting = [owner for owner in owners if self.fits(slots, owner)]
        return Mirror(path, slots, fitting or owners, home)

    def fits(self, slots: dict[int, str], owner: str) -> bool:
        """Tell whether each slot has the shape of the parameter at its path below `owner`."""
        return all(
            shape_of(self.leaves[i]) == shape_of(self.leaves[self._parameters[owner + end]])
            for i, end in slots.items()
        )

    @functools.cached_property
    def _parameters(self) -> dict[str, int]:
        return {path: i for path, i in self.index.position.items() if i not in self.inside}

    def _home(self, path: str) -> str | None:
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
        isinstance(state, str) and isinstance(home, str | None)
        for state, home in optimizers.items()
    ):
        return
    raise VarpathError(
        f"optimizers is {{state's path: its parameters' path}}, not {brief(optimizers)}."
    )
