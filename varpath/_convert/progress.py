"""The progress bar of a load, an export or a save."""

from collections.abc import Iterable, Sequence

from varpath._core.types import T


def with_progress(items: Sequence[T], label: str, shown: bool, unit: str = "tensor") -> Iterable[T]:
    """Show a bar while some tensors or shards are gone through."""
    if not shown:
        return items
    from tqdm.auto import tqdm  # Slow to import, and seldom needed.

    bar: Iterable[T] = tqdm(items, desc=label, unit=unit)
    return bar
