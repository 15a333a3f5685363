"""Random numbers are noise only where they meet other arrays element by element."""

import jax
import jax.numpy as jnp
import networks
import pytest
from networks import ROWS, weights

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


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)])
@pytest.mark.parametrize("place", ["fixed", "tree", "input"])
def test_random_features_fix_their_axes(key, place):
    def fn(p, x, given):
        own = {"fixed": key, "tree": p["key"], "input": given}[place]
        features = jax.random.normal(own, (8, 6)) / p["scale"]
        return jnp.cos(x @ p["q"] @ features) @ p["out"]

    table = vp.find_units(fn, weights(q=(4, 8), scale=(), out=(6, 2)) | {"key": key}, ROWS, key)
    assert not table
    with pytest.raises(vp.NoMatchError, match="random numbers that `dot_general` uses"):
        table.find("q", 1)


def dropout(key, h):
    return jnp.where(jax.random.bernoulli(key, 0.5, h.shape), 2 * h, 0)


def test_a_key_among_the_inputs_leaves_noisy_weights_outgoing():
    def fn(p, x, key):
        return (x @ p["up"]) @ dropout(key, p["down"])

    (hidden,) = vp.find_units(fn, networks.members(), ROWS, KEY).values()
    assert hidden.outgoing.paths == ("/down",)
