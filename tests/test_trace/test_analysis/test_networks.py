"""On each network the expected sets are found, and any order of them gives the same outputs."""

import jax.numpy as jnp
import networks
import pytest

import varpath as vp


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_the_expected_sets_keep_the_guarantee(name):
    build, expected = networks.NETWORKS[name]
    table = networks.check_guarantee(*build())
    assert sorted((units.size, units.batch_dims) for units in table.values()) == expected, table


def test_the_check_fails_on_a_set_that_is_wrong():
    fn, tree, x = networks.between_two_layers(jnp.sin)
    wrong, _, _ = networks.between_two_layers(jnp.sort)
    with pytest.raises(AssertionError, match="Not equal"):
        networks.check_guarantee(wrong, tree, x, table=vp.find_units(fn, tree, x))
