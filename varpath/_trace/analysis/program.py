"""A model's function as a jaxpr: tracing it, and analysing it from its arguments to its results."""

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
from varpath._roles.roles import model_state, weight_mask
from varpath._trace.analysis.interpreter import AnyJaxpr, Interpreter, opened
from varpath._trace.analysis.positions import fix_positions
from varpath._trace.analysis.uses import NO_ORIGIN, Use, origin_dims
from varpath._trace.dimensions.operation import Joiner, shape_in_jaxpr
from varpath._trace.dimensions.reasons import INPUT, NEW_SHAPE
from varpath._trace.dimensions.values import Lineage, Value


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


class Boundary(NamedTuple):
    """The values at the two ends of a program."""

    leaves: dict[int, Value]  # Of the tree, by position.
    given: dict[int, Value]  # Of the inputs.
    returned: list[Value]


def analyse(
    interpreter: Interpreter,
    program: Program,
    indexed: IndexedTree[Tree],
    inputs: IndexedTree[Tree],
) -> Boundary:
    """Join and fix the dimensions of a program, but for those that it returns."""
    leaves = _leaf_values(interpreter.joiner, program, indexed)
    given = {}
    for i in traced_positions(inputs):
        dims = interpreter.joiner.fresh(inputs.leaves[i].shape, INPUT)
        given[i] = Value(dims, has_input=True)
    results = interpreter.run(program.jaxpr, [*leaves.values(), *given.values()])
    count = len(results) - len(program.written)
    for (argument, position), new in zip(program.written, results[count:], strict=True):
        values = given if argument else leaves
        _join_written(interpreter, values[position], new)
    interpreter.uses.settle_products_of_weights()
    return Boundary(leaves, given, results[:count])


def _leaf_values(joiner: Joiner, program: Program, indexed: IndexedTree[Tree]) -> dict[int, Value]:
    is_weight = weight_mask(indexed)
    statistics = model_state(indexed.index)
    leaves = {}
    for i, variable in zip(traced_positions(indexed), opened(program.jaxpr).invars, strict=False):
        dims = joiner.fresh(shape_in_jaxpr(variable))
        joiner.note(dims)
        leaves[i] = Value(dims, Lineage.of_leaf(i, len(dims), bool(is_weight[i])))
    for argument, i in program.written:
        if argument == 0 and i in statistics:  # It holds data from earlier calls, not weights.
            origins = (NO_ORIGIN,) * len(leaves[i].dims)
            lineage = Lineage(
                (i,), origins, True, frozenset(origin_dims(leaves[i])), is_trained=False
            )
            leaves[i] = Value(leaves[i].dims, lineage, has_input=True)
    return leaves


def _join_written(interpreter: Interpreter, old: Value, new: Value) -> None:
    """Give a variable the order of what is written to it, since the next call reads that."""
    if new is old:
        return
    joiner = interpreter.joiner
    joiner.site = new.site
    fix_positions(joiner, new.meaning)
    interpreter.uses.add(old, Use.IN_WEIGHTS)
    interpreter.uses.add(new, Use.IN_WEIGHTS)
    if len(old.dims) != len(new.dims):
        joiner.fix_all(old.dims + new.dims, NEW_SHAPE)
        return
    for before, after in zip(old.dims, new.dims, strict=True):
        if after and (before is None or before.size != after.size):
            joiner.fix_all((before, after), NEW_SHAPE)
        elif before and after:
            joiner.unify(before, after)
