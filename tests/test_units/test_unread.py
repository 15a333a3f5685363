"""`take` asks about the arrays that the model's function does not read."""

import jax
import jax.numpy as jnp
import networks
import optax
import pytest
import zoo
from networks import ROWS, assert_close, two_layers, weights

import varpath as vp

BACKWARDS = range(5, -1, -1)


def masked(p, x):
    return jnp.tanh(x @ p["up"] * 0 + p["token"]) @ p["down"]


def test_a_mask_token_is_asked_about_and_follows_once_fn_reads_it():
    params = networks.members() | weights(token=(1, 6))
    (hidden,) = vp.find_units(two_layers, params, ROWS).values()
    for kept in (BACKWARDS, [0, 1]):
        with pytest.raises(vp.MismatchError, match=r"(?s)/token: \(1, 6\) has an axis of 6.*reads"):
            vp.take(params, kept, hidden)
    zoo.assert_same(vp.take(params, range(6), hidden), params)

    (hidden,) = vp.find_units(lambda p, x: (two_layers(p, x), masked(p, x)), params, ROWS).values()
    assert_close(masked(vp.take(params, BACKWARDS, hidden), ROWS), masked(params, ROWS))


def test_leave_names_an_array_that_is_as_long_by_chance():
    params = networks.members() | weights(class_weights=(6,), other=(5,))
    state = {"params": params, "opt_state": optax.adam(0.1).init(params)}

    def fn(state, x):
        return two_layers(state["params"], x)

    (hidden,) = vp.find_units(fn, state, ROWS).values()
    with pytest.raises(vp.MismatchError, match="class_weights") as caught:
        vp.take(state, [0, 1], hidden)
    assert not any(path in str(caught.value) for path in ("/other", "opt_state"))
    smaller = vp.take(state, [0, 1], hidden, leave="class_weights")
    zoo.assert_same(vp.select(smaller, "class_weights"), vp.select(state, "class_weights"))
    assert vp.take_fn(fn, state, [0, 1], hidden)(smaller, ROWS).shape == (2, 4)
    with pytest.raises(vp.MismatchError, match="(?s)must be cut.*/params/bias"):
        vp.take(state, [0, 1], hidden, leave=["class_weights", "bias"])
    with pytest.raises(vp.NoMatchError):
        vp.take(state, [0, 1], hidden, leave="class_weight")


def test_haikus_batch_norm_is_cut_once_fn_runs_both_modes():
    hk = pytest.importorskip("haiku")

    def body(x, is_training):
        return hk.Linear(2)(hk.BatchNorm(True, True, 0.9)(hk.Linear(6)(x), is_training))

    net = hk.without_apply_rng(hk.transform_with_state(body))
    tree = networks.randomised(jax.eval_shape(lambda: net.init(networks.KEY, ROWS, True)))
    tree = tree[0], jax.tree.map(abs, net.apply(*net.init(networks.KEY, ROWS, True), ROWS, True)[1])
    (hidden,) = vp.find_units(lambda tree, x: net.apply(*tree, x, False)[0], tree, ROWS).values()
    with pytest.raises(vp.MismatchError, match="(?s)hidden.*both its modes"):
        vp.take(tree, BACKWARDS, hidden)

    def both_modes(tree, x):
        trained, state = net.apply(*tree, x, True)
        return trained, net.apply(*tree, x, False)[0], net.apply(tree[0], state, x, False)[0]

    (hidden,) = networks.check_guarantee(both_modes, tree, ROWS).values()
    assert vp.size(vp.take(tree, [0], hidden)[1]) == 6  # Two counters, and four statistics.
