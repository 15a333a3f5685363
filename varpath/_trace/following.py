"""Following a whole traced function: from its tree and inputs to its results and its state."""

from typing import NamedTuple

import varpath._trace.rules  # noqa: F401 (Importing the rules registers them.)
from varpath._core.tree.index import IndexedTree
from varpath._core.types import Tree
from varpath._roles.roles import model_state, weight_marks
from varpath._trace.interpreter import Interpreter, opened
from varpath._trace.operation import Joiner, shape_in_jaxpr
from varpath._trace.positions import fix_positions
from varpath._trace.reasons import INPUT, NEW_SHAPE
from varpath._trace.tracing import Program, traced_positions
from varpath._trace.uses import NO_ORIGIN, Use, origin_dims
from varpath._trace.values import Value, View


class Followed(NamedTuple):
    """The values at the two ends of a program."""

    leaves: dict[int, Value]  # Of the tree, by position.
    given: dict[int, Value]  # Of the inputs.
    returned: list[Value]


def follow_program(
    interpreter: Interpreter,
    program: Program,
    indexed: IndexedTree[Tree],
    inputs: IndexedTree[Tree],
) -> Followed:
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
    return Followed(leaves, given, results[:count])


def _leaf_values(joiner: Joiner, program: Program, indexed: IndexedTree[Tree]) -> dict[int, Value]:
    is_weight = weight_marks(indexed)
    statistics = model_state(indexed.index)
    leaves = {}
    for i, variable in zip(traced_positions(indexed), opened(program.jaxpr).invars, strict=False):
        dims = joiner.fresh(shape_in_jaxpr(variable))
        joiner.note(dims)
        leaves[i] = Value(dims, View.of_leaf(i, len(dims), bool(is_weight[i])))
    for argument, i in program.written:
        if argument == 0 and i in statistics:  # It holds data from earlier calls, not weights.
            origins = (NO_ORIGIN,) * len(leaves[i].dims)
            view = View((i,), origins, True, frozenset(origin_dims(leaves[i])), is_trained=False)
            leaves[i] = Value(leaves[i].dims, view, has_input=True)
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
