"""Remove a quarter of SmolLM2's MLP neurons by their activations, and run it with the same code.

With no argument this downloads 270 MB, and needs the extra `pretrained`. Or pass a folder with
the config.json, tokenizer.json and safetensors of a Llama-style model with tied embeddings.
"""

import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tokenizers import Tokenizer
from tqdm import tqdm

import varpath as vp

if sys.argv[1:]:
    folder = Path(sys.argv[1])
else:
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
config = json.loads((folder / "config.json").read_text())
WIDTH, HIDDEN = config["hidden_size"], config["intermediate_size"]
HEAD = WIDTH // config["num_attention_heads"]
KEPT = HIDDEN * 3 // 4
BATCHES, LENGTH = 12, 256


def rotate(x):
    """Apply rotary positions to `(position, head, feature)`."""
    frequencies = config["rope_theta"] ** -np.arange(0, 1, 2 / HEAD)
    angles = jnp.arange(len(x))[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def dense(name, features, x):
    return nn.Dense(features, use_bias=False, name=name)(x)


def norm(name, x):
    return nn.RMSNorm(config["rms_norm_eps"], name=name)(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        def heads(name, count):
            return dense(name, count * HEAD, h).reshape(len(x), count, HEAD)

        h = norm("input", x)
        q = heads("q", config["num_attention_heads"])
        k = heads("k", config["num_key_value_heads"])
        v = heads("v", config["num_key_value_heads"])
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += dense("o", WIDTH, attended.reshape(x.shape))
        h = norm("post_attention", x)
        neurons = nn.silu(dense("gate", HIDDEN, h)) * dense("up", HIDDEN, h)
        return x + dense("down", WIDTH, neurons), None


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(config["vocab_size"], WIDTH, name="embed")
        layers = config["num_hidden_layers"]
        scanned = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=layers)
        x, _ = scanned(name="blocks")(embed(ids), None)
        return embed.attend(norm("norm", x))


def loss(params, ids):
    logits = LanguageModel().apply({"params": params}, ids[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()


# The text is Python's language reference. One half gives the scores, and the other tests them.
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # Without repeats.
text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
tokens = np.array(tokenizer.encode(text).ids)
windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
starts = np.linspace(0, len(windows) - 1, 2 * BATCHES, dtype=int)
scoring_text, test_text = np.split(windows[starts], 2)

LAYER, LINEAR = "model.layers.{layer}.", "o i -> layer i o"
conversion = vp.Conversion(
    [
        ("model.embed_tokens.weight", "/embed/embedding"),
        ("model.norm.weight", "/norm/scale"),
        (LAYER + "{n}_layernorm.weight", "/blocks/{n:input|post_attention}/scale"),
        (LAYER + "self_attn.{p}_proj.weight", "/blocks/{p:q|k|v|o}/kernel", LINEAR),
        (LAYER + "mlp.{p}_proj.weight", "/blocks/{p:gate|up|down}/kernel", LINEAR),
    ]
)
key = jax.random.key(0)
template = jax.eval_shape(LanguageModel().init, key, scoring_text[0])["params"]
params = conversion.load(template, folder, cast=True, progress=True)
neurons = vp.find_units(loss, params, scoring_text[0]).find("gate", -1)
print(neurons)


@jax.jit
def mean_square(params, ids):
    """Return a number for each layer and neuron."""
    return jnp.mean(vp.unit_activations(loss, params, neurons, ids) ** 2, -1)


def perplexity(loss, params):
    jitted = jax.jit(loss)
    losses = [float(jitted(params, ids)) for ids in tqdm(test_text, "testing")]
    return np.exp(np.mean(losses))


def strongest(scores):
    return jnp.argsort(-scores)[:, :KEPT]


squares = [np.asarray(mean_square(params, ids)) for ids in tqdm(scoring_text, "scoring")]
activity = np.sqrt(np.mean(squares, 0))
outgoing = vp.l2_norm(params, keep=neurons.outgoing, batch_dims=1)
choices = {
    "by activation": strongest(activity * outgoing),
    "by weight norm": strongest(vp.l2_norm(params, keep=neurons, batch_dims=1)),
    "at random": strongest(jax.random.uniform(key, activity.shape)),
}

perplexities = {"whole model": perplexity(loss, params)}
for name, kept in choices.items():
    small_loss = vp.take_fn(loss, params, kept, neurons)
    perplexities[name] = perplexity(small_loss, vp.take(params, kept, neurons))
print(f"\nPerplexity on other text, with {KEPT} of the {HIDDEN} neurons in each layer:")
for name, value in perplexities.items():
    print(f"{name:16}{value:12,.1f}")

pruned = Path("output/pruned")
conversion.save(vp.take(params, choices["by activation"], neurons), pruned, dtype=jnp.bfloat16)
(pruned / "config.json").write_text(json.dumps(config | {"intermediate_size": KEPT}, indent=2))
shutil.copyfile(folder / "tokenizer.json", pruned / "tokenizer.json")
print(f"Saved {pruned}, with a config to match.")
