"""XLA takes other code paths for large arrays, so the measures are checked at that size too."""

import large
import pytest


@pytest.mark.parametrize("value", large.VALUES)
@pytest.mark.parametrize("shape", [(8192, 1), (400, 512)])
def test_every_measure_on_a_large_leaf(value, shape):
    large.check_measures(shape, value, lambda x: x)
