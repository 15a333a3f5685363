"""The guarantee holds on random programs."""

import networks
import pytest
from programs import Routed, generated


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_the_guarantee_holds(first):
    tables = [networks.check_guarantee(*generated(seed)) for seed in range(first, first + 20)]
    batch_dims = [units.batch_dims for table in tables for units in table.values()]
    assert min(batch_dims.count(0), batch_dims.count(1)) >= 10  # Empty tables would pass too.


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_the_guarantee_holds_with_routers(first):
    programs = [generated(seed, Routed) for seed in range(first, first + 20)]
    tables = [networks.check_guarantee(*program) for program in programs]
    assert {0, 1, 2} <= {units.batch_dims for table in tables for units in table.values()}
