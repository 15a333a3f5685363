"""Scans and while loops."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from varpath._core.types import Array
from varpath._trace.analysis.interpreter import AnyJaxpr, Interpreter, opened
from varpath._trace.analysis.positions import fix_positions
from varpath._trace.analysis.primitives import higher_order
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import Joiner, shape_in_jaxpr
from varpath._trace.dimensions.reasons import ORDER_MATTERS
from varpath._trace.dimensions.values import Chosen, Dims, Value
from varpath._trace.replay.evaluator import Evaluator, Seen, bind, with_shape
from varpath._trace.replay.recorder import Equation
from varpath._trace.rules.calls import retraced


def _carry(
    interpreter: Interpreter, body: AnyJaxpr, first: int, initial: Sequence[Value]
) -> list[Value]:
    """Return a loop's carry, which is the body's arguments from `first` on."""
    joiner, jaxpr = interpreter.joiner, opened(body)
    carry = []
    for value, before, after in zip(initial, jaxpr.invars[first:], jaxpr.outvars, strict=False):
        if after is not before:  # The body changes it, so it may stop being constant on any axis.
            dims = joiner.merge([interpreter.use(value), joiner.stand_ins(shape_in_jaxpr(before))])
            value = interpreter.passed_on([value], Value(dims, None, joiner.site, has_input=True))
        joiner.note(value.dims)
        carry.append(value)
    return carry


def _scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are its carry."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def _evaluate_scan(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    params = equation.eqn.params
    start, count = _scan_counts(params)
    in_carry, in_stack = range(start, start + count), range(start + count, len(arrays))
    (body,) = equation.bodies
    carried = [body.inputs[i] for i in in_carry]
    leading = [value.dims[0] for value in equation.results[len(carried) :]]
    leading += [equation.operands[i].dims[0] for i in in_stack]
    steps_dim = next(filter(None, leading), Dim(params["length"]))
    length = evaluator.widths.length(steps_dim)

    def one(carry: list[Array], slices: list[Array]) -> tuple[list[Array], Any]:
        operands = list(arrays)
        for i, array in zip([*in_carry, *in_stack], [*carry, *slices], strict=True):
            operands[i] = array
        results, seen = evaluator.run_apart(body, operands)
        carry = list(map(evaluator.fit, results, carried))
        return carry, (results[len(carry) :], seen)

    initial = [evaluator.fit(arrays[i], body.inputs[i]) for i in in_carry]
    stacked = [with_shape(arrays[i], (length, *arrays[i].shape[1:])) for i in in_stack]
    options = {"reverse": params["reverse"], "unroll": params["unroll"]}
    if not stacked:  # `scan` takes a symbolic length only from its operands.
        options["length"] = length
    final, (outputs, watched) = jax.lax.scan(one, initial, stacked, **options)
    evaluator.seen += map(Seen, evaluator.watches_in(body), watched)
    return [*final, *outputs]


@higher_order(
    "scan",
    "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    _evaluate_scan,
)
def _scan(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    joiner, body = interpreter.joiner, eqn.params["jaxpr"]
    start, count = _scan_counts(eqn.params)
    constants, stacked = operands[:start], operands[start + count :]
    for value in constants:
        interpreter.keys.name(value)  # Before the loop, which cannot change them.
    carry = _carry(interpreter, body, start, operands[start : start + count])
    steps = _step_axis(joiner, eqn.params["length"], stacked)
    if carry or body.effects:  # Otherwise the steps are independent, as in `lax.map`.
        joiner.fix_all(steps, ORDER_MATTERS)
    slices = [_one_step(interpreter, value) for value in stacked]
    results = _run_steps(interpreter, body, steps, [*constants, *carry, *slices])
    final = map(interpreter.any_of, zip(carry, results[:count], strict=True))
    return [*final, *(_all_steps(interpreter, steps, value) for value in results[count:])]


def _step_axis(joiner: Joiner, length: int, stacked: Sequence[Value]) -> Dims:
    """Return the one axis that counts a scan's steps."""
    leading = [value.dims[:1] for value in stacked]
    steps = joiner.stand_ins((length,)) if stacked else joiner.fresh((length,))
    return joiner.merge([steps, *leading])


def _one_step(interpreter: Interpreter, stacked: Value) -> Value:
    """Return what a scan's body sees of a stacked operand."""
    one = stacked._replace(dims=stacked.dims[1:])
    if not isinstance(stacked.meaning, Chosen | None):
        fix_positions(interpreter.joiner, stacked.meaning)
        one = one._replace(meaning=None)
    lineage = stacked.lineage
    if lineage is None:
        return interpreter.passed_on([stacked], one)
    # The leading axis is used. The leaf is read only if the body reads it.
    unread = lineage._replace(leaves=(), absorbed=frozenset())
    interpreter.uses.add(stacked._replace(lineage=unread), axes=[0])
    one = one._replace(lineage=lineage._replace(origins=lineage.origins[1:]))
    return interpreter.passed_on([stacked], one)


def _all_steps(interpreter: Interpreter, steps: Dims, result: Value) -> Value:
    """Return the stack of what each step gives."""
    stack = result._replace(dims=(*steps, *interpreter.use(result)), lineage=None, meaning=None)
    return interpreter.passed_on([result], stack)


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


def _evaluate_while(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    middle = equation.eqn.params["cond_nconsts"]
    end = middle + equation.eqn.params["body_nconsts"]
    body, test = equation.bodies
    carried = body.inputs[end - middle :]
    carry = list(map(evaluator.fit, arrays[end:], carried))
    members = Value(carried[0].dims[: len(test.outputs[0].dims)])
    return bind(
        equation.eqn,
        [*arrays[:end], *carry],
        body_jaxpr=retraced(evaluator, body, [*arrays[middle:end], *carry], carried),
        cond_jaxpr=retraced(evaluator, test, [*arrays[:middle], *carry], [members]),
    )


@higher_order("while", "body_jaxpr body_nconsts cond_jaxpr cond_nconsts", _evaluate_while)
def _while(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    params = eqn.params
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]
    for_test, for_body = operands[:middle], operands[middle:end]
    carry = _carry(interpreter, params["body_jaxpr"], len(for_body), operands[end:])
    joiner = interpreter.joiner
    was_in_while, joiner.is_in_while = joiner.is_in_while, True
    results = interpreter.run(params["body_jaxpr"], [*for_body, *carry])
    (goes_on,) = interpreter.run(params["cond_jaxpr"], [*for_test, *carry])
    joiner.is_in_while = was_in_while
    # Under vmap each member has its own test, whose axes lead in all of the carry.
    members = interpreter.use(goes_on)
    for value in carry:
        joiner.merge([members, value.dims[: len(members)]])
    return list(map(interpreter.any_of, zip(carry, results, strict=True)))
