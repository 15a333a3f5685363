"""One of two `jax.distributed` processes on loopback, with a leaf that spans both."""

import collections.abc
import os
import sys
import unittest.mock
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import varpath as vp

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    coordinator_address=address,
    coordinator_bind_address=address,
    num_processes=2,
    process_id=rank,
    cluster_detection_method="deactivate",
    initialization_timeout=120,
)
mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
host = {"shared": np.ones(2, "float32"), "split": np.arange(4, dtype="float32")}
tree = jax.device_put(
    host, {"shared": NamedSharding(mesh, P()), "split": NamedSharding(mesh, P("x"))}
)
assert not tree["split"].is_fully_addressable

assert float(vp.l2_norm(tree)) == 4
assert vp.to_json(tree["shared"]) == vp.to_json(host["shared"])
with pytest.raises(
    vp.FormatError, match="/split: has shards in other processes.*process_allgather"
):
    vp.to_json(tree)
text = vp.to_json(multihost_utils.process_allgather(tree, tiled=True))
assert text == vp.to_json(host)

reads = []


class Pieces(collections.abc.Mapping):
    """A tensor for each element of the split leaf, which notes when its value is read."""

    def __getitem__(self, name):
        array = host["shared"] if name == "shared" else host["split"][int(name)]
        read = lambda *_, **__: reads.append(name) or np.asarray(array)  # noqa: E731
        return type("Tensor", (), {"shape": array.shape, "dtype": array.dtype, "__array__": read})()

    def __iter__(self):
        return iter(["shared", *"0123"])

    def __len__(self):
        return 5


vector, restructure = vp.destructure(tree)
for result in (
    vp.from_json(text, tree),
    vp.reset(tree, "split", host),
    vp.Conversion([("shared", "/shared"), ("{i}", "/split")]).load(tree, Pieces()),
    vp.tree_map(abs, tree, where="split"),
    restructure(vector),
    restructure(np.array([1, 1, 0, 1, 2, 3.0])),
):
    assert result["split"].sharding.is_equivalent_to(tree["split"].sharding, 1)
    assert result["split"].addressable_data(0).tolist() == [2 * rank, 2 * rank + 1]
assert reads == ["shared", str(2 * rank), str(2 * rank + 1)]  # Its own shard, and no other.

folder, same = Path(sys.argv[3]), vp.Conversion([("{name}", "/{name}")])
same.save(tree, folder / "model", max_shard_bytes=8)
assert not vp.diff(same.load(host, folder / "model"), host)  # In both processes, at once.
same.save(tree, folder / f"model_{rank}", like=folder / "model")
assert not (folder / "model_1").exists()
with pytest.raises(vp.VarpathError, match=["is a file", "failed in process 0"][rank]):
    same.save(tree, folder / "model/model.safetensors.index.json")

import every_function  # noqa: E402 (It makes arrays, so JAX must be set up first.)

(folder / str(rank)).mkdir()
os.chdir(folder / str(rank))
local = {"b": np.float32([1, 2, 3, 4]), "w": np.arange(8, dtype="float32").reshape(4, 2)}
for specs in ({"b": P(), "w": P()}, {"b": P(), "w": P(None, "x")}):
    spread = jax.device_put(local, {key: NamedSharding(mesh, specs[key]) for key in local})
    for name, call in every_function.CALLS.items():
        if name == "Conversion.save":  # Only the first process writes, as is checked above.
            continue
        if name in every_function.ON_HOST and name != "summarize" and specs["w"]:
            with pytest.raises(vp.VarpathError, match="process_allgather"):
                call(spread)
            continue
        actual = vp.tree_map(
            lambda x: x if x.is_fully_addressable else multihost_utils.process_allgather(x, True),
            [call(spread), jax.numpy.zeros(())],
            where=jax.Array,
        )
        expected = [call(jax.device_put(local)), 0.0]
        vp.assert_close(actual, expected, check_dtype=False)

# An accelerator's arrays are not read in place, as those of a CPU are.
large = np.ones(2**15, "float32")
replicated = {"w": jax.device_put(large, NamedSharding(mesh, P()))}
with unittest.mock.patch("varpath._core.arrays.host.is_on_host", return_value=False):
    assert not vp.diff(replicated, same.export(replicated))
    same.save(replicated, folder / "large")
assert not vp.diff(same.load({"w": large}, folder / "large"), {"w": large})
jax.distributed.shutdown()
print("ok")
