"""A save loses nothing of the checkpoint that it replaces or imitates."""

import numpy as np
import zoo
from safetensors.numpy import load_file

import varpath as vp

W = np.arange(6, dtype="float32").reshape(3, 2)
BY_NAME = vp.Conversion([("{m*}.weight", "/{m*}")])


def saved(conversion, tree, like, folder, **options):
    conversion.save(tree, folder / "new.safetensors", like=like, **options)
    return load_file(folder / "new.safetensors")


def test_a_tensor_that_the_model_never_had_is_copied(tmp_path):
    like = dict.fromkeys(["h.0.weight", "h.1.weight", "pooler.weight", "extra.0.weight"], W)
    tensors = saved(BY_NAME, {"h": [-W]}, like, tmp_path)
    zoo.assert_same(tensors, {"h.0.weight": -W, "pooler.weight": W, "extra.0.weight": W})
