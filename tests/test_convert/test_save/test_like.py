"""A save loses nothing of the checkpoint that it replaces or imitates."""

import os

import numpy as np
import pytest
import safetensors.numpy
import zoo
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import varpath as vp

W = np.arange(6, dtype="float32").reshape(3, 2)
BY_NAME = vp.Conversion([("{m*}.weight", "/{m*}")])


def saved(conversion, tree, like, folder, **options):
    conversion.save(tree, folder / "new.safetensors", like=like, **options)
    return load_file(folder / "new.safetensors")


def test_a_tensor_that_the_model_never_had_is_copied(tmp_path):
    like = dict.fromkeys(["h.0.weight", "pooler.weight", "extra.0.weight"], W)
    tensors = saved(BY_NAME, {"h": [-W]}, like, tmp_path)
    zoo.assert_same(tensors, {"h.0.weight": -W, "pooler.weight": W, "extra.0.weight": W})


@pytest.mark.parametrize("rule", [("{m}.weight", "/{m}"), ("{m*}.weight", "/{m*}")])
def test_a_layer_is_left_out_only_if_a_rule_numbers_it(rule, tmp_path):
    like, tree = {f"fc{i}.weight": i * W for i in (1, 2, 3)}, {"fc1": -W, "fc2": -W}
    advice = r"fc3.weight: a rule for 'fc\{i\}.weight' leaves it out, and \('fc3.weight', None\)"
    with pytest.raises(vp.MismatchError, match=advice):
        saved(vp.Conversion([rule]), tree, like, tmp_path)
    new = {"fc1.weight": -W, "fc2.weight": -W}
    numbered = vp.Conversion([("fc{i}.weight", "/fc{i}"), vp.Rule(*rule, optional=True)])
    zoo.assert_same(saved(numbered, tree, like, tmp_path), new)
    dropping = vp.Conversion([("fc3.weight", None), rule])
    zoo.assert_same(saved(dropping, tree, like, tmp_path), like | new)


def test_a_tensor_that_a_rule_drops_by_name_is_copied_from_a_removed_layer(tmp_path):
    rules = [("fc2.weight", None), ("fc{i}.{kind}", "/fc{i}/{kind}")]
    like = dict.fromkeys(["fc1.weight", "fc2.weight", "fc2.bias"], W)
    tensors = saved(vp.Conversion(rules), {"fc1": {"weight": W}}, like, tmp_path)
    assert sorted(tensors) == ["fc1.weight", "fc2.weight"]


def test_a_new_leaf_gets_no_dtype_from_a_name_that_resembles_its_own(tmp_path):
    like, tree = {"fc1.weight": W.astype("float16")}, {"fc1": W, "fc2": W}
    with pytest.raises(vp.MismatchError, match="(?s)fc2.weight: is not in `like`.*numbers the"):
        saved(BY_NAME, tree, like, tmp_path)
    numbered = vp.Conversion([("fc{i}.weight", "/fc{i}")])
    assert saved(numbered, tree, like, tmp_path)["fc2.weight"].dtype == "float16"


def test_a_layers_own_tensors_are_not_copied_to_another_layer(tmp_path):
    stacked = vp.Conversion([("layers.{l}.w", "/w"), ("layers.{l}.k_scale", None)])
    weights = {f"layers.{i}.w": i * W for i in range(4)}
    scales = {f"layers.{i}.k_scale": np.float32([i]) for i in range(4)}
    tree = {"w": np.stack([0 * W, 3 * W])}
    with pytest.raises(vp.MismatchError, match=r"layers.\{layer\}.k_scale: differs"):
        saved(stacked, tree, weights | scales, tmp_path)
    assert len(saved(stacked, tree, weights | dict.fromkeys(scales, W[0]), tmp_path)) == 4
    renumbered = {"layers.0.k_scale": np.float32([0]), "layers.1.k_scale": np.float32([3])}
    by_hand = {name: weights[name] for name in ("layers.0.w", "layers.1.w")} | renumbered
    assert saved(stacked, tree, by_hand, tmp_path)["layers.1.k_scale"] == 3

    unrolled = vp.Conversion([("layers.{l}.w", "/{l}")])
    with_a_gap = saved(unrolled, {"0": W, "3": W}, weights | scales, tmp_path / "gap")
    assert with_a_gap["layers.3.k_scale"] == 3


@pytest.mark.parametrize("embedding", [W[:, :1], W + 1], ids=["cut", "tuned"])
def test_a_dropped_twin_of_a_changed_tensor_is_refused_and_the_tie_works(embedding, tmp_path):
    like = {"embed": W, "lm_head": W}
    dropping = vp.Conversion([("embed", "/embed"), ("lm_head", None)])
    with pytest.raises(vp.MismatchError, match="(?s)lm_head: equals embed.*same target"):
        saved(dropping, {"embed": embedding}, like, tmp_path)
    assert os.listdir(tmp_path) == []
    zoo.assert_same(saved(dropping, {"embed": W}, like, tmp_path), like)
    tied = vp.Conversion([("embed", "/embed"), ("lm_head", "/embed")])
    np.testing.assert_array_equal(
        saved(tied, {"embed": embedding}, like, tmp_path)["lm_head"], embedding
    )


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "consolidated"])
def test_files_keep_their_name_and_metadata(stem, tmp_path):
    save_file({"a.weight": W, "b.weight": -W}, tmp_path / f"{stem}.safetensors", {"alpha": "16"})
    tree = {"a": W + 1, "b": W + 2}
    shards = [f"{stem}-0000{i}-of-00002.safetensors" for i in (1, 2)]
    for limit, files in [
        (24, [*shards, f"{stem}.safetensors.index.json"]),
        (48, [f"{stem}.safetensors"]),
    ]:
        BY_NAME.save(tree, tmp_path, like=tmp_path, max_shard_bytes=limit)
        assert sorted(os.listdir(tmp_path)) == files
        assert safe_open(tmp_path / files[0], "np").metadata() == {"alpha": "16", "format": "pt"}
        zoo.assert_same(BY_NAME.load(tree, tmp_path), tree)


@pytest.mark.parametrize("shard", ["model.safetensors-00001-of-00001", "weights-00001-of-00001"])
@pytest.mark.parametrize("target", ["old", "new"])
def test_the_files_are_named_after_the_index(shard, target, tmp_path):
    old = tmp_path / "old"
    index = {"weight_map": {"a.weight": f"{shard}.safetensors"}}
    vp.write_json(old / "model.safetensors.index.json", index)
    save_file({"a.weight": W}, old / f"{shard}.safetensors")
    BY_NAME.save({"a": -W}, tmp_path / target, like=old)
    assert os.listdir(tmp_path / target) == ["model.safetensors"]


def test_an_index_keeps_its_metadata_with_new_totals(tmp_path):
    BY_NAME.save({"a": W, "b": W}, tmp_path, max_shard_bytes=1)
    index = tmp_path / "model.safetensors.index.json"
    vp.write_json(index, vp.read_json(index) | {"metadata": {"total_parameters": 12, "note": "x"}})
    BY_NAME.save({"a": W[0], "b": W}, tmp_path, like=tmp_path, max_shard_bytes=1)
    assert vp.read_json(index)["metadata"] == {"total_parameters": 8, "note": "x", "total_size": 32}


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize(
    ("part", "where"),
    [
        ({"body": W + 1, "head": W + 2}, "head"),
        ({"body": None, "head": W + 2}, None),
        ({"head": W + 2}, None),
    ],
)
def test_a_part_does_not_replace_the_whole(name, part, where, tmp_path):
    old, path = {"body": W, "head": -W}, tmp_path / name
    BY_NAME.save(old, path, max_shard_bytes=1)
    with pytest.raises(vp.MismatchError, match="would delete body.weight.*like="):
        BY_NAME.save(part, path, where=where)
    zoo.assert_same(BY_NAME.load(old, path), old)
    BY_NAME.save(part, path, where=where, like=path)
    zoo.assert_same(BY_NAME.load(old, path), old | {"head": W + 2})
    for tree in (old, part):
        BY_NAME.save(tree, tmp_path / "adapter", where="head")


def test_removed_layers_are_not_deleted_in_place(tmp_path):
    stacked, old = vp.Conversion([("h.{i}.w", "/w")]), tmp_path / "old"
    stacked.save({"w": W}, old)
    for like in (old, None):
        with pytest.raises(vp.MismatchError, match="would delete h.2.w") as caught:
            stacked.save({"w": W[:2]}, old, like=like)
        assert "like=" not in str(caught.value)
    stacked.save({"w": W[:2]}, tmp_path / "new", like=old)
    zoo.assert_same(stacked.load({"w": W}, old), {"w": W})
    zoo.assert_same(stacked.load({"w": W[:2]}, tmp_path / "new"), {"w": W[:2]})


def test_a_name_that_loses_its_prefix_is_deleted_too(tmp_path):
    conversion = vp.Conversion([("a", "/a")], optional_prefix="model.")
    save_file({"model.a": W}, tmp_path / "model.safetensors")
    with pytest.raises(vp.MismatchError, match="would delete model.a.*like="):
        conversion.save({"a": -W}, tmp_path)
    conversion.save({"a": -W}, tmp_path, like=tmp_path)
    zoo.assert_same(load_file(tmp_path / "model.safetensors"), {"model.a": -W})


def test_what_an_interrupted_save_left_unreadable_is_replaced(tmp_path):
    BY_NAME.save({"a": W, "b": W}, tmp_path, max_shard_bytes=1)
    (tmp_path / "model.safetensors.index.json").unlink()
    BY_NAME.save({"c": W}, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_new_layers_are_spelled_and_typed_as_the_old_ones(tmp_path):
    conversion = vp.Conversion([("h.{layer}.w", "/w")], optional_prefix="model.")
    like = {f"model.h.{i}.w": np.zeros(2, "float16") for i in range(2)}
    conversion.save({"w": np.ones((3, 2), "float32")}, tmp_path, like=like)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    zoo.assert_same(saved, {f"model.h.{i}.w": np.ones(2, "float16") for i in range(3)})
