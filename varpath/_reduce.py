"""The compiled sums of squares under the norms."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from varpath._leaves import FLOATING, DType, kind_of

# Leaves up to this many elements are stacked by shape and reduced together, which
# compiles five times as fast. Larger ones run faster when reduced where they lie.
STACK_UP_TO = 2048
# XLA's time to compile a concatenation grows faster than its number of operands.
STACK_HEIGHT = 128


class Plan(NamedTuple):
    """Which leaves to reduce. Compiled code is keyed on this."""

    used: Sequence[int]
    groups: tuple[Sequence[int], ...]


def plan_for(groups: Sequence[Sequence[int]]) -> Plan:
    """Plan the norms of groups of leaf positions."""
    hashable = tuple(group if isinstance(group, range) else tuple(group) for group in groups)
    return Plan(hashable[0] if len(groups) == 1 else tuple(sorted(set().union(*groups))), hashable)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def reduce_groups(
    leaves: list[Any], plan: Plan, squared: bool, batch_dims: int, stack_up_to: int
) -> list[jax.Array | None]:
    """Compute each group's norm from the used leaves; `None` if none of its own is floating."""
    floating = {i: x for i, x in zip(plan.used, leaves, strict=True) if kind_of(x) in FLOATING}
    groups = ([floating[i] for i in group if i in floating] for group in plan.groups)
    return [_norm(group, squared, batch_dims, stack_up_to) if group else None for group in groups]


def _norm(leaves: list[jax.Array], squared: bool, batch_dims: int, stack_up_to: int) -> jax.Array:
    dtype = jnp.float64 if any(jnp.finfo(x.dtype).bits == 64 for x in leaves) else jnp.float32
    alike: dict[object, list[jax.Array]] = {}
    for i, leaf in enumerate(leaves):
        small = math.prod(leaf.shape[batch_dims:]) <= stack_up_to
        alike.setdefault((leaf.shape, leaf.dtype) if small else i, []).append(leaf)
    stacks = [
        pile[i : i + STACK_HEIGHT]
        for pile in alike.values()
        for i in range(0, len(pile), STACK_HEIGHT)
    ]
    total = functools.reduce(
        jnp.add,
        [
            _stacked_squares(stack, dtype, batch_dims)
            if len(stack) > 1
            else _dot(stack[0], stack[0], dtype, batch_dims)
            for stack in stacks
        ],
    )
    # The inner `where` keeps the square root's infinite slope at 0 out of the gradient.
    return total if squared else jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))


def _dot(a: jax.Array, b: jax.Array, dtype: DType, batch_dims: int) -> jax.Array:
    if kind_of(a) == "complex":
        return _dot(a.real, b.real, dtype, batch_dims) + _dot(a.imag, b.imag, dtype, batch_dims)
    products = jnp.square(a.astype(dtype)) if a is b else a.astype(dtype) * b.astype(dtype)
    return products.sum(tuple(range(batch_dims, a.ndim)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _stacked_squares(stack: list[jax.Array], dtype: DType, batch_dims: int) -> jax.Array:
    has_axis = stack[0].ndim > batch_dims
    values = jax.lax.concatenate(stack, batch_dims) if has_axis else jnp.stack(stack, batch_dims)
    return _dot(values, values, dtype, batch_dims)


@_stacked_squares.defjvp
def _slope(dtype: DType, batch_dims: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Leaf by leaf. The gradient of the stack would be cut up again, with a kernel for each cut.
    dots = [_dot(x, dx, dtype, batch_dims) for x, dx in zip(*primals, *tangents, strict=True)]
    return _stacked_squares(primals[0], dtype, batch_dims), 2 * functools.reduce(jnp.add, dots)
