"""Each leaf's role: optimizer state, model state, a setting or a weight."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from varpath._core.arrays.leaves import is_abstract, is_python_number, is_traced, is_weak, kind_of
from varpath._core.tree.index import Index, IndexedLeaves
from varpath._core.tree.nodes import is_equinox, is_flax
from varpath._core.tree.paths import parent_of
from varpath._core.types import Leaf
from varpath._roles.optimizers import is_optax_state, opt_state_fields
from varpath._select.matchers import Floating
from varpath._select.selectors import constant

# The collections that linen itself makes for what is not trained. A layer may have the name of
# one, though hardly of the first two.
_DISTINCT_COLLECTIONS = frozenset({"batch_stats", "_overwrite_with_gradient"})
_COLLECTIONS = _DISTINCT_COLLECTIONS | {"cache", "intermediates", "perturbations"}
_SCALAR_TYPES = frozenset({"bool", "float", "int", "None"})


def state_roots(index: Index, declared: Iterable[str] = ()) -> dict[int, str]:
    """Map each leaf of an optimizer's state to the path of the outermost state that it lies in."""
    paths = set(declared)
    paths.update(node.path for node in index.nodes if is_optax_state(node.type))
    paths.update(opt_state_fields(index))
    root_of: dict[int, str] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        below = index.below(path)
        if below and below[0] not in root_of:
            root_of.update(dict.fromkeys(below, path))
    return root_of


def optimizer_leaves(index: Index) -> Mapping[int, str]:
    """Return `state_roots` for a tree about which nothing is declared."""
    return index.cached(state_roots, lambda: state_roots(index))


def has_optimizer(index: Index) -> bool:
    """Tell whether a tree has an optimizer's state, even an empty one as plain SGD's is."""

    def compute() -> bool:
        has_key = bool(opt_state_fields(index))
        return has_key or any(is_optax_state(node.type) for node in index.nodes)

    return index.cached(has_optimizer, compute)


def optimizer_state(index: Index) -> frozenset[int]:
    """Return the positions of the optimizers' leaves."""

    def compute() -> frozenset[int]:
        positions = set(optimizer_leaves(index))
        for node in index.nodes:
            if is_flax(node.type, "nnx", "OptState"):  # Such as an NNX optimizer's step.
                positions.update(range(node.start, node.stop))
        return frozenset(positions)

    return index.cached(optimizer_state, compute)


def model_state(index: Index) -> frozenset[int]:
    """Return the positions of the model's statistics, caches and the like."""

    def compute() -> frozenset[int]:
        positions: set[int] = set()
        for node in index.nodes:
            if _is_state_type(node.type):
                positions.update(range(node.start, node.stop))
        for path in state_collections(index):
            positions.update(index.below(path))
        return frozenset(positions - optimizer_state(index))

    return index.cached(model_state, compute)


def _is_state_type(cls: type) -> bool:
    if is_flax(cls, "nnx", "Variable"):
        return not is_flax(cls, "nnx", "Param")
    is_loss_scale = is_flax(cls, "training.dynamic_scale", "DynamicScale")
    return is_loss_scale or is_equinox(cls, "State", "StateIndex")


def state_collections(index: Index) -> Iterator[str]:
    """Yield the paths of linen's collections of state: beside `params`, or outside any."""
    for path in index.slices:
        holder, _, key = path.rpartition("/")
        if key not in _COLLECTIONS:
            continue
        if f"{holder}/params" in index.slices:
            yield path
        elif "params" not in holder.split("/"):
            siblings = {x.rpartition("/")[2] for x in index.slices if x and parent_of(x) == holder}
            if key in _DISTINCT_COLLECTIONS or siblings <= _COLLECTIONS:
                yield path


def settings(indexed: IndexedLeaves) -> list[int]:
    """Return the positions of the Python scalars in Equinox modules, such as a dropout rate."""
    index = indexed.index
    positions = []
    for i, is_declared_scalar in index.cached(settings, lambda: _module_fields(index)).items():
        leaf = indexed.leaves[i]
        if is_python_number(leaf) or (is_declared_scalar and _may_be_python_number(leaf)):
            positions.append(i)
    return positions


def _may_be_python_number(leaf: Leaf) -> bool:
    """Tell whether a leaf is what `jit` or `eval_shape` makes of a Python number."""
    is_scalar = (is_traced(leaf) or is_abstract(leaf)) and leaf.shape == ()
    return is_scalar and (is_weak(leaf) or kind_of(leaf) == "bool")  # No bool is weakly typed.


def _module_fields(index: Index) -> dict[int, bool]:
    """Map each leaf that is a field of an Equinox module to whether it is declared a scalar."""
    fields = {}
    for node in index.nodes:
        if not is_equinox(node.type, "Module"):
            continue
        for field in dataclasses.fields(node.type):
            position = index.position.get(f"{node.path}/{field.name}")
            if position is not None:
                fields[position] = _names_scalars(field.type)
    return fields


def _names_scalars(annotation: object) -> bool:
    """Tell whether an annotation, which may be text, is `float`, `int | None` or the like."""
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    names = set(re.findall(r"\w+", text)) - {"typing", "Optional", "Union"}
    return names <= _SCALAR_TYPES


def weight_mask(indexed: IndexedLeaves) -> np.ndarray:
    """Mark the floating and complex leaves that have no other role."""
    mask = Floating().mask_of(indexed)
    index = indexed.index
    mask[[*optimizer_state(index), *model_state(index), *settings(indexed)]] = False
    return mask


class _Weights(Floating):
    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        return weight_mask(indexed)


weights = constant(
    "weights",
    _Weights().select,
    """Select a model's weights, as in `size(state, where=weights & "head")`.

    They are the floating and complex leaves that have no other known role: optimizer state, model
    state such as running statistics, or a setting such as a dropout rate. So gradients count as
    weights, and so does a normaliser that you keep in plain arrays.
    """,
)
