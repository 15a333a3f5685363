"""Every measure of a large leaf against NumPy in float64, with one special value in it."""

import jax.numpy as jnp
import numpy as np

import varpath as vp

VALUES = [1e3, np.nan, np.inf, -np.inf]
STATS = {
    "norm": lambda x, axis: np.sqrt((x**2).sum(axis)),
    "rms": lambda x, axis: np.sqrt((x**2).mean(axis)),
    "max_abs": lambda x, axis: np.abs(x).max(axis),
    "nonfinite": lambda x, axis: (~np.isfinite(x)).sum(axis),
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "zeros": lambda x, axis: (x == 0).sum(axis),
}


def check_measures(shape, value, place):
    clean = np.random.default_rng(0).normal(1, size=shape).astype("float32")
    for position in (0, clean.size // 2 + 3, clean.size - 1):
        special = clean.copy()
        special.flat[position] = value
        with np.errstate(invalid="ignore"):
            _check({"w": place(jnp.asarray(special))}, {"w": place(jnp.asarray(clean))})


def _check(tree, other):
    x, y = (np.asarray(t["w"], np.float64) for t in (tree, other))

    def close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=1e-6)

    for keep, axis in ((None, None), ({"w": 0}, 1), ({"w": 1}, 0)):
        stats = vp.group_stats(tree, 1, list(STATS), keep=keep)["/w"]
        for name, reference in STATS.items():
            close(stats[name], reference(x, axis))
        close(vp.group_stats(tree, 1, "max_abs", keep=keep)["/w"]["max_abs"], stats["max_abs"])
        close(vp.l2_norm(tree, keep=keep), STATS["norm"](x, axis))
        close(vp.group_norms(tree, 1, keep=keep)["/w"], STATS["norm"](x, axis))
        cosine = (x * y).sum(axis) / STATS["norm"](x, axis) / STATS["norm"](y, axis)
        close(vp.group_cosines(tree, other, 1, keep=keep)["/w"], cosine)
    close(vp.l2_norm(tree, batch_dims=1), STATS["norm"](x, 1))
    *_, low, high, nonfinite = vp.summarize(tree, stats=True).splitlines()[1].split()
    assert (low, high) == (f"{x.min():.3g}", f"{x.max():.3g}")
    assert int(nonfinite) == STATS["nonfinite"](x, None)
