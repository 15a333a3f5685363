"""What a conversion reads from: names and shapes first, then one tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from varpath._convert.rule import without_prefixes
from varpath._core.faults import Fault, FaultKind, refuse
from varpath._core.leaves import Spec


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

    def without(self, prefixes: Sequence[str]) -> "Source":
        """Remove optional prefixes from the names."""
        spellings: dict[str, str] = {}
        faults = []
        for name in self.specs:
            other = spellings.setdefault(without_prefixes(name, prefixes), name)
            if other != name:
                faults.append(Fault(FaultKind.VALUE, name, f"is the same name as {other}"))
        refuse("once optional_prefix is removed, two tensors have one name", faults)
        return Source(
            {name: self.specs[old] for name, old in spellings.items()},
            lambda name: self.read(spellings[name]),
            spellings,
            self.packaging,
        )
