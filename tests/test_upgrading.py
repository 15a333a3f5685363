"""Each step in the page on upgrading gives the result that it promises."""

import json
import os
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.training.train_state import TrainState

import varpath as vp

KEY = jax.random.key(0)
LECUN = jax.nn.initializers.lecun_normal()
W = zoo.normal(0, 4, 4)


@pytest.fixture(scope="module")
def pair():
    return zoo.train_state(0), zoo.train_state(1, steps=0)


def test_transfer_leaves_the_optimizer_alone(pair):
    state, fresh = pair
    result = vp.transfer(state, fresh, where="/params/head")
    zoo.assert_same(result.params["head"], fresh.params["head"])
    zoo.assert_same(result.opt_state, state.opt_state)


def test_a_count_is_reset_in_a_call_of_its_own(pair):
    state, fresh = pair
    result = vp.reset(vp.reset(state, "head", fresh), ["count", "step"], fresh)
    assert result.step == result.opt_state[0].count == 0
    zoo.assert_same(result.opt_state[0].mu["body"], state.opt_state[0].mu["body"])


def test_a_layer_gets_an_optimizer_of_its_own():
    tx = optax.multi_transform(
        {"head": optax.contrib.acprop(0.1), "rest": optax.contrib.acprop(0.1)},
        lambda params: vp.labels(params, {"head": "head"}, default="rest"),
    )
    state = vp.reset(zoo.train_state(0, tx), "head", zoo.train_state(1, tx, steps=0))
    assert [int(n) for _, n in vp.flatten_with_paths(state, "count")] == [0, 1]


def test_slots_are_drawn_by_a_call_that_selects_only_them(pair):
    drawn = vp.reinit(pair[0], "mu/head/kernel", jax.nn.initializers.ones, KEY)
    assert (drawn.opt_state[0].mu["head"]["kernel"] == 1).all()


def test_batch_dims_of_0_gives_the_old_draws():
    drawn = vp.reinit({"kernel": jnp.zeros((12, 64, 64))}, "kernel", LECUN, KEY, batch_dims=0)
    assert drawn["kernel"].std() == pytest.approx(0.036, rel=0.02)


def test_the_parameters_are_filled_and_the_optimizer_starts_again():
    state = zoo.train_state(0, optax.contrib.schedule_free_sgd(0.1))
    params = vp.transfer(state.params, zoo.params(1))
    state = TrainState.create(apply_fn=None, params=params, tx=state.tx)
    zoo.assert_same(state.opt_state.z, zoo.params(1))


def test_a_tree_without_the_copy_is_cut():
    both = {"online": zoo.params(0), "target": zoo.params(1)}
    x = jnp.ones(7)
    table = vp.find_units(lambda both: zoo.MLP().apply({"params": both["online"]}, x), both)
    cut = vp.take({"online": both["online"]}, [0, 5], table.find("online/body/bias", 0))
    assert cut["online"]["head"]["kernel"].shape == (2, 5)


def test_a_tuple_is_indices_and_bools_are_a_mask():
    tree = {"w": np.arange(4)}
    assert vp.take(tree, (1, 0, 1, 1), {"w": 0})["w"].tolist() == [1, 0, 1, 1]
    assert vp.take(tree, [True, False, True, True], {"w": 0})["w"].tolist() == [0, 2, 3]


def test_the_steps_for_selectors():
    params = zoo.params()
    assert vp.l2_norm(params, vp.optional(lambda path, _: path == "head")) == 0
    assert len(vp.flatten_with_paths(params, ["head", "kernel"])) == 3
    assert len(vp.flatten_with_paths(params, "head/kernel")) == 1
    layers = {"linear": 0, "linear_1": 1}
    assert vp.to_dict(layers, re.compile("linear*")) == {"linear": 0}
    assert vp.to_dict(layers, "linear.*") == layers


def test_statistics_are_scored_when_they_are_selected():
    variables = {"params": {"a": W, "b": W}, "batch_stats": {"var": jnp.full(4, 100.0)}}

    def apply(variables, x):
        return (
            x
            @ variables["params"]["a"]
            / variables["batch_stats"]["var"]
            @ variables["params"]["b"]
        )

    units = vp.find_units(apply, variables, W).find("a", 1)
    scores = [vp.l2_norm(variables, where, keep=units) for where in (None, "batch_stats")]
    squares = np.square(np.asarray(W, float))
    np.testing.assert_allclose(
        np.hypot(*scores), np.sqrt(squares.sum(0) + squares.sum(1) + 1e4), 1e-6
    )


def test_the_steps_for_measures(pair):
    scores = vp.l2_norm(pair[0], keep={"/params/body": -1})
    np.testing.assert_allclose(scores, vp.l2_norm(pair[0].params, keep={"body": -1}))
    assert vp.l2_norm(vp.tree_map(jnp.float32, [jnp.array([3, 4])])) == 5
    assert vp.diff(["a.json"], ["b.json"])
    narrow = jax.jit(lambda x: vp.transfer([jnp.int8(0)], [x.astype("int8")]))
    assert narrow(jnp.int32(300)) == [44]


def test_a_vector_of_an_equinox_model_with_dropout_opens():
    model, other = (
        eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=jax.random.key(seed)) for seed in (0, 1)
    )
    view = vp.FlatView(vp.tree_map(jnp.asarray, model, where=float))
    assert view.fingerprint == "ef38fed90efde162dfabe87dce9ca9ef"  # As 0.3.0 computed it.
    saved = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(other) if type(x) is not bool])
    opened = vp.transfer(model, view.unflatten(saved), where=vp.weights)
    np.testing.assert_array_equal(opened(W, W, W, key=KEY), other(W, W, W, key=KEY))


class Tied(nnx.Module):
    def __init__(self, seed):
        self.a = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))
        self.b = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))
        self.b.kernel = self.a.kernel


def test_a_vector_of_a_tied_nnx_model_opens():
    view = vp.FlatView(vp.to_dict(Tied(0)))
    assert view.fingerprint == "24ead1757648cfb02636f484f435d9c9"  # As 0.3.0 computed it.
    saved = jnp.concatenate([x.ravel() for x in jax.tree.leaves(Tied(1))])
    opened = vp.transfer(Tied(0), view.unflatten(saved))
    assert opened.a.kernel is opened.b.kernel
    assert not vp.diff(opened, Tied(1))


def test_the_steps_for_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step, loss in [(0, 9), (1, 8), (2, 7), (1, 5)]:
        vp.append_jsonl("./~/log.jsonl", {"step": step, "loss": loss})
    log = tmp_path / "~" / "log.jsonl"
    assert vp.read_columns(log, by="step", rewind=False)["loss"].tolist() == [9, 5, 7]
    assert json.loads(vp.to_json(vp.to_dict(zoo.Struct(1, 2)))) == {"head": 1, "body": 2}
    assert vp.from_json("16777217", jnp.float32(0), cast=True) == 16777216
    assert vp.from_json(vp.to_json(jnp.float16(0.1)), jnp.float16(0)) == jnp.float16(0.1)


def test_the_steps_for_checkpoints(tmp_path):
    conversion, tree = vp.Conversion([("{name}", "/{name}")]), {"a": W, "b": -W}
    original = tmp_path / "old" / "consolidated.safetensors"
    conversion.save(tree, original)
    conversion.save({"a": W + 1, "b": W}, original, where="a", like=original)
    conversion.save(tree, tmp_path / "new" / "model.safetensors", where="b", like=original)
    assert os.listdir(tmp_path / "new") == ["model.safetensors"]
    zoo.assert_same(conversion.load(tree, tmp_path / "new"), {"a": W + 1, "b": -W})


def test_the_steps_for_text_large_floats_and_long_names(tmp_path):
    assert json.loads(vp.to_json(np.array(["a", "b"]).tolist())) == ["a", "b"]
    assert vp.from_json("1e17", 0.0) == 1e17
    record = {"k" * 1001: 1}
    vp.append_jsonl(tmp_path / "log.jsonl", record)
    assert vp.read_jsonl(tmp_path / "log.jsonl") == [record]


def test_the_steps_for_units():
    params = {"up": W, "down": W.T}
    hidden = vp.find_units(lambda p, x: x @ p["up"] @ (2 * p["down"]), params, W).find("up", 1)
    assert hidden.outgoing.paths == ("/down",)
    assert vp.size(params, where=vp.along([0], hidden)) == 8
    zoo.assert_same(vp.take(params, [3, 0], {"up": 1})["up"], W[:, np.array([3, 0])])
