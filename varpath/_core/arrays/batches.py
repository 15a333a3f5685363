"""The leading axes that count layers, members or records."""

import collections
from collections.abc import Iterable, Mapping

from varpath._core.arrays.leaves import describe, shape_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.errors.messages import brief
from varpath._core.types import H, Leaves, Shape


def most_common(values: Iterable[H], default: H) -> H:
    """Return the commonest value, the first in a tie. Errors then name the others."""
    counts = collections.Counter(values)
    return max(counts, key=counts.__getitem__, default=default)


def check_batch_dims(batch_dims: object) -> None:
    """Refuse a `batch_dims` that is no count."""
    if not isinstance(batch_dims, int) or batch_dims < 0:
        raise VarpathError(f"batch_dims counts leading axes; it cannot be {brief(batch_dims)}.")


def shared_batch(leaves: Leaves, counts: Mapping[str, int]) -> tuple[Shape, list[Fault]]:
    """Return the batch shape, given each leaf's count of leading axes, and who lacks it."""
    leading = {path: shape_of(leaf)[: counts[path]] for path, leaf in leaves.items()}
    long_enough = {path: shape for path, shape in leading.items() if len(shape) == counts[path]}
    batch = most_common(long_enough.values(), ())
    faults = []
    for path, leaf in leaves.items():
        if long_enough.get(path) != batch:
            wanted = f"leading axes {batch}" if long_enough else f"{counts[path]} or more axes"
            faults.append(
                Fault(FaultKind.SHAPE, path, f"expected {wanted}, found {describe(leaf)}")
            )
    return batch, faults
