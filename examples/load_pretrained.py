"""Load all-MiniLM-L6-v2 into a scanned encoder, check it against ONNX, and redraw a layer.

This downloads two models of about 90 MB each, and needs the extra `pretrained`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import varpath as vp

MODEL, REFERENCE = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WIDTH, HEADS, LAYERS = 384, 12, 6


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        q, k, v = (
            nn.Dense(WIDTH, name=name)(x).reshape(*x.shape[:-1], HEADS, -1)
            for name in ("query", "key", "value")
        )
        attended = nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).reshape(x.shape)
        x = nn.LayerNorm(1e-12, name="norm_1")(x + nn.Dense(WIDTH, name="mix")(attended))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(x), approximate=False)
        return nn.LayerNorm(1e-12, name="norm_2")(x + nn.Dense(WIDTH, name="down")(hidden)), None


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        x = nn.Embed(30522, WIDTH, name="word")(ids)
        x += nn.Embed(512, WIDTH, name="position")(jnp.arange(ids.shape[1]))
        x += nn.Embed(2, WIDTH, name="token_type")(jnp.zeros_like(ids))
        x = nn.LayerNorm(1e-12, name="norm_0")(x)
        stack = nn.scan(
            Layer, {"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=LAYERS
        )
        return stack(name="layers")(x, mask)[0]


tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()  # It pads.
texts = tokenizer.encode_batch(["Every leaf has a path.", "A checkpoint fits, or it says why not."])
ids, mask = np.array([t.ids for t in texts]), np.array([t.attention_mask for t in texts])

LAYER = "encoder.layer.{layer}."
DENSE = (
    "{m:attention.self.query|attention.self.key|attention.self.value"
    "|attention.output.dense|intermediate.dense|output.dense}"
)
OUR_DENSE = "/layers/{m:query|key|value|mix|up|down}"
conversion = vp.Conversion(
    [
        ("embeddings.position_ids", None),
        ("pooler.{rest*}", None),
        ("embeddings.{table}_embeddings.weight", "/{table}/embedding"),
        ("embeddings.LayerNorm.{p:weight|bias}", "/norm_0/{p:scale|bias}"),
        (
            LAYER + "{n:attention.output|output}.LayerNorm.{p:weight|bias}",
            "/layers/norm_{n:1|2}/{p:scale|bias}",
        ),
        (LAYER + DENSE + ".weight", OUR_DENSE + "/kernel", "o i -> layer i o"),
        (LAYER + DENSE + ".bias", OUR_DENSE + "/bias"),
    ]
)
template = jax.eval_shape(Encoder().init, jax.random.key(0), ids, mask)["params"]
params = conversion.load(template, hf_hub_download(MODEL, "model.safetensors"), progress=True)

with jax.default_matmul_precision("highest"):  # Accelerators otherwise multiply in fewer bits.
    ours = jax.jit(Encoder().apply)({"params": params}, ids, mask)
reference = onnxruntime.InferenceSession(hf_hub_download(REFERENCE, "onnx/model.onnx"))
inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
difference = np.abs(ours - reference.run(["last_hidden_state"], inputs)[0]).max()
print(f"Loaded {vp.size(params):,} weights. The largest difference from ONNX is {difference:.1e}.")

print("The norm of each layer:", vp.l2_norm(params, keep={"layers": 0}).round(1))

top, init = vp.along([LAYERS - 1], {"layers": 0}), nn.initializers
redrawn = vp.reinit(params, top & "kernel", init.lecun_normal(), jax.random.key(1), batch_dims=1)
print(vp.diff(params, redrawn))
