"""Which uses of the chosen positions leave the experts a set, and their hidden units apart."""

import jax
import jax.numpy as jnp
import networks
import pytest
from jax import lax
from networks import routed, two_layers

import varpath as vp


def sets_of(mix):
    table = networks.check_guarantee(*routed(mix))
    return sorted((units.size, units.batch_dims) for units in table.values())


def dense(experts, x):
    return jax.vmap(two_layers, (0, None), 1)(experts, x)


def picked(experts, x, chosen):
    return jnp.take_along_axis(dense(experts, x), chosen[..., None], 1).sum(1)


USES = {
    "arithmetic": lambda chosen: (chosen + 1) % 3,
    "a comparison": lambda chosen: jnp.where(chosen > 0, chosen, chosen[:, :1]),
    "a sort": jnp.sort,
    "a cast to float": lambda chosen: chosen.astype("float32").astype("int32"),
    "a carry": lambda chosen: lax.fori_loop(0, 2, lambda _, c: c[::-1], chosen),
    "a table of constants": lambda chosen: jnp.array([1, 2, 0])[chosen],
}


@pytest.mark.parametrize("name", USES)
def test_any_other_use_of_the_positions_fixes_the_experts(name):
    assert sets_of(lambda experts, x, _, chosen: picked(experts, x, USES[name](chosen))) == [(6, 1)]


def test_positions_that_are_returned_or_index_another_length_fix_the_experts():
    assert sets_of(lambda experts, x, _, chosen: (picked(experts, x, chosen), chosen)) == [(6, 1)]
    assert sets_of(
        lambda experts, x, _, chosen: picked(experts, x, chosen) + x[0, chosen[:, :1]]
    ) == [(6, 1)]


def gathered(first, second, between=lambda h: h):
    def mix(experts, x, gates, chosen):
        h = jnp.tanh(jnp.einsum("ti,tkih->tkh", x, experts["up"][first(chosen)]))
        return jnp.einsum("tkh,tkho->to", between(h), experts["down"][second(chosen)])

    return sets_of(mix)


def test_hidden_units_are_each_experts_own_only_while_tokens_stay_with_their_expert():
    def same(chosen):
        return chosen

    assert gathered(same, same) == [(3, 0), (6, 1)]
    assert gathered(lambda c: c[:, :1], lambda c: c[:, 1:]) == [(3, 0), (6, 0)]
    for between in (
        lambda h: h - h.mean(0),
        lambda h: h[:, ::-1],
        lambda h: h.reshape(2, 5, 6).swapaxes(0, 1),
    ):
        assert gathered(same, same, between) == [(3, 0), (6, 0)]


def test_sorting_tokens_says_why_and_shows_the_axes_by_hand():
    fn, params, x = networks.top_k_experts_by_sorting()
    with pytest.raises(
        vp.NoMatchError, match=r"used by `sort`.*networks.py.*by hand.*'experts': 0"
    ):
        vp.find_units(fn, params, x).find("router", 1)
    networks.assert_close(
        fn(vp.take(params, [2, 0, 1], {"router": -1, "experts": 0}), x), fn(params, x)
    )


def test_fewer_experts_than_are_chosen_are_refused():
    fn, params, x = networks.top_k_experts_by_mask()
    experts = vp.find_units(fn, params, x).find("router", 1)
    with pytest.raises(vp.MismatchError, match="only 1 units are left, but `top_k` chooses 2"):
        vp.take_fn(fn, params, [0], experts)(vp.take(params, [0], experts), x)
