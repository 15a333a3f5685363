"""A cut model is exported with a symbolic batch and length."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
import spellings
import zoo
from jax import export
from networks import assert_close, w

import varpath as vp


def exported(fn, tree, choice, table, x, axes, **options):
    """Return the export of a cut function, whose `x` has some symbolic leading axes."""
    (spec,) = export.symbolic_args_specs([jnp.asarray(x)], f"{axes}, ...")
    small, cut = vp.take_fn(fn, tree, choice, table, **options), vp.take(tree, choice, table)
    return export.export(jax.jit(lambda x: small(cut, x)))(spec), lambda x: small(cut, x)


def halved(table):
    return {name: range(max(units.size // 2, 2)) for name, units in table.items()}


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("mlp_of_equal_widths", "b"),
        ("resnet_in_training_mode", "b"),
        ("group_norm", "b, h, w"),
        ("depthwise_with_squeeze_and_excite", "b, h, w"),
        ("lstm", "b, t"),
        ("transformer_under_scan_and_remat", "b"),
        ("ensemble", "b"),
        ("top_k_experts_by_mask", "b"),
        ("top_k_experts_by_gather", "b"),
    ],
)
def test_networks(name, axes):
    fn, tree, x = networks.NETWORKS[name][0]()
    table = vp.find_units(fn, tree, x)
    ours, theirs = exported(fn, tree, halved(table), table, x, axes)
    count = len(axes.split(","))
    for lengths in [(1, 2, 3), (6, 4, 4)]:
        x = np.resize(x, (*lengths[:count], *x.shape[count:]))
        assert_close(ours.call(x), jax.jit(theirs)(x))


def attention_with_merged_axes(x):
    batch, length, _ = x.shape
    h = nn.LayerNorm()(nn.Dense(w(6))(x))
    h = h + nn.MultiHeadAttention(w(3), qkv_features=w(3) * 5)(
        h, mask=nn.make_causal_mask(x[..., 0])
    )
    heads = nn.Dense(w(4) * 7)(h).reshape(batch, length, w(4), 7).swapaxes(1, 2)
    heads = nn.softmax(heads.reshape(batch * w(4), length, 7), 1).reshape(batch, w(4), length, 7)
    h = nn.Dense(w(8))(heads.swapaxes(1, 2).reshape(batch * length, -1)).reshape(batch, length, -1)
    shifted = (
        jnp.concatenate([h[:, :1], h], 1)[:, :-1] + jnp.pad(h, [(0, 0), (1, 0), (0, 0)])[:, 1:]
    )
    return nn.Dense(2)(shifted / h.reshape(-1).std(ddof=1) - h.mean((0, 2), keepdims=True))


def test_means_and_reshapes_that_merge_the_batch_with_the_units():
    fn, tree, x = networks.linen(attention_with_merged_axes, networks.SEQUENCES)
    table, widths = vp.find_units(fn, tree, x), {6: 4, 3: 2, 4: 3, 8: 5}
    choice = {name: range(widths[u.size]) for name, u in table.items() if u.size in widths}
    assert len(choice) == 4
    ours, _ = exported(fn, tree, choice, table, x, "b, t")
    for x in (networks.inputs(1, 2, 4), networks.inputs(6, 8, 4)):
        with networks.rebuilt_with(widths):
            assert_close(ours.call(x), fn(vp.take(tree, choice, table), x))


@pytest.mark.parametrize("name", ["mean of everything", "two less", "after a reshape"])
def test_a_gradient_through_a_mean(name):
    def loss(p, x):
        h = jnp.tanh(x @ p["up"] + p["bias"])
        spelled = h.reshape(-1).mean() if "reshape" in name else spellings.FOLLOWING[name](h, 6)
        return jnp.sin(spelled @ p["down"] if spelled.ndim else spelled * p["down"]).mean()

    params, x = networks.members(), networks.inputs(6, 4)
    table = vp.find_units(networks.two_layers, params, x)
    ours, _ = exported(jax.grad(loss), params, halved(table), table, x, "b")
    assert_close(ours.call(x), jax.grad(loss)(vp.take(params, halved(table), table), x))


@pytest.mark.parametrize("mean", [lambda h: h.sum() / h.size, lambda h: h.sum() * (1 / h.size)])
def test_a_symbolic_count_by_hand_is_asked_about(mean):
    def fn(p, x):
        return mean(x @ p["up"])

    params, x = networks.members(), networks.ROWS
    table = vp.find_units(networks.two_layers, params, x)
    with pytest.raises(vp.MismatchError, match="recount=True"):
        exported(fn, params, halved(table), table, x, "b")
    ours, _ = exported(fn, params, halved(table), table, x, "b", recount=True)
    assert_close(ours.call(x), (x @ params["up"][:, :3]).mean())


def test_a_cache_of_symbolic_length():
    def step(tree, x):
        cache = jax.lax.dynamic_update_slice(
            tree["cache"], x[:, None] @ tree["params"]["up"], (0, 0, 0)
        )
        return cache.mean(1) @ tree["params"]["down"], cache

    tree = {"params": networks.weights(up=(4, 6), down=(6, 2)), "cache": jnp.ones((2, 5, 6))}
    (hidden,) = vp.find_units(lambda *args: step(*args)[0], tree, networks.ROWS).values()
    small_step, params = (
        vp.take_fn(step, tree, [4, 1], hidden),
        vp.take(tree, [4, 1], hidden)["params"],
    )
    arguments = jnp.ones((3, 7, 2)), networks.inputs(3, 4)
    specs = export.symbolic_args_specs(arguments, ("b, t, _", "b, _"))
    ours = export.export(
        jax.jit(lambda cache, x: small_step({"params": params, "cache": cache}, x))
    )
    expected = step({"params": params, "cache": arguments[0]}, arguments[1])
    assert_close(ours(*specs).call(*arguments), expected)


def test_an_export_runs_without_varpath(tmp_path):
    params, x = networks.members(), networks.ROWS
    table = vp.find_units(networks.two_layers, params, x)
    ours, theirs = exported(networks.two_layers, params, halved(table), table, x, "b")
    (tmp_path / "model").write_bytes(ours.serialize())
    code = """if True:
        import sys
        sys.modules["varpath"] = None
        import jax.export
        model = jax.export.deserialize(bytearray(open("model", "rb").read()))
        print(*(model.call(jax.numpy.ones((batch, 4))).sum() for batch in (1, 5)))
    """
    printed = np.float32(zoo.python("-c", code, cwd=tmp_path).split())
    assert_close(printed, theirs(jnp.ones((1, 4))).sum() * np.float32([1, 5]))


@pytest.mark.parametrize(
    "pieces",
    [
        lambda h, n: (h[..., :n], h[..., n:]),
        lambda h, n: (h[..., ::2], h[..., 1::2]),
        lambda h, n: (h[:, -1, :n], h[:, 0, n:]),
        lambda h, n: (h[:, None, 1:, -n:], h[:, None, :-1, :-n]),
        lambda h, n: [h.reshape(*h.shape[:2], 2, n)[..., i, :] for i in range(2)],
        lambda h, n: jax.vmap(lambda h: (h[..., :n], h[..., n:]))(h),
    ],
)
def test_slices_of_the_units(pieces):
    def fn(p, x):
        gate, value = pieces(x @ p["up"], len(p["down"]))
        return (jnp.tanh(gate) * value) @ p["down"]

    params, x = networks.weights(up=(4, 12), down=(6, 2)), networks.SEQUENCES
    table = vp.find_units(fn, params, x)
    if not table and jax.__version_info__ < (0, 8):
        pytest.skip("This JAX writes a gather for any shape, so there is no set.")
    assert [units.size for units in table.values()] == [6]
    ours, _ = exported(fn, params, halved(table), table, x, "b, t + 1")
    assert_close(ours.call(x), fn(vp.take(params, halved(table), table), x))
