"""A cut model decodes step by step, with a cache of any batch and length."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import pytest
from flax import nnx
from networks import KEY, assert_close

import varpath as vp

KEEP = [2, 0]


class Decoder(nn.Module):
    heads: int = 3
    decode: bool = True

    @nn.compact
    def __call__(self, x):
        mask = None if self.decode else nn.make_causal_mask(x[..., 0])
        layer = nn.MultiHeadAttention(self.heads, qkv_features=5 * self.heads, decode=self.decode)
        return layer(x, mask=mask)


def step(variables, x):
    return Decoder().apply(variables, x, mutable="cache")


def with_cache(params, batch, length):
    return {"params": params, "cache": Decoder().init(KEY, jnp.zeros((batch, length, 4)))["cache"]}


PARAMS = networks.randomised(jax.eval_shape(Decoder().init, KEY, jnp.zeros((1, 1, 4)))["params"])
TREE = with_cache(PARAMS, 1, 7)
HEADS = vp.find_units(lambda *a: step(*a)[0], TREE, jnp.zeros((1, 1, 4))).find("query/bias", 0)


@pytest.mark.parametrize(("batch", "length"), [(1, 7), (2, 3), (3, 2)])
def test_linens_cache(batch, length):
    small_step = jax.jit(vp.take_fn(step, TREE, KEEP, HEADS))
    variables = vp.take(with_cache(PARAMS, batch, length), KEEP, HEADS)
    x, outputs = networks.inputs(batch, length, 4), []
    for t in range(length):
        y, cache = small_step(variables, x[:, t : t + 1])
        variables, outputs = variables | cache, [*outputs, y]
    whole = Decoder(2, decode=False).apply({"params": variables["params"]}, x)
    assert_close(jnp.concatenate(outputs, 1), whole)


def test_nnxs_cache():
    def build(heads, *shape):
        layer = nnx.MultiHeadAttention(heads, 4, 5 * heads, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache(shape)
        return layer

    def call(layer, x):
        return layer(x)

    layer = build(3, 1, 7, 4)
    heads = vp.find_units(call, layer, jnp.zeros((1, 1, 4))).find("query/bias", 0)
    smaller, x = vp.take(build(3, 2, 3, 4), KEEP, heads), networks.inputs(2, 3, 4)
    rebuilt = vp.transfer(build(2, 2, 3, 4), smaller)
    small_call = vp.take_fn(call, layer, KEEP, heads)
    for t in range(3):
        assert_close(small_call(smaller, x[:, t : t + 1]), rebuilt(x[:, t : t + 1]))


def test_the_units_of_a_cache_must_be_cut():
    uncut = with_cache(vp.take(TREE, KEEP, HEADS)["params"], 2, 3)
    with pytest.raises(vp.MismatchError, match=r"cached_key: expected \(2, 3, 2, 5\)"):
        vp.take_fn(step, TREE, KEEP, HEADS)(uncut, jnp.zeros((2, 1, 4)))


def test_a_cut_cache_as_an_argument_is_told_to_go_into_the_tree():
    def apart(tree, x, cache):
        return step(tree | {"cache": cache}, x)

    weights, x = {"params": PARAMS}, jnp.zeros((1, 1, 4))
    heads = vp.find_units(Decoder(decode=False).apply, weights, x).find("query/bias", 0)
    small_step, cut = vp.take_fn(apart, weights, KEEP, heads), vp.take(TREE, KEEP, HEADS)
    with pytest.raises(vp.MismatchError, match="(?s)argument cache/.*cached_key.*in the tree"):
        small_step({"params": cut["params"]}, x, cache=cut["cache"])
    with pytest.raises(KeyError):  # The batch has the new width by chance.
        vp.take_fn(lambda tree, x: tree["none"], weights, KEEP, heads)(cut, jnp.zeros(2))


def test_so_is_an_adapter_that_is_added_later():
    def adapted(p, x):
        return jnp.tanh(x @ (p["up"] + p["adapter"])) @ p["down"]

    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, networks.ROWS).values()
    later = vp.take(params, KEEP, hidden) | {"adapter": jnp.ones((4, 2))}
    with pytest.raises(vp.MismatchError, match="(?s)units: /adapter.*before the cut"):
        vp.take_fn(adapted, params, KEEP, hidden)(later, networks.ROWS)

    params = networks.weights(up=(4, 6), down=(6, 4), adapter=(4, 6))
    (hidden,) = vp.find_units(adapted, params, networks.ROWS).values()
    smaller, apply = vp.take(params, KEEP, hidden), vp.take_fn(adapted, params, KEEP, hidden)
    assert_close(apply(smaller, networks.ROWS), adapted(smaller, networks.ROWS))
