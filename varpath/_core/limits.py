"""The limits on trees, and on the arrays that are read from files."""

import math
from collections.abc import Iterable

MAX_AXES = 64  # NumPy's own limit.


MAX_EMPTY_EXTENT = 2**32


def empty_extent(shape: Iterable[int]) -> int:
    """Return the size that an empty array would have without its axes of length 0."""
    return math.prod(filter(None, shape))


MAX_TREE_DEPTH = 200  # A walk takes a few Python frames for each level, and Python allows 1,000.
