"""`unit_activations`: the values that each unit passes on, with no change to the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import overload

import jax
import jax.numpy as jnp

from varpath._core.arrays.shardings import unshard
from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.messages import brief
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.types import Array, Tree, flattened
from varpath._trace.analysis.program import analyse, check_function, trace
from varpath._trace.dimensions.algebra import Dim, Form
from varpath._trace.dimensions.operation import without_axes
from varpath._trace.dimensions.values import Dims
from varpath._trace.dimensions.widths import Widths
from varpath._trace.replay.evaluator import Evaluator
from varpath._trace.replay.known_sets import KnownSet, batch_axes_of, locate
from varpath._trace.replay.readings import Reading, find_readings
from varpath._trace.replay.recorder import Recorder
from varpath._units.unit_table import UnitTable
from varpath._units.units import Units, spans_in_tree


@overload
def unit_activations(
    fn: Callable[..., Tree], tree: Tree, /, axes: Units, *args: Tree, **kwargs: Tree
) -> jax.Array: ...
@overload
def unit_activations(
    fn: Callable[..., Tree], tree: Tree, /, axes: UnitTable, *args: Tree, **kwargs: Tree
) -> dict[str, jax.Array]: ...
def unit_activations(
    fn: Callable[..., Tree], tree: Tree, /, axes: Units | UnitTable, *args: Tree, **kwargs: Tree
) -> jax.Array | dict[str, jax.Array]:
    """Run `fn(tree, *args, **kwargs)`, and return a row of activations for each unit.

    A unit's activations are its values where they meet the set's outgoing weights, so after any
    nonlinearity, normalisation or gate, and without padding. The shape is `(*batch, units,
    values)`, with the set's own `batch_dims` leading axes. The columns follow the computation, and
    within one array its other axes in order. No variable of the model is changed.

    Args:
        fn: The model's function. It need not be the one that `find_units` traced.
        tree: The model's arrays.
        axes: A set, from `find_units`. A table gives a dict, with each set whose outgoing weights
            read activations.
        *args: The inputs.
        **kwargs: Any other arguments of `fn`.

    Raises:
        NoMatchError: If a set is no set in `fn`, or a single set has no outgoing weights.
        MismatchError: If the tree does not fit a set.
        VarpathError: If the units are read in a `while` loop, in a branch of `cond`, or by weights
            that are gathered for each token.

    Examples:
        >>> params = {"hidden": jnp.array([[1.0, -1.0]]), "out": jnp.ones((2, 1))}
        >>> def apply(params, x):
        ...     return jax.nn.relu(x @ params["hidden"]) @ params["out"]
        >>> x = jnp.array([[1.0], [2.0], [-3.0]])
        >>> hidden = vp.find_units(apply, params, x).find("hidden", -1)
        >>> vp.unit_activations(apply, params, hidden, x)
        Array([[1., 2., 0.],
               [0., 0., 3.]], dtype=float32)
    """
    call = "unit_activations(fn, tree, axes, *args)"
    check_function(fn, tree, call)
    if not isinstance(axes, Units | UnitTable):
        raise VarpathError(
            f"{call} takes a set or a table from find_units third, not {brief(axes)}."
        )
    inputs: IndexedTree[Tree] = index_tree((args, kwargs))
    if isinstance(axes, UnitTable):
        sets = [units for units in axes.values() if units.outgoing.paths]
        return _activations(fn, index_tree(tree), inputs, sets)
    activations = _activations(fn, index_tree(tree), inputs, [axes])
    if not activations:
        raise NoMatchError(
            f"in fn, no outgoing weights read activations of the set {axes.name!r}. Score it by "
            "its weights, with l2_norm(tree, keep=units)."
        )
    return activations[axes.name]


def _activations(
    fn: Callable[..., Tree],
    indexed: IndexedTree[Tree],
    inputs: IndexedTree[Tree],
    sets: list[Units],
) -> dict[str, jax.Array]:
    paths = indexed.index.paths
    known_sets = []
    for units in sets:
        spans = spans_in_tree(units, indexed)
        known_sets.append(KnownSet(units, {paths[i]: spans[i] for i in spans}))
    recorder = Recorder()
    boundary = analyse(recorder, trace(fn, indexed, inputs), indexed, inputs)
    dims_of = {paths[i]: value.dims for i, value in boundary.leaves.items()}
    atoms = locate(recorder.joiner, dims_of, known_sets)
    readings = find_readings(recorder, set(atoms))

    watches = dict.fromkeys(reading.watch for reading in flattened(readings.values()))
    evaluator = Evaluator(Widths({}), {}, watches)
    arrays = [*indexed.at(list(boundary.leaves)), *inputs.at(list(boundary.given))]
    evaluator.call(recorder.bodies[0], arrays)
    seen = dict(evaluator.seen)

    batch_axes = batch_axes_of(recorder, atoms, known_sets, dims_of, indexed)
    activations = {}
    for atom, units, batch in zip(atoms, sets, batch_axes, strict=True):
        if atom not in readings:
            continue
        if len(batch) < units.batch_dims:
            raise NoMatchError(f"in fn, the layers or members share the units of {units.name!r}.")
        blocks: list[Array] = []
        for reading in readings[atom]:
            blocks += _rows(reading, seen[reading.watch], atom, batch[: units.batch_dims])
        activations[units.name] = jnp.concatenate(blocks, -1)
    return activations


def _rows(reading: Reading, array: Array, atom: Dim, batch: Dims) -> list[Array]:
    """Arrange a watched array as `(*batch, units, values)`, once for each span of the units."""
    array, leading = _in_order_of_time(reading, unshard(array), batch)
    # A reshape may have fused the units or the members with other axes, so all are taken apart.
    factors: list[Dim] = []
    is_summed: list[bool] = []
    for axis, dim in enumerate((*leading, *reading.dims)):
        parts = dim.flattened(Form.PRODUCT) if dim else [Dim(array.shape[axis])]
        factors += parts
        is_summed += [axis - len(leading) in reading.summed] * len(parts)
    array = array.reshape([factor.size for factor in factors])

    for dim in filter(None, batch):
        if dim.root() not in factors:  # It is a constant, such as the first state of a cell.
            array = jnp.broadcast_to(array, (dim.size, *array.shape))
            factors, is_summed = [dim.root(), *factors], [False, *is_summed]
    first = [factors.index(dim.root()) for dim in batch if dim]
    order = [*first, *without_axes(range(len(factors)), first)]
    array = array.transpose(order)
    blocks = []
    for axis, number in enumerate(order):
        if is_summed[number]:
            spans = [span for part, span in factors[number].spans(axis) if part is atom]
            blocks += [span.rows(array, len(batch)) for span in spans]
    return blocks


def _in_order_of_time(reading: Reading, array: Array, batch: Dims) -> tuple[Array, Dims]:
    """Return an array without the repeats that loops have made, and its loops' dimensions."""
    changing = reading.around[: reading.first_constant]
    repeats = len(reading.around) - len(changing)
    first_of_each_repeat = (slice(None),) * len(changing) + (0,) * repeats
    array = array[first_of_each_repeat]
    layers = {dim.root() for dim in batch if dim}
    leading: list[Dim | None] = []
    for axis, caller in enumerate(changing):
        if caller.name == "shard_map":
            leading.append(None)
            continue
        steps = reading.watch.equation.loops[len(caller.loops)]
        leading.append(steps)
        if caller.eqn.params.get("reverse") and not (steps and steps.root() in layers):
            array = jnp.flip(array, axis)
    return array, tuple(leading)
