"""Square roots of sums of squares, for values whose squares overflow or vanish."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from varpath._core.types import Array, Tree
from varpath._measure.reductions import Operand, Reduction, product, reduce_group, sum_of_squares


def root_of_squares(operands: Sequence[Operand], count: Array = 1.0) -> tuple[jax.Array, jax.Array]:
    """Return `sqrt(sum(x**2) / count)`, and the power of two that made the squares safe.

    For `[3e19, 4e19]` the first sum is infinite, so the values are multiplied by `2**-80` and
    summed again. Ordinary values have the scale 1, and are summed once. The gradient at 0 is 0.
    """
    forms = [operand._replace(leaves=(), mask=None) for operand in operands]
    leaves = [operand.leaves for operand in operands]
    masks = [operand.mask for operand in operands]
    return _root(forms, leaves, masks, jnp.asarray(count, operands[0].dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(
    forms: list[Operand], leaves: list[Tree], masks: list[Array | None], count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    operands = []
    for form, same_path, mask in zip(forms, leaves, masks, strict=True):
        operand = form._replace(leaves=same_path, mask=mask)
        if len(same_path) > 1:  # Joined here, so that XLA compiles that once for both passes.
            operand = operand._replace(leaves=[(operand.values(),)])
        operands.append(operand)

    def rescaled_squares(operand: Operand) -> jax.Array:
        values = operand.scaled(scale)
        return product(values, values)

    total = sum_of_squares(operands)
    scale = _safe_scale(total)
    total = jax.lax.cond(
        _any_in_batch(scale != 1),
        lambda: reduce_group(operands, rescaled_squares, Reduction.SUM),
        lambda: total,
    )
    return jnp.sqrt(total / count) / scale, scale


@jax.custom_batching.custom_vmap
def _any_in_batch(flags: jax.Array) -> jax.Array:
    """Give one answer for all of a `vmap`. With one for each member, `cond` would run both ways."""
    return jnp.any(flags)


@_any_in_batch.def_vmap
def _any_in_batch_vmap(size: int, is_batched: object, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_in_batch(flags), False


def _safe_scale(total: jax.Array) -> jax.Array:
    # The exponents are for float32, whose largest is 128. They leave room for 2**30 elements.
    times = jnp.finfo(total.dtype).maxexp // 128
    scale = jnp.ones_like(total)
    scale = jnp.where(total < 2.0 ** (-60 * times), 2.0 ** (70 * times), scale)
    return jnp.where(jnp.isinf(total), 2.0 ** (-80 * times), scale)


@_root.defjvp
def _root_jvp(forms: list[Operand], primals: Tree, tangents: Tree) -> Tree:
    leaves, masks, count = primals
    root, scale = _root(forms, leaves, masks, count)
    # The inner `where` keeps the division by 0 out of higher derivatives.
    inverse = jnp.where(root == 0, 0, 1 / jnp.where(root == 0, 1, root * scale))
    slopes = []
    for form, values, changes, mask in zip(forms, leaves, tangents[0], masks, strict=True):
        # Leaf by leaf, since the derivative of a concatenation would have to be split again.
        for (x,), (dx,) in zip(values, changes, strict=True):
            slopes.append(_slope(form, x, dx, mask, scale, inverse))
    return (root, scale), (functools.reduce(jnp.add, slopes) / count, jnp.zeros_like(scale))


@functools.partial(jax.jit, static_argnums=0)  # Leaves of one shape are traced once.
def _slope(
    form: Operand, x: Array, dx: Array, mask: Array | None, scale: Array, inverse: Array
) -> Array:
    operand = form._replace(leaves=[(x, dx)], mask=mask)
    direction = operand.times(operand.scaled(scale), inverse)
    return operand.reduce(product(direction, operand.values(1)), Reduction.SUM)
