"""Ordinary calls that must simply work: with donation, odd names and missing folders."""

import abc
import inspect
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

SAME = vp.Conversion([("{x}", "/{x}")])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda tree, fresh: vp.reset(tree, "head", fresh),
        lambda tree, fresh: vp.reset(tree, vp.along([0], {"head": -1}), fresh),
        lambda tree, fresh: vp.transfer(tree, fresh, where="head"),
        lambda tree, fresh: vp.transfer(tree, fresh, resize="head"),
    ],
)
def test_donating_a_result_spares_the_source(replace, wrap):
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    tree, fresh = zoo.params(0), zoo.params(1)
    for _ in range(2):
        tree = step(wrap(replace)(tree, fresh))
    zoo.assert_same(fresh, zoo.params(1))
    assert tree["head"]["bias"][0] == fresh["head"]["bias"][0] + 1


def test_donating_a_load_spares_the_source_and_one_source_may_fill_two_leaves():
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    zeros = jnp.zeros(64)
    source, template = {"a": zeros, "b": zeros}, {"a": jnp.ones(64), "b": jnp.ones(64)}
    for fill in (SAME.load, vp.transfer, lambda tree, fresh: vp.reset(tree, None, fresh)):
        assert step(fill(template, source))["b"][0] == 1
    assert not zeros.any()


def test_a_predicate_sees_only_the_undecided_leaves():
    mlp = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))

    def is_matrix(path, leaf):
        return leaf.ndim > 1

    assert vp.size(mlp, where=vp.floating & is_matrix) == 20
    assert vp.size(mlp, where=~vp.floating | is_matrix) == 20
    assert vp.size(mlp, where=[~vp.floating, is_matrix]) == 20
    assert vp.size(mlp, where=vp.floating & (vp.Selector("0/bias") | ~vp.Selector(is_matrix))) == 6


def test_with_slots_on_the_right_still_asks_about_the_parameters():
    state = zoo.train_state()
    slots = vp.Selector("opt_state") & vp.with_slots(lambda path, _: path == "/params/head/bias")
    assert vp.size(state, where=slots) == 10


def test_plan_and_load_agree_on_float8(tmp_path):
    from safetensors.numpy import save_file

    tensors = {"a": np.array([1, -2], jnp.float8_e4m3fn), "b": np.ones(2, "float32")}
    save_file(tensors, tmp_path / "a.safetensors")
    for call in (SAME.plan, SAME.load):
        with pytest.raises(vp.FormatError, match="cannot read 'a'.*float8.*mapping"):
            call(tensors, tmp_path)
    zoo.assert_same(SAME.load(tensors, tensors), tensors)
    assert SAME.load(tensors, tmp_path, where="b")["b"].tolist() == [1, 1]


@pytest.mark.parametrize("axis", ["tensor", "pattern"])
def test_any_name_may_be_an_axis(axis):
    conversion = vp.Conversion([("w", "/w", f"{axis} i -> i {axis}")])
    w = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(conversion.load({"w": w.T * 0}, {"w": w})["w"], w.T)


def test_rules_for_unselected_leaves_need_no_tensors():
    conversion = vp.Conversion([("encoder.w", "/enc"), ("decoder.w", "/dec")])
    template, source = {"enc": np.zeros(1), "dec": np.zeros(1)}, {"encoder.w": np.ones(1)}
    assert conversion.load(template, source, where="enc") == {"enc": 1, "dec": 0}
    with pytest.raises(vp.NoMatchError, match="wins nothing"):
        conversion.load(template, source)


@pytest.mark.parametrize(
    "fill",
    [SAME.load, SAME.plan, vp.transfer, lambda t, source: vp.from_json(vp.to_json(source), t)],
)
def test_shardings_are_not_a_template(fill):
    source = {"w": jnp.ones(2)}
    sharding = source["w"].sharding
    with pytest.raises(vp.MismatchError, match="/w: the template has a sharding, not an array"):
        fill({"w": sharding}, source)
    assert fill({"w": jax.ShapeDtypeStruct((2,), "float32", sharding=sharding)}, source)


@pytest.mark.parametrize("name", vp.__all__)
def test_the_source_can_be_shown(name):
    thing = getattr(vp, name)
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        assert re.search(rf"^(def|class) {name}\b", inspect.getsource(thing), re.M)


class OwnConversion(vp.Conversion, abc.ABC):
    pass


def test_classes_and_their_subclasses_can_be_pickled():
    for cls in (vp.FlatView, OwnConversion):
        assert pickle.loads(pickle.dumps(cls)) is cls


def test_writers_make_folders(tmp_path):
    vp.write_json(tmp_path / "new/folder/m.json", 1)
    vp.append_jsonl(f"file://{tmp_path}/other/folder/log", {"a": 1})
    assert vp.read_json(tmp_path / "new/folder/m.json") == 1
    assert vp.read_jsonl(tmp_path / "other/folder/log") == [{"a": 1}]


def test_an_append_survives_a_lock_that_is_not_supported(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr("fcntl.flock", refuse)
    vp.append_jsonl(tmp_path / "log", {"a": 1})
    assert vp.read_jsonl(tmp_path / "log") == [{"a": 1}]
