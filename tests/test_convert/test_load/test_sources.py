"""Checkpoints on disk."""

import itertools
import json
import os
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import zoo
from safetensors.numpy import save_file

import varpath as vp

TENSORS = {"a": np.arange(6, dtype="float32").reshape(2, 3), "b": np.ones(2, jnp.bfloat16)}
SAME = vp.Conversion([("{x}", "/{x}")])


@pytest.fixture
def index(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    file = folder / "model.safetensors.index.json"
    file.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}))
    return file


def load(source):
    return SAME.load({name: np.zeros_like(x) for name, x in TENSORS.items()}, source)


def test_a_file_a_folder_and_an_index(tmp_path, index):
    save_file(TENSORS, tmp_path / "one.safetensors")
    (index.parent / "a.safetensors").rename(tmp_path / "blob")  # As a hub's cache has it.
    (index.parent / "a.safetensors").symlink_to(tmp_path / "blob")
    index.write_text(index.read_text(), encoding="utf-8-sig")
    for source in (tmp_path / "one.safetensors", tmp_path, index, str(index.parent)):
        zoo.assert_same(load(source), TENSORS)


def test_numpys_lazy_archive(tmp_path):
    np.savez(tmp_path / "a.npz", a=TENSORS["a"].astype(">f4"))
    with np.load(tmp_path / "a.npz") as archive:
        assert not vp.diff(SAME.load({"a": jnp.zeros((2, 3))}, archive), {"a": TENSORS["a"]})


@pytest.mark.parametrize("length", [0, 4, 30, -1])
def test_a_truncated_file(index, length):
    shard = index.parent / "a.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(vp.FormatError, match="a.safetensors is truncated"):
        load(index)


def test_a_missing_shard_or_file(index):
    (index.parent / "b.safetensors").unlink()
    with pytest.raises(vp.FormatError, match="missing: b.safetensors"):
        load(index)
    with pytest.raises(FileNotFoundError):
        load(index.parent / "b.safetensors")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (json.dumps({"weight_map": {"a": shard}}), "points outside its folder")
            for shard in ("../a.safetensors", "/a.safetensors", "x/../../a", "..\\a", "C:\\a")
        ),
        ('{"weight_map": {"a": "b.safetensors"}}', "tensors that its shards lack: a"),
        ('{"weight_map": {"a": 1}}', "not a safetensors index"),
        ("[]", "not a safetensors index"),
        ('{"weight_map": ', "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_bad_index(index, text, message):
    index.write_text(text)
    with pytest.raises(vp.FormatError, match=message):
        load(index)


def test_an_unclear_folder(tmp_path, index):
    save_file(TENSORS, index.parent / "b.safetensors")
    with pytest.raises(vp.FormatError, match="'a' is in both"):
        load(index)
    index.unlink()
    with pytest.raises(vp.FormatError, match="Name one"):
        load(index.parent)
    with pytest.raises(vp.FormatError, match="no .safetensors file"):
        load(tmp_path)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    (tmp_path / "model.bin").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(vp.FormatError, match="pickle"):
        load(tmp_path / "model.bin")
    assert not (tmp_path / "unpickled").exists()


def test_without_safetensors_the_extra_is_named(index, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(vp.VarpathError, match="extra `safetensors`"):
        load(index)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_is_saved_and_loaded(tmp_path, kind):
    same = vp.Conversion([("{name}", "/{name}")])
    dtype = getattr(jnp, f"float8_{kind}")
    tensors = {"a": np.array([[1, 2], [4, 8]], dtype), "b": np.float32([3]), "c": np.ones(3, dtype)}
    same.save(tensors, tmp_path)
    zoo.assert_same(same.load(jax.tree.map(np.ones_like, tensors), tmp_path), tensors)
    assert same.plan(tensors, tmp_path).loaded == ("/a", "/b", "/c")
    wide = {"a": np.zeros((2, 2), "float32")}
    assert same.load(wide, tmp_path, cast=True, allow_extra=True)["a"].tolist() == [[1, 2], [4, 8]]
    same.save(tensors, tmp_path / "copy", where="b", like=tmp_path)
    zoo.assert_same(same.load(tensors, tmp_path / "copy"), tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_load_peaks_near_the_models_size(tmp_path, dtype):
    tensors = {f"h.{i}": np.ones((1024, 2048), jnp.bfloat16) for i in range(32)}
    save_file(tensors | {"embed": np.ones((16384, 1024), jnp.bfloat16)}, tmp_path / "m.safetensors")
    assert 1 <= float(zoo.python(zoo.ROOT / "tests/processes/load_peak.py", tmp_path, dtype)) < 1.3


@pytest.mark.parametrize("opened", [1, 2, 3])
def test_a_load_beside_a_save_gives_one_save_or_an_error(tmp_path, monkeypatch, opened):
    same = vp.Conversion([("{name}", "/{name}")])
    old, new = ({key: np.full(2, x, "float32") for key in "abc"} for x in (0, 1))
    same.save(old, tmp_path, max_shard_bytes=8)
    safe_open, count = safetensors.safe_open, itertools.count(1)

    def open_and_then_save(*args, **kwargs):
        file = safe_open(*args, **kwargs)
        if next(count) == opened:
            same.save(new, tmp_path, max_shard_bytes=8)
        return file

    monkeypatch.setattr(safetensors, "safe_open", open_and_then_save)
    with pytest.raises(vp.FormatError, match="Load it again"):
        same.load(old, tmp_path)
    zoo.assert_same(same.load(old, tmp_path), new)


@pytest.mark.parametrize("shape", [[0, 2**62], [0] * 65])
def test_a_shape_that_no_array_can_have(tmp_path, shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(vp.FormatError, match="'a' in .* too many axes"):
        vp.Conversion([("a", "/a")]).load({"a": np.zeros(0, "float32")}, tmp_path)


@pytest.mark.parametrize("shard", ["model.fp16-0000{}-of-00002", "model-0000{}-of-00002.fp16"])
def test_an_index_that_names_a_variant(tmp_path, shard):
    same = vp.Conversion([("{name}", "/{name}")])
    old, new = ({key: np.full(2, x, "float16") for key in "12"} for x in (0, 1))
    files = {key: f"{shard.format(key)}.safetensors" for key in old}
    for key, file in files.items():
        safetensors.numpy.save_file({key: old[key]}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.fp16.json"
    index.write_text(json.dumps({"weight_map": files}))
    zoo.assert_same(same.load(new, tmp_path), old)
    same.save(new, tmp_path, like=tmp_path, max_shard_bytes=4)
    zoo.assert_same(same.load(old, tmp_path), new)
    assert sorted(os.listdir(tmp_path)) == [
        *(f"model.fp16-0000{key}-of-00002.safetensors" for key in old),
        index.name,
    ]


A, B = np.float32([1, 2]), np.float32([3, 4])


SHARD, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


def load_folder(path):
    return vp.Conversion([("{x}", "/{x}")]).load({"a": A, "b": A}, path, allow_missing=True)["a"]


def test_a_folder_with_two_saves_or_one_shard_is_refused(tmp_path):
    save_file({"a": A}, tmp_path / SHARD)
    with pytest.raises(vp.FormatError, match="one of 2 shards.*pass its path"):
        load_folder(tmp_path)
    assert load_folder(tmp_path / SHARD).tolist() == [1, 2]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": SHARD}}))
    save_file({"a": B}, tmp_path / "consolidated.safetensors")
    assert load_folder(tmp_path).tolist() == [1, 2]
    save_file({"a": B}, tmp_path / "model.safetensors")
    with pytest.raises(vp.FormatError, match=f"has model.safetensors, and {INDEX}"):
        load_folder(tmp_path)
    assert [load_folder(tmp_path / name)[0] for name in (INDEX, "model.safetensors")] == [1, 3]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "model.safetensors"}}))
    assert load_folder(tmp_path).tolist() == [3, 4]


def test_an_index_that_lists_a_name_twice_is_refused(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "x", "a": "y"}}')
    with pytest.raises(vp.FormatError, match="the key 'a' 2 times"):
        load_folder(tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("name", ["model.safetensors", INDEX, SHARD])
def test_a_pipe_or_a_folder_is_no_checkpoint_file(tmp_path, make, name):
    make(tmp_path / name)
    if name == SHARD:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": SHARD}}))
    with pytest.raises(vp.FormatError, match="a folder, a pipe or a device"):
        load_folder(tmp_path)
