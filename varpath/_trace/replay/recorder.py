"""Keeping what the interpreter finds out about each operation, to evaluate the trace again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from varpath._core.arrays.leaves import is_traced
from varpath._core.types import Array
from varpath._trace.analysis.interpreter import AnyJaxpr, Interpreter
from varpath._trace.analysis.primitives import HigherOrderPrimitive, Primitive, look_up
from varpath._trace.dimensions.operation import Operation, shape_in_jaxpr
from varpath._trace.dimensions.sites import Site
from varpath._trace.dimensions.values import Dims, Value


@dataclasses.dataclass(eq=False)
class Equation:
    """One equation, at one place in the program.

    Attributes:
        op: For a primitive with a rule. In its operands, the constant axes have dimensions too,
            which say how long the operation needs them to be.
        full_results: The dimensions that the rule gives the results, if the operands have those.
        bodies: For a higher-order primitive, the jaxprs that were analysed, in that order.
        loops: The axes of the scans around it.
        parent: The call or loop that it lies in.
    """

    site: Site
    operands: list[Value]
    loops: Dims
    parent: "Equation | None"
    results: list[Value] = dataclasses.field(default_factory=list)
    op: Operation | None = None
    full_results: Sequence[Dims] = ()
    bodies: list["Body"] = dataclasses.field(default_factory=list)

    @property
    def eqn(self) -> JaxprEqn:
        """Its equation in the jaxpr."""
        return self.site.eqn

    @property
    def name(self) -> str:
        """The name of its primitive."""
        return self.eqn.primitive.name


@dataclasses.dataclass(eq=False)
class Body:
    """One use of a jaxpr."""

    program: AnyJaxpr
    inputs: list[Value]
    equations: list[Equation] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)


class Recorder(Interpreter):
    """An interpreter that keeps every equation."""

    def __init__(self) -> None:
        super().__init__()
        self.equations: list[Equation] = []  # All of them, each before those inside it.
        self.bodies: list[Body] = []  # The outermost ones.
        # These two are by a value's id, which stays taken since they hold the value.
        self.scalars: dict[int, tuple[Value, Array]] = {}  # Those that are known.
        self.sources: dict[int, tuple[Value, Sequence[Value]]] = {}  # Of those that are passed on.
        self._body: Body | None = None
        self._equation: Equation | None = None

    def run(self, program: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Record a jaxpr, and return its results."""
        body, outer = Body(program, list(inputs)), self._body
        (self._equation.bodies if self._equation else self.bodies).append(body)
        self._body = body
        try:
            body.outputs = super().run(program, inputs)
        finally:
            self._body = outer
        return body.outputs

    def passed_on(self, sources: Sequence[Value], value: Value) -> Value:
        """Record where a value has its elements from."""
        self.sources[id(value)] = value, sources
        return value

    def _closed_over(self, variable: Any, array: Array) -> Value:
        value = super()._closed_over(variable, array)
        if set(shape_in_jaxpr(variable)) <= {1} and not is_traced(array):
            self.scalars[id(value)] = value, array
        return value

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        assert self._body is not None
        assert self.joiner.site is not None
        known = look_up(eqn)
        if isinstance(known, HigherOrderPrimitive) and known.has_derivative:
            # A derivative is not constant where its argument is, so each axis needs a dimension.
            operands = list(map(self._with_all_dims, operands, eqn.invars))
        outer = self._equation
        equation = Equation(self.joiner.site, operands, self.joiner.loops, outer)
        self._body.equations.append(equation)
        self.equations.append(equation)
        self._equation = equation
        try:
            equation.results = super()._apply(eqn, operands)
        finally:
            self._equation = outer
        return equation.results

    def _with_all_dims(self, value: Value, variable: Any) -> Value:
        dims = self._all_dims(value.dims, variable)
        return value if dims == value.dims else self.passed_on([value], value._replace(dims=dims))

    def _all_dims(self, dims: Dims, variable: Any) -> Dims:
        if None not in dims:
            return dims
        stand_ins = self.joiner.stand_ins(shape_in_jaxpr(variable))
        return tuple(dim or new for dim, new in zip(dims, stand_ins, strict=True))

    def _call_rule(self, known: Primitive, op: Operation) -> list[Dims]:
        """Apply a rule, and apply it again to learn what each constant axis meets.

        In `h + zeros`, the second time joins the new dimension of `zeros` to that of `h`. The
        array itself stays without one, so it can serve another layer at another width.
        """
        assert self._equation is not None
        results = known.rule(op)
        inputs = list(map(self._all_dims, op.inputs, op.eqn.invars))
        if inputs != op.inputs:
            op = op._replace(inputs=inputs, pieces={}, counters={})
            with self.joiner.without_notes():
                self._equation.full_results = known.rule(op)
                for dims, again in zip(results, self._equation.full_results, strict=True):
                    self.joiner.merge([dims, again])
        self._equation.op = op
        return results
