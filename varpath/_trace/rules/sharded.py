"""`shard_map`, and the collectives in it. Every shard keeps its place, and all have one order."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from varpath._core.types import Array, Shape
from varpath._trace.analysis.interpreter import Interpreter, opened
from varpath._trace.analysis.lineages import moved, same_axes
from varpath._trace.analysis.positions import same_elements
from varpath._trace.analysis.primitives import higher_order, primitive
from varpath._trace.analysis.uses import NO_ORIGIN
from varpath._trace.dimensions.algebra import Dim, product
from varpath._trace.dimensions.operation import (
    Joiner,
    Operation,
    axes_that_differ,
    shape_in_jaxpr,
    with_axis,
    without_axes,
)
from varpath._trace.dimensions.reasons import ORDER_MATTERS, Reason
from varpath._trace.dimensions.values import Counting, Dims, Origins, Value
from varpath._trace.replay.evaluator import Evaluator, Seen, Watch, with_shape
from varpath._trace.replay.recorder import Equation


def _shards(whole: Shape, local: Shape) -> dict[int, int]:
    """Return the number of shards on each axis that is split."""
    return {axis: whole[axis] // local[axis] for axis in axes_that_differ(whole, local)}


def _one_shard(joiner: Joiner, dims: Dims, shards: Mapping[int, int]) -> Dims:
    for axis, count in shards.items():
        if dim := dims[axis]:
            outer, inner = joiner.factor(dim, count)
            joiner.fix_all((outer,), ORDER_MATTERS)
            dims = with_axis(dims, axis, inner)
    return dims


def _all_shards(joiner: Joiner, dims: Dims, local: Shape, shards: Mapping[int, int]) -> Dims:
    for axis, count in shards.items():
        outer = Dim(count, Reason(ORDER_MATTERS, joiner.site))
        dims = with_axis(dims, axis, product(outer, joiner.explicit(dims[axis], local[axis])))
    return dims


def _varying_axes(equation: Equation, watch: Watch) -> tuple[str, ...]:
    """Return the axes of the mesh along which a watched array may differ between devices."""
    params = equation.eqn.params
    aval: Any = watch.equation.eqn.invars[watch.operand].aval
    if not params["check_vma"]:
        names = set(jax.tree.leaves([tuple(spec) for spec in params["in_specs"]]))
    elif hasattr(aval, "manual_axis_type"):
        names = aval.manual_axis_type.varying
    else:
        names = aval.vma
    return tuple(name for name in params["mesh"].axis_names if name in names & _manual_axes(params))


def _manual_axes(params: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(params.get("newly_manual_axes", params.get("manual_axes")))


def _evaluate(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    params, (body,) = equation.eqn.params, equation.bodies
    watches = evaluator.watches_in(body)

    def on_each_device(*arrays: Array) -> tuple[tuple[Array, ...], list[Array]]:
        results, seen = evaluator.run_apart(body, arrays)
        for number, (result, variable) in enumerate(
            zip(equation.results, equation.eqn.outvars, strict=True)
        ):
            # A constant that is split must fit the result, of which it is only one shard.
            whole, local = (
                shape_in_jaxpr(variable),
                shape_in_jaxpr(opened(body.program).outvars[number]),
            )
            shape = list(evaluator.widths.shape(result.dims, whole))
            for axis, count in _shards(whole, local).items():
                shape[axis] //= count
            results[number] = with_shape(results[number], tuple(shape))
        return tuple(results), [array[None] for array in seen]

    by_device = [PartitionSpec(_varying_axes(equation, watch) or None) for watch in watches]
    results, watched = jax.shard_map(
        on_each_device,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), by_device),
        axis_names=_manual_axes(params),
        check_vma=params["check_vma"],
    )(*arrays)
    evaluator.seen += map(Seen, watches, watched)
    return list(results)


@higher_order(
    "shard_map", "check_vma in_specs jaxpr manual_axes mesh newly_manual_axes out_specs", _evaluate
)
def _shard_map(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    joiner, body = interpreter.joiner, eqn.params["jaxpr"]
    arguments = []
    for value, whole, local in zip(operands, eqn.invars, opened(body).invars, strict=True):
        if shards := _shards(shape_in_jaxpr(whole), shape_in_jaxpr(local)):
            value = _split(interpreter, value, _one_shard(joiner, value.dims, shards))
        joiner.note(value.dims)
        arguments.append(value)
    results = interpreter.run(body, arguments)
    for number, local in enumerate(map(shape_in_jaxpr, opened(body).outvars)):
        if shards := _shards(shape_in_jaxpr(eqn.outvars[number]), local):
            dims = _all_shards(joiner, results[number].dims, local, shards)
            results[number] = _split(interpreter, results[number], dims)
    return results


def _split(interpreter: Interpreter, value: Value, dims: Dims) -> Value:
    """Return a value with other dimensions. One shard of a count does not start from 0."""
    meaning = None if isinstance(value.meaning, Counting) else value.meaning
    return interpreter.passed_on([value], value._replace(dims=dims, meaning=meaning))


@primitive("pvary", "axes axis_index_groups", lineages=same_axes, positions=same_elements)
@primitive("ppermute", "axis_name perm")
def _between_devices(op: Operation) -> list[Dims]:
    """Return each operand."""
    return op.inputs


@primitive("axis_index", "axis_name")
def _device_number(op: Operation) -> list[Dims]:
    """Return a scalar."""
    return [()]


def _gathered_origins(op: Operation, origins: Origins) -> Origins:
    axis = op.params["all_gather_dimension"]
    return origins if op.params["tiled"] else (*origins[:axis], NO_ORIGIN, *origins[axis:])


@primitive(
    "all_gather",
    "all_gather_dimension axis_index_groups axis_name axis_size tiled",
    lineages=moved(_gathered_origins),
)
def _all_gather(op: Operation) -> list[Dims]:
    """Lay the shards side by side, or along a new axis."""
    axis, dims, shape = op.params["all_gather_dimension"], op.inputs[0], op.shape()
    if not op.params["tiled"]:
        dims, shape = (*dims[:axis], None, *dims[axis:]), (*shape[:axis], 1, *shape[axis:])
    return [_all_shards(op.joiner, dims, shape, _shards(op.result_shape(), shape))]


@primitive("reduce_scatter", "axis_index_groups axis_name axis_size scatter_dimension tiled")
def _reduce_scatter(op: Operation) -> list[Dims]:
    """Keep one shard of a sum over the devices."""
    axis = op.params["scatter_dimension"]
    dims = _one_shard(op.joiner, op.inputs[0], {axis: op.params["axis_size"]})
    return [dims if op.params["tiled"] else without_axes(dims, [axis])]
