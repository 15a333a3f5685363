"""Computing a recorded trace again: at other widths, or while some operands are watched.

An array keeps its old length on an axis along which it is constant. Each operation first fits such
axes to what they meet there. An equation in which nothing changes is bound just as it was traced.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from varpath._core.arrays.leaves import is_traced
from varpath._core.arrays.shardings import is_explicit
from varpath._core.types import Array, Shape, flattened
from varpath._trace.analysis.interpreter import opened, relevant_eqns
from varpath._trace.analysis.primitives import PRIMITIVES, HigherOrderPrimitive
from varpath._trace.dimensions.operation import Operation, axes_that_differ
from varpath._trace.dimensions.values import Value
from varpath._trace.dimensions.widths import Resized, Widths
from varpath._trace.replay.numbers import Number, Operand
from varpath._trace.replay.recorder import Body, Equation

# JAX compiles these even outside `jit`, and would keep the code of thousands of calls.
_ALWAYS_COMPILED = frozenset({"cond", "scan", "shard_map", "while"})


class Watch(NamedTuple):
    """An operand that is to be kept."""

    equation: Equation
    operand: int


class Seen(NamedTuple):
    """A watched array. It has a leading axis for each scan and `shard_map` that it has left."""

    watch: Watch
    array: Array


class Evaluator:
    """Evaluates the bodies of one recording."""

    def __init__(
        self,
        widths: Widths,
        numbers: Mapping[Operand, Number],
        watches: Iterable[Watch] = (),
        *,
        recount: bool | None = None,
    ) -> None:
        self.widths = widths
        self.recount = recount  # For the rules of custom derivatives, which are resized later.
        self.numbers: dict[Equation, dict[int, Number]] = {}  # The operands that get another value.
        for (equation, operand), number in numbers.items():
            self.numbers.setdefault(equation, {})[operand] = number
        self.watches: dict[Equation, list[Watch]] = {}
        for watch in watches:
            self.watches.setdefault(watch.equation, []).append(watch)
        self.seen: list[Seen] = []
        self._is_changed: dict[Equation, bool] = {}

    def call(self, body: Body, arrays: Sequence[Array]) -> list[Array]:
        """Return the results of the outermost body, for arrays as the user has passed them."""
        arrays = list(map(jnp.asarray, arrays))
        is_on_mesh = any(is_explicit(jax.typeof(array).sharding) for array in arrays)
        # A jaxpr names no devices, so with no mesh set only `jit` can place a sharded constant.
        if is_on_mesh and jax.sharding.get_abstract_mesh().empty:
            return self._compiled(functools.partial(self.run, body), body, arrays)
        return self.run(body, arrays)

    def run(self, body: Body, arrays: Sequence[Array]) -> list[Array]:
        """Return a body's results."""
        jaxpr = opened(body.program)
        values = dict(zip(jaxpr.invars, arrays, strict=True))
        values.update(zip(jaxpr.constvars, getattr(body.program, "consts", ()), strict=True))

        def read(atom: Any) -> Array:
            if isinstance(atom, Literal):
                return atom.val
            if atom not in values:  # It has no elements, so its equation was skipped.
                return jnp.zeros(atom.aval.shape, atom.aval.dtype)
            return values[atom]

        last_use = relevant_eqns(jaxpr)[1]
        for equation in body.equations:
            eqn = equation.eqn
            with _as_traced(eqn):
                operands = list(map(read, eqn.invars))
                if equation.name in _ALWAYS_COMPILED and not any(map(is_traced, operands)):
                    evaluate = functools.partial(self._evaluate, equation)
                    results = self._compiled(evaluate, Body(None, [], [equation]), operands)
                else:
                    results = self._evaluate(equation, operands)
            for variable in eqn.invars:  # Outside `jit`, this frees the arrays.
                if last_use[id(variable)] is eqn and not isinstance(variable, Literal):
                    values.pop(variable, None)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def run_apart(self, body: Body, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Return a body's results and what was watched in it, to pass both out of a transform."""
        return self._apart(lambda: self.run(body, arrays))

    def _apart(self, compute: Callable[[], list[Array]]) -> tuple[list[Array], list[Array]]:
        outside, self.seen = self.seen, []
        try:
            return compute(), [each.array for each in self.seen]
        finally:
            self.seen = outside

    def watches_in(self, body: Body) -> list[Watch]:
        """Return what `run` will see in a body, in order."""
        watches: list[Watch] = []
        for equation in body.equations:
            watches += self.watches.get(equation, ())
            watches += flattened(map(self.watches_in, equation.bodies))
        return watches

    def fit(self, array: Array, like: Value) -> Array:
        """Give an array's constant axes the lengths that another value's dimensions have now."""
        if not any(like.dims):
            return array
        return with_shape(array, self.widths.shape(like.dims, np.shape(array)))

    def is_resized(self, equation: Equation) -> bool:
        """Tell whether an operand or a result of an equation has a new shape."""
        operands = (
            equation.op.inputs if equation.op else [value.dims for value in equation.operands]
        )
        results = [value.dims for value in equation.results]
        return any(map(self.widths.change, [*operands, *results]))

    def _changes(self, equation: Equation) -> bool:
        if equation not in self._is_changed:
            inside = flattened(body.equations for body in equation.bodies)
            is_special = equation in self.numbers or equation in self.watches
            self._is_changed[equation] = (
                is_special or self.is_resized(equation) or any(map(self._changes, inside))
            )
        return self._is_changed[equation]

    def _compiled(
        self, evaluate: Callable[[list[Array]], list[Array]], body: Body, arrays: list[Array]
    ) -> list[Array]:
        """Evaluate some equations in a `jit` of their own, whose code is freed with it."""
        results, watched = jax.jit(lambda arrays: self._apart(lambda: evaluate(arrays)))(arrays)
        self.seen += map(Seen, self.watches_in(body), watched)
        return list(results)

    def _evaluate(self, equation: Equation, arrays: list[Array]) -> list[Array]:
        if not self._changes(equation):
            return bind(equation.eqn, arrays)
        for watch in self.watches.get(equation, ()):
            self.seen.append(Seen(watch, arrays[watch.operand]))
        known = PRIMITIVES[equation.name]
        if isinstance(known, HigherOrderPrimitive):
            return known.evaluate(self, equation, list(map(self.fit, arrays, equation.operands)))
        assert equation.op is not None  # Without a rule its axes are fixed, and a set was refused.
        for operand, value in self.numbers.get(equation, {}).items():
            arrays[operand] = value.filled(arrays[operand])
        new = self._resized(equation, equation.op)
        arrays = list(map(with_shape, arrays, new.operands))
        for number, axis in equation.op.counters.items():
            arrays[number] = jax.lax.broadcasted_iota(
                arrays[number].dtype, new.operands[number], axis
            )
        return bind(equation.eqn, arrays, **known.resize(new))

    def _resized(self, equation: Equation, op: Operation) -> Resized:
        operands = [self.widths.shape(dims, op.shape(i)) for i, dims in enumerate(op.inputs)]
        results = []
        for number, result in enumerate(equation.results):
            results.append(self.widths.shape(result.dims, op.result_shape(number)))
        return Resized(op, self.widths, operands, results)


def with_shape(array: Array, shape: Shape) -> Array:
    """Change the lengths of axes along which an array is constant."""
    old = getattr(array, "shape", ())
    if old == shape:
        return array
    axes, sharding = axes_that_differ(old, shape), jax.typeof(array).sharding
    is_sharded = is_explicit(sharding) and any(sharding.spec[axis] for axis in axes)
    if is_sharded:  # One element cannot be sliced from an axis that is split.
        spec = [None if axis in axes else names for axis, names in enumerate(sharding.spec)]
        array = jax.sharding.reshard(
            array, sharding.update(spec=sharding.spec.update(partitions=spec))
        )
    for axis in axes:
        array = jax.lax.slice_in_dim(array, 0, 1, axis=axis)
    out_sharding = sharding if is_sharded else None
    return jax.lax.broadcast_in_dim(array, shape, range(len(shape)), out_sharding=out_sharding)


def bind(eqn: JaxprEqn, arrays: Sequence[Array], **changed: Any) -> list[Array]:
    """Apply an equation's primitive, with some other parameters."""
    primitive = eqn.primitive
    params: Any = primitive.get_bind_params({**eqn.params, **changed})
    functions = []
    if isinstance(params, tuple):  # Older versions of JAX pass a call's functions by position.
        functions, params = params
    results = primitive.bind(*functions, *arrays, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def _as_traced(eqn: JaxprEqn) -> Iterator[None]:
    """Keep an equation's line, names and context, for errors, for profiles and for a next round."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield
