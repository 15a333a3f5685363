"""`find_units`: tracing a model's function, and listing the sets of units in its tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax

import varpath._trace.rules  # noqa: F401 (Importing the rules registers them.)
from varpath._core.errors import VarpathError, brief
from varpath._core.index import IndexedTree, index_tree
from varpath._core.leaves import check_measurable, is_array, kind_of, refuse_hidden, shape_of
from varpath._core.types import Array, Tree
from varpath._roles.roles import weight_marks
from varpath._roles.states import OptimizerStates, find_states
from varpath._trace.algebra import fix
from varpath._trace.interpreter import AnyJaxpr, Interpreter
from varpath._trace.reasons import INPUT, OUTPUT, Reason
from varpath._trace.sets import build_table
from varpath._trace.values import Value, View
from varpath._units.unit_table import UnitTable


def find_units(fn: Callable[..., Tree], tree: Tree, /, *args: Tree) -> UnitTable:
    """Find the sets of interchangeable units in a model, by tracing `fn(tree, *args)`.

    Put the units of any set in any order with `take`, and `fn` returns what it did before, up to
    rounding. An axis whose order matters, or might, is in no set. Nothing is computed or compiled.

    Args:
        fn: The model's function, such as `model.apply`. It must return the model's outputs.
        tree: All the model's arrays, concrete or abstract. It may be a whole train state.
        *args: The inputs, concrete or abstract. Leaves that are not arrays pass through.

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
    if not callable(fn):
        raise VarpathError(
            f"find_units(fn, tree, *args) takes the function first, not {brief(fn)}."
        )
    indexed, inputs = index_tree(tree), index_tree(args)
    check_measurable(indexed.by_path())
    refuse_hidden(inputs.by_path())
    interpreter = Interpreter()
    jaxpr = _trace(fn, indexed, inputs)

    is_weight = weight_marks(indexed)
    joiner, leaves = interpreter.joiner, {}
    for i in _arrays(indexed):
        shape = shape_of(indexed.leaves[i])
        leaves[i] = Value(joiner.fresh(shape), View.of_leaf(i, len(shape), bool(is_weight[i])))
        joiner.note(leaves[i].dims)
    given = [
        Value(joiner.fresh(inputs.leaves[i].shape, INPUT), has_input=True) for i in _arrays(inputs)
    ]
    for result in interpreter.run(jaxpr, [*leaves.values(), *given]):
        joiner.site = result.site
        joiner.fix_all(interpreter.use(result), OUTPUT)
    interpreter.uses.settle_products_of_weights()
    states = find_states(indexed)
    _join_slots(interpreter, states, leaves)
    return build_table(interpreter, indexed, {i: value.dims for i, value in leaves.items()})


def _arrays(indexed: IndexedTree[Tree]) -> list[int]:
    """Return the positions of the leaves that are traced, with each shared variable once."""
    arrays = [i for i, x in enumerate(indexed.leaves) if is_array(x) and kind_of(x) != "other"]
    return indexed.aliases.distinct(arrays)


def _trace(
    fn: Callable[..., Tree], indexed: IndexedTree[Tree], inputs: IndexedTree[Tree]
) -> AnyJaxpr:
    def rebuilt(original: IndexedTree[Tree], tracers: list[Array]) -> Tree:
        return original.replace(
            dict(zip(original.by_path(_arrays(original)), tracers, strict=True))
        )

    def on_arrays(ours: list[Array], theirs: list[Array]) -> list[Array]:
        result = index_tree(fn(rebuilt(indexed, ours), *rebuilt(inputs, theirs)))
        refuse_hidden(result.by_path())  # An output that is not seen would fix nothing.
        outputs = [result.leaves[i] for i in _arrays(result)]
        if not outputs:
            raise VarpathError("fn returns no array. It must return the model's outputs.")
        return outputs

    return jax.make_jaxpr(on_arrays)(*(each.at(_arrays(each)) for each in (indexed, inputs)))


def _join_slots(
    interpreter: Interpreter, states: OptimizerStates, leaves: Mapping[int, Value]
) -> None:
    """Tie each optimizer slot that `fn` reads to its parameter, since `take` moves them together.

    A schedule-free optimizer keeps the weights for evaluation in such slots.
    """
    read = [i for i in interpreter.uses.read if i in states.root_of]
    owners: dict[int, list[int]] = {}
    for slot_tree in states.slot_trees if read else ():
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
