"""The primitives that call a jaxpr once: jitted functions, custom rules and branches."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from varpath._core.arrays.shardings import put
from varpath._core.types import Array
from varpath._trace.analysis.interpreter import AnyJaxpr, Interpreter
from varpath._trace.analysis.primitives import higher_order
from varpath._trace.dimensions.values import Value
from varpath._trace.replay.derivatives import with_custom_jvp, with_custom_vjp
from varpath._trace.replay.evaluator import Evaluator, Seen, bind
from varpath._trace.replay.recorder import Body, Equation


def inline(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    """Evaluate a call's body in its place."""
    return evaluator.run(equation.bodies[0], arrays)


@higher_order("eval_jaxpr", "call_jaxpr", inline)
@higher_order(
    "custom_jvp_call",
    "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    with_custom_jvp,
    has_derivative=True,
)
@higher_order(
    "custom_vjp_call",
    "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    with_custom_vjp,
    has_derivative=True,
)
def _call_jaxpr(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return interpreter.run(eqn.params["call_jaxpr"], operands)


@higher_order("custom_vmap_call", "call in_tree out_tree rule", inline)
def _custom_vmap(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return interpreter.run(eqn.params["call"], operands)


def _evaluate_jit(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    params = equation.eqn.params
    results = inline(evaluator, equation, list(map(_constrained, arrays, params["in_shardings"])))
    return list(map(_constrained, results, params["out_shardings"]))


def _constrained(array: Array, sharding: object) -> Array:
    return put(array, sharding) if isinstance(sharding, NamedSharding) else array


@higher_order(
    "jit",
    "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
    "keep_unused name out_layouts out_shardings",
    _evaluate_jit,
)
def _call(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return interpreter.run(eqn.params["jaxpr"], operands)


def _evaluate_checkpoint(
    evaluator: Evaluator, equation: Equation, arrays: list[Array]
) -> list[Array]:
    (body,), params = equation.bodies, equation.eqn.params

    def call(*arrays: Array) -> tuple[list[Array], list[Array]]:
        return evaluator.run_apart(body, arrays)

    prevent_cse = bool(np.any(params["prevent_cse"]))
    if params.get("differentiated") and prevent_cse:
        # This is the recomputation, which XLA would otherwise merge with the forward pass.
        arrays = jax.lax.optimization_barrier(arrays)
    results, watched = jax.checkpoint(call, prevent_cse=prevent_cse, policy=params["policy"])(
        *arrays
    )
    evaluator.seen += map(Seen, evaluator.watches_in(body), watched)
    return list(results)


@higher_order("remat2", "differentiated jaxpr policy prevent_cse", _evaluate_checkpoint)
def _checkpoint(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    keys = interpreter.keys
    was_recomputing = keys.is_recomputing
    keys.is_recomputing = was_recomputing or eqn.params["differentiated"]
    results = _call(interpreter, eqn, operands)
    keys.is_recomputing = was_recomputing
    return results


def retraced(
    evaluator: Evaluator, body: Body, arrays: Sequence[Array], results: Sequence[Value]
) -> AnyJaxpr:
    """Return a body's jaxpr at the new widths, with its results fitted to some values."""

    def fitted(*arrays: Array) -> list[Array]:
        return list(map(evaluator.fit, evaluator.run(body, arrays), results))

    return jax.make_jaxpr(fitted)(*arrays)


def _evaluate_cond(evaluator: Evaluator, equation: Equation, arrays: list[Array]) -> list[Array]:
    branches = [retraced(evaluator, body, arrays[1:], equation.results) for body in equation.bodies]
    return bind(equation.eqn, arrays, branches=tuple(branches))


@higher_order("cond", "branches branches_platforms", _evaluate_cond)
def _cond(interpreter: Interpreter, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    index, *arguments = operands
    interpreter.use(index)
    keys, by_branch = interpreter.keys, []
    before, drawn = keys.drawn, dict(keys.drawn)
    for branch in eqn.params["branches"]:
        keys.drawn = dict(before)  # Only one branch runs, so all may draw from the same key.
        by_branch.append(interpreter.run(branch, arguments))
        for name, draws in keys.drawn.items():
            drawn[name] = list(dict.fromkeys([*drawn.get(name, []), *draws]))
    keys.drawn = drawn
    return list(map(interpreter.any_of, zip(*by_branch, strict=True)))
