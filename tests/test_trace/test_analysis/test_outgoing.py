"""Which weights are outgoing, and the two recipes that rest on that."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import pytest
from jax import lax
from networks import ROWS, TOKENS, weights

import varpath as vp

KEY = jax.random.key(0)


def noise():
    return jax.random.normal(KEY, (6, 2))


KERNELS = {
    "scaled": (lambda p: p["w"] / 2, ["/w"]),
    "scaled by row": (lambda p: p["rows"][:, None] * p["w"], ["/w"]),
    "masked": (lambda p: p["mask"] * p["w"], ["/w"]),
    "masked by where": (lambda p: jnp.where(p["mask"], p["w"], 0), ["/w"]),
    "gated": (lambda p: (1 + p["other"]) * p["w"], ["/w"]),
    "noisy": (lambda p: p["w"] + p["other"] * noise(), ["/other", "/w"]),
    "Bayesian": (lambda p: p["w"] + jax.nn.softplus(p["other"]) * noise(), ["/w"]),
    "LoRA": (lambda p: p["w"] + 2 * p["a"] @ p["b"], ["/a", "/w"]),
    "rounded": (lambda p: p["w"] + lax.stop_gradient(jnp.round(p["w"]) - p["w"]), ["/w"]),
    "normalised": (lambda p: p["w"] / jnp.linalg.norm(p["w"], axis=0), ["/w"]),
}
PARAMS = weights(up=(4, 6), w=(6, 2), other=(6, 2), rows=(6,), a=(6, 3), b=(3, 2))
PARAMS["mask"] = networks.inputs(6, 2) > 0


@pytest.mark.parametrize("name", KERNELS)
def test_computed_weights_are_outgoing(name):
    kernel, expected = KERNELS[name]
    table = vp.find_units(lambda p, x: jax.nn.relu(x @ p["up"]) @ kernel(p), PARAMS, ROWS)
    hidden = table.find("up", 1)
    assert sorted(hidden.outgoing.paths) == expected
    assert "/w" not in hidden.incoming.paths


def test_weight_norm():
    def body(x):
        return nn.WeightNorm(nn.Dense(2, name="out"))(nn.relu(nn.Dense(6)(x)))

    hidden = vp.find_units(*networks.linen(body, ROWS)).find("Dense_0/kernel", 1)
    assert hidden.outgoing.paths == ("/params/out/kernel",)


def test_the_factor_that_the_data_enters_is_incoming():
    for fn, reader in [
        (lambda p, x: x @ (p["a"] @ p["b"]), "/b"),
        (lambda p, x: (p["a"] @ p["b"]) @ x[:, :2].T, "/a"),
    ]:
        rank = vp.find_units(fn, PARAMS, networks.inputs(2, 6)).find("a", 1)
        assert rank.outgoing.paths == (reader,)
        assert reader not in rank.incoming.paths


def test_an_embedding_that_is_looked_up_stays_incoming():
    def fn(p, tokens):
        rows = (2 * p["embed"])[tokens]
        return jnp.einsum("bth,bsh->bts", rows, jnp.tanh(rows)), rows @ (p["w"] / 2)

    hidden = vp.find_units(fn, weights(embed=(11, 6), w=(6, 2)), TOKENS).find("w", 0)
    assert (hidden.incoming.paths, hidden.outgoing.paths) == (("/embed",), ("/w",))


def test_weights_that_are_gathered_by_expert():
    hidden = vp.find_units(*networks.top_k_experts_by_gather()).find("bias", 1)
    assert hidden.outgoing.paths == ("/experts/down",)


# By network, the sizes of the sets whose units also meet in a norm, a softmax or an attention
# score.
NOT_ONLY_WEIGHTS = {
    **{f"diffusion_unet_of_{groups}_groups": (4,) for groups in (2, 3, 8)},
    "equinox_convolutions": [3],
    "group_norm": [3],
    "group_norm_after_a_concatenation": [4],
    "haiku_style": [5],
    "haiku_style_in_training_mode": [5],
    "heads_fused_one_by_one": [5],
    "members_mixed_by_attention": [6],
    "outer_product": [8],
    "softmax": [8],
    "transformer": [8],
    "transformer_under_scan_and_remat": [8],
}

# One weight is a unit's twice, as in a tied embedding, so it cannot be halved for one use alone.
TWO_ROLES = [
    ("bilinear_pooling", 3),
    ("grouped_queries_by_hand", 7),
    ("grouped_queries_with_jax_attention", 7),
]


def silencing_sets(name, table):
    """The sets whose units have an effect only through their outgoing weights."""
    exceptions = NOT_ONLY_WEIGHTS.get(name, ())
    return [u for u in table.values() if u.outgoing.paths and u.size not in exceptions]


def first_unit_zeroed(tree, units):
    return vp.tree_map(jnp.zeros_like, tree, where=vp.along([0], units.outgoing))


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_recycling_and_widening_keep_the_function(name):
    fn, tree, *args = networks.NETWORKS[name][0]()
    run = eqx.filter_jit(fn)
    for units in silencing_sets(name, vp.find_units(fn, tree, *args)):
        silenced = first_unit_zeroed(tree, units)
        changed = vp.tree_map(lambda w: w + 0.5, silenced, where=vp.along([0], units.incoming))
        recycled = first_unit_zeroed(changed, units)
        assert vp.diff(recycled, silenced)
        # The silent unit's place goes to a copy of the next, so the model's code still fits.
        halved = vp.tree_map(lambda w: w / 2, tree, where=vp.along([1], units.outgoing))
        widened = vp.take(halved, (1, *range(1, units.size)), units)
        with jax.default_matmul_precision("highest"):
            networks.assert_close(run(recycled, *args), run(silenced, *args), units)
            if (name, units.size) not in TWO_ROLES:
                networks.assert_close(run(widened, *args), run(silenced, *args), units)
