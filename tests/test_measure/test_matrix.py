import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

HIDDEN = {"body": -1, "head/kernel": 0}


def by_hand(params):
    body, head = params["body"], params["head"]
    return np.hstack([body["bias"][:, None], body["kernel"].T, head["kernel"]]).astype(np.float64)


def test_the_cost_matrix_matches_the_units_of_two_models():
    import scipy.optimize

    a, order = zoo.params(), np.random.default_rng(0).permutation(13)
    b = zoo.Pair(**vp.take(a, order, HIDDEN))  # Its head comes first.
    cost = vp.unit_matrix(b, HIDDEN) @ vp.unit_matrix(a, HIDDEN).T
    np.testing.assert_allclose(cost, by_hand(b._asdict()) @ by_hand(a).T, atol=2e-2)
    assert scipy.optimize.linear_sum_assignment(cost, maximize=True)[1].tolist() == order.tolist()


def test_l1_and_taylor_scores_under_jit_and_grad(strict):
    params, grads = zoo.params(0), zoo.params(1)

    @jax.jit
    def scores(params, grads):
        weights = vp.unit_matrix(params, HIDDEN)
        return abs(weights).sum(-1), (weights * vp.unit_matrix(grads, HIDDEN)).sum(-1)

    l1, taylor = scores(params, grads)
    np.testing.assert_allclose(l1, abs(by_hand(params)).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(taylor, (by_hand(params) * by_hand(grads)).sum(-1), atol=1e-5)
    slope = jax.grad(lambda params: scores(params, grads)[1].sum())(params)
    zoo.assert_same(slope, vp.tree_map(jnp.zeros_like, grads, where="head/bias"))


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_the_rows_have_the_norms_of_the_units(batch_dims):
    tree = {"square": zoo.normal(0, 2, 3, 3), "fused": zoo.normal(1, 2, 13).astype(jnp.bfloat16)}
    axes = {"square": (1, 2), "fused": vp.Axis(1, outer=2, inner=2, start=1)}
    matrix = vp.unit_matrix(tree, axes, batch_dims=batch_dims)
    assert (matrix.shape, matrix.dtype) == ([(3, 20), (2, 3, 10)][batch_dims], np.float32)
    norms = vp.l2_norm(tree, keep=axes, batch_dims=batch_dims)
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=-1), norms, rtol=1e-6)


@pytest.mark.parametrize(
    ("tree", "where", "message", "fix"),
    [
        (zoo.train_state(), None, "would mix its weights with optimizer state", "/params"),
        (zoo.params() | {"a": {"body": np.arange(13)}}, None, "where=floating", vp.floating),
        (zoo.params(), "head/bias", "no leaf in common", None),
    ],
)
def test_what_is_refused(tree, where, message, fix):
    with pytest.raises(vp.MismatchError, match=message):
        vp.unit_matrix(tree, HIDDEN, where=where)
    assert vp.unit_matrix(tree, HIDDEN, where=fix).shape == (13, 13)
