"""Public models, written for these tests, and the rules that load their weights."""

import itertools

import flax.linen as nn
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import varpath as vp


def download(repository, file="model.safetensors"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def resnet_template():
    blocks = {"conv1": (7, 7, 3, 64)}  # Flax's layout, from the architecture and not the file.
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block, conv in itertools.product((0, 1), (1, 2)):
            widens = stage > 1 and (block, conv) == (0, 1)
            blocks[f"layer{stage}/{block}/conv{conv}"] = (
                3,
                3,
                width // 2 if widens else width,
                width,
            )
        if stage > 1:
            blocks[f"layer{stage}/0/downsample/0"] = (1, 1, width // 2, width)
    named = {"fc/kernel": jnp.zeros((512, 1000)), "fc/bias": jnp.zeros(1000)}
    for conv, shape in blocks.items():
        norm = conv.replace("conv", "bn").replace("downsample/0", "downsample/1")
        named |= {f"{conv}/kernel": jnp.zeros(shape), f"{norm}/count": np.zeros((), "int64")}
        named |= {
            f"{norm}/{name}": jnp.zeros(shape[-1]) for name in ("scale", "bias", "mean", "var")
        }
    return flax.traverse_util.unflatten_dict(named, sep="/")


RESNET = vp.Conversion(
    [
        ("fc.weight", "/fc/kernel", "o i -> i o"),
        ("bn1.weight", "/bn1/scale"),
        (
            "{block*}.{norm:bn1|bn2|downsample.1}.weight",
            "/{block*}/{norm:bn1|bn2|downsample/1}/scale",
        ),
        ("{conv*}.weight", "/{conv*}/kernel", "o i h w -> h w i o"),
        (
            "{m*}.{p:bias|running_mean|running_var|num_batches_tracked}",
            "/{m*}/{p:bias|mean|var|count}",
        ),
    ]
)


def resnet(p, x):
    def conv(layer, norm, x, stride=1):
        padding = [(len(layer["kernel"]) // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, layer["kernel"], (stride,) * 2, padding, None, None, layout)
        return (x - norm["mean"]) * lax.rsqrt(norm["var"] + 1e-5) * norm["scale"] + norm["bias"]

    x = nn.max_pool(nn.relu(conv(p["conv1"], p["bn1"], x, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
    for stage, number in itertools.product("1234", "01"):
        block = p[f"layer{stage}"][number]
        stride = 2 if "downsample" in block else 1
        inner = nn.relu(conv(block["conv1"], block["bn1"], x, stride))
        if "downsample" in block:
            x = conv(block["downsample"]["0"], block["downsample"]["1"], x, stride)
        x = nn.relu(x + conv(block["conv2"], block["bn2"], inner))
    return x.mean((1, 2)) @ p["fc"]["kernel"] + p["fc"]["bias"]


def smollm_template(hidden=1536):
    shapes = {"q": (576, 576), "k": (576, 192), "v": (576, 192), "o": (576, 576)}
    shapes |= {"gate": (576, hidden), "up": (576, hidden), "down": (hidden, 576)}
    shapes |= {"input": (576,), "post_attention": (576,)}
    blocks = {name: jax.ShapeDtypeStruct((30, *shape), "float32") for name, shape in shapes.items()}
    embed, norm = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((49152, 576), (576,)))
    return {"embed": embed, "norm": norm, "blocks": blocks}


SMOLLM = vp.Conversion(
    [
        ("model.embed_tokens.weight", "/embed"),
        ("model.norm.weight", "/norm"),
        ("model.layers.{layer}.{n}_layernorm.weight", "/blocks/{n:input|post_attention}"),
        (
            "model.layers.{layer}.self_attn.{p:q|k|v|o}_proj.weight",
            "/blocks/{p}",
            "o i -> layer i o",
        ),
        (
            "model.layers.{layer}.mlp.{p:gate|up|down}_proj.weight",
            "/blocks/{p}",
            "o i -> layer i o",
        ),
    ]
)


def smollm(p, ids):
    def norm(x, scale):
        return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * scale

    def rotate(x):
        angles = jnp.arange(len(x))[:, None, None] / 1e5 ** (jnp.arange(32) / 32)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, w):
        q, k, v = ((norm(x, w["input"]) @ w[name]).reshape(len(x), -1, 64) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += mixed.reshape(len(x), -1) @ w["o"]
        h = norm(x, w["post_attention"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    return norm(lax.scan(block, p["embed"][ids], p["blocks"])[0], p["norm"]) @ p["embed"].T


class GptBlock(nnx.Module):
    def __init__(self, rngs):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(768, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.qkv, self.out = nnx.Linear(768, 2304, rngs=rngs), nnx.Linear(768, 768, rngs=rngs)
        self.up, self.down = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)

    def __call__(self, x):
        q, k, v = (
            part.reshape(len(x), 12, 64) for part in jnp.split(self.qkv(self.ln_1(x)), 3, -1)
        )
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class Gpt(nnx.Module):
    def __init__(self):
        rngs, keys = nnx.Rngs(0), jax.random.split(jax.random.key(1), 6)
        self.wte, self.wpe = nnx.Embed(50257, 768, rngs=rngs), nnx.Embed(1024, 768, rngs=rngs)
        self.blocks = jax.vmap(lambda key: GptBlock(nnx.Rngs(key)))(keys)
        self.ln_f = nnx.LayerNorm(768, epsilon=1e-5, rngs=rngs)

    def features(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(len(ids)))
        return self.ln_f(lax.scan(lambda x, block: (block(x), None), x, self.blocks)[0])

    def __call__(self, ids):
        return self.wte.attend(self.features(ids))


GPT_RULES = [
    ("transformer.{e:wte|wpe}.weight", "/{e}/embedding"),
    ("transformer.ln_f.{p:weight|bias}", "/ln_f/{p:scale|bias}"),
    ("transformer.h.{layer}.ln_{n}.{p:weight|bias}", "/blocks/ln_{n}/{p:scale|bias}"),
    (
        "transformer.h.{layer}.{m:attn.c_attn|attn.c_proj|mlp.c_fc|mlp.c_proj}.{p:weight|bias}",
        "/blocks/{m:qkv|out|up|down}/{p:kernel|bias}",
    ),
    ("transformer.h.{layer}.attn.bias", None),
]


def tokens(repository, text):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download(repository, "tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids), tokenizer.decode


class GptClassifier(Gpt):
    def __init__(self):
        super().__init__()
        self.drop = nnx.Dropout(0.1, rngs=nnx.Rngs(2))
        self.head = nnx.Linear(768, 3, rngs=nnx.Rngs(3))

    def __call__(self, ids):
        return self.head(self.drop(self.features(ids)[-1]))


class Resnet(nn.Module):
    """ResNet-18 as a module, which checks each array against the widths that it is built with."""

    widths: dict  # Of each convolution's output, by its path.

    @nn.compact
    def __call__(self, x):
        def conv(path, x, size, stride=1):
            name = path.replace("/", ".")
            options = {"padding": size // 2, "use_bias": False, "name": name}
            x = nn.Conv(self.widths[path], (size, size), stride, **options)(x)
            return nn.BatchNorm(use_running_average=True, name=f"{name}.norm")(x)

        x = nn.max_pool(nn.relu(conv("conv1", x, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, number in itertools.product("1234", "01"):
            block = f"layer{stage}/{number}"
            stride = 2 if f"{block}/downsample/0" in self.widths else 1
            inner = nn.relu(conv(f"{block}/conv1", x, 3, stride))
            if stride == 2:
                x = conv(f"{block}/downsample/0", x, 1, stride)
            x = nn.relu(x + conv(f"{block}/conv2", inner, 3))
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def resnet_variables(model):
    """Return the variables for `Resnet`, from a tree like `resnet_template()`."""
    named = flax.traverse_util.flatten_dict(model, sep="/")
    params, statistics = {"fc": model["fc"]}, {}
    for conv in resnet_widths(model):
        norm = conv.replace("conv", "bn").replace("downsample/0", "downsample/1")
        name = conv.replace("/", ".")
        params[name] = {"kernel": named[f"{conv}/kernel"]}
        params[f"{name}.norm"] = {key: named[f"{norm}/{key}"] for key in ("scale", "bias")}
        statistics[f"{name}.norm"] = {key: named[f"{norm}/{key}"] for key in ("mean", "var")}
    return {"params": params, "batch_stats": statistics}


def resnet_widths(model):
    named = flax.traverse_util.flatten_dict(model, sep="/")
    return {path.removesuffix("/kernel"): x.shape[-1] for path, x in named.items() if x.ndim == 4}


def smollm_cache(batch, length):
    return {name: jnp.zeros((30, batch, length, 3, 64)) for name in "kv"}


def smollm_with_cache(tree, ids, start):
    """Return the logits of some tokens from position `start` on, and the cache that holds them.

    Its widths are written out, so the cut arrays do not fit it.
    """
    p, (batch, length) = tree["params"], ids.shape
    positions = start + jnp.arange(length)
    angles = positions[:, None, None] / 1e5 ** (jnp.arange(32) / 32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def norm(x, scale):
        return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * scale

    def rotate(x):
        a, b = x[..., :32], x[..., 32:]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, layer):
        w, cache = layer
        h = norm(x, w["input"])
        q, k, v = ((h @ w[n]).reshape(batch, length, 9 if n == "q" else 3, 64) for n in "qkv")
        new = {"k": rotate(k), "v": v}
        cache = {n: lax.dynamic_update_slice_in_dim(cache[n], new[n], start, 1) for n in "kv"}
        is_seen = jnp.arange(cache["k"].shape[1]) <= positions[:, None]
        mixed = jax.nn.dot_product_attention(rotate(q), *cache.values(), mask=is_seen[None, None])
        x += mixed.reshape(batch, length, 576) @ w["o"]
        h = norm(x, w["post_attention"])
        neurons = (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])).reshape(batch, length, 1536)
        return x + neurons @ w["down"], cache

    x, cache = lax.scan(block, p["embed"][ids], (p["blocks"], tree["cache"]))
    return norm(x, p["norm"]) @ p["embed"].T, cache
