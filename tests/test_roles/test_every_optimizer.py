"""Each of optax's optimizers is asked how it behaves, so that a new kind fails a test."""

import re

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


def used(fresh):
    """Change every number, as long training would."""

    def change(leaf):
        if zoo.is_key(leaf):
            return leaf
        return ~np.asarray(leaf) if np.result_type(leaf) == np.bool_ else leaf + 7

    return jax.tree.map(change, fresh)


def kept(result, fresh):
    """Return the paths at which a result is not fresh, found without varpath."""
    pairs = zip(jax.tree.leaves_with_path(result), jax.tree.leaves(fresh), strict=True)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/")
        for (path, a), b in pairs
        if not (zoo.is_key(a) or np.array_equal(a, b))
    }


@pytest.mark.parametrize("name", FACTORIES)
def test_a_layer_is_reset_unless_its_optimizer_needs_a_count_of_zero(name):
    fresh = new_state(build(name, FACTORIES[name]))
    state = used(fresh)
    if name.removeprefix("scale_by_") in ("acprop", "adopt", "galore"):
        with pytest.raises(vp.MismatchError, match="an optimizer of its own"):
            vp.reset(state, "head", fresh)
    elif name == "flatten":
        with pytest.raises(vp.MismatchError, match="not laid out like"):
            vp.reset(state, "head", fresh)
    else:
        where = "head" if name.endswith("sm3") else "/params/head"
        others = {path for path in kept(state, fresh) if "head" not in path.split("/")}
        assert kept(vp.reset(state, where, fresh), fresh) == others


# The fields that stay when all weights are reset. They drive a schedule, or serve no one weight.
STAYING = {
    "MultiSteps": {"mini_step", "gradient_step"},
    "add_noise|noisy_sgd|apply_every|scale_by_schedule|(scale_by_)?madgrad": {"count"},
    "(scale_by_)?ademamix": {"count_m2"},
    "(scale_by_)?simplified_ademamix": {"t"},
    "apply_if_finite": {"notfinite_count", "last_finite", "total_notfinite"},
    "conditionally_.*": {"step"},
    "lookahead|sam": {"steps_since_sync"},
    "(scale_by_)?muon": {"ns_coeffs"},
    "sophia": {"key"},
    "snapshot": {"one"},
    "monitor": {"norm"},
    "dadapt_adamw|prodigy": {"count", "estim_lr", "numerator_weighted"},
    "momo.*": {"count", "barf", "gamma", "lb"},
    "mechanize": {"count", *"rmvs"},
    "schedule_free.*": {"b1", "weight_sum", "step_count", "max_lr"},
    "inject_.*": {"count", "learning_rate", "b1", "b2", "eps", "eps_root"},
    "reduce_on_plateau": {
        "scale",
        "best_value",
        "avg_value",
        "count",
        "plateau_count",
        "cooldown_count",
    },
    ".*(lbfgs|linesearch)": {
        *("count", "weights_memory", "learning_rate", "value"),
        *("num_linesearch_steps", "decrease_error", "curvature_error"),
    },
}


@pytest.mark.parametrize("name", FACTORIES)
def test_resetting_all_weights_gives_a_really_fresh_optimizer(name):
    fresh = new_state(build(name, FACTORIES[name]), PARAMS | {"bias": zoo.normal(2, 3)})
    result = vp.reset(used(fresh), vp.weights, fresh)
    staying = next((x for names, x in STAYING.items() if re.fullmatch(names, name)), set())
    assert {path.rpartition("/")[2] for path in kept(result.opt_state, fresh.opt_state)} <= staying
    assert not kept(result.params, fresh.params)
    assert result.step == 7
    for state in jax.tree.leaves(result.opt_state, lambda x: isinstance(x, optax.ScaleByAdamState)):
        assert not isinstance(state, optax.ScaleByAdamState) or state.count == 0


@pytest.mark.parametrize("name", ["prodigy", "madgrad", "scale_by_schedule", "noisy_sgd"])
def test_a_counter_that_may_drive_a_schedule_stays(name):
    fresh = new_state(build(name, FACTORIES[name]))
    assert optax.tree.get(vp.reset(used(fresh), vp.weights, fresh).opt_state, "count") == 7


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
