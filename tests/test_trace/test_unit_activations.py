"""`unit_activations`, against the activations that the models themselves give."""

import functools
import operator

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
import zoo
from jax import lax
from networks import IMAGES, ROWS, SEQUENCES, assert_close, weights

import varpath as vp


def activations(fn, tree, where, axis, *args, size=None):
    """Return a set's activations, and the hidden values that `fn` returns after its output."""
    units = vp.find_units(lambda *args: fn(*args)[0], tree, *args).find(where, axis, size=size)
    return vp.unit_activations(fn, tree, units, *args), fn(tree, *args)[1]


def rows(array, axis):
    return jnp.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def layer(p, x):
    h = jax.nn.relu(x @ p["up"] + p["bias"])
    return h @ p["down"], h


def test_a_row_has_its_examples_and_then_their_positions():
    actual, h = activations(layer, networks.members(), "bias", 0, SEQUENCES)
    assert_close(actual.reshape(6, 2, 5), h.transpose(2, 0, 1))


def test_an_array_counts_once_and_each_use_in_its_turn():
    def fn(p, x):
        h = jnp.tanh(x @ p["up"])
        twice = h.astype("bfloat16") @ p["a"].astype("bfloat16") + (p["b"].T @ h.T).T
        return twice + jnp.sin(h[:1]) @ (p["a"] / 2), jnp.concatenate([h, jnp.sin(h[:1])])

    actual, h = activations(fn, weights(up=(4, 6), a=(6, 2), b=(6, 2)), "up", 1, ROWS)
    np.testing.assert_allclose(actual, h.T, atol=1e-2)


@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_have_a_matrix_each_and_the_stream_has_them_in_turn(reverse):
    def fn(p, x):
        def block(x, own):
            y, h = jax.checkpoint(layer)(own, x)
            return x + y, (h, x)

        x, hidden = lax.scan(block, x @ p["embed"], p["blocks"], reverse=reverse)
        return x.sum(-1), hidden

    params = weights(embed=(4, 4)) | {"blocks": networks.members(3)}
    actual, (h, stream) = activations(fn, params, "bias", 1, ROWS)
    assert_close(actual, h.transpose(0, 2, 1))
    actual, _ = activations(fn, params, "embed", 1, ROWS)
    assert_close(actual, rows(stream[::-1] if reverse else stream, -1))


def test_an_array_that_every_step_of_a_scan_reads_counts_once():
    def fn(p, x):
        memory = jnp.tanh(x @ p["up"])
        return lax.scan(lambda y, kernel: (y + memory @ kernel, None), x, p["down"])[0], memory

    actual, memory = activations(fn, weights(up=(4, 6), down=(3, 6, 4)), "up", 1, ROWS)
    assert_close(actual, memory.T)


def test_members_of_scanned_layers():
    def member(p, x):
        return lax.scan(lambda x, own: layer(own, x), x, p)

    actual, h = activations(jax.vmap(member, (0, None)), networks.members(2, 3), "bias", 2, ROWS)
    assert_close(actual, h.swapaxes(-1, -2))


def test_heads_and_the_positions_in_them():
    def fn(p, x):
        q, k, v = (part.reshape(2, 5, 3, 4) for part in jnp.split(x @ p["qkv"], 3, -1))
        mixed = jax.nn.dot_product_attention(q, k, v)
        return mixed.reshape(2, 5, 12) @ p["out"], mixed

    params = weights(qkv=(4, 36), out=(12, 4))
    for size, axis in ((3, 2), (4, 3)):
        actual, mixed = activations(fn, params, "out", 0, SEQUENCES, size=size)
        assert_close(actual, rows(mixed, axis))


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        a = nn.relu(nn.BatchNorm(True)(nn.Conv(4, (3, 3), name="a")(x)))
        b = nn.gelu(nn.Conv(5, (3, 3), name="b")(x))
        c = nn.tanh(nn.Conv(6, (3, 3), 2, name="c")(jnp.concatenate([a, b], -1)))
        self.sow("intermediates", "maps", {"a": a, "b": b, "c": c})
        return nn.Dense(3)(c.reshape(len(x), -1))


@pytest.mark.parametrize("members", [(), (2,)])
def test_a_table_of_concatenated_and_flattened_convolutions(members):
    variables = networks.randomised(jax.eval_shape(Convolutions().init, networks.KEY, IMAGES))
    variables.pop("intermediates", None)
    apply, sowing = Convolutions().apply, functools.partial(Convolutions().apply, mutable=True)
    if members:
        other = networks.randomised(variables, 1)
        variables = jax.tree.map(lambda *x: jnp.stack(x), variables, other)
        apply, sowing = (jax.vmap(f, (0, None)) for f in (apply, sowing))
    table = vp.find_units(apply, variables, IMAGES)
    actual = vp.unit_activations(apply, variables, table, IMAGES)
    (maps,) = sowing(variables, IMAGES)[1]["intermediates"]["maps"]
    assert list(actual) == list(table)
    for name, array in maps.items():
        expected = jnp.moveaxis(array, -1, len(members)).reshape(*members, array.shape[-1], -1)
        assert_close(actual[table.find(f"{name}/bias", -1).name], expected)


# Their units are read in a while loop, or by weights that are gathered for each token.
REFUSED = {
    "best_expert_in_scanned_layers": "gathered",
    "through_every_wrapper": "while loop",
    "top_k_experts_by_gather": "gathered",
}


@pytest.mark.parametrize("name", [name for name, (_, sets) in networks.NETWORKS.items() if sets])
def test_on_each_network_the_rows_move_with_their_units(name):
    fn, tree, *args = networks.NETWORKS[name][0]()
    table = vp.find_units(fn, tree, *args)
    if name in REFUSED:
        with pytest.raises(vp.VarpathError, match=rf"{REFUSED[name]}.*networks.py:\d+"):
            vp.unit_activations(fn, tree, table, *args)
        return

    @eqx.filter_jit
    def energies(tree):
        with jax.default_matmul_precision("highest"):
            return jax.tree.map(
                lambda x: (x**2).sum(-1), vp.unit_activations(fn, tree, table, *args)
            )

    before = energies(tree)
    assert set(before) == {name for name, units in table.items() if units.outgoing.paths}
    orders = networks.shuffles(table, tree, np.random.default_rng(0))
    for name, energy in before.items():
        after = energies(vp.take(tree, orders[name], table[name]))[name]
        assert_close(after, np.take_along_axis(energy, orders[name], -1), name)


def test_under_transforms_and_with_keywords():
    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()

    def watched(p, x):
        return vp.unit_activations(lambda p, *, x: layer(p, x)[0], p, hidden, x=x)

    def by_hand(p, x):
        return rows(layer(p, x)[1], -1)

    for wrap in (
        jax.jit,
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: jax.grad(lambda p, x: (f(p, x) ** 2).sum()),
    ):
        assert_close(wrap(watched)(params, SEQUENCES), wrap(by_hand)(params, SEQUENCES))
    assert jax.jit(watched).lower(params, ROWS).as_text().count("dot_general") == 1


def test_no_variable_changes():
    net, x = zoo.Net(), networks.inputs(5, 3)
    net.train()
    before = jax.tree.leaves(net)
    table = vp.find_units(zoo.Net.__call__, net, x)
    (values,) = vp.unit_activations(zoo.Net.__call__, net, table, x).values()
    assert all(map(operator.is_, jax.tree.leaves(net), before))
    assert_close(values.T @ net.head.kernel[...] + net.head.bias[...], net(x))


def test_inside_a_call_with_its_own_derivative():
    @jax.custom_vjp
    def dense(h, kernel):
        return h @ kernel

    dense.defvjp(lambda h, kernel: (h @ kernel, None), lambda _, g: (None, None))

    def fn(p, x):
        return dense(jnp.tanh(x @ p["up"]), p["down"]), jnp.tanh(x @ p["up"])

    actual, h = activations(fn, networks.members(), "up", 1, ROWS)
    assert_close(actual, h.T)


def test_mistakes():
    def branching(p, x):
        return lax.cond(x.sum() > 0, lambda: layer(p, x)[0], lambda: x)

    params = networks.members()
    table = vp.find_units(layer, params, ROWS)
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()
    summed = vp.find_units(lambda p: p["bias"].sum(), params)
    assert not table
    assert vp.unit_activations(lambda p: p["bias"].sum(), params, summed) == {}
    for call, message in [
        (
            (branching, params, hidden, ROWS),
            r"branch of cond.*test_unit_activations.py:\d+.*jnp.where",
        ),
        ((lambda p: p["bias"].sum(), params, summed["/bias:0"]), "no outgoing weights"),
        ((lambda p: p["bias"].cumsum() @ p["down"], params, hidden), "no set in fn.*cumsum"),
        ((layer, params, ROWS), "a set or a table"),
        ((layer, vp.take(params, [0], hidden), hidden, ROWS), "other shapes"),
    ]:
        with pytest.raises(vp.VarpathError, match=message):
            vp.unit_activations(*call)


@pytest.mark.parametrize("padding", ["SAME", "CAUSAL", "REFLECT", "CIRCULAR"])
def test_a_convolutions_padding_is_no_activation(padding):
    def body(x):
        h = nn.relu(nn.Dense(6)(x))
        return nn.Conv(2, (3,), padding=padding)(h) + nn.Dense(2)(h), h

    fn, tree, x = networks.linen(body, SEQUENCES)
    actual, h = activations(fn, tree, "Dense_0/bias", 0, x)
    assert_close(actual, rows(h, 2))


def test_nor_is_equinoxs_padding_or_one_by_hand():
    def fn(layers, x):
        h = jax.vmap(layers[0])(x)
        padded = lax.pad(h, 1.0, [(0, 0, 0), (0, 0, 0), (1, 2, 0)])
        return jax.vmap(layers[1])(padded), h

    last = eqx.nn.Conv1d(6, 2, 3, padding=1, padding_mode="REFLECT", key=networks.KEY)
    layers = [eqx.nn.Conv1d(5, 6, 1, key=networks.KEY), last]
    actual, h = activations(fn, layers, "0/weight", 0, SEQUENCES)
    assert_close(actual, rows(h, 1))
