"""Noticing that one random key is drawn from twice, so that the two draws are not independent."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from varpath._core.arrays.leaves import dtype_kind
from varpath._trace.dimensions.operation import Joiner
from varpath._trace.dimensions.reasons import KEY_REUSED
from varpath._trace.dimensions.values import Dims, Value


class _Name(NamedTuple):
    """Equal for two values that are computed in the same way from the same values."""

    number: int
    depth: int  # How many of the scans around it can change it.


class RandomKeys:
    """Names the keys of a program, and remembers what was drawn from each."""

    def __init__(self, joiner: Joiner) -> None:
        self.joiner = joiner
        self.drawn: dict[_Name, list[Dims]] = {}
        self.is_recomputing = False  # The backward pass of `jax.checkpoint` repeats its draws.
        self._names: dict[int, tuple[_Name, Value]] = {}  # The value keeps its id taken.
        self._numbers: dict[Hashable, int] = {}

    def name(self, value: Value) -> _Name:
        """Return a value's name. One of unknown origin is taken to differ from all others."""
        if id(value) not in self._names:
            self._give(value, id(value), len(self.joiner.loops))
        return self._names[id(value)][0]

    def _give(self, value: Value, recipe: Hashable, depth: int) -> None:
        number = self._numbers.setdefault(recipe, len(self._numbers))
        self._names[id(value)] = _Name(number, depth), value

    def name_results(self, eqn: JaxprEqn, operands: list[Value], results: list[Value]) -> None:
        """Name the results of an operation, if they may be keys or their data."""
        if not (results and _may_be_keys(eqn.outvars[0])):
            return
        recipe: list[Hashable] = [eqn.primitive, *eqn.params.items()]
        depth = 0
        for variable, operand in zip(eqn.invars, operands, strict=True):
            if isinstance(variable, Literal) and not operand.dims:
                recipe.append(repr(variable.val))
            else:
                recipe.append(self.name(operand))
                depth = max(depth, self.name(operand).depth)
        for number, result in enumerate(results):
            self._give(result, (number, *recipe), depth)

    def draw(self, eqn: JaxprEqn, key: Value, dims: Dims) -> None:
        """Note a draw. If it is the second from its key, fix both."""
        if not _may_be_keys(eqn.invars[0]):
            return
        name = self.name(key)
        # With the same key in each step of a scan, all its layers share these positions.
        self.joiner.spaces.add(dims + self.joiner.loops[: name.depth])
        earlier = self.drawn.get(name, [])
        if earlier and self.is_recomputing and _sizes(earlier[0]) == _sizes(dims):
            self.joiner.merge([earlier[0], dims])
            return
        self.drawn[name] = [*earlier, dims]
        if earlier:
            for each in self.drawn[name]:
                self.joiner.fix_all(each, KEY_REUSED)


def _may_be_keys(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    return dtype is not None and (dtype_kind(dtype) == "key" or dtype == np.uint32)


def _sizes(dims: Dims) -> list[int]:
    return [dim.size if dim else 1 for dim in dims]
