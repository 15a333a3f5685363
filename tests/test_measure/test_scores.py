"""A unit's score comes from its weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.BatchNorm(True)(nn.Dense(3)(x)))


def linen():
    variables = Normed().init(jax.random.key(0), jnp.ones((1, 3)))
    return Normed().apply, variables, "batch_stats"


def nnx_model():
    model = zoo.Net(width=3)
    return (lambda model, x: model(x)), model, nnx.BatchStat


@pytest.mark.parametrize("make", [linen, nnx_model])
@pytest.mark.parametrize("under", [lambda f: f, jax.jit])
def test_a_running_variance_is_no_part_of_a_score(make, under):
    apply, tree, statistics = make()
    (units,) = vp.find_units(apply, tree, jnp.ones((2, 3))).values()
    tree = vp.tree_map(lambda x: 100 * x, tree, where="var")
    rows = np.asarray(vp.unit_matrix(vp.select(tree, ~vp.Selector(statistics)), units), "float64")
    expected = np.linalg.norm(rows, axis=1)
    assert rows.shape == (3, 8)
    for score in (
        lambda tree: vp.l2_norm(tree, keep=units),
        lambda tree: jnp.linalg.norm(vp.unit_matrix(tree, units), axis=1),
        lambda tree: vp.group_stats(tree, {"all": vp.exact(*units.paths)}, keep=units)["all"][
            "norm"
        ],
    ):
        np.testing.assert_allclose(under(score)(tree), expected, rtol=1e-5)
    np.testing.assert_allclose(vp.l2_norm(tree, keep=units, where=statistics), 100)


def test_channels_named_by_hand_are_scored_alike_but_layers_are_measured_whole():
    tree = {
        "params": {"norm": jnp.full((2, 1), 3.0)},
        "batch_stats": {"norm": jnp.full((2, 1), 4.0)},
    }
    np.testing.assert_allclose(vp.l2_norm(tree, keep={"norm": -1}), [18**0.5])
    np.testing.assert_allclose(vp.l2_norm(tree, keep={"norm": 0}), [5, 5])


def test_the_advice_on_slots_works():
    state = zoo.make("train_state")
    with pytest.raises(vp.MismatchError, match="where=weights"):
        vp.l2_norm(state, keep={"body": -1})
    scores = vp.l2_norm(state, keep={"body": -1}, where=vp.weights)
    zoo.assert_same(scores, vp.l2_norm(state.params, keep={"body": -1}))


def test_gradients_for_each_example():
    params, x = networks.members(), networks.inputs(5, 4)
    (hidden,) = vp.find_units(networks.two_layers, params, x).values()
    grads = jax.vmap(jax.grad(lambda p, x: networks.two_layers(p, x).sum()), (None, 0))(params, x)
    up, bias, down = (np.float64(grads[key]) ** 2 for key in ("up", "bias", "down"))
    scores = vp.l2_norm(grads, keep=hidden, batch_dims=1)
    np.testing.assert_allclose(scores, np.sqrt(up.sum(1) + bias + down.sum(2)), rtol=1e-5)
    assert vp.unit_matrix(grads, hidden, batch_dims=1).shape == (5, 6, 9)
    with pytest.raises(vp.MismatchError, match="other shapes"):
        vp.l2_norm(grads, keep=hidden)
