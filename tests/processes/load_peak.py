"""Print a load's peak of memory, as a multiple of the model's size."""

import re
import sys
from pathlib import Path

import jax

import varpath as vp


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


jax.config.update("jax_platforms", "cpu")
jax.device_put(0.0)
folder, dtype = sys.argv[1:]
shapes = {"blocks": (32, 2048, 1024), "embed": (16384, 1024)}
template = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
conversion = vp.Conversion([("embed", "/embed"), ("h.{layer}", "/blocks", "o i -> layer i o")])
before = status("VmRSS")
model = jax.block_until_ready(conversion.load(template, folder, cast=True))
print((status("VmHWM") - before) / sum(leaf.nbytes for leaf in model.values()))
