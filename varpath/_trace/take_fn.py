"""`take_fn`: a model's function, for the tree that `take` has cut."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

import jax
import numpy as np

from varpath._core.errors.exceptions import MismatchError, NoMatchError, VarpathError
from varpath._core.errors.messages import at, brief, first_few
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.nodes import is_flax
from varpath._core.types import Array, Tree
from varpath._roles.optimizers import states_that_read_shapes
from varpath._select.matchers import variables_of
from varpath._trace.analysis.program import Boundary, analyse, check_function, with_arrays
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.replay.choice import Choice, check_choice, refuse_other_shapes
from varpath._trace.replay.constant_results import fit_results
from varpath._trace.replay.known_sets import batch_axes_of, locate, refuse_other_places
from varpath._trace.replay.new_widths import resize
from varpath._trace.replay.old_widths import trace_at_old_widths
from varpath._trace.replay.recorder import Recorder
from varpath._units.indices import IndicesLike
from varpath._units.unit_table import UnitTable
from varpath._units.units import Units


def take_fn(
    fn: Callable[..., Tree],
    tree: Tree,
    /,
    indices: IndicesLike | Mapping[str, IndicesLike],
    axes: Units | UnitTable,
    *,
    recount: bool | None = None,
) -> Callable[..., Tree]:
    """Return the function for the tree that `take(tree, indices, axes)` returns.

    It is `fn` with every array that counts the units at its new width, so you need not rebuild the
    model. JAX's own means, such as `mean` and `var`, count the units that are left. Every number
    that your code computed keeps its value, such as the scale of attention.

    Args:
        fn: A function of the tree and then of anything else: the model, a loss or a training step.
            It need not be the one that `find_units` traced.
        tree: The tree before the cut, concrete or abstract. Only its shapes are kept.
        indices: As in `take`.
        axes: A set, or a table, from `find_units`.
        recount: What to do with a number that scales a sum over the units and equals their count,
            as in `h.sum() / 32`. With `True` it follows the new width, as a mean's divisor must.
            With `False` it keeps its value, as a coefficient must. By default it is an error.

    Raises:
        VarpathError: If `axes` are named by hand. From the returned function, if `fn` takes a
            gradient through a number that is recounted, or a step of Muon.
        MismatchError: As in `take`. From the returned function, if its tree has other shapes,
            or if `recount` is needed.
        NoMatchError: From the returned function, if a set is no set in `fn`.

    Examples:
        >>> params = {"hidden": jnp.ones((4, 8)), "out": jnp.ones((8, 2))}
        >>> def apply(params, x):
        ...     return (x @ params["hidden"]).reshape(-1, 8) @ params["out"]
        >>> hidden = vp.find_units(apply, params, jnp.ones(4)).find("hidden", -1)
        >>> smaller = vp.take(params, [0, 3, 5], hidden)
        >>> vp.take_fn(apply, params, [0, 3, 5], hidden)(smaller, jnp.ones(4))
        Array([[12., 12.]], dtype=float32)
    """
    check_function(fn, tree, "take_fn(fn, tree, indices, axes)")
    if not isinstance(recount, bool | None):
        raise VarpathError(f"recount is True, False or None, not {brief(recount)}.")
    choice = check_choice(tree, indices, axes)

    def cut_fn(tree: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        return _evaluate(fn, choice, recount, index_tree(tree), index_tree((args, kwargs)))

    return cut_fn


def _evaluate(
    fn: Callable[..., Tree],
    choice: Choice,
    recount: bool | None,
    indexed: IndexedTree[Tree],
    inputs: IndexedTree[Tree],
) -> Tree:
    choice = choice.fitted_to(indexed)
    known_shapes = {p: x for p, x in choice.new_shapes.items() if p not in choice.unowned}
    refuse_other_shapes(indexed, known_shapes)
    _refuse_another_tree(indexed, choice)
    program = trace_at_old_widths(fn, choice, indexed, inputs)
    if program.restructured:
        raise VarpathError(
            f"fn adds variables to the model, or changes Python values in it: "
            f"{first_few(program.restructured)}. Return such values, or keep them in arrays that "
            "the model has from the start."
        )
    recorder = Recorder()
    boundary = analyse(recorder, program, indexed, inputs)
    _refuse_step_that_reads_shapes(choice, indexed, recorder.uses.read)
    units = _new_counts(recorder, choice, indexed, boundary)
    evaluator, constants = resize(recorder, units, recount)
    for i in recorder.uses.read:
        path = indexed.index.paths[i]
        if path in choice.unowned:  # The trace says what its shape must be.
            known_shapes[path] = evaluator.widths.shape(
                boundary.leaves[i].dims, choice.old_shapes[path]
            )
    refuse_other_shapes(indexed, known_shapes)

    arrays = [*indexed.at(list(boundary.leaves)), *inputs.at(list(boundary.given))]
    results = evaluator.call(recorder.bodies[0], arrays)
    count = len(boundary.returned)
    returned = fit_results(
        constants, choice, indexed.index, program.result, boundary.returned, results[:count]
    )
    written: list[dict[int, Array]] = [{}, {}]
    for (argument, position), array in zip(program.written, results[count:], strict=True):
        values = boundary.given if argument else boundary.leaves
        variable = values[position]
        is_same_rank = np.ndim(array) == len(variable.dims)
        written[argument][position] = evaluator.fit(array, variable) if is_same_rank else array
    _write(indexed, written[0])
    _write(inputs, written[1])
    return with_arrays(program.result, returned)


def _refuse_another_tree(indexed: IndexedTree[Tree], choice: Choice) -> None:
    for known in choice.sets:
        if indexed.index.position.keys().isdisjoint(known.spans):
            raise MismatchError(
                f"the tree has none of the leaves of the set {known.units.name!r}, such as "
                f"{first_few(known.units.paths)}. Pass the tree that take returns."
            )


def _refuse_step_that_reads_shapes(
    choice: Choice, indexed: IndexedTree[Tree], read: Container[int]
) -> None:
    for state in states_that_read_shapes(indexed.index):
        slots = indexed.by_path(i for i in range(state.start, state.stop) if i in read)
        if any(
            leaf.shape != choice.old_shapes.get(path, leaf.shape) for path, leaf in slots.items()
        ):
            raise VarpathError(
                f"fn takes a step of the optimizer at {at(state.path)}, which scales it by each "
                "weight's shape, and would use the old shapes. Give take_fn the loss or its "
                "gradient, and call the optimizer outside."
            )


def _new_counts(
    recorder: Recorder, choice: Choice, indexed: IndexedTree[Tree], boundary: Boundary
) -> dict[Dim, int]:
    """Find the chosen sets in the trace, check that they are sets there, and give their sizes."""
    paths = indexed.index.paths
    dims_of = {paths[i]: value.dims for i, value in boundary.leaves.items()}
    atoms = locate(recorder.joiner, dims_of, choice.sets)
    owned = {path: dims for path, dims in dims_of.items() if path not in choice.unowned}
    refuse_other_places(atoms, choice.sets, owned)
    batch_axes = batch_axes_of(recorder, atoms, choice.sets, dims_of, indexed)
    for batch, known, batch_dims in zip(batch_axes, choice.sets, choice.batch_dims, strict=True):
        if len(batch) < batch_dims:
            raise NoMatchError(
                f"in fn, the layers or members share the units of {known.units.name!r}. Choose "
                "the same units for all of them."
            )
    return dict(zip(atoms, choice.counts, strict=True))


def _write(indexed: IndexedTree[Tree], arrays: Mapping[int, Array]) -> None:
    """Give the NNX variables of a tree their new values, in place."""
    if not arrays:
        return
    for path, (_, variable) in variables_of(indexed).items():
        positions = indexed.index.below(path)
        if not arrays.keys().isdisjoint(positions) and is_flax(type(variable), "nnx", "Variable"):
            leaves = [arrays.get(i, indexed.leaves[i]) for i in positions]
            variable.update_from_state(jax.tree.unflatten(jax.tree.structure(variable), leaves))
