"""Each of optax's optimizers is asked how it behaves, so that a new kind fails a test."""

import jax
import numpy as np
import optax
import pytest
import zoo
from flax.training.train_state import TrainState
from optimizers import FACTORIES, build

import varpath as vp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Some names are going.
PARAMS = {"body": zoo.normal(0, 3, 3), "head": zoo.normal(1, 3, 3)}


def new_state(tx, params=PARAMS):
    return TrainState.create(apply_fn=None, params=params, tx=tx)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_layer_is_reset_unless_its_optimizer_needs_a_count_of_zero(name):
    state = new_state(build(name, FACTORIES[name]))
    if name.removeprefix("scale_by_") in ("acprop", "adopt", "galore"):
        with pytest.raises(vp.MismatchError, match="an optimizer of its own"):
            vp.reset(state, "head", state)
    elif name == "flatten":
        with pytest.raises(vp.MismatchError, match="not laid out like"):
            vp.reset(state, "head", state)
    else:
        assert not vp.diff(vp.reset(state, "head", state), state)


@pytest.mark.parametrize("name", sorted({"acprop", "adopt", "galore"} & FACTORIES.keys()))
@pytest.mark.parametrize("body", [None, optax.adam(0.1), optax.adabelief(0.1)])
def test_an_optimizer_of_its_own_gives_a_layer_a_true_fresh_start(name, body):
    tx = build(name, FACTORIES[name])
    fresh = new_state(
        optax.multi_transform({"head": tx, "body": body or tx}, {k: k for k in PARAMS})
    )
    step = jax.jit(lambda state: state.apply_gradients(grads=PARAMS))
    restarted = vp.reset(step(step(fresh)), "head", fresh)
    vp.assert_close(step(step(restarted)), step(step(fresh)), where="head")
    if body:
        vp.reset(restarted, "/params/body", fresh)


@pytest.mark.parametrize("name", FACTORIES)
def test_parameters_are_replaced_unless_their_optimizer_keeps_a_copy(name):
    state = new_state(build(name, FACTORIES[name]))
    is_copied = any(np.array_equal(x, PARAMS["head"]) for x in zoo.floats(state.opt_state))
    source = {"params": {"head": PARAMS["body"]}}
    if is_copied or name == "mechanize":  # Which takes its copy in the first step.
        with pytest.raises(vp.MismatchError, match="keeps its own copy"):
            vp.transfer(state, source, where="/params/head")
    else:
        zoo.assert_same(
            vp.transfer(state, source, where="/params/head").params["head"], PARAMS["body"]
        )


def clipped_acprop(learning_rate):
    return optax.chain(optax.clip(1), optax.contrib.acprop(learning_rate))


def clipped_adabelief(learning_rate):
    return optax.chain(optax.clip(1), optax.adabelief(learning_rate))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda factory: optax.inject_hyperparams(factory)(0.1),
        lambda factory: optax.MultiSteps(factory(0.1), 2),
        lambda factory: optax.MultiSteps(factory(0.1), 2).gradient_transformation(),
        lambda factory: optax.apply_if_finite(factory(0.1), 2),
    ],
)
@pytest.mark.parametrize(
    ("needs_zero", "does_not"),
    [
        (optax.contrib.acprop, optax.adabelief),
        (optax.contrib.adopt, optax.adam),
        (clipped_acprop, clipped_adabelief),
    ],
)
def test_an_optimizer_that_needs_a_count_of_zero_is_seen_in_a_wrapper(wrap, needs_zero, does_not):
    with pytest.raises(vp.MismatchError, match="an optimizer of its own"):
        vp.reset(new_state(wrap(needs_zero)), "head", new_state(wrap(needs_zero)))
    fresh = new_state(wrap(does_not))
    assert not vp.diff(
        vp.reset(fresh.replace(params=PARAMS | {"head": -PARAMS["head"]}), "head", fresh), fresh
    )
