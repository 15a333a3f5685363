"""Load SmolLM2 into stacked NNX layers, tune it with LoRA, and export it under its own names.

With no argument this downloads 270 MB, and needs the extra `pretrained`. Or pass a folder with
the config.json, tokenizer.json and safetensors of a Llama-style model with tied embeddings.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import varpath as vp

if sys.argv[1:]:
    folder = Path(sys.argv[1])
else:
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
config = json.loads((folder / "config.json").read_text())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
WIDTH, HIDDEN = config["hidden_size"], config["intermediate_size"]
HEAD = WIDTH // config["num_attention_heads"]
LENGTH = 48


def rotate(x):
    """Apply rotary positions to `(position, head, feature)`."""
    angles = jnp.arange(len(x))[:, None, None] / config["rope_theta"] ** np.arange(0, 1, 2 / HEAD)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nnx.Module):
    def __init__(self, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        shared = config["num_key_value_heads"] * HEAD
        self.q, self.k, self.v = (linear(WIDTH, outputs) for outputs in (WIDTH, shared, shared))
        self.o = linear(WIDTH, WIDTH)
        self.gate_up, self.down = linear(WIDTH, 2 * HIDDEN), linear(HIDDEN, WIDTH)
        self.norm_1 = nnx.RMSNorm(WIDTH, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.norm_2 = nnx.RMSNorm(WIDTH, epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, x):
        q, k, v = (f(self.norm_1(x)).reshape(len(x), -1, HEAD) for f in (self.q, self.k, self.v))
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += self.o(attended.reshape(x.shape))
        gate, up = jnp.split(self.gate_up(self.norm_2(x)), 2, -1)
        return x + self.down(nnx.silu(gate) * up)


class LanguageModel(nnx.Module):
    def __init__(self, key):
        rngs, keys = nnx.Rngs(key), jax.random.split(key, config["num_hidden_layers"])
        self.embed = nnx.Embed(config["vocab_size"], WIDTH, rngs=rngs)
        self.blocks = jax.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(WIDTH, epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, ids):
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), self.embed(ids), self.blocks)
        return self.embed.attend(self.norm(x))


LAYER, LINEAR = "model.layers.{layer}.", "o i -> layer i o"
conversion = vp.Conversion(
    [
        ("model.embed_tokens.weight", "/embed/embedding"),
        ("model.norm.weight", "/norm/scale"),
        (LAYER + "{n:input|post_attention}_layernorm.weight", "/blocks/norm_{n:1|2}/scale"),
        (LAYER + "self_attn.{p:q|k|v|o}_proj.weight", "/blocks/{p}/kernel", LINEAR),
        (LAYER + "mlp.{p:gate|up}_proj.weight", "/blocks/gate_up/kernel", "o i -> layer i (p o)"),
        (LAYER + "mlp.down_proj.weight", "/blocks/down/kernel", LINEAR),
    ]
)
key = jax.random.key(0)
model = conversion.load(jax.eval_shape(LanguageModel, key), folder, cast=True, progress=True)
print(vp.summarize(model))


def padded(ids):
    return np.pad(ids, (0, LENGTH - len(ids)))


@jax.jit
def next_token(model, ids, length):
    return model(ids)[length - 1].argmax()


def answer(model, prompt):
    ids = tokenizer.encode(prompt).ids
    start = len(ids)
    while len(ids) < LENGTH and ids[-1:] != [config["eos_token_id"]]:
        ids.append(int(next_token(model, padded(ids), len(ids))))
    return tokenizer.decode(ids[start:])


prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
before = answer(model, prompt)
print("Before:", before)

# The adapter is a tree like the model, with two thin matrices in place of each chosen kernel.
ADAPTED, RANK = "blocks/(q|v)/kernel", 4
kernels = vp.to_dict(model, where=ADAPTED)
adapter = {
    "a": jax.tree.map(lambda w: jnp.zeros((*w.shape[:-1], RANK)), kernels),
    "b": jax.tree.map(lambda w: jnp.zeros((len(w), RANK, w.shape[-1])), kernels),
}
adapter = vp.reinit(adapter, "/a", nnx.initializers.lecun_normal(), key, batch_dims=1)


def merge(model, adapter):
    return vp.tree_map(lambda w, a, b: w + a @ b, model, adapter["a"], adapter["b"], where=ADAPTED)


lesson = tokenizer.encode(prompt + "Paris, of course, my friend!<|im_end|>").ids
ids, taught = padded(lesson), np.arange(len(tokenizer.encode(prompt).ids), len(lesson))
tx = optax.adam(2e-3)


@jax.jit
def train_step(model, adapter, opt_state):
    def objective(adapter):
        logits = merge(model, adapter)(ids)[taught - 1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[taught]).mean()

    loss, grads = jax.value_and_grad(objective)(adapter)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(adapter, updates), opt_state, loss


opt_state, losses = tx.init(adapter), []
for _ in trange(12, desc="training"):
    adapter, opt_state, loss = train_step(model, adapter, opt_state)
    losses.append(float(loss))

own_names = vp.Conversion([("{name*}", "/{name*}")])
own_names.save(adapter, "output/adapter.safetensors")
tuned = merge(model, own_names.load(adapter, "output/adapter.safetensors"))
after = answer(tuned, prompt)
print(f"After, with {vp.size(adapter):,} trained weights: {after}")

conversion.save(tuned, "output/tuned.safetensors", like=folder)
exported = load_file("output/tuned.safetensors")
changes = vp.diff(load_file(folder / "model.safetensors"), exported)
print(f"Saved output/tuned.safetensors: {len(changes.value)} of {len(exported)} tensors differ.")
