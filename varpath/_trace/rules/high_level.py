"""What JAX's upgrade flags, such as `jax_remat3`, put in place of calls and scans."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from varpath._core.types import Array
from varpath._trace.derivatives import with_custom_jvp, with_custom_vjp
from varpath._trace.evaluator import Evaluator
from varpath._trace.interpreter import AnyJaxpr, Interpreter
from varpath._trace.primitives import holder
from varpath._trace.reasons import ORDER_MATTERS
from varpath._trace.recording import Step
from varpath._trace.rules.calls import checkpointed
from varpath._trace.rules.loops import all_steps, one_step, run_steps, scanned, step_axis
from varpath._trace.values import Value


def _evaluate(evaluator: Evaluator, step: Step, arrays: list[Array]) -> list[Array]:
    params = step.equation.params["_prim"].params
    if "extensives" in params:
        in_stack = list(itertools.compress(range(len(arrays)), params["extensives"]))
        return scanned(evaluator, step, params, arrays, (), in_stack)
    if "policy" in params:
        return checkpointed(evaluator, step.bodies[0], params, arrays)
    if "bwd" in params:
        return with_custom_vjp(evaluator, step, arrays)
    return with_custom_jvp(evaluator, step, arrays)


@holder("call_hi_primitive", "_prim", _evaluate, has_derivative=True)
def _high_level(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    operation = equation.params["_prim"]
    if "extensives" in operation.params:
        return _scan_without_carry(interpreter, operation.params, operands)
    return interpreter.run(expanded(equation), operands)


def expanded(equation: JaxprEqn) -> AnyJaxpr:
    """Trace a high-level primitive's definition in terms of others."""
    operation = equation.params["_prim"]

    def expand(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(operation.expand(*jax.tree.unflatten(operation.in_tree, arrays)))

    return jax.make_jaxpr(expand)(*(variable.aval for variable in equation.invars))


def _scan_without_carry(
    interpreter: Interpreter, params: Mapping[str, Any], operands: list[Value]
) -> list[Value]:
    joiner, body = interpreter.joiner, params["jaxpr"]
    steps = step_axis(
        joiner, params["length"], list(itertools.compress(operands, params["extensives"]))
    )
    if body.effects:  # As writing to the references that hold a carry is.
        joiner.fix_all(steps, ORDER_MATTERS)
    arguments = []
    for value, is_stacked in zip(operands, params["extensives"], strict=True):
        interpreter.keys.name(value)
        arguments.append(one_step(interpreter, value) if is_stacked else value)
    results = run_steps(interpreter, body, steps, arguments)
    return [all_steps(interpreter, steps, value) for value in results]
