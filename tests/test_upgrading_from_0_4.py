"""Each step from release 0.4.0, in the page on upgrading, gives the result that it promises."""

import shutil

import jax
import networks
import numpy as np
import optax
import pytest
import zoo
from safetensors.numpy import load_file

import varpath as vp


def test_the_steps_for_logs(tmp_path):
    log = tmp_path / "log.jsonl"
    for seed, step, loss in [(0, 0, 9), (0, 1, 8), (0, 2, 7), (1, 1, 5)]:
        vp.append_jsonl(log, {"seed": seed, "step": step, "loss": loss})
    with pytest.raises(vp.MismatchError):
        vp.read_columns(log, by="step")
    assert vp.read_columns(log, by="step", rewind=True)["loss"].tolist() == [9, 5]
    assert vp.read_columns(log, by="step", rewind=False)["loss"].tolist() == [9, 5, 7]
    assert vp.read_columns(log, by=("seed", "step"))["loss"].tolist() == [9, 8, 7, 5]


W = np.arange(6, dtype="float32").reshape(3, 2)


def test_a_checkpoint_is_deleted_before_a_smaller_one_takes_its_place(tmp_path):
    conversion, folder = vp.Conversion([("h.{i}.w", "/w")]), tmp_path / "model"
    conversion.save({"w": W}, folder)
    with pytest.raises(vp.MismatchError):
        conversion.save({"w": W[:2]}, folder)
    shutil.rmtree(folder)
    conversion.save({"w": W[:2]}, folder)
    zoo.assert_same(conversion.load({"w": W[:2]}, folder), {"w": W[:2]})


@pytest.mark.parametrize(
    ("rule", "names"), [(("fc{i}.weight", "/fc{i}"), "12"), (("fc3.weight", None), "123")]
)
def test_a_rule_says_whether_a_layer_was_removed(rule, names, tmp_path):
    conversion = vp.Conversion([rule, vp.Rule("{name*}.weight", "/{name*}", optional=True)])
    like = {f"fc{i}.weight": W for i in "123"}
    conversion.save({"fc1": W, "fc2": W}, tmp_path, like=like)
    assert sorted(load_file(tmp_path / "model.safetensors")) == [f"fc{i}.weight" for i in names]


def test_static_fields_are_left_out_of_a_dict():
    text = vp.to_json(vp.to_dict(zoo.Struct(1, 2, note={"top": 5})))
    assert vp.from_json(text, zoo.Struct(0, 0, note={"top": 1})) == zoo.Struct(1, 2, {"top": 1})


def test_model_state_is_named_beside_the_weights():
    variables = {"params": {"w": W}, "perturbations": {"h": W}}
    assert vp.size(variables, where=[vp.weights, "perturbations"]) == 12


def test_a_predicate_splits_its_path():
    for predicate in (
        lambda p, _: p.endswith("/bias"),
        lambda p, _: vp.split_path(p)[-1] == "bias",
    ):
        assert vp.size(zoo.params(), where=predicate) == 18


def with_statistics(seed):
    params = {"norm": {"scale": W[0] + seed}}
    opt_state = jax.tree.map(lambda x: x + seed, optax.adam(0.1).init(params))
    return {"params": params, "batch_stats": {"norm": {"var": W[1] + seed}}, "opt_state": opt_state}


def test_transfer_replaces_the_weights_alone():
    state, fresh = with_statistics(1), {"params": with_statistics(0)["params"]}
    assert vp.diff(state, vp.transfer(state, fresh, where="/params")).value == (
        "/params/norm/scale",
    )


def test_statistics_and_a_count_are_copied_back():
    state = with_statistics(1)
    result = vp.reset(state, "/params", with_statistics(0))
    assert not vp.diff(result, with_statistics(0))
    result = vp.transfer(result, state, where=["batch_stats", "count"])
    assert vp.diff(result, with_statistics(0)).value == (
        "/batch_stats/norm/var",
        "/opt_state/0/count",
    )


def test_the_steps_of_members_are_copied_back():
    def population(steps):
        opt_state = optax.sgd(0.1, momentum=0.9).init({"w": W})
        return {"params": {"w": W}, "opt_state": opt_state, "step": np.array(steps)}

    state, fresh = population([5, 6, 7]), population([0, 0, 0])
    for result, steps in [
        (vp.take(state, [2, 2, 0], {"params": 0}), [7, 7, 5]),
        (vp.reset(state, "/params", fresh, when=[True, False, True]), [0, 6, 0]),
    ]:
        assert result["step"].tolist() == steps
        assert vp.transfer(result, state, where="step")["step"].tolist() == [5, 6, 7]


def test_optimizers_is_an_argument_of_reset():
    q = {"w": W}
    fresh = {"q": q, "target": q, "opt": optax.trace(0.9).init(q)}
    result = vp.reset(jax.tree.map(lambda x: x + 1, fresh), "q", fresh, optimizers={"/opt": "/q"})
    assert vp.diff(result, fresh).value == ("/target/w",)


def test_statistics_are_drawn_by_a_call_that_selects_only_them():
    state = with_statistics(1)
    for where in ("norm", "batch_stats/norm"):
        state = vp.reinit(state, where, jax.nn.initializers.zeros, jax.random.key(0))
    assert vp.l2_norm(state, ["params", "batch_stats"]) == 0


def test_a_norm_says_whether_slots_are_meant():
    state = zoo.train_state()
    head, (_, mu, nu) = state.params["head"], state.opt_state[0]
    assert vp.l2_norm(state, vp.weights & "head") == pytest.approx(zoo.norm64(head))
    old = zoo.norm64([head, mu["head"], nu["head"]])
    assert vp.l2_norm(state, vp.with_slots("head")) == pytest.approx(old)


@pytest.mark.parametrize(
    "layer",
    [{"kernel": np.ones((3, 3, 16, 32))}, {"kernel": np.ones((9, 16, 32)), "bias": np.ones(32)}],
)
def test_a_convolution_is_drawn_with_batch_dims_of_zero(layer):
    arguments = layer, "kernel", jax.nn.initializers.glorot_normal(), jax.random.key(0)
    with pytest.raises(vp.MismatchError):
        vp.reinit(*arguments)
    drawn = vp.reinit(*arguments, batch_dims=0)["kernel"]
    assert drawn.std() == pytest.approx((9 * 24) ** -0.5, 0.05)


def test_an_unread_array_is_left_by_name():
    params = networks.members() | {"head": {"scale": np.ones(6)}}
    table = vp.find_units(networks.two_layers, params, networks.ROWS)
    smaller = vp.take(params, {"/up:1": [0]}, table, leave=vp.exact(*table.unused))
    assert (smaller["bias"].size, smaller["head"]["scale"].size) == (1, 6)


def test_a_mean_by_hand_is_recounted():
    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, networks.ROWS).values()
    mean = vp.take_fn(lambda p: p["bias"].sum() / 6, params, [0, 1], hidden, recount=True)
    assert mean(vp.take(params, [0, 1], hidden)) == pytest.approx(params["bias"][:2].mean())
