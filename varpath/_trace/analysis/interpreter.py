"""Going through a jaxpr with symbolic dimensions in place of arrays.

Take `relu(x @ a) @ b`. Each axis of `a` and `b` starts as a free atom, and those of `x` as fixed
ones. The first product joins the rows of `a` to the columns of `x`, which fixes them, and gives
its result the columns of `a`. `relu` passes those on. The second product joins them to the rows
of `b`. The columns of `b` reach the output, and are fixed. One atom stays free: the hidden units.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Literal

from varpath._core.types import Array
from varpath._trace.analysis.positions import fix_positions
from varpath._trace.analysis.primitives import (
    Category,
    HigherOrderPrimitive,
    Primitive,
    is_move,
    look_up,
)
from varpath._trace.analysis.random_keys import RandomKeys
from varpath._trace.analysis.slices import is_symbolic_gather, with_slices
from varpath._trace.analysis.uses import Uses
from varpath._trace.dimensions.operation import Joiner, Operation, UnknownFormError, shape_in_jaxpr
from varpath._trace.dimensions.reasons import CLOSED_OVER, NO_RULE, RANDOM_FEATURES, Reason
from varpath._trace.dimensions.sites import Site
from varpath._trace.dimensions.values import Chosen, Dims, Lineage, Meaning, Value

AnyJaxpr: TypeAlias = Any  # Open or closed. The newest JAX has one class for both.


class Interpreter:
    """Joins and fixes dimensions as the primitives of a program require."""

    def __init__(self) -> None:
        self.joiner = Joiner()
        self.uses = Uses()
        self.keys = RandomKeys(self.joiner)

    def run(self, program: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Return a jaxpr's results."""
        jaxpr = opened(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[variable] = self._closed_over(variable, array)

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return self._closed_over(atom, atom.val)
            if atom not in values:  # It has no elements, so its equation was skipped.
                return Value((None,) * len(atom.aval.shape))
            return values[atom]

        caller = self.joiner.site
        eqns, last_use = relevant_eqns(jaxpr)
        for eqn in with_slices(eqns):
            self.joiner.site = Site(eqn, caller)
            results = self._apply(eqn, list(map(read, eqn.invars)))
            # If every value stayed to the end, Python's collector would take longer than the walk.
            for variable in eqn.invars:
                if last_use[id(variable)] is eqn and not isinstance(variable, Literal):
                    values.pop(variable, None)
            for variable, value in zip(eqn.outvars, results, strict=True):
                values[variable] = value
                self.joiner.note(value.dims)
        self.joiner.site = caller
        return list(map(read, jaxpr.outvars))

    def _closed_over(self, variable: Any, array: Array) -> Value:
        return Value(self.joiner.fresh(shape_in_jaxpr(variable), CLOSED_OVER))

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        known = look_up(eqn)
        if known is None:
            return self._without_rule(eqn, operands)
        try:
            if isinstance(known, HigherOrderPrimitive):
                return known.enter(self, eqn, operands)
            return self._by_rule(known, eqn, operands)
        except UnknownFormError:
            return self._without_rule(eqn, operands)

    def _by_rule(self, known: Primitive, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        if known.category is Category.PRODUCT:
            for operand in operands:
                if operand.is_draw:
                    self.joiner.fix_all(operand.dims, RANDOM_FEATURES)
        op = Operation(self.joiner, eqn, [operand.dims for operand in operands], operands, {}, {})
        result_dims = self._call_rule(known, op)
        lineages: Sequence[Lineage | None] = op.for_each_result(None)
        if any(operand.lineage for operand in operands):
            lineages = known.lineages(self.uses, op, operands)

        if known.category is Category.STATE:  # Anything may have been written to it.
            has_input, is_draw = True, False
        elif known.category is Category.DRAW:  # Noise is no input, wherever its key comes from.
            has_input = any(operand.has_input for operand in operands[1:])
            is_draw = not any(operand.lineage or operand.has_input for operand in operands[1:])
        else:
            has_input = any(operand.has_input for operand in operands)
            is_draw = _are_only_draws(operands)
        results = []
        for dims, lineage, meaning in zip(
            result_dims, lineages, self._meanings(known, op), strict=True
        ):
            results.append(Value(dims, lineage, self.joiner.site, has_input, is_draw, meaning))
            if isinstance(meaning, Chosen):  # It depends on that axis's order, though it lacks it.
                self.joiner.note((*dims, meaning.dim))
        if known.category is Category.DRAW:
            self.keys.draw(eqn, operands[0], result_dims[0])
        elif known.category is not Category.STATE:
            self.keys.name_results(eqn, operands, results)
        return results

    def _call_rule(self, known: Primitive, op: Operation) -> list[Dims]:
        return known.rule(op)

    def _meanings(self, known: Primitive, op: Operation) -> Sequence[Meaning | None]:
        if known.category is Category.RANK or any(value.meaning for value in op.values):
            return known.positions(op)
        return op.for_each_result(None)

    def _without_rule(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        for operand in operands:
            self.joiner.fix_all(self.use(operand), NO_RULE)
        reason = Reason(NO_RULE, self.joiner.site)
        shapes = map(shape_in_jaxpr, eqn.outvars)
        has_input = any(operand.has_input for operand in operands)
        return [Value(self.joiner.fresh(shape, reason), has_input=has_input) for shape in shapes]

    def use(self, value: Value) -> Dims:
        """Note a use other than a product's, and return the value's dimensions."""
        self.uses.add(value)
        fix_positions(self.joiner, value.meaning)
        return value.dims

    def any_of(self, values: Sequence[Value]) -> Value:
        """Return a value that may be any of several, as the result of a branch may."""
        if all(value is values[0] for value in values):
            return values[0]
        dims = self.joiner.merge(map(self.use, values))
        is_draw = any(value.is_draw for value in values)
        either = Value(dims, None, self.joiner.site, has_input=True, is_draw=is_draw)
        return self.passed_on(values, either)

    def passed_on(self, sources: Sequence[Value], value: Value) -> Value:
        """Return a value that has the elements of others, as they enter or leave a loop or branch.

        Their last axes correspond.
        """
        return value


def _are_only_draws(operands: Sequence[Value]) -> bool:
    """Tell whether there are draws, and no other operand but numbers that scale or shift them."""
    if not any(operand.is_draw for operand in operands):
        return False
    return all(operand.is_draw or not any(operand.dims) for operand in operands)


def relevant_eqns(jaxpr: Any) -> tuple[list[JaxprEqn], dict[int, JaxprEqn | None]]:
    """Return the equations that matter, and the last that reads each variable, by its id.

    Slices and reshapes whose elements nothing reads are left out, since they would only cut up an
    axis. `make_causal_mask(x[..., 0])` reads just a shape, and `jnp.pad` repeats the edge of every
    axis, also where it does so 0 times.
    """
    last_use: dict[int, JaxprEqn | None] = dict.fromkeys(map(id, jaxpr.outvars))
    kept = []
    for eqn in reversed(jaxpr.eqns):
        only_moves = is_move(eqn) or is_symbolic_gather(eqn)
        if only_moves and not any(id(x) in last_use and x.aval.size for x in eqn.outvars):
            continue
        kept.append(eqn)
        for variable in eqn.invars:
            last_use.setdefault(id(variable), eqn)
    return kept[::-1], last_use


def opened(program: AnyJaxpr) -> Any:
    """Return a jaxpr without the values of its constants."""
    return getattr(program, "jaxpr", program)
