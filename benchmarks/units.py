"""Models whose units are found: an unrolled transformer of SmolLM2's shapes, and a DenseNet."""

import jax
import jax.numpy as jnp
import numpy as np

import varpath as vp
from benchmarks.contests import on_host
from benchmarks.files import LAYER_SHAPES, OTHER_SHAPES


def _abstract(shapes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


def _norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * scale


def _rotate(x):
    angles = jnp.arange(len(x))[:, None, None] / 1e5 ** (jnp.arange(32) / 32)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _transformer(params, ids):
    x = params["embed_tokens"][ids]
    for w in params["layers"]:
        h = _norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, 64) for name in "qkv")
        mixed = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
        x += mixed.reshape(x.shape) @ w["o_proj"].T
        h = _norm(x, w["post_attention_layernorm"])
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    return _norm(x, params["norm"]) @ params["embed_tokens"].T


def transformer(layers=30):
    """Return the function, its abstract parameters, an input, and the number of sets."""
    params = _abstract(OTHER_SHAPES) | {"layers": [_abstract(LAYER_SHAPES)] * layers}
    return _transformer, params, np.arange(16), 1 + 4 * layers


def _densenet(layers, x):
    for w in layers:
        x = jnp.concatenate([x, jax.nn.relu(x * w["scale"]) @ w["kernel"]], -1)
    return x.sum()


def densenet(depth):
    """Each layer reads all the earlier ones, so the runs grow with the square of the depth."""
    widths = range(8, 8 * depth + 1, 8)
    layers = [_abstract({"scale": (width,), "kernel": (width, 8)}) for width in widths]
    return _densenet, layers, np.ones((2, 8), "float32"), depth


def find(model):
    """Time `find_units` beside the trace alone. A new function each time defeats JAX's cache."""
    fn, params, x, sets = model

    def ours():
        assert len(vp.find_units(lambda *args: fn(*args), params, x)) == sets

    def trace():
        jax.make_jaxpr(lambda *args: fn(*args))(params, x)

    return on_host(ours, trace)
