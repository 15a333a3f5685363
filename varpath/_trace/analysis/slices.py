"""Turning back into slices the gathers that JAX writes for an array of symbolic shape.

There `h[..., 2:5]` is a gather at the index 2, and `h[..., 1::2]` is one at `1 + 2 * iota`. A
gather fixes its axis, where a slice only divides it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from varpath._core.arrays.leaves import dtype_kind
from varpath._core.types import Array, flattened
from varpath._trace.dimensions.algebra import is_symbolic
from varpath._trace.dimensions.operation import shape_in_jaxpr


class _Progression(NamedTuple):
    """The indices `start + stride * iota`. With a stride of 0 it is one index."""

    start: int
    stride: int = 0


def is_symbolic_gather(eqn: JaxprEqn) -> bool:
    """Tell whether an equation may be a slice that JAX has written as a gather."""
    return eqn.primitive.name == "gather" and is_symbolic(*shape_in_jaxpr(eqn.invars[0]))


def with_slices(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """Replace each gather that is a slice by a call which slices."""
    if not any(map(is_symbolic_gather, eqns)):
        return eqns
    makers = {id(result): eqn for eqn in eqns for result in eqn.outvars}
    return [_as_slice(x, makers) if is_symbolic_gather(x) else x for x in eqns]


def _as_slice(gather: JaxprEqn, makers: Mapping[int, JaxprEqn]) -> JaxprEqn:
    numbers, indices = gather.params["dimension_numbers"], gather.invars[1]
    counts = shape_in_jaxpr(indices)[:-1]
    progression = _components(indices, makers)
    if numbers.operand_batching_dims or len(progression) != len(numbers.start_index_map):
        return gather
    by_axis = dict(zip(numbers.start_index_map, progression, strict=True))
    for axis, length in enumerate(shape_in_jaxpr(gather.invars[0])):
        if axis in by_axis and is_symbolic(length):  # Nothing shows that its index is in range.
            by_axis[axis] = None
    if not _is_slice(gather, by_axis, counts):
        return gather
    slicing = jax.jit(lambda *arrays: _sliced(gather, by_axis, *arrays))
    with source_info_util.user_context(gather.source_info.traceback):
        (call,) = jax.make_jaxpr(slicing)(*(operand.aval for operand in gather.invars)).eqns
    changes = {
        "invars": gather.invars,
        "outvars": gather.outvars,
        "source_info": gather.source_info,
    }
    replaced: JaxprEqn = call.replace(**changes)
    return replaced


def _is_slice(
    gather: JaxprEqn, by_axis: Mapping[int, _Progression | None], counts: Sequence[int]
) -> bool:
    shape, sizes = shape_in_jaxpr(gather.invars[0]), gather.params["slice_sizes"]
    known = {axis: progression for axis, progression in by_axis.items() if progression}
    strided = [axis for axis in known if known[axis].stride]
    may_fill = gather.params["mode"] is jax.lax.GatherScatterMode.FILL_OR_DROP
    if len(known) < len(by_axis) and (counts or may_fill):  # `dynamic_slice` reads the others.
        return False
    if not known or len(strided) != len(counts) or len(counts) > 1 or is_symbolic(*counts):
        return False
    for axis, (start, stride) in known.items():
        if is_symbolic(sizes[axis]) or min(start, stride) < 0:
            return False
        if start + stride * (counts[0] - 1 if stride else 0) + sizes[axis] > shape[axis]:
            return False
    return set(strided) <= set(gather.params["dimension_numbers"].collapsed_slice_dims)


def _sliced(
    gather: JaxprEqn, by_axis: Mapping[int, _Progression | None], array: Array, indices: Array
) -> Array:
    numbers, strided = gather.params["dimension_numbers"], None
    for axis, size in enumerate(gather.params["slice_sizes"]):
        progression = by_axis.get(axis, _Progression(0))
        if progression is None:
            start = indices[list(by_axis).index(axis)]
            array = jax.lax.dynamic_slice_in_dim(array, start, size, axis)
        elif progression.stride:
            stop = progression.start + progression.stride * (len(indices) - 1) + 1
            array, strided = (
                jax.lax.slice_in_dim(array, progression.start, stop, progression.stride, axis),
                axis,
            )
        elif size != array.shape[axis]:
            array = jax.lax.slice_in_dim(
                array, progression.start, progression.start + size, 1, axis
            )
    dropped = [axis for axis in numbers.collapsed_slice_dims if axis != strided]
    array = jax.lax.squeeze(array, dropped)
    if strided is None:
        return array
    (place,) = set(range(array.ndim)) - set(numbers.offset_dims)
    return jax.numpy.moveaxis(array, strided - sum(axis < strided for axis in dropped), place)


def _components(indices: Any, makers: Mapping[int, JaxprEqn]) -> list[_Progression | None]:
    """Return what is known of the indices into each axis, which lie along their last one."""
    maker = makers.get(id(indices))
    last_axis = len(shape_in_jaxpr(indices)) - 1
    if maker and maker.primitive.name == "concatenate" and maker.params["dimension"] == last_axis:
        return list(flattened(_components(piece, makers) for piece in maker.invars))
    return [_progression(indices, makers)] if shape_in_jaxpr(indices)[-1] == 1 else []


def _progression(variable: Any, makers: Mapping[int, JaxprEqn]) -> _Progression | None:
    if isinstance(variable, Literal):
        return None if shape_in_jaxpr(variable) else _Progression(int(variable.val))
    maker = makers.get(id(variable))
    name = maker.primitive.name if maker else ""
    if maker is None or dtype_kind(variable.aval.dtype) != "int":
        return None
    if name not in ("iota", "add", "mul", "broadcast_in_dim", "convert_element_type"):
        return None
    if name == "iota":
        return _Progression(0, 1) if maker.params["dimension"] == 0 else None
    operands = list(map(functools.partial(_progression, makers=makers), maker.invars))
    left, right = operands[0], operands[-1]
    if left is None or right is None:
        return None
    if name == "add":
        return _Progression(left.start + right.start, left.stride + right.stride)
    if name == "mul":
        stride = left.start * right.stride + left.stride * right.start
        return (
            None if left.stride and right.stride else _Progression(left.start * right.start, stride)
        )
    return left
