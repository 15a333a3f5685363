"""The primitives that hold jaxprs: calls, branches and loops."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from varpath._core.types import Array
from varpath._trace.interpreter import AnyJaxpr, Interpreter, opened
from varpath._trace.operation import Joiner, shape_in_jaxpr
from varpath._trace.primitives import holder
from varpath._trace.reasons import ORDER_MATTERS
from varpath._trace.values import Dims, Value


@holder("eval_jaxpr", "call_jaxpr")
@holder("custom_jvp_call", "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros")
@holder("custom_vjp_call", "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros")
def _call_jaxpr(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return interpreter.run(equation.params["call_jaxpr"], operands)


@holder("custom_vmap_call", "call in_tree out_tree rule")
def _custom_vmap(
    interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]
) -> list[Value]:
    return interpreter.run(equation.params["call"], operands)


@holder(
    "jit",
    "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
    "keep_unused name out_layouts out_shardings",
)
def _call(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return interpreter.run(equation.params["jaxpr"], operands)


@holder("remat2", "differentiated jaxpr policy prevent_cse")
def _checkpoint(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    keys = interpreter.keys
    was_recomputing = keys.is_recomputing
    keys.is_recomputing = was_recomputing or equation.params["differentiated"]
    results = _call(interpreter, equation, operands)
    keys.is_recomputing = was_recomputing
    return results


@holder("cond", "branches branches_platforms")
def _cond(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    index, *arguments = operands
    interpreter.use(index)
    keys, by_branch = interpreter.keys, []
    before, drawn = keys.drawn, dict(keys.drawn)
    for branch in equation.params["branches"]:
        keys.drawn = dict(before)  # Only one branch runs, so all may draw from the same key.
        by_branch.append(interpreter.run(branch, arguments))
        for name, draws in keys.drawn.items():
            drawn[name] = list(dict.fromkeys([*drawn.get(name, []), *draws]))
    keys.drawn = drawn
    return list(map(interpreter.any_of, zip(*by_branch, strict=True)))


def _carry(
    interpreter: Interpreter, body: AnyJaxpr, first: int, initial: Sequence[Value]
) -> list[Value]:
    """Return a loop's carry, which is the body's arguments from `first` on."""
    joiner, jaxpr = interpreter.joiner, opened(body)
    carry = []
    for value, before, after in zip(initial, jaxpr.invars[first:], jaxpr.outvars, strict=False):
        if after is not before:  # The body changes it, so it may stop being constant on any axis.
            dims = joiner.merge([interpreter.use(value), joiner.fresh(shape_in_jaxpr(before))])
            value = Value(dims, None, joiner.site, has_input=True)
        joiner.note(value.dims)
        carry.append(value)
    return carry


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are its carry."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


@holder(
    "scan",
    "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
)
def _scan(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    joiner, body = interpreter.joiner, equation.params["jaxpr"]
    start, count = scan_counts(equation.params)
    constants, stacked = operands[:start], operands[start + count :]
    for value in constants:
        interpreter.keys.name(value)  # Before the loop, which cannot change them.
    carry = _carry(interpreter, body, start, operands[start : start + count])
    steps = _steps(joiner, equation.params["length"], stacked)
    if carry or body.effects:  # Otherwise the steps are independent, as in `lax.map`.
        joiner.fix_all(steps, ORDER_MATTERS)
    slices = [_one_step(interpreter, value) for value in stacked]
    results = _run_steps(interpreter, body, steps, [*constants, *carry, *slices])
    final = map(interpreter.any_of, zip(carry, results[:count], strict=True))
    return [*final, *(_all_steps(interpreter, steps, value) for value in results[count:])]


def _steps(joiner: Joiner, length: int, stacked: Sequence[Value]) -> Dims:
    """Return the one axis that counts a scan's steps."""
    leading = [value.dims[:1] for value in stacked]
    return joiner.merge([joiner.fresh((length,)), *leading])


def _one_step(interpreter: Interpreter, stacked: Value) -> Value:
    """Return what a scan's body sees of a stacked operand."""
    step = stacked._replace(dims=stacked.dims[1:])
    view = stacked.view
    if view is None:
        return step
    # The leading axis is used. The leaf is read only if the body reads it.
    unread = view._replace(leaves=(), absorbed=frozenset())
    interpreter.uses.add(stacked._replace(view=unread), axes=[0])
    return step._replace(view=view._replace(origins=view.origins[1:]))


def _all_steps(interpreter: Interpreter, steps: Dims, result: Value) -> Value:
    """Return the stack of what each step gives."""
    return result._replace(dims=(*steps, *interpreter.use(result)), view=None)


def _run_steps(
    interpreter: Interpreter, body: AnyJaxpr, steps: Dims, arguments: list[Value]
) -> list[Value]:
    joiner = interpreter.joiner
    outside = joiner.loops
    joiner.loops = (*outside, *steps)
    for value in arguments:
        joiner.note(value.dims)
    results = interpreter.run(body, arguments)
    joiner.loops = outside
    return results


@holder("while", "body_jaxpr body_nconsts cond_jaxpr cond_nconsts")
def _while(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    params = equation.params
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    for_test, for_body = operands[:middle], operands[middle:end]
    carry = _carry(interpreter, params["body_jaxpr"], len(for_body), operands[end:])
    results = interpreter.run(params["body_jaxpr"], [*for_body, *carry])
    (goes_on,) = interpreter.run(params["cond_jaxpr"], [*for_test, *carry])
    # Under vmap each member has its own test, whose axes lead in all of the carry.
    members = interpreter.use(goes_on)
    for value in carry:
        interpreter.joiner.merge([members, value.dims[: len(members)]])
    return list(map(interpreter.any_of, zip(carry, results, strict=True)))


@holder("call_hi_primitive", "_prim")
def _high_level(interpreter: Interpreter, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Follow what JAX's upgrade flags, such as `jax_remat3`, put in place of the holders above."""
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
    steps = _steps(
        joiner, params["length"], list(itertools.compress(operands, params["extensives"]))
    )
    if body.effects:  # As writing to the references that hold a carry is.
        joiner.fix_all(steps, ORDER_MATTERS)
    arguments = []
    for value, is_stacked in zip(operands, params["extensives"], strict=True):
        interpreter.keys.name(value)
        arguments.append(_one_step(interpreter, value) if is_stacked else value)
    results = _run_steps(interpreter, body, steps, arguments)
    return [_all_steps(interpreter, steps, value) for value in results]
