"""The trees that are measured."""

import itertools

import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState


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


def layers(count):
    return filled({f"layer_{i}": {"bias": (8,), "kernel": (8, 8)} for i in range(count)})


def resnet_blocks():
    """Return the eight blocks of a ResNet-18: 11M floats."""
    blocks = {}
    for i, (before, width) in enumerate(
        itertools.pairwise(np.repeat([64, 64, 128, 256, 512], 2)[1:])
    ):
        convolutions = {"conv1": (3, 3, before, width), "conv2": (3, 3, width, width)}
        blocks[f"block_{i}"] = convolutions | {"scale": (width,), "bias": (width,)}
    return filled(blocks)


def train_state():
    """Return 21 blocks with Adam's moments, after a step: 1,010 leaves."""
    state = TrainState.create(apply_fn=None, params=transformer(21, 8), tx=optax.adam(0.1))
    moments = state.opt_state[0]._replace(mu=transformer(21, 8), nu=transformer(21, 8))
    return state.replace(step=jax.numpy.int32(1), opt_state=(moments, state.opt_state[1]))


class Module(nnx.Module):
    """A module for each dict of a tree, and a parameter for each array."""

    def __init__(self, tree):
        for name, child in tree.items():
            setattr(self, name, Module(child) if isinstance(child, dict) else nnx.Param(child))


def python_scalars():
    values = np.random.default_rng(0).random(200, np.float32)
    return {f"metric_{i}": float(value) for i, value in enumerate(values)}


TREES = {
    "1,024 leaves": lambda: transformer(64, 8),
    "5,120 leaves": lambda: transformer(320, 8),
    "a 4,096 × 4,096 kernel": lambda: {"w": np.ones((4096, 4096), jax.numpy.bfloat16)},
    "TrainState": train_state,
    "NNX model": lambda: Module(transformer(64, 8)),
    "64 blocks": lambda: transformer(64, 32),
    "MLP": lambda: filled({"hidden": {"bias": (512,), "kernel": (256, 512)}, "out": (512, 10)}),
    "9.5M floats": lambda: transformer(12, 256),
    "0.8M floats": lambda: transformer(4, 128),
    "16 blocks": lambda: transformer(16, 8),
    "unlike shapes": lambda: filled({f"w_{i}": (2 + i // 16, 2 + i % 16) for i in range(256)}),
    "200 Python floats": python_scalars,
    "200 metrics": lambda: jax.device_put(jax.tree.map(np.float32, python_scalars())),
    "1,000 groups": lambda: layers(1000),
    "1,200 leaves": lambda: layers(600),
    "96 layers": lambda: filled({"bias": (96, 512), "up": (96, 128, 512), "down": (96, 512, 128)}),
    "ResNet-18": resnet_blocks,
    "64 nets": lambda: filled({"bias": (10,), "kernel": (784, 10)}),
}
