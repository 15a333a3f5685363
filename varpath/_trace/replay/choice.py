"""What `take_fn` keeps of its tree and its choice of units: shapes and counts, and no arrays."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from varpath._core.arrays.leaves import is_array, shape_of
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import Shape, Tree
from varpath._roles.roles import model_state
from varpath._roles.states import find_states
from varpath._trace.replay.known_sets import KnownSet
from varpath._units.take import choose_units, cuts_by_leaf, refuse_traced
from varpath._units.unit_table import UnitTable, chosen_sets
from varpath._units.units import Units


class Choice(NamedTuple):
    """A choice of units in one tree."""

    sets: list[KnownSet]
    counts: list[int]  # How many units each set has afterwards.
    batch_dims: list[int]  # Of each set's indices.
    old_shapes: dict[str, Shape]
    new_shapes: dict[str, Shape]
    unowned: frozenset[str]  # The optimizer state that is not known to be cut.
    model_state: frozenset[str]

    def fitted_to(self, indexed: IndexedTree[Tree]) -> "Choice":
        """Take from a tree the lengths that its model state has on the axes with no units."""
        old_shapes, new_shapes = dict(self.old_shapes), dict(self.new_shapes)
        for path in self.model_state & indexed.index.position.keys():
            found = shape_of(indexed.leaves[indexed.index.position[path]])
            if found == new_shapes[path] or len(found) != len(new_shapes[path]):
                continue
            cut = {span.axis for known in self.sets for span in known.spans.get(path, ())}
            for shapes in (old_shapes, new_shapes):
                shapes[path] = tuple(
                    shapes[path][i] if i in cut else n for i, n in enumerate(found)
                )
        return self._replace(old_shapes=old_shapes, new_shapes=new_shapes)


def check_choice(tree: Tree, indices: Any, axes: object) -> Choice:
    """Check the arguments as `take` does, and work out the shapes that it gives."""
    refuse_traced(indices)
    if isinstance(axes, UnitTable):
        pairs = chosen_sets(indices, axes, 0)
    elif isinstance(axes, Units):
        pairs = [(indices, axes)]
    else:
        raise VarpathError(
            "take_fn needs a set or a table from find_units. Of axes that are named by hand, it "
            "cannot know that fn treats them as one set."
        )
    indexed = index_tree(tree)
    paths, states = indexed.index.paths, find_states(indexed)
    # Some slots may have needed `optimizers=` in `take`. The trace will show their shapes.
    choose = functools.partial(choose_units, indexed, states, needs_all_slots=False)
    chosen = [choose(each, units, None) for each, units in pairs]
    cuts_of = cuts_by_leaf(chosen)
    unowned = frozenset(paths[i] for i in states.root_of.keys() - cuts_of.keys())

    old_shapes = {path: leaf.shape for path, leaf in indexed.by_path().items() if is_array(leaf)}
    new_shapes = dict(old_shapes)
    for i, cuts in cuts_of.items():
        shape = list(old_shapes[paths[i]])
        for axis, positions in cuts.items():
            shape[axis] = positions.shape[-1]
        new_shapes[paths[i]] = tuple(shape)
    state = {paths[i] for i in model_state(indexed.index)}
    choice = Choice(
        [], [], [], old_shapes, new_shapes, unowned, frozenset(state & old_shapes.keys())
    )
    for (_, units), (spans, kept) in zip(pairs, chosen, strict=True):
        if not kept.shape[-1]:
            raise MismatchError(
                f"the set {units.name!r} would have no unit left. Keep at least one."
            )
        choice.sets.append(KnownSet(units, {paths[i]: spans[i] for i in spans}))
        choice.counts.append(kept.shape[-1])
        choice.batch_dims.append(kept.ndim - 1)
    return choice


def refuse_other_shapes(indexed: IndexedTree[Tree], expected: Mapping[str, Shape]) -> None:
    """Raise if a leaf of the tree that the cut function is given has another shape."""
    faults = []
    for path, leaf in indexed.by_path().items():
        if path in expected and shape_of(leaf) != expected[path]:
            detail = f"expected {expected[path]}, found {shape_of(leaf)}"
            faults.append(Fault(FaultKind.SHAPE, path, detail))
    advice = "Pass the tree that take returns for the same indices."
    refuse("the tree does not have the shapes of this cut", faults, {FaultKind.SHAPE: advice})
