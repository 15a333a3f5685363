"""What a conversion reads from: names and shapes first, then one tensor at a time."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from varpath._core.arrays.leaves import Spec


class Packaging(NamedTuple):
    """How a checkpoint's files are named, and what they hold besides tensors."""

    stem: str = "model"
    index_name: str = "model.safetensors.index.json"
    # Transformers asks for this, which says that the layouts are PyTorch's.
    header: Mapping[str, str] = {"format": "pt"}
    index_metadata: Mapping[str, object] = {}


class Source(NamedTuple):
    """What a checkpoint has, and how to read one tensor of it."""

    specs: dict[str, Spec | None]  # `None` for what is not an array.
    read: Callable[[str], np.ndarray]
    spellings: Mapping[str, str] = {}  # The names that had an optional prefix, with it.
    packaging: Packaging = Packaging()

    def spelled(self, name: str) -> str:
        """Return a name as the checkpoint has it."""
        return self.spellings.get(name, name)
