"""Print how far a save raises the peak of memory, as a multiple of a shard's size."""

import re
import sys
from pathlib import Path

import jax
import numpy as np

import varpath as vp


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


jax.config.update("jax_platforms", "cpu")
jax.device_put(0.0)
model, shard = {"blocks": np.ones((32, 2048, 1024), "float32")}, 2**26
conversion = vp.Conversion([("h.{layer}", "/blocks", "o i -> layer i o")])
before = status("VmRSS")
conversion.save(model, sys.argv[1], max_shard_bytes=shard)
print((status("VmHWM") - before) / shard)
