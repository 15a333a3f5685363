"""Measures of values whose squares float32 cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import varpath as vp

SCALES = [1e-36, 1e-20, 1e-10, 1.0, 1e19, 1e36]
VALUES = np.array([3.0, -4.0, 1.0, 0.0])
EXACT = {
    "norm": (np.linalg.norm, lambda x: x / np.linalg.norm(x)),
    "rms": (lambda x: np.linalg.norm(x) / 2, lambda x: x / np.linalg.norm(x) / 2),
    "std": (np.std, lambda x: (x - x.mean()) / x.std() / 4),
}


@pytest.mark.parametrize("name", EXACT)
def test_values_and_gradients_agree_with_float64(name):
    @jax.jit
    @jax.value_and_grad
    def measure(x):
        return vp.group_stats({"a": x[:1], "b": x[1:]}, 0, name)[""][name]

    for scale in SCALES:
        value, slopes = measure(jnp.asarray(scale * VALUES, "float32"))
        np.testing.assert_allclose(value, EXACT[name][0](scale * VALUES), rtol=1e-5)
        np.testing.assert_allclose(slopes, EXACT[name][1](scale * VALUES), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_each_row_has_its_own_range(dtype):
    rows = jnp.asarray(np.outer(SCALES, np.tile(VALUES, 600)), dtype)
    expected = np.linalg.norm(np.asarray(rows, "complex128"), axis=1)
    for norms in (
        vp.l2_norm(rows, batch_dims=1),
        vp.l2_norm([rows], keep={"0": 0}),
        jax.vmap(vp.l2_norm)(rows),
    ):
        np.testing.assert_allclose(norms, expected, rtol=1e-4)


def test_the_largest_floats_have_a_mean_and_an_rms():
    stats = vp.group_stats(jnp.full(4, 3e38), 0, ["mean", "rms", "norm", "std"])[""]
    np.testing.assert_allclose(list(stats.values()), [3e38, 3e38, np.inf, 0], rtol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_float64_has_its_whole_range_too(scale):
    assert float(vp.l2_norm(jnp.array([3.0, 4.0]) * scale)) / scale == pytest.approx(5)
