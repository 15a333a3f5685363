"""Tracing a model's function to a jaxpr over the arrays of its tree and of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax

from varpath._core.arrays.leaves import is_array, kind_of, spec_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import brief
from varpath._core.tree.contents import check_measurable, refuse_hidden
from varpath._core.tree.index import IndexedTree, index_tree, without_arrays
from varpath._core.tree.nodes import is_flax
from varpath._core.types import Array, Leaf, Shape, T, Tree, flattened
from varpath._trace.interpreter import AnyJaxpr


class Written(NamedTuple):
    """An NNX variable that the function has changed in place."""

    argument: int  # 0 for the tree, and 1 for the inputs.
    position: int


class Program(NamedTuple):
    """A traced function.

    Attributes:
        jaxpr: It takes the tree's arrays and then those of the inputs. It gives the arrays that
            are returned, and then those that are written.
        result: What the function returns, with abstract arrays.
        written: The variables that are written.
        restructured: The paths of those that are added, or that hold no array and are changed.
    """

    jaxpr: AnyJaxpr
    result: IndexedTree[Tree]
    written: list[Written]
    restructured: list[str]


def check_function(fn: object, tree: Tree, call: str) -> None:
    """Raise unless `fn` is a function of the tree. `call` shows how it is passed."""
    if not callable(fn):
        raise VarpathError(f"{call} takes the function first, not {brief(fn)}.")
    if is_flax(type(fn), "linen", "Module"):
        raise VarpathError(
            f"{call} takes a function of the variables first, not the module. Pass `model.apply`."
        )
    is_model = not jax.tree_util.all_leaves([fn]) and any(map(is_array, jax.tree.leaves(fn)))
    if is_model and (fn is tree or is_array(tree)):
        raise VarpathError(
            f"{call} takes a function first, and the model as its tree. Pass "
            "`lambda model, x: model(x)`, and then the model."
        )


def traced_positions(indexed: IndexedTree[Tree]) -> list[int]:
    """Return the positions of the leaves that are traced, with each shared variable once."""
    arrays = [i for i, x in enumerate(indexed.leaves) if is_array(x) and kind_of(x) != "other"]
    return indexed.aliases.distinct(arrays)


def with_arrays(indexed: IndexedTree[T], arrays: Sequence[Leaf]) -> T:
    """Rebuild a tree with other arrays at its traced positions."""
    paths = indexed.by_path(traced_positions(indexed))
    return indexed.replace(dict(zip(paths, arrays, strict=True)))


def trace(
    fn: Callable[..., Tree],
    indexed: IndexedTree[Tree],
    inputs: IndexedTree[Tree],
    shapes: Mapping[str, Shape] = MappingProxyType({}),
) -> Program:
    """Trace `fn(tree, *args, **kwargs)`, where `inputs` is the pair `(args, kwargs)`.

    `shapes` gives some leaves of the tree other shapes than they have.
    """
    check_measurable(indexed.by_path())
    refuse_hidden(inputs.by_path())
    results: list[IndexedTree[Tree]] = []
    written: dict[Written, Array] = {}
    restructured: list[str] = []

    def on_arrays(weights: list[Array], data: list[Array]) -> list[Array]:
        tree, call = with_arrays(indexed, weights), with_arrays(inputs, data)
        args, kwargs = call
        result = index_tree(fn(tree, *args, **kwargs))
        refuse_hidden(result.by_path())  # An output that is not seen would fix nothing.
        results.append(without_arrays(result))
        written.update(_writes(0, indexed, weights, tree))
        written.update(_writes(1, inputs, data, call))
        restructured.extend(_restructured(indexed, tree) + _restructured(inputs, call))
        return [*result.at(traced_positions(result)), *written.values()]

    weights = indexed.by_path(traced_positions(indexed))
    for path in weights.keys() & shapes.keys():
        weights[path] = jax.typeof(weights[path]).update(shape=shapes[path])
    jaxpr = jax.make_jaxpr(on_arrays)(list(weights.values()), inputs.at(traced_positions(inputs)))
    return Program(jaxpr, results[0], list(written), restructured)


def _writes(
    argument: int, before: IndexedTree[Tree], tracers: list[Array], after: Tree
) -> dict[Written, Array]:
    """Return the new values of the variables in one argument."""
    index = before.index
    if not index.boxes:
        return {}
    in_variables: set[int] = set()
    for box in index.boxes:
        in_variables.update(index.below(box))
    leaves = index_tree(after).by_path()
    writes = {}
    for position, tracer in zip(traced_positions(before), tracers, strict=True):
        leaf = leaves.get(index.paths[position], tracer)
        if position in in_variables and leaf is not tracer and spec_of(leaf):
            writes[Written(argument, position)] = leaf
    return writes


def _restructured(before: IndexedTree[Tree], tree: Tree) -> list[str]:
    if not before.index.boxes:
        return []
    old, after = before.by_path(), index_tree(tree)
    paths = []
    for path, leaf in after.by_path(flattened(map(after.index.below, after.index.boxes))).items():
        if path not in old or not (is_array(old[path]) or leaf is old[path]):
            paths.append(path)
    return sorted(paths)
