"""`find_units`: tracing a model's function, and listing the sets of units in its tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from varpath._core.errors.exceptions import VarpathError
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import Tree
from varpath._roles.states import OptimizerStates, find_states
from varpath._trace.analysis.interpreter import Interpreter
from varpath._trace.analysis.program import analyse, check_function, trace, traced_positions
from varpath._trace.analysis.sets import build_table
from varpath._trace.dimensions.algebra import fix
from varpath._trace.dimensions.reasons import OUTPUT, Reason
from varpath._trace.dimensions.values import Value
from varpath._units.unit_table import UnitTable


def find_units(fn: Callable[..., Tree], tree: Tree, /, *args: Tree, **kwargs: Tree) -> UnitTable:
    """Find the sets of interchangeable units in a model, by tracing its function.

    Put the units of any set in any order with `take`, and `fn` returns what it did before, up to
    rounding. An axis whose order matters, or might, is in no set. Nothing is computed or compiled.

    Args:
        fn: The model's function, such as `model.apply`. It must return the model's outputs.
        tree: All the model's arrays, concrete or abstract. It may be a whole train state.
        *args: The inputs, concrete or abstract. Leaves that are not arrays pass through.
        **kwargs: Any other arguments of `fn`, which is called as `fn(tree, *args, **kwargs)`.

    Raises:
        VarpathError: If `fn` is not a function, or returns no array.
        FormatError: If `tree`, an input or the result hides arrays from JAX.

    Examples:
        >>> params = {"hidden": jnp.ones((4, 8)), "out": jnp.ones((8, 2))}
        >>> def apply(params, x):
        ...     return jax.nn.relu(x @ params["hidden"]) @ params["out"]
        >>> vp.find_units(apply, params, jnp.ones(4))
        units      size  leaves  weights per unit  batch_dims
        /hidden:1     8       2                 6           0
    """
    check_function(fn, tree, "find_units(fn, tree, *args)")
    indexed = index_tree(tree)
    inputs: IndexedTree[Tree] = index_tree((args, kwargs))
    program = trace(fn, indexed, inputs)
    if not traced_positions(program.result):
        raise VarpathError("fn returns no array. It must return the model's outputs.")
    interpreter = Interpreter()
    leaves, _, returned = analyse(interpreter, program, indexed, inputs)
    for result in returned:
        interpreter.joiner.site = result.site
        interpreter.joiner.fix_all(interpreter.use(result), OUTPUT)
    _join_slots(interpreter, find_states(indexed), leaves)
    return build_table(interpreter, indexed, {i: value.dims for i, value in leaves.items()})


def _join_slots(
    interpreter: Interpreter, states: OptimizerStates, leaves: Mapping[int, Value]
) -> None:
    """Tie each optimizer slot that `fn` reads to its parameter, since `take` moves them together.

    A schedule-free optimizer keeps the weights for evaluation in such slots.
    """
    read = [i for i in interpreter.uses.read if i in states.root_of]
    if not read:
        return
    owners: dict[int, list[int]] = {}
    for slot_tree in states.slot_trees:
        for slot, suffix in slot_tree.suffixes.items():
            owners[slot] = [states.index.position[owner + suffix] for owner in slot_tree.owners]
    for slot in read:
        shape = states.shapes[slot]
        alike = [i for i in owners.get(slot, []) if i in leaves and states.shapes[i] == shape]
        for i in alike:
            interpreter.joiner.merge([leaves[slot].dims, leaves[i].dims])
            interpreter.uses.inherit(i, slot, len(shape))
        if not alike or states.has_no_units(slot):
            for dim in filter(None, leaves[slot].dims):
                fix(dim, Reason("it meets optimizer state that belongs to no parameter"))
