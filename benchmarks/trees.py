"""The trees that are measured."""

import flax.core
import jax
import numpy as np


def shapes(blocks, width):
    """Return the shapes of a transformer, with 16 leaves a block."""

    def dense(inputs, outputs):
        return {"kernel": (inputs, outputs), "bias": (outputs,)}

    norm = {"scale": (width,), "bias": (width,)}
    block = {
        "attention": {name: dense(width, width) for name in ("query", "key", "value", "out")},
        "mlp": {"up": dense(width, 4 * width), "down": dense(4 * width, width)},
        "norm_1": norm,
        "norm_2": norm,
    }
    return {f"block_{i}": block for i in range(blocks)}


def each_shape(make, tree):
    return jax.tree.map(make, tree, is_leaf=lambda node: isinstance(node, tuple))


def filled(tree):
    """Turn a tree of shapes into one of random float32 arrays on the default device."""
    rng = np.random.default_rng(0)
    arrays = each_shape(lambda shape: 0.02 * rng.standard_normal(shape, np.float32), tree)
    return jax.block_until_ready(jax.device_put(arrays))


def transformer(blocks, width):
    return filled(shapes(blocks, width))


def python_scalars():
    values = np.random.default_rng(0).random(200, np.float32)
    return {f"metric_{i}": float(value) for i, value in enumerate(values)}


TREES = {
    "many": lambda: transformer(64, 8),
    "many, frozen": lambda: flax.core.freeze(transformer(64, 8)),
    "large": lambda: transformer(12, 256),
    "text": lambda: transformer(4, 128),
    "16 blocks": lambda: transformer(16, 8),
    "unlike shapes": lambda: filled({f"w_{i}": (2 + i // 16, 2 + i % 16) for i in range(256)}),
    "200 Python floats": python_scalars,
    "200 JAX scalars": lambda: jax.device_put(jax.tree.map(np.float32, python_scalars())),
    "64 nets": lambda: filled({"bias": (10,), "kernel": (784, 10)}),
}
