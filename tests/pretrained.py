"""Public models, written for these tests, and the rules that load their weights."""

import itertools

import flax.traverse_util
import jax.numpy as jnp
import numpy as np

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
