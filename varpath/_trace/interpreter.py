"""Running a jaxpr on symbolic dimensions, through its calls, branches and loops."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn, Literal

from varpath._trace.operation import Dims, Joiner, Operation, UnknownFormError, shape_in_jaxpr
from varpath._trace.primitives import KNOWN_PARAMETERS, RULES
from varpath._trace.reasons import CLOSED_OVER, NO_RULE, ORDER_MATTERS, Reason, Site
from varpath._trace.uses import Uses, View

# For each primitive that simply calls a jaxpr, the parameter that holds it.
_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}

_MOVES = frozenset(
    [
        "broadcast_in_dim",
        "dynamic_slice",
        "reshape",
        "rev",
        "slice",
        "split",
        "squeeze",
        "tile",
        "transpose",
        "unstack",
    ]
)

AnyJaxpr: TypeAlias = Any  # Open or closed. The newest JAX has one class for both.


class Value(NamedTuple):
    """What is known of an array."""

    dims: Dims
    view: View | None = None
    site: Site | None = None  # Where it was computed.


class Interpreter:
    """Joins and fixes dimensions as the primitives of a program require."""

    def __init__(self) -> None:
        self.joiner = Joiner()
        self.uses = Uses()

    def run(self, program: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Return a jaxpr's results."""
        jaxpr, joiner, caller = _opened(program), self.joiner, self.joiner.site
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update({variable: self._closed_over(variable) for variable in jaxpr.constvars})

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return self._closed_over(atom)
            return values.get(atom) or Value((None,) * len(atom.aval.shape))  # It is empty.

        equations, last_use = _relevant(jaxpr)
        for equation in equations:
            joiner.site = Site(equation, caller)
            results = self._apply(equation, list(map(read, equation.invars)))
            # If every value stayed to the end, Python's collector would take longer than the walk.
            for variable in equation.invars:
                if last_use[id(variable)] is equation and not isinstance(variable, Literal):
                    values.pop(variable, None)
            for variable, value in zip(equation.outvars, results, strict=True):
                values[variable] = value
                joiner.note(value.dims)
        joiner.site = caller
        return list(map(read, jaxpr.outvars))

    def _closed_over(self, variable: Any) -> Value:
        return Value(self.joiner.fresh(shape_in_jaxpr(variable), CLOSED_OVER))

    def _apply(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        op = Operation(self.joiner, equation, [value.dims for value in inputs])
        if name not in KNOWN_PARAMETERS or not KNOWN_PARAMETERS[name].issuperset(params):
            return self._without_rule(op, inputs)
        if name in _CALLS:
            return self.run(params[_CALLS[name]], inputs)
        if name == "cond":
            return self._cond(params, inputs)
        if name == "scan":
            return self._scan(params, inputs)
        if name == "while":
            return self._while(params, inputs)
        try:
            results = RULES[name](op)
        except UnknownFormError:
            return self._without_rule(op, inputs)
        views, site = [value.view for value in inputs], self.joiner.site
        if not any(views):
            return [Value(dims, None, site) for dims in results]
        pairs = zip(results, self.uses.follow(op, views), strict=True)
        return [Value(dims, view, site) for dims, view in pairs]

    def _without_rule(self, op: Operation, inputs: list[Value]) -> list[Value]:
        for value in inputs:
            self.joiner.fix_all(self.use(value), NO_RULE)
        reason = Reason(NO_RULE, self.joiner.site)
        shapes = map(shape_in_jaxpr, op.equation.outvars)
        return [Value(self.joiner.fresh(shape, reason)) for shape in shapes]

    def use(self, value: Value) -> Dims:
        """Note a use other than a product's, and return the value's dimensions."""
        self.uses.add(value.view, value.dims)
        return value.dims

    def _cond(self, params: Mapping[str, Any], inputs: list[Value]) -> list[Value]:
        self.use(inputs[0])
        branches = [self.run(branch, inputs[1:]) for branch in params["branches"]]
        return [self._any_of(results) for results in zip(*branches, strict=True)]

    def _any_of(self, values: Sequence[Value]) -> Value:
        if all(value is values[0] for value in values):
            return values[0]
        return Value(self.joiner.merge(map(self.use, values)), None, self.joiner.site)

    def _carried(self, body: AnyJaxpr, first: int, initial: Sequence[Value]) -> list[Value]:
        """Return a loop's state. What the body changes may stop being constant along any axis."""
        jaxpr, state = _opened(body), []
        for value, old, new in zip(initial, jaxpr.invars[first:], jaxpr.outvars, strict=False):
            if new is not old:
                dims = self.joiner.merge([self.use(value), self.joiner.fresh(shape_in_jaxpr(old))])
                value = Value(dims, None, self.joiner.site)
            self.joiner.note(value.dims)
            state.append(value)
        return state

    def _scan(self, params: Mapping[str, Any], inputs: list[Value]) -> list[Value]:
        joiner, body = self.joiner, params["jaxpr"]
        if "ft_in" in params:
            constants, carried, _ = map(len, params["ft_in"].unpack())
        else:
            constants, carried = params["num_consts"], params["num_carry"]
        state = self._carried(body, constants, inputs[constants : constants + carried])
        stacked = inputs[constants + carried :]
        steps = joiner.merge([joiner.fresh((params["length"],)), *(x.dims[:1] for x in stacked)])
        if state:  # Without any, the steps are independent, as in `lax.map`.
            joiner.fix_all(steps, ORDER_MATTERS)
        arguments = [*inputs[:constants], *state, *map(self._one_step, stacked)]

        outside = joiner.loops
        joiner.loops = (*outside, *steps)
        for value in arguments:
            joiner.note(value.dims)
        results = self.run(body, arguments)
        joiner.loops = outside
        state = list(map(self._any_of, zip(state, results, strict=False)))
        return [*state, *(Value((*steps, *self.use(y)), None, y.site) for y in results[carried:])]

    def _one_step(self, stacked: Value) -> Value:
        view = stacked.view
        if view is None:
            return Value(stacked.dims[1:])
        self.uses.add(view._replace(leaves=()), stacked.dims[:1])  # The body may not read it.
        return Value(stacked.dims[1:], view._replace(origins=view.origins[1:]))

    def _while(self, params: Mapping[str, Any], inputs: list[Value]) -> list[Value]:
        body, for_test, for_body = (
            params["body_jaxpr"],
            params["cond_nconsts"],
            params["body_nconsts"],
        )
        state = self._carried(body, for_body, inputs[for_test + for_body :])
        results = self.run(body, [*inputs[for_test : for_test + for_body], *state])
        (goes_on,) = self.run(params["cond_jaxpr"], [*inputs[:for_test], *state])
        # Under vmap each member has its own test, whose axes lead in all of the state.
        members = self.use(goes_on)
        for value in state if members else ():
            self.joiner.merge([members, value.dims[: len(members)]])
        return list(map(self._any_of, zip(state, results, strict=True)))


def _relevant(jaxpr: Any) -> tuple[list[JaxprEqn], dict[int, JaxprEqn | None]]:
    """Return the equations that matter, and the last that reads each variable, by its id.

    Slices and reshapes whose elements nothing reads are left out, since they would only cut up an
    axis. `make_causal_mask(x[..., 0])` reads just a shape, and `jnp.pad` repeats the edge of every
    axis, also where it does so 0 times.
    """
    last_use: dict[int, JaxprEqn | None] = dict.fromkeys(map(id, jaxpr.outvars))
    kept = []
    for equation in reversed(jaxpr.eqns):
        is_move = equation.primitive.name in _MOVES
        if not is_move or any(id(x) in last_use and x.aval.size for x in equation.outvars):
            kept.append(equation)
            for variable in equation.invars:
                last_use.setdefault(id(variable), equation)
    return kept[::-1], last_use


def _opened(program: AnyJaxpr) -> Any:
    return getattr(program, "jaxpr", program)
