"""Print the tokens that an exported decoder generates, in a process that cannot import varpath."""

import json
import sys
from pathlib import Path

sys.modules["varpath"] = None

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax import export  # noqa: E402

model = export.deserialize(bytearray(Path("model.jax").read_bytes()))
weights = [jnp.asarray(array) for array in np.load("weights.npz").values()]
prompts, count = np.int32(json.loads(sys.argv[1])), int(sys.argv[2])
layers, _, _, *head_axes = model.in_avals[len(weights)].shape
cache = dict.fromkeys(
    "kv", jnp.zeros((layers, len(prompts), prompts.shape[1] + count + 3, *head_axes))
)
ids, start, generated = prompts, 0, []
for _ in range(count):
    logits, cache = model.call(weights, cache, ids, np.int32(start))
    ids, start = logits[:, -1:].argmax(-1), start + ids.shape[1]
    generated.append(ids)
print(json.dumps(np.hstack(generated).tolist()))
