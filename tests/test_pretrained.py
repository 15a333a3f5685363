"""Real weights. `make test-pretrained` downloads them."""

import numpy as np
import pretrained
import pytest
import zoo
from safetensors.numpy import load_file

# The hub's client has warnings of its own.
pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("default")]


def test_resnet_loads_and_exports_every_bit():
    file = pretrained.download("timm/resnet18.a1_in1k")
    model, original = pretrained.RESNET.load(pretrained.resnet_template(), file), load_file(file)
    kernel = original["conv1.weight"][:, :, 1, 2].T
    np.testing.assert_array_equal(model["conv1"]["kernel"][1, 2], kernel)
    zoo.assert_same(pretrained.RESNET.export(model), original)
