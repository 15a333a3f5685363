"""The contests that start from a file: a checkpoint and a log."""

import functools
import hashlib
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orjson
import pandas as pd
from safetensors.numpy import load_file, save_file

import varpath as vp
from benchmarks.contests import Contest, on_host

LAYER_SHAPES = {  # SmolLM2-135M's.
    "input_layernorm": (576,),
    "post_attention_layernorm": (576,),
    "q_proj": (576, 576),
    "k_proj": (192, 576),
    "v_proj": (192, 576),
    "o_proj": (576, 576),
    "gate_proj": (1536, 576),
    "up_proj": (1536, 576),
    "down_proj": (576, 1536),
}
OTHER_SHAPES = {"embed_tokens": (49152, 576), "norm": (576,)}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def checkpoint(layers=30):
    """Write random bfloat16 tensors of SmolLM2's shapes; return the file and the layers."""
    rng = np.random.default_rng(0)
    shapes = {f"layers.{i}.{n}": shape for i in range(layers) for n, shape in LAYER_SHAPES.items()}
    tensors = {
        f"{name}.weight": rng.integers(2**14, size=shape, dtype="uint16").view(jnp.bfloat16)
        for name, shape in (shapes | OTHER_SHAPES).items()
    }
    file = Path(_folder().name, f"{layers}.safetensors")
    save_file(tensors, file)
    return file, layers


CONVERSION = vp.Conversion(
    [
        ("layers.{layer}.{name}_proj.weight", "/layers/{name}_proj", "o i -> layer i o"),
        ("layers.{layer}.{name}.weight", "/layers/{name}"),
        ("{name}.weight", "/{name}"),
    ]
)


def load_checkpoint(source):
    file, layers = source
    shapes = {name: (layers, *shape[::-1]) for name, shape in LAYER_SHAPES.items()}
    abstract = lambda shapes: {  # noqa: E731
        name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()
    }
    template = {"layers": abstract(shapes), **abstract(OTHER_SHAPES)}

    def by_hand():
        tensors = load_file(file)
        stacked = {
            name: np.stack([tensors[f"layers.{i}.{name}.weight"].T for i in range(layers)])
            for name in LAYER_SHAPES
        }
        return jax.device_put(
            {"layers": stacked} | {n: tensors[f"{n}.weight"] for n in OTHER_SHAPES}
        )

    def digests(tree):
        return jax.tree.map(lambda x: hashlib.sha256(np.asarray(x).tobytes()).hexdigest(), tree)

    return Contest(lambda: CONVERSION.load(template, file), by_hand, digests)


@functools.cache
def log(records=200_000):
    """Write a training log, with an evaluation in every hundredth record."""
    rng = np.random.default_rng(0)
    file = Path(_folder().name, f"{records}.jsonl")
    with file.open("w") as stream:
        for step, values in enumerate(rng.random((records, 7)).round(7).tolist()):
            loss, rate, accuracy, *norms = values
            grad = dict(zip(("embed", "blocks", "norm", "head"), norms, strict=True))
            record = {"step": step, "loss": loss, "rate": rate, "grad": grad}
            if step % 100 == 99:
                record["eval"] = {"accuracy": accuracy}
            stream.write(json.dumps(record, separators=(",", ":")) + "\n")
    return file


def _each_line(loads, file):
    with file.open("rb") as stream:
        return [loads(line) for line in stream]


def read_log(file, loads=json.loads):
    return on_host(lambda: vp.read_jsonl(file), lambda: _each_line(loads, file), json.dumps)


def read_log_floor(file):
    return read_log(file, orjson.loads)


def read_columns(file):
    return on_host(
        lambda: vp.read_columns(file),
        lambda: pd.json_normalize(_each_line(json.loads, file), sep="/"),
        lambda columns: {name: np.asarray(columns[name]) for name in columns},
    )
