"""Finding the optimizer states in a tree, and the parameters that their slots may belong to."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from varpath._core.arrays.leaves import (
    FLOATING,
    Kind,
    is_array,
    is_python_number,
    kind_of,
    shape_of,
)
from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.messages import brief
from varpath._core.tree.index import IndexedLeaves
from varpath._core.tree.paths import endings, is_under, parent_of, shared_depth
from varpath._core.types import Leaf, Shape
from varpath._roles.optimizers import (
    COUNTERS,
    SHARED_FIELDS,
    SHARED_FIELDS_OF,
    is_optax_state,
    opt_state_fields,
    projects_matrices,
)
from varpath._roles.roles import model_state, state_roots
from varpath._select.hints import path_hint

Optimizers = Mapping[str, str | None] | None


class SlotTree(NamedTuple):
    """A sub-tree of a state, such as Adam's `mu`, that should have a slot for each parameter.

    For `/opt_state/0/mu` in a train state, the suffixes are `/head/kernel` and so on, and the only
    owner is `/params`. An owner and a suffix together are the path of a parameter.
    """

    path: str
    suffixes: dict[int, str]  # By the position of each slot.
    owners: list[str]  # The sub-trees of the parameters that have all those suffixes.
    params_root: str | None  # Where the state's parameters are known to lie, if anywhere.
    has_candidates: bool  # Whether any sub-tree has the suffixes, also outside `params_root`.


class Slot(NamedTuple):
    """A leaf of a slot tree."""

    position: int
    slot_tree: SlotTree
    parameters: tuple[int, ...]  # It belongs to one of these. Empty if none is laid out like it.


def find_states(indexed: IndexedLeaves, optimizers: Optimizers = None) -> "OptimizerStates":
    """Return a tree's optimizer states. They are found once for each structure and its shapes."""
    check_optimizers(optimizers)
    index, declared = indexed.index, dict(optimizers or {})
    key = (OptimizerStates, _forms_of(indexed.leaves), tuple(declared.items()))
    return index.cached(key, lambda: OptimizerStates(indexed, declared))


def _forms_of(leaves: list[Leaf]) -> tuple[object, ...]:
    """Return all that `OptimizerStates` reads of each leaf, more quickly than `spec_of` would."""
    one_of_each_type = dict(zip(map(type, leaves), leaves, strict=True))
    array_types = {cls for cls, leaf in one_of_each_type.items() if is_array(leaf)}
    return tuple([(x.shape, x.dtype) if type(x) in array_types else type(x) for x in leaves])


class OptimizerStates:
    """A tree's optimizer states: optax's, whatever is named `opt_state`, and those declared.

    The index keeps this object, so it must hold none of the tree's arrays.
    """

    def __init__(self, indexed: IndexedLeaves, declared: dict[str, str | None]) -> None:
        self.index = indexed.index
        self.shapes = list(map(shape_of, indexed.leaves))
        self.kinds: list[Kind] = list(map(kind_of, indexed.leaves))
        self.python_numbers = {i for i, x in enumerate(indexed.leaves) if is_python_number(x)}
        self.declared = declared
        self._check_declared()
        related = [path for path, params_root in declared.items() if params_root is not None]
        self.root_of = state_roots(self.index, related)
        self.roots = list(dict.fromkeys(self.root_of.values()))
        self.types = {node.path: node.type for node in self.index.nodes if node.start < node.stop}
        self.optax = {path for path, cls in self.types.items() if is_optax_state(cls)}

    @functools.cached_property
    def stateless_roots(self) -> list[str]:
        """The paths of the `opt_state`s that have no leaves, as under plain SGD."""
        return [path for path in opt_state_fields(self.index) if not self.index.below(path)]

    def _check_declared(self) -> None:
        for path in [*self.declared, *self.declared.values()]:
            if path is not None and path not in self.index.slices:
                hint = path_hint(path, list(self.index.slices))
                raise NoMatchError(f"optimizers= names {path!r}, which the tree lacks. {hint}")

    def has_no_units(self, position: int) -> bool:
        """Tell whether a leaf is a state's counter, key or rate, or a statistic with no axes."""
        if position not in self.root_of:
            return False
        is_scalar = self.shapes[position] in ((), self.members(position))
        return is_scalar or position in self._in_shared_fields

    def members(self, position: int) -> Shape:
        """Return the leading axes that `vmap` gave to the state that a leaf lies in, if any."""
        return self.members_by_root.get(self.root_of.get(position), ())

    @functools.cached_property
    def projected(self) -> set[int]:
        """The positions of the slots whose elements are not those of their parameter."""
        positions: set[int] = set()
        for path, cls in self.types.items():
            if projects_matrices(cls):
                positions.update(self.index.below(path))
        return {i for i in positions if len(self.shapes[i]) - len(self.members(i)) > 1}

    @functools.cached_property
    def members_by_root(self) -> dict[str | None, Shape]:
        """The shape of each state's step counter, which is a scalar unless it was vmapped."""
        members: dict[str | None, Shape] = {}
        for root in [*self.roots, *self.stateless_roots]:  # Momentum has no counter of its own.
            for step in self.step_beside(root):
                members[root] = self.shapes[step]
        for holder in sorted({*self.optax, *self.roots}, reverse=True):  # The outermost wins.
            for field in sorted(COUNTERS):
                i = self.index.position.get(f"{holder}/{field}")
                if i is not None and i in self.root_of and self.kinds[i] == "int":
                    members[self.root_of[i]] = self.shapes[i]
        return members

    def step_beside(self, root: str) -> range:
        """Return the position of the `step` that a train state or NNX keeps beside a state."""
        if not root.endswith("/opt_state"):
            return range(0)
        return self.index.below(f"{parent_of(root)}/step")

    @functools.cached_property
    def _in_shared_fields(self) -> set[int]:
        """The positions of the leaves in the fields that `SHARED_FIELDS` lists."""
        positions: set[int] = set()
        for path in self.optax:
            for field in SHARED_FIELDS | SHARED_FIELDS_OF.get(self.types[path].__name__, set()):
                positions.update(self.index.below(f"{path}/{field}"))
        return positions

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        """The paths in each container that lead to leaves."""
        children: dict[str, list[str]] = {}
        for path in self.index.slices:
            if path and self.index.below(path):
                children.setdefault(parent_of(path), []).append(path)
        return children

    @functools.cached_property
    def slot_trees(self) -> list[SlotTree]:
        """The slot trees of every state."""
        slot_trees: list[SlotTree] = []
        for root in self.roots:
            slot_trees += self._slot_trees_in(root)
        return slot_trees

    @functools.cached_property
    def slots(self) -> dict[int, Slot]:
        """The leaves of the slot trees, by position."""
        slots = {}
        for slot_tree in self.slot_trees:
            owners = self.nearest_owners(slot_tree)
            for i, suffix in slot_tree.suffixes.items():
                parameters = tuple(self._parameters[owner + suffix] for owner in owners)
                slots[i] = Slot(i, slot_tree, parameters)
        return slots

    @functools.cached_property
    def slots_of(self) -> dict[int, list[Slot]]:
        """The slots that may belong to each parameter, by its position."""
        slots_of: dict[int, list[Slot]] = {}
        for slot in self.slots.values():
            for parameter in slot.parameters:
                slots_of.setdefault(parameter, []).append(slot)
        return slots_of

    @functools.cached_property
    def unmatched(self) -> list[SlotTree]:
        """The slot trees that have units, but are laid out like no parameters, as SM3's are."""
        ownerless = [slot_tree for slot_tree in self.slot_trees if not slot_tree.owners]
        return [tree for tree in ownerless if not all(map(self.has_no_units, tree.suffixes))]

    @functools.cached_property
    def possible_parameters(self) -> dict[int, Sequence[int]]:
        """The parameters that each slot may depend on, also where it is not laid out like them."""
        possible: dict[int, Sequence[int]] = {}
        for slot in self.slots.values():
            if slot.parameters:
                possible[slot.position] = slot.parameters
        for slot_tree in self.unmatched:
            candidates = self.floating_under(slot_tree.params_root or "")
            by_ending: dict[str, list[int]] = {}
            for i in candidates:
                for ending in endings(self.index.paths[i]):
                    by_ending.setdefault(ending, []).append(i)
            for i, suffix in slot_tree.suffixes.items():
                # SM3 has a list for each parameter, so a slot's last key is not the parameter's.
                named = by_ending.get(suffix) or by_ending.get(parent_of(suffix))
                possible[i] = named or candidates
        return possible

    def floating_under(self, path: str) -> list[int]:
        """Return the floating leaves at or below a path, but for the optimizers' own."""
        outside = (i for i in self.index.below(path) if i not in self.root_of)
        return [i for i in outside if self.kinds[i] in FLOATING]

    def weights_under(self, path: str) -> list[int]:
        """Return the floating leaves at or below a path that are no state of any kind."""
        in_model_state = model_state(self.index)
        return [i for i in self.floating_under(path) if i not in in_model_state]

    def nearest_owners(self, slot_tree: SlotTree) -> list[str]:
        """Rule out the farther owners that have an optimizer of their own, nearer to them."""
        closeness = {owner: shared_depth(slot_tree.path, owner) for owner in slot_tree.owners}
        best = max(closeness.values(), default=0)
        owners = []
        for owner, depth in closeness.items():
            rivals = [other.path for other in self.slot_trees if owner in other.owners]
            has_nearer = any(shared_depth(rival, owner) > depth for rival in rivals)
            if depth == best or not has_nearer:
                owners.append(owner)
        return owners

    @functools.cached_property
    def parameters_of(self) -> dict[str, list[int]]:
        """The positions of the parameters that each state may belong to, by its path."""
        return {root: self._parameters_of(root) for root in [*self.roots, *self.stateless_roots]}

    def _parameters_of(self, root: str) -> list[int]:
        owned = self._owned_by(root)
        # A schedule's state has no slots. It goes with the other states of its `optax.chain`.
        if not owned and self.types.get(parent_of(root)) is tuple:
            owned = self._owned_by(parent_of(root))
        if owned:
            return owned
        members = self.members_by_root.get(root, ())
        candidates = self.weights_under(self.params_root(root) or "")
        return [i for i in candidates if self.shapes[i][: len(members)] == members]

    def _owned_by(self, path: str) -> list[int]:
        parameters: set[int] = set()
        for i in self.index.below(path):
            if i in self.slots:
                parameters.update(self.slots[i].parameters)
        return sorted(parameters)

    def _slot_trees_in(self, root: str, *, with_bare_arrays: bool = True) -> Iterator[SlotTree]:
        pending = [root]
        while pending:
            path = pending.pop()
            is_shared = self._in_shared_fields.issuperset(self.index.below(path))
            if is_shared or self.is_declared_unrelated(path):
                continue
            if any(is_under(inner, path) for inner in self.optax) or self._declares_below(path):
                pending += self.children.get(path, [])
                continue
            if path in self.index.position and not with_bare_arrays:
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
        """Return the innermost declared state that a path lies in."""
        states = [state for state in self.declared if is_under(path, state)]
        return max(states, key=len, default=None)

    def is_declared_unrelated(self, path: str) -> bool:
        """Tell whether the caller declared that something belongs to no parameters here."""
        state = self._declaration(path)
        return state is not None and self.declared[state] is None

    def slot_tree_at(self, path: str) -> SlotTree:
        """Read a sub-tree as slots, and find the parameters that they could belong to."""
        suffixes = {i: self.index.paths[i].removeprefix(path) for i in self.index.below(path)}
        candidates = self._candidates(suffixes)
        params_root = self.params_root(path)
        owners = candidates if params_root is None else _at_root(candidates, params_root)
        fitting = [owner for owner in owners if self.fits(suffixes, owner)]
        return SlotTree(path, suffixes, fitting or owners, params_root, bool(candidates))

    def _candidates(self, suffixes: dict[int, str]) -> list[str]:
        """Return the sub-trees outside the optimizers that have all these paths."""
        first, first_suffix = next(iter(suffixes.items()))
        if not first_suffix:
            return self._of_the_same_shape(first)
        candidates = []
        for path in self._parameters:
            if not path.endswith(first_suffix):
                continue
            owner = path.removesuffix(first_suffix)
            if all(owner + suffix in self._parameters for suffix in suffixes.values()):
                candidates.append(owner)
        return candidates

    def _of_the_same_shape(self, slot: int) -> list[str]:
        """Return the leaves that a bare array in a state may be a slot of, since it has no keys."""
        # Beside slots that have keys, a bare scalar is a statistic of the whole state.
        if self.has_no_units(slot) and self.root_of.get(slot) in self._keyed_roots:
            return []
        alike = [i for i in self.weights_under("") if self.shapes[i] == self.shapes[slot]]
        alike = alike if self.kinds[slot] in FLOATING else []
        if self.params_root(self.index.paths[slot]) is None:
            owned, mirrored = self._claimed_by_keys
            alike = [i for i in alike if i not in owned]
            # A target network has no optimizer, but is laid out like the slots of one.
            alike = [i for i in alike if i not in mirrored] or alike
            alike = [i for i in alike if i not in self.python_numbers] or alike
        return [self.index.paths[i] for i in alike]

    @functools.cached_property
    def _keyed_slot_trees(self) -> list[SlotTree]:
        """The slot trees that are no bare arrays."""
        slot_trees: list[SlotTree] = []
        for root in self.roots:
            slot_trees += self._slot_trees_in(root, with_bare_arrays=False)
        return slot_trees

    @functools.cached_property
    def _keyed_roots(self) -> set[str]:
        return {self.root_of[min(slot_tree.suffixes)] for slot_tree in self._keyed_slot_trees}

    @functools.cached_property
    def _claimed_by_keys(self) -> tuple[set[int], set[int]]:
        """The leaves that may own a slot with keys, and all that are laid out as those are."""
        owned: set[int] = set()
        mirrored: set[int] = set()
        for slot_tree in self._keyed_slot_trees:
            suffixes = slot_tree.suffixes
            for owner in self._candidates(suffixes):
                positions = [self._parameters[owner + suffix] for suffix in suffixes.values()]
                if owner in slot_tree.owners:
                    owned.update(positions)
                elif self.fits(suffixes, owner):
                    mirrored.update(positions)
        return owned, mirrored

    def fits(self, suffixes: dict[int, str], owner: str) -> bool:
        """Tell whether each slot has the shape of the parameter at its path below `owner`."""
        return all(
            self.shapes[i] == self.shapes[self._parameters[owner + suffix]]
            for i, suffix in suffixes.items()
        )

    @functools.cached_property
    def _parameters(self) -> dict[str, int]:
        return {path: i for path, i in self.index.position.items() if i not in self.root_of}

    def params_root(self, path: str) -> str | None:
        """Return where the parameters of a state are known to lie, if anywhere."""
        state = self._declaration(path)
        if state is not None:
            return self.declared[state]
        holder, separator, _ = f"{path}/".partition("/opt_state/")
        if separator and self.index.below(f"{holder}/params"):
            return f"{holder}/params"
        return None

    @functools.cached_property
    def lookalikes(self) -> list[SlotTree]:
        """The fields of named tuples that are laid out like parameters, outside the known states.

        They may be the slots of someone's own optimizer, unless those parameters have another.
        """
        trained = {owner for slot_tree in self.slot_trees for owner in slot_tree.owners}
        trained.update(filter(None, map(self.params_root, self.stateless_roots)))
        lookalikes = []
        for node in self.index.nodes:
            if not hasattr(node.type, "_fields") or node.start in self.root_of:
                continue
            if self.is_declared_unrelated(node.path):
                continue
            for field in self.children.get(node.path, []):
                if field in self.index.position:
                    continue  # A single array may have a parameter's shape by chance.
                slot_tree = self.slot_tree_at(field)
                owners = [o for o in slot_tree.owners if self.fits(slot_tree.suffixes, o)]
                if trained.isdisjoint(owners):
                    lookalikes.append(slot_tree._replace(owners=owners))
        return lookalikes


def _at_root(owners: list[str], params_root: str) -> list[str]:
    """Keep the owner that is `params_root`; or else those in it; or else those around it."""
    if params_root in owners:
        return [params_root]
    inside = [owner for owner in owners if is_under(owner, params_root)]
    return inside or [owner for owner in owners if is_under(params_root, owner)]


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
