"""What a save does when a model is spread over several processes."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from varpath._core.errors import VarpathError
from varpath._core.placement import is_spread
from varpath._core.types import Leaf


def gathered(leaf: Leaf) -> Leaf:
    """Return a leaf that this process can read whole. Every process must call this."""
    return _from_all(leaf, tiled=True) if is_spread(leaf) else leaf


@contextlib.contextmanager
def in_every_process() -> Iterator[None]:
    """Wait for the other processes after a step. If it failed in one, it raises in all."""
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        failed = _from_all(np.int32(has_failed), tiled=False) if jax.process_count() > 1 else [0]
    if np.any(failed):
        raise VarpathError(f"the save failed in process {np.argmax(failed)}, whose error says why.")


def _from_all(value: Leaf, *, tiled: bool) -> Leaf:
    from jax.experimental import multihost_utils  # Seldom needed.

    return multihost_utils.process_allgather(value, tiled=tiled)
