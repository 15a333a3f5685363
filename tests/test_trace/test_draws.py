"""Random numbers are noise only where they meet other arrays element by element."""

import jax
import pytest
from networks import weights

import varpath as vp

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: jax.random.normal(KEY, (6,)),
        lambda: jax.random.gamma(KEY, 2.0, (6,)),
        lambda: jax.random.beta(KEY, 2.0, 2.0, (6,)),
        lambda: jax.random.poisson(KEY, 2.0, (6,)),
    ],
)
def test_arrays_that_meet_one_draw_are_one_set(draw):
    def fn(p):
        z = draw()
        return (p["a"] * z).sum() - (p["b"] * z).sum()

    (units,) = vp.find_units(fn, weights(a=(6,), b=(6,))).values()
    assert units.paths == ("/a", "/b")
