"""Whose slot is it? Checked against `tx.init`, on every optimizer and wrapper that optax has."""

import typing

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from optimizers import ADAM, FACTORIES, build

import varpath as vp

P = {"w": jnp.arange(3.0)}
ORDER = [2, 0, 1]


# Their state does not have the parameters' shapes, so the only right answer is an error.
REFUSED = {
    *("adafactor", "scale_by_factored_rms", "sm3", "scale_by_sm3", "lbfgs", "scale_by_lbfgs"),
    *("flatten", "galore", "scale_by_galore", "scale_by_distance_over_gradients"),
}
MODELS = {
    "linen": (lambda: zoo.params(width=3), {"body": -1, "head/kernel": 0}),
    "nnx": (
        lambda: nnx.state(zoo.Net(width=3), nnx.Param),
        {("layers", "norm"): -1, "head/kernel": 0},
    ),
    "equinox": (
        lambda: zoo.arrays_only(eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))),
        {"layers/0": 0, "layers/1/weight": 1},
    ),
}


def anchored(axes, root):
    return {vp.Selector(where) & root: axis for where, axis in axes.items()}


def stamped(state, params):
    """Copy each parameter into the slots that end like it, so that values show a wrong cut."""
    values = dict(vp.flatten_with_paths(params))

    def stamp(path, leaf):
        alike = [x for end, x in values.items() if f"{end}/" in f"{path}/"]
        return alike[0] if alike and alike[0].shape == np.shape(leaf) else leaf

    return vp.tree_map_with_path(stamp, state)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning"
)  # Some of optax's names are on their way out.
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("optimizer", FACTORIES)
def test_take_gives_what_init_would(optimizer, model):
    make, axes = MODELS[model]
    tx = build(optimizer, FACTORIES[optimizer])

    def train_state(params):
        if optimizer == "lookahead":
            return {
                "params": optax.LookaheadParams.init_synced(params),
                "opt_state": stamped(tx.init(params), params),
            }
        return {"params": params, "opt_state": stamped(tx.init(params), params)}

    params = make()
    try:
        state = train_state(params)
    except (TypeError, ValueError, AttributeError):
        assert model != "linen"
        pytest.skip("optax cannot initialise this one on these containers")
    for indices in (ORDER, [2, 0]):
        if optimizer in REFUSED:
            with pytest.raises(vp.MismatchError, match="initialise this optimizer again"):
                vp.take(state, indices, anchored(axes, "/params"))
            continue
        cut = vp.take(state, indices, anchored(axes, "/params"))
        assert not vp.diff(cut, train_state(vp.take(params, indices, axes)))


def test_the_sweep_finds_the_optimizers():
    assert {"adamw", "lion", "muon", "masked", "multi_transform", "lookahead", "sm3"} <= {
        *FACTORIES
    }


def moments(state):
    return state[0].mu["w"].tolist()


def adam_of(params):
    return stamped(ADAM.init(params), params)


PAIR = {"actor": P, "actor_opt": adam_of(P), "critic": P, "critic_opt": adam_of(P)}
OWNERS = {"/actor_opt": "/actor", "/critic_opt": "/critic"}


@pytest.mark.parametrize(("cut", "other"), [("actor", "critic"), ("critic", "actor")])
def test_two_models_side_by_side_need_their_optimizers_named(cut, other):
    for call in (
        lambda: vp.take(PAIR, ORDER, {f"/{cut}/w": 0}),
        lambda: vp.mask(PAIR, vp.with_slots(f"/{cut}")),
    ):
        with pytest.raises(vp.MismatchError, match=r"(?s)any of /actor, /critic.*optimizers="):
            call()
    result = vp.take(PAIR, ORDER, {f"/{cut}/w": 0}, optimizers=OWNERS)
    assert (moments(result[f"{cut}_opt"]), moments(result[f"{other}_opt"])) == (ORDER, [0, 1, 2])
    chosen = vp.to_dict(PAIR, where=vp.with_slots(f"/{cut}", optimizers=OWNERS), sep="/")
    assert list(chosen) == [f"{cut}/w", f"{cut}_opt/0/mu/w", f"{cut}_opt/0/nu/w"]


def test_owners_that_give_the_same_result_are_no_ambiguity():
    result = vp.take(PAIR, ORDER, {"/(actor|critic)/w": 0})
    assert moments(result["actor_opt"]) == moments(result["critic_opt"]) == ORDER
    units = vp.with_slots(vp.along([1], {"/(actor|critic)/w": 0}))
    assert vp.size(PAIR, where=units) == 6
    unlike = vp.with_slots(vp.along([0], {"/actor/w": 0}) | vp.along([1], {"/critic/w": 0}))
    with pytest.raises(vp.MismatchError, match="could belong"):
        vp.size(PAIR, where=unlike)


def test_shapes_and_neighbours_settle_the_owner():
    wide = {"w": jnp.arange(5.0)}
    tree = {"a": P, "a_opt": adam_of(P), "b": wide, "b_opt": adam_of(wide)}
    assert vp.diff(tree, vp.take(tree, ORDER, {"/a": 0})).value == (
        "/a/w",
        "/a_opt/0/mu/w",
        "/a_opt/0/nu/w",
    )
    pairs = [(P, adam_of(P)), (P, adam_of(P))]
    assert [moments(s) for _, s in vp.take(pairs, ORDER, {"/1/0": 0})] == [[0, 1, 2], ORDER]
    with pytest.raises(vp.MismatchError, match="could belong"):
        vp.take({"online": P, "target": (P, adam_of(P))}, ORDER, {"/online": 0})


def test_in_a_train_state_params_own_the_slots():
    state = {"ema": P, "opt_state": adam_of(P), "params": P}
    assert moments(vp.take(state, ORDER, {"/ema": 0})["opt_state"]) == [0, 1, 2]
    assert moments(vp.take(state, ORDER, {"/params": 0})["opt_state"]) == ORDER


def test_an_optimizer_of_a_sub_tree_or_of_a_bare_array_is_cut():
    params = {"body": {"v": jnp.ones(2)}, "head": P}
    assert moments(vp.take((params, adam_of(P)), ORDER, {"/0/head": 0})[1]) == ORDER
    state = {"params": params, "opt_state": adam_of(P)}
    assert moments(vp.take(state, ORDER, {"/params/head": 0})["opt_state"]) == ORDER
    w = P["w"]
    bare = (w, (ADAM.init(w)[0]._replace(mu=w), ()))
    assert vp.take(bare, ORDER, {"/0": 0})[1][0].mu.tolist() == ORDER


class Momentum(typing.NamedTuple):
    steps: int
    velocity: dict


def test_a_users_own_state_is_cut_or_refused():
    own = Momentum(0, P)
    assert (
        vp.take({"params": P, "opt_state": own}, ORDER, {"/params": 0})["opt_state"]
        .velocity["w"]
        .tolist()
        == ORDER
    )
    tree = {"p": P, "s": own}
    with pytest.raises(vp.MismatchError, match="/s/velocity: is laid out like /p"):
        vp.take(tree, ORDER, {"/p": 0})
    for owner, expected in (("/p", ORDER), (None, [0, 1, 2])):
        cut = vp.take(tree, ORDER, {"/p": 0}, optimizers={"/s": owner})
        assert cut["s"].velocity["w"].tolist() == expected


def test_flattened_state_is_refused_only_where_it_may_be_affected():
    params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    state = optax.flatten(ADAM).init(params)
    with pytest.raises(vp.MismatchError, match="/1/0/mu: is not laid out like any parameters"):
        vp.take((params, state), ORDER, {"/0/a": 0})
    tree = {"data": P, "run": {"params": params, "opt_state": state}}
    assert vp.take(tree, ORDER, {"data": 0})["data"]["w"].tolist() == ORDER


@pytest.mark.parametrize("where", ["/params/w", "w"])
def test_sm3_on_a_square_kernel_is_refused(where):
    params = {"w": jnp.ones((3, 3))}
    with pytest.raises(vp.MismatchError, match="not laid out like"):
        vp.take({"params": params, "opt_state": optax.sm3(0.1).init(params)}, ORDER, {where: 0})


@pytest.mark.parametrize("where", ["/params/b1", "b1"])
def test_a_parameter_named_like_a_hyperparameter_is_cut(where):
    tx = optax.inject_hyperparams(optax.adam)(0.1)
    state = {"params": {"b1": jnp.ones(3)}, "opt_state": tx.init({"b1": jnp.ones(3)})}
    cut = vp.take(state, [0, 1], {where: 0})
    chex.assert_trees_all_equal(cut["opt_state"], tx.init({"b1": jnp.ones(2)}))
    assert vp.size(state, where=vp.with_slots(vp.along([0], {where: 0}))) == 3


def test_with_slots_takes_the_moments_of_nnx_layers():
    def pair(seed):
        model = zoo.Net(seed)
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    used = vp.tree_map(lambda x: x + 1, pair(0), where="mu|nu")
    result = vp.reset(used, vp.with_slots(nnx.Linear), pair(1))
    assert vp.l2_norm(result, where=vp.Selector("mu|nu") & ["head", "layers"]) == 0
    assert not vp.diff(result, used, where="norm")


def test_whole_slots_of_another_shape_are_selected_but_not_their_units():
    state = zoo.train_state(tx=optax.adafactor(0.1, min_dim_size_to_factor=2), steps=0)
    chosen = vp.flatten_with_paths(state, where=vp.with_slots("/params/head/kernel"))
    assert [path.split("/")[-3] for path, _ in chosen] == ["params", "v_row", "v_col", "v"]
    with pytest.raises(vp.MismatchError, match="this slot is"):
        vp.mask(state, vp.with_slots(vp.along([0], {"/params/head/kernel": 0})))


def test_bad_optimizers_are_refused():
    with pytest.raises(vp.NoMatchError, match="'/actor_op'.*Did you mean /actor_opt"):
        vp.take(PAIR, ORDER, {"/actor": 0}, optimizers={"/actor_op": "/actor"})
    with pytest.raises(vp.VarpathError, match="optimizers is"):
        vp.with_slots("w", optimizers=["/a"])
    assert (
        repr(vp.with_slots("w", optimizers={"/a": "/b"}))
        == "with_slots('w', optimizers={'/a': '/b'})"
    )


def test_a_named_tuples_name_changes_nothing():
    class EnvState(typing.NamedTuple):
        reward: jax.Array

    cut = vp.take({"p": P, "env": EnvState(P["w"])}, ORDER, {"/p": 0})
    assert (cut["p"]["w"].tolist(), cut["env"].reward.tolist()) == (ORDER, [0, 1, 2])


def test_with_slots_needs_an_optimizer_that_is_known_or_named():
    tree = {"weights": P, "momentum": P}
    with pytest.raises(vp.MismatchError, match="no optimizer state.*optimizers="):
        vp.size(tree, where=vp.with_slots("weights"))
    assert vp.size(tree, where=vp.with_slots("weights", optimizers={"/momentum": "/weights"})) == 6
    assert vp.size((P, optax.sgd(0.1).init(P)), where=vp.with_slots("w")) == 3


def test_with_slots_on_the_right_still_asks_about_the_parameters():
    state = zoo.train_state()
    slots = vp.Selector("opt_state") & vp.with_slots(lambda path, _: path == "/params/head/bias")
    assert vp.size(state, where=slots) == 10


def agent(shape, seed):
    critic = {"head": {"bias": jnp.full(1, seed), "kernel": jnp.full((2, 1), seed)}}
    alpha = jnp.full(shape, seed)
    return {
        "critic": {"params": critic, "target": critic, "opt_state": adam_of(critic)},
        "discount": 0.99,
        "log_alpha": alpha,
        "of_alpha": jax.tree.map(lambda x: x + int(seed), ADAM.init(alpha)),
    }


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_state_for_one_bare_array_belongs_to_the_leaf_with_no_other_optimizer(shape):
    used = agent(shape, 1.0)
    moments = ["of_alpha/0/mu", "of_alpha/0/nu"]
    assert list(vp.to_dict(used, vp.with_slots("log_alpha"), sep="/")) == ["log_alpha", *moments]
    assert vp.size(used, where=vp.with_slots("head") & "of_alpha") == 0
    two = used | {"log_beta": used["log_alpha"]}
    with pytest.raises(vp.MismatchError, match="any of /log_alpha, /log_beta"):
        vp.mask(two, vp.with_slots("log_beta"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("optimizer", sorted(FACTORIES.keys() - {"flatten"}))
def test_an_optimizers_own_scalars_are_no_slots_of_a_scalar(optimizer):
    params = {"b": jnp.ones(2), "w": jnp.ones((2, 2))}
    tree = {
        "p": params,
        "s": build(optimizer, FACTORIES[optimizer]).init(params),
        "t": jnp.ones(()),
    }
    assert list(vp.to_dict(tree, vp.with_slots("/t"))) == ["t"]
