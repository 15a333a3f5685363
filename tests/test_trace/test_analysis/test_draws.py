"""Random numbers are noise only where they meet other arrays element by element."""

import functools

import jax
import jax.numpy as jnp
import networks
import pytest
from jax import lax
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


def sizes_with(first_key, second_key, key=KEY):
    def fn(p, x, key):
        h = dropout(first_key(key), x @ p["a"])
        return dropout(second_key(key), h @ p["b"]) @ p["c"]

    table = vp.find_units(fn, weights(a=(4, 6), b=(6, 5), c=(5, 2)), ROWS, key)
    return [units.size for units in table.values()]


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)])
@pytest.mark.parametrize(
    "derive",
    [
        lambda n, key: jax.random.split(key)[n],
        lambda n, key: jax.random.fold_in(key, n),
        lambda n, key: jax.random.key(n),
        lambda n, key: jax.random.fold_in(key, n) if n else key,
    ],
)
def test_dropout_fixes_nothing_unless_its_key_is_drawn_from_twice(derive, key):
    first, second = (functools.partial(derive, n) for n in (0, 1))
    assert sizes_with(first, second, key) == [6, 5]
    assert sizes_with(first, first, key) == []


def test_branches_and_recomputation_do_not_draw_twice():
    def branching(p, x):
        h = lax.cond(
            x.sum() > 0, lambda h: dropout(KEY, h), lambda h: dropout(KEY, -h), x @ p["up"]
        )
        return h @ p["down"]

    def recomputing(p, x):
        block = jax.checkpoint(lambda x: jnp.sin(dropout(KEY, x @ p["up"])) @ p["down"])
        return jax.value_and_grad(lambda x: block(x).sum())(x)

    for fn in (branching, recomputing):
        assert vp.find_units(fn, networks.members(), ROWS).find("up", 1).size == 6


def test_layers_that_share_their_noise_share_their_units():
    def batch_dims(key_of):
        def fn(p, x, key):
            def layer(x, own):
                return x + dropout(key_of(key, own[1]), x @ own[0]["up"]) @ own[0]["down"], None

            return lax.scan(layer, x, (p, jnp.arange(3)))[0]

        return vp.find_units(fn, networks.members(3), ROWS, KEY).find("up", 2).batch_dims

    assert (batch_dims(jax.random.fold_in), batch_dims(lambda key, _: key)) == (1, 0)
