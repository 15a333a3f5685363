"""Load all-MiniLM-L6-v2 into a Flax encoder, check it against ONNX, and redraw its top layer.

This downloads two models of about 90 MB each, and needs the extra `pretrained`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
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
        return nn.LayerNorm(1e-12, name="norm_2")(x + nn.Dense(WIDTH, name="down")(hidden))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        x = nn.Embed(30522, WIDTH, name="word")(ids)
        x += nn.Embed(512, WIDTH, name="position")(jnp.arange(ids.shape[1]))
        x += nn.Embed(2, WIDTH, name="token_type")(jnp.zeros_like(ids))
        x = nn.LayerNorm(1e-12, name="norm_0")(x)
        for i in range(LAYERS):
            x = Layer(name=f"layer_{i}")(x, mask)
        return x


tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()  # It pads.
texts = tokenizer.encode_batch(["Every leaf has a path.", "A checkpoint fits, or it says why not."])
ids, mask = np.array([t.ids for t in texts]), np.array([t.attention_mask for t in texts])

template = jax.eval_shape(Encoder().init, jax.random.key(0), ids, mask)["params"]
params = vp.transfer(
    template,
    load_file(hf_hub_download(MODEL, "model.safetensors")),
    rename=[
        (r"pooler|position_ids", None),
        (r"embeddings\.(\w+)_embeddings\.weight", r"\1/embedding"),
        (r"embeddings\.LayerNorm", "norm_0"),
        (r"encoder\.layer\.", "layer_"),
        (r"attention\.self\.", ""),
        (r"attention\.output\.dense", "mix"),
        (r"attention\.output\.LayerNorm", "norm_1"),
        (r"intermediate\.dense", "up"),
        (r"output\.dense", "down"),
        (r"output\.LayerNorm", "norm_2"),
        (r"(norm_\d)\.weight", r"\1/scale"),
        (r"weight$", "kernel"),
        (r"\.", "/"),
    ],
    transform={"kernel": np.transpose},  # PyTorch stores (outputs, inputs).
)

with jax.default_matmul_precision("highest"):  # Accelerators otherwise multiply in fewer bits.
    ours = jax.jit(Encoder().apply)({"params": params}, ids, mask)
reference = onnxruntime.InferenceSession(hf_hub_download(REFERENCE, "onnx/model.onnx"))
inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
difference = np.abs(ours - reference.run(["last_hidden_state"], inputs)[0]).max()
print(f"Loaded {vp.size(params):,} weights. The largest difference from ONNX is {difference:.1e}.")

for layer, norm in vp.group_norms(params, r"layer_\d+").items():
    print(f"{layer}: norm {norm:.1f}")

top, init, key = f"layer_{LAYERS - 1}", nn.initializers, jax.random.key(1)
redrawn = vp.reinit(params, f"{top}/.*/kernel", init.normal(0.02), key)
redrawn = vp.reinit(redrawn, f"{top}/.*/bias", init.zeros, key)
redrawn = vp.reinit(redrawn, f"{top}/.*/scale", init.ones, key)
changes = vp.diff(params, redrawn)
print(f"{changes}\nOutside {top}:", vp.diff(params, redrawn, where=~vp.Selector(top)))
