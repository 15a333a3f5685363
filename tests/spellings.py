"""Ways to write a mean, a mask or a coefficient. Each maps `h`, with its units last, to an array.

`n` is the width that the code was written for. Only a coefficient ignores `h`'s own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import varpath as vp


def rows(h):
    """A mask of the examples, which is constant along the units."""
    return (np.arange(len(h)) != 1)[:, None]


def masked(h, count):
    mask = jnp.broadcast_to(rows(h), h.shape).astype(h.dtype)
    return (h * mask).sum() / count(mask.sum())


# In these, an axis along which the mask is constant gets a dimension.
MASK_STEPS = {
    "flattened": jnp.ravel,
    "concatenated": lambda mask: jnp.concatenate([mask, 2 * mask], -1),
    "padded": lambda mask: jnp.pad(mask, 8, constant_values=1),
    "through a custom derivative": jax.nn.softplus,
    "through a scan": lambda mask: lax.scan(lambda c, _: (c + 1, None), mask, length=2)[0],
    "through a while loop": lambda mask: lax.while_loop(lambda c: c.max() < 3, jnp.exp, mask),
}


def masked_after(step, h, n):
    mask = jnp.broadcast_to(rows(h), h.shape).astype(h.dtype)
    return (h * mask).sum() / step(mask).sum()


def statistics(h):
    tree = {"h": h, "few": h[0], "other": jnp.arange(3.0)}
    (stats,) = vp.group_stats(tree, 0, ["mean", "std", "rms"]).values()
    return sum(stats.values())


def scanned_means(h):
    return lax.scan(lambda total, row: (total + row.var(ddof=1), row.mean()), 0.0, h)[0]


# These give the rebuilt value and gradient with no option.
FOLLOWING = {
    "mean": lambda h, n: h - h.mean(-1, keepdims=True),
    "mean of everything": lambda h, n: h - h.mean(),
    "mean of means": lambda h, n: h.mean(-1).mean() + h.mean(0).mean(),
    "var of means": lambda h, n: h.mean(-1).var() + h.var(0).mean(),
    "var": lambda h, n: h / h.var(-1, keepdims=True),
    "std": lambda h, n: h / h.std(-1, ddof=1, keepdims=True),
    "two less": lambda h, n: h * h.var(ddof=2),
    "where": lambda h, n: h - h.mean(where=rows(h)) + h.var(where=rows(h), ddof=1),
    "nan forms": lambda h, n: jnp.nanmean(h, -1) + jnp.nanvar(h, -1) + jnp.nanstd(h),
    "average": lambda h, n: jnp.average(h, -1),
    "average of ones": lambda h, n: jnp.average(h, -1, jnp.ones(h.shape[-1])),
    "pmean": lambda h, n: jax.vmap(lambda u: u * lax.pmean(u, "u"), 1, 1, "u")(h),
    "in bfloat16": lambda h, n: h * (h > 0).astype("bfloat16").mean(),
    "standardize": lambda h, n: jax.nn.standardize(h),
    "under jit": lambda h, n: jax.jit(jnp.mean)(h * h),
    "under vmap": lambda h, n: jax.vmap(jnp.std)(h),
    "under checkpoint": lambda h, n: jax.checkpoint(lambda h: h / h.std(where=rows(h)))(h),
    "under scan": lambda h, n: scanned_means(h),
    "after a reshape": lambda h, n: jnp.stack([h, h * h], -1).reshape(len(h), -1).mean(-1),
    "mean of a sum": lambda h, n: h.sum(-1).mean(),
    "a mean over the batch": lambda h, n: -h.mean(0),
    "a mean of ones": lambda h, n: h * jnp.ones(h.shape).mean(),
    "our statistics": lambda h, n: statistics(h),
    "our norm": lambda h, n: vp.l2_norm([h, h[0]], squared=True) + vp.l2_norm(h),
    "mask": lambda h, n: masked(h, lambda count: count),
    "mask with maximum": lambda h, n: masked(h, lambda count: jnp.maximum(1, count)),
    "mask with clip": lambda h, n: masked(h, lambda count: jnp.clip(count, 1)),
    "mask with epsilon": lambda h, n: masked(h, lambda count: 1e-6 + count),
    "uniform softmax": lambda h, n: h * jax.nn.softmax(jnp.zeros_like(h)),
    "a root of the width": lambda h, n: h.sum(-1) / n**0.5,
    "another coefficient": lambda h, n: 0.3 * abs(h).sum(-1),
}
for name, step in MASK_STEPS.items():
    FOLLOWING[f"mask, {name}"] = functools.partial(masked_after, step)
if hasattr(jax.nn, "logmeanexp"):
    FOLLOWING["logmeanexp"] = lambda h, n: jax.nn.logmeanexp(h, -1)
    FOLLOWING["logmeanexp where"] = lambda h, n: jax.nn.logmeanexp(h, where=rows(h))

# Here `n` scales no sum over the units, so it is kept. In a gradient it may, and is asked about.
KEPT = {
    "a mean, scaled": lambda h, n: (h.mean(-1) + jnp.nanstd(h)) / n,
    "once it has met the units": lambda h, n: h * h.sum(-1, keepdims=True) / n,
    "once a constant has met them": lambda h, n: h * jax.nn.softmax(jnp.zeros_like(h)) / n,
}

# These are asked about. Called with the new width they are means, and with the old coefficients.
AMBIGUOUS = {
    "sum / n": lambda h, n: h.sum(-1) / n,
    "half": lambda h, n: 0.5 * h.sum(-1) / n,
    "negated": lambda h, n: -h.sum(-1) / n,
    "reciprocal": lambda h, n: (1 / n) * abs(h).sum(-1),
    "negative reciprocal": lambda h, n: h.sum(-1) * (-1 / n),
    "terms": lambda h, n: (h / n).sum(-1),
    "terms, in two sums": lambda h, n: (h * (1 / n)).sum(0).sum(),
    "all the terms": lambda h, n: (h**2).sum() * (1 / (len(h) * n)),
    "two sums": lambda h, n: h.sum(0).sum() / (len(h) * n),
    "two arrays": lambda h, n: (h.sum() + h[0].sum()) / ((len(h) + 1) * n),
    "one less": lambda h, n: (h**2).sum(-1) / (n - 1),
    "norm": lambda h, n: jnp.linalg.norm(h, axis=-1) ** 2 / n,
    "epsilon": lambda h, n: (h.sum(-1) + 1e-3) / n,
    "inverse": lambda h, n: jnp.sqrt(n / (h**2).sum(-1)),
    "after a mean": lambda h, n: h.sum(-1).mean() / n,
    "product": lambda h, n: h[0] @ h[0] / n,
    "uniform weights": lambda h, n: h @ jnp.full(h.shape[-1], 1 / n),
    "outer product": lambda h, n: (h[0][:, None] * h[0]).sum(0) / n,
    "an array": lambda h, n: h.sum(-1) / jnp.asarray(n),
    "an array less one": lambda h, n: h.sum(-1) / (jnp.float32(n) - 1),
    "in a jitted function": lambda h, n: jax.jit(jnp.divide)(h.sum(), n),
    "a count": lambda h, n: h * ((h > 0).sum() / n),
    "in a carry": lambda h, n: lax.scan(lambda c, row: (c + row.sum(), c), 0.0, h)[0] / n,
    "in a branch": lambda h, n: lax.cond(h[0].max() > 0, jnp.sum, jnp.max, h) / n,
    "a mask that meets nothing": lambda h, n: h.sum(-1) / jnp.ones(n).sum(),
    "a rectified mask that meets nothing": lambda h, n: h.sum(-1) / jax.nn.relu(jnp.ones(n)).sum(),
    "a flattened mask that meets nothing": lambda h, n: (
        h.sum() / jnp.broadcast_to(rows(h), (len(h), n)).ravel().sum()
    ),
    "ones beside the units": lambda h, n: jnp.concatenate([h[0], jnp.ones(n)]).mean(),
}
