"""A dropout rate is no array element."""

import equinox as eqx
import jax
import numpy as np
import pytest
import zoo

import varpath as vp

KEY = jax.random.key(0)
ATTENTION = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, inference=True, key=KEY)
ARRAYS = zoo.arrays_only(ATTENTION)


@pytest.mark.parametrize("under", [lambda f: f, jax.jit, eqx.filter_jit])
def test_sizes_and_measures_pass_over_settings(under):
    def measures(model):
        cosine = vp.group_cosines(model, ARRAYS, 0)[""], vp.group_cosines(ARRAYS, model, 0)[""]
        vector = vp.destructure(model)[0]
        return vp.size(model), vp.l2_norm(model), vp.group_norms(model, 1), cosine, vector

    vp.assert_close(under(measures)(ATTENTION), measures(ARRAYS), check_dtype=False)
    assert vp.size(ATTENTION) == 64
    assert vp.l2_norm(ATTENTION) == pytest.approx(zoo.norm64(ARRAYS))


def test_a_round_trip_of_attention_can_be_called_inside_jit():
    x = zoo.normal(0, 3, 4)
    vector, restructure = vp.destructure(ATTENTION)
    assert restructure(2 * vector).dropout.p == 0.1
    output = jax.jit(lambda restructure, vector: restructure(vector)(x, x, x))(restructure, vector)
    np.testing.assert_allclose(output, ATTENTION(x, x, x), atol=1e-5)
    zoo.assert_same(restructure.view.flatten(ARRAYS), vector)
    zoo.assert_same(vp.FlatView(ARRAYS).flatten(ATTENTION), vector)
    assert (
        vp.FlatView(jax.eval_shape(lambda: ATTENTION)).fingerprint == restructure.view.fingerprint
    )


def test_axes_pass_over_settings_and_selectors_do_not():
    stacked = eqx.filter_vmap(lambda key: eqx.nn.MultiheadAttention(2, 4, key=key))
    layers = stacked(jax.random.split(KEY, 3))
    assert vp.l2_norm(layers, keep={...: 0}).shape == (3,)
    assert vp.size(vp.take(layers, [0, 2], {...: 0})) == 128
    assert vp.tree_map(lambda p: 2 * p, ATTENTION, where="dropout/p").dropout.p == 0.2


class Scaled(eqx.Module):
    weight: jax.Array
    scale: float
    rate: float = 0.5


@pytest.mark.parametrize("under", [lambda f: f, jax.jit, eqx.filter_jit])
def test_an_array_is_no_setting_whatever_its_annotation(under):
    model = Scaled(jax.numpy.float32([3]), jax.numpy.float32(4))
    assert under(vp.l2_norm)(model) == 5
    assert vp.size(jax.eval_shape(lambda: model)) == 2
