"""Custom derivatives at new widths.

Their rules hold the old shapes. So a rule is traced at those, and is then resized like any other
function. That happens only if the call is differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from varpath._core.arrays.leaves import FLOATING, dtype_kind
from varpath._core.errors.exceptions import VarpathError
from varpath._core.types import Array
from varpath._trace.dimensions.copies import Copies
from varpath._trace.dimensions.values import Value
from varpath._trace.replay.evaluator import Evaluator, bind
from varpath._trace.replay.new_widths import resize, why_no_set
from varpath._trace.replay.recorder import Equation, Recorder


def with_custom_jvp(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    """Evaluate a call that has a rule for forward mode."""
    if not evaluator.widths.units:
        return _watch_beside(evaluator, equation, arrays)

    @jax.custom_jvp
    def call(*arrays: Array) -> list[Array]:
        return evaluator.run(equation.bodies[0], arrays)

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        varied = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

        def at_old_widths(*arrays: Array) -> list[Array]:
            primals, tangents = arrays[: len(equation.operands)], arrays[len(equation.operands) :]
            function = _of_some_operands(equation, primals, varied)
            results, slopes = jax.jvp(function, ([primals[i] for i in varied],), (list(tangents),))
            return [*results, *slopes]

        operands = _operands(equation)
        inputs = [*operands, *(operands[i] for i in varied)]
        given = [*primals, *(tangents[i] for i in varied)]
        outputs = _resized(evaluator, at_old_widths, inputs, 2 * equation.results, given)
        count = len(equation.results)
        return outputs[:count], list(map(_as_tangent, outputs[:count], outputs[count:]))

    call.defjvp(rule, symbolic_zeros=True)
    return call(*arrays)


def with_custom_vjp(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    """Evaluate a call that has a rule for reverse mode."""
    if not evaluator.widths.units:
        return _watch_beside(evaluator, equation, arrays)
    operands = _operands(equation)
    results = [
        _Typed(x.aval, value)
        for x, value in zip(equation.eqn.outvars, equation.results, strict=True)
    ]
    varied, slopes = _floating(operands), _floating(results)

    @jax.custom_vjp
    def call(*arrays: Array) -> list[Array]:
        return evaluator.run(equation.bodies[0], arrays)

    def vjp_at_old_widths(primals: Sequence[Array]) -> Any:
        function = _of_some_operands(equation, primals, varied)
        return jax.vjp(function, [primals[i] for i in varied])

    def forward(*arrays: Array) -> tuple[list[Array], Sequence[Array]]:
        # The rule's own forward pass may compute other results than the call does.
        outputs = _resized(
            evaluator, lambda *old: vjp_at_old_widths(old)[0], operands, equation.results, arrays
        )
        return outputs, arrays

    def backward(primals: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        def at_old_widths(*arrays: Array) -> list[Array]:
            outputs, pull_back = vjp_at_old_widths(arrays[: len(operands)])
            given = dict(zip(slopes, arrays[len(operands) :], strict=True))
            (gradients,) = pull_back([_as_tangent(x, given.get(i)) for i, x in enumerate(outputs)])
            return list(gradients)

        inputs = [*operands, *(results[i] for i in slopes)]
        given = [*primals, *(cotangents[i] for i in slopes)]
        like = [equation.operands[i] for i in varied]
        gradients = _resized(evaluator, at_old_widths, inputs, like, given)
        gradient_of = dict(zip(varied, gradients, strict=True))
        return tuple(gradient_of.get(i) for i in range(len(operands)))

    call.defvjp(forward, backward)
    return call(*arrays)


def _watch_beside(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    """Keep a call as it is, and run its body beside it for what is watched there."""
    evaluator.run(equation.bodies[0], arrays)
    return bind(equation.eqn, arrays)


class _Typed(NamedTuple):
    """An array's type at the old widths, and its dimensions."""

    aval: Any
    value: Value


def _operands(equation: Equation) -> list[_Typed]:
    pairs = zip(equation.eqn.invars, equation.operands, strict=True)
    return [_Typed(variable.aval, value) for variable, value in pairs]


def _floating(arrays: Sequence[_Typed]) -> list[int]:
    return [i for i, array in enumerate(arrays) if dtype_kind(array.aval.dtype) in FLOATING]


def _as_tangent(primal: Array, tangent: Array | None) -> Array:
    """Return a tangent, or for an array of integers the empty one that JAX expects."""
    if dtype_kind(jax.typeof(primal).dtype) in FLOATING:
        return tangent
    return np.zeros(np.shape(primal), jax.dtypes.float0)


def _of_some_operands(
    equation: Equation, primals: Sequence[Array], varied: Sequence[int]
) -> Callable[[list[Array]], list[Array]]:
    def function(changed: list[Array]) -> list[Array]:
        operands = list(primals)
        for i, array in zip(varied, changed, strict=True):
            operands[i] = array
        return bind(equation.eqn, operands)

    return function


def _resized(
    evaluator: Evaluator,
    function: Callable[..., list[Array]],
    inputs: Sequence[_Typed],
    outputs: Sequence[Value],
    arrays: Sequence[Array],
) -> list[Array]:
    """Trace a function at the old widths, and apply it to arrays of the new ones."""
    jaxpr = jax.make_jaxpr(function)(*(each.aval for each in inputs))
    recorder, copies = Recorder(), Copies()
    values = []
    for aval, value in inputs:
        dims = recorder.joiner.merge([recorder.joiner.fresh(aval.shape), copies.of_all(value.dims)])
        values.append(Value(dims))
    like = [Value(copies.of_all(value.dims)) for value in outputs]
    recorder.joiner.varying += copies.copies.values()  # Their lengths are settled outside.
    for result, value in zip(recorder.run(jaxpr, values), like, strict=True):
        recorder.joiner.merge([result.dims, value.dims])

    units = {copies.of(atom): count for atom, count in evaluator.widths.units.items()}
    for reason in filter(None, map(why_no_set, units)):
        raise VarpathError(f"in a custom derivative, the units are no set: {reason}")
    inner = resize(recorder, units, evaluator.recount, is_rule=True).evaluator
    return list(map(inner.fit, inner.run(recorder.bodies[0], arrays), like))
