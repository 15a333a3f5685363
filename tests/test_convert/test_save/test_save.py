import json
import os
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import zoo
from flax import nnx
from safetensors.numpy import load_file

import varpath as vp

RULES = [
    ("transformer.wte", "/embed"),
    vp.Rule("lm_head", "/embed", optional=True),
    ("transformer.h.{layer}.w", "/w", "o i -> layer i o"),
    vp.Rule("transformer.h.{layer}.mask", None, optional=True),
    ("steps", "/steps"),
]
CONVERSION = vp.Conversion(RULES, optional_prefix="transformer.")
ORIGINAL = {"wte": np.float16([[1, 2], [3, 4]]), "steps": np.array(7), "notes": np.uint8([1, 2])}
for layer in range(3):
    ORIGINAL[f"h.{layer}.w"] = np.asarray(zoo.normal(layer, 4, 2), jnp.bfloat16)
    ORIGINAL[f"h.{layer}.mask"] = np.tri(2, dtype=bool)


def load(source, layers=3, units=4):
    template = {
        "embed": jnp.zeros((2, 2)),
        "w": jnp.zeros((layers, 2, units)),
        "steps": jnp.int32(0),
    }
    return CONVERSION.load(template, source, cast=True, allow_extra=True)


def stored(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("size", [10**6, 32])
def test_like_gives_every_name_dtype_and_bit(tmp_path, size):
    CONVERSION.save(load(ORIGINAL), tmp_path, like=ORIGINAL, max_shard_bytes=size)
    zoo.assert_same(stored(tmp_path), ORIGINAL)
    CONVERSION.save(load(tmp_path), tmp_path, like=tmp_path, max_shard_bytes=size, progress=True)
    zoo.assert_same(stored(tmp_path), ORIGINAL)


def test_a_folder_is_laid_out_as_transformers_does(tmp_path):
    tree, folder = load(ORIGINAL), tmp_path / "new/folder"
    CONVERSION.save(tree, folder, max_shard_bytes=64)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    assert sorted(os.listdir(folder)) == [*shards, "model.safetensors.index.json"]
    assert index["weight_map"] == {
        name: shard for shard in shards for name in load_file(folder / shard)
    }
    assert index["metadata"] == {"total_size": 16 + 16 + 4 + 3 * 32}
    zoo.assert_same(stored(folder), CONVERSION.export(tree))
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1

    for other in ("config.json", "adapter.safetensors"):
        (folder / other).touch()
    CONVERSION.save(tree, folder)
    assert sorted(os.listdir(folder)) == ["adapter.safetensors", "config.json", "model.safetensors"]
    CONVERSION.save(tree, str(folder / "own.safetensors"), max_shard_bytes=1, dtype="float16")
    zoo.assert_same(load_file(folder / "own.safetensors"), CONVERSION.export(tree, dtype="float16"))


def test_after_pruning_and_with_a_selection(tmp_path):
    tree = vp.take(vp.take(load(ORIGINAL), [0, 2], {"w": 0}), [3, 1], {"w": 2})
    tree["embed"] *= 2
    CONVERSION.save(tree, tmp_path, like=ORIGINAL, where="w", dtype="float32")
    expected = {name: tensor for name, tensor in ORIGINAL.items() if not name.startswith("h.2.")}
    for new, old in enumerate([0, 2]):
        expected[f"h.{new}.w"] = ORIGINAL[f"h.{old}.w"][[3, 1]].astype("float32")
    zoo.assert_same(stored(tmp_path), expected)


def test_a_shared_variable_accounts_for_a_tensor_that_like_lacks(tmp_path):
    model = nnx.List([nnx.Embed(2, 2, rngs=nnx.Rngs(0)) for _ in range(2)])
    model[1].embedding = model[0].embedding
    conversion = vp.Conversion([("wte", "/0/embedding"), ("lm_head", "/1/embedding")])
    conversion.save(model, tmp_path, like={"wte": ORIGINAL["wte"]})
    assert list(stored(tmp_path)) == ["wte"]


def test_the_errors_come_before_anything_is_written(tmp_path):
    tree, folder = load(ORIGINAL), tmp_path / "model"
    deeper = vp.take(tree, (0, 1, 2, 2), {"w": 0})
    without_a_layer = {name.replace("1.w", "1.other"): x for name, x in ORIGINAL.items()}
    for call, message in [
        (
            lambda: CONVERSION.save(tree, folder, like=without_a_layer),
            "(?s)h.1.w: is not in `like`.*without like=",
        ),
        (lambda: CONVERSION.save(tree | {"new": jnp.ones(1)}, folder), "no rule has it"),
        (
            lambda: CONVERSION.save(tree | {"steps": np.ones(1, jnp.int4)}, folder),
            "safetensors has no int4",
        ),
        (lambda: CONVERSION.save(tree, folder, like=ORIGINAL | {"notes": "text"}), "not an array"),
        (lambda: CONVERSION.save(folder, tree), "a local path second"),
        (lambda: CONVERSION.save(tree, "memory://model"), "a local path second"),
        (lambda: CONVERSION.save(tree, folder, max_shard_bytes="5GB"), "counts bytes"),
    ]:
        with pytest.raises(vp.VarpathError, match=message):
            call()
        assert not folder.exists()
    CONVERSION.save(deeper, folder, like=ORIGINAL, where="embed")
    zoo.assert_same(stored(folder), ORIGINAL)

    with pytest.raises(vp.MismatchError, match="wte"):
        CONVERSION.save(
            tree | {"embed": jnp.full((2, 2), 1e9)}, folder, like=folder, max_shard_bytes=1
        )
    assert os.listdir(folder) == ["model.safetensors"]
    with pytest.raises(vp.VarpathError, match="is a file"):
        CONVERSION.save(tree, zoo.ROOT / "README.md")
    (folder / "unet.safetensors.index.json").touch()
    with pytest.raises(vp.FormatError, match="index of another checkpoint, unet"):
        CONVERSION.save(tree, folder)
    zoo.assert_same(stored(folder), ORIGINAL)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")
@pytest.mark.parametrize("fate", ["kill", "full"])
def test_a_failure_at_any_step_leaves_no_mixture(tmp_path, fate):
    script = zoo.ROOT / "tests/processes/failing_saves.py"
    assert zoo.python(script, tmp_path, fate, JAX_PLATFORMS="cpu") == "ok\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_save_holds_one_shard(tmp_path):
    assert float(zoo.python(zoo.ROOT / "tests/processes/save_peak.py", tmp_path)) < 1.5


@pytest.mark.parametrize(("before", "after"), [(32, 32), (32, 999), (999, 32)])
def test_a_load_at_each_moment_of_a_save_gives_one_version_or_says_to_load_again(
    tmp_path, monkeypatch, before, after
):
    conversion, outcomes = vp.Conversion([("{name}", "/{name}")]), []
    old, new = ({name: np.full(4, value) for name in "abc"} for value in (1.0, 2.0))
    conversion.save(old, tmp_path, max_shard_bytes=before)

    def and_then_load(change):
        def changed(*args, **options):
            change(*args, **options)
            try:
                (value,) = set(np.ravel(list(conversion.load(old, tmp_path).values())))
                outcomes.append(value)
            except vp.FormatError as error:
                outcomes.append("Load it again" in str(error) and "again")

        return changed

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, and_then_load(getattr(os, name)))
    conversion.save(new, tmp_path, max_shard_bytes=after)
    assert {"again", 2} <= set(outcomes) <= {1, "again", 2}


def test_a_shard_that_a_save_removes_while_it_is_opened(tmp_path, monkeypatch):
    conversion, tree = vp.Conversion([("{name}", "/{name}")]), {"a": np.ones(4), "b": np.ones(4)}
    conversion.save(tree, tmp_path, max_shard_bytes=32)

    def open_after_a_save(*args, **options):
        monkeypatch.undo()
        conversion.save(tree, tmp_path)
        return safetensors.safe_open(*args, **options)

    monkeypatch.setattr(safetensors, "safe_open", open_after_a_save)
    with pytest.raises(vp.FormatError, match="Load it again"):
        conversion.load(tree, tmp_path)
    zoo.assert_same(conversion.load(tree, tmp_path), tree)
