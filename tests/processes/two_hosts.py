"""One of two `jax.distributed` processes on loopback, with a leaf that spans both."""

import collections.abc
import sys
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
jax.distributed.shutdown()
print("ok")
