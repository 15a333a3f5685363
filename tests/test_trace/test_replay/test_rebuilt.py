"""`take_fn` gives the values and gradients of models that are really rebuilt at the new widths."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import programs
import pytest
import zoo
from flax import nnx
from networks import KEY, assert_close, w

import varpath as vp

# The sets that size an attention head. A rebuilt module would also change its scale.
HEAD_SIZES = {
    "equinox_attention": 3,
    "grouped_queries_by_hand": 4,
    "grouped_queries_with_jax_attention": 4,
    "heads_fused_one_by_one": 5,
    "nnx_attention": 3,
    "transformer": 4,
    "transformer_under_scan_and_remat": 4,
}


def with_gradient(fn, tree, *args):
    def loss(tree):
        outputs = fn(tree, *args)
        return sum(jnp.sin(x).sum() for x in zoo.floats(outputs)), outputs

    has_gradient = "while" not in str(eqx.filter_make_jaxpr(loss)(tree)[0])
    with jax.default_matmul_precision("highest"):
        result = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True) if has_gradient else loss)(tree)
    return zoo.floats(result)


def choice_of(table, tree, widths, rng):
    """Return other units for each set, and in each of its layers. Some repeat, if it grows."""
    choice = {}
    for name, order in networks.shuffles(table, tree, rng).items():
        if table[name].size in widths:
            choice[name] = np.concatenate([order, order], -1)[..., : widths[table[name].size]]
    return choice


def compare(build, widths, table=None):
    fn, tree, *args = build()
    args = jax.device_put(args)
    table = table or vp.find_units(fn, tree, *args)
    choice = choice_of(table, tree, widths, np.random.default_rng(0))
    cut = vp.take(tree, choice, table)
    actual = with_gradient(vp.take_fn(fn, tree, choice, table), cut, *args)
    with networks.rebuilt_with(widths):
        fn, template, *_ = build()
        assert_close(actual, with_gradient(fn, vp.transfer(template, cut), *args), table)


@pytest.mark.parametrize("name", [name for name, (_, sets) in networks.NETWORKS.items() if sets])
def test_each_network_of_the_zoo(name):
    build, sets = networks.NETWORKS[name]
    sizes = sorted({size for size, _ in sets} - {HEAD_SIZES.get(name)})
    # The largest set shrinks, the next grows, and so on.
    widths = {size: size + (1 if i % 2 else -1) for i, size in enumerate(sizes[::-1])}
    if "expert" in name:
        widths[3] = 2  # A repeated expert would tie with itself.
    compare(build, widths if name != "top_k_experts_by_sorting" else {6: 5})


def linen_in_training():
    def body(x):
        x = nn.BatchNorm(False)(networks.conv(w(5), x))
        x = nn.Dropout(0.5, deterministic=False)(nn.relu(nn.LayerNorm()(x)), rng=KEY)
        return networks.flat_head(x)

    return networks.linen(body, networks.IMAGES, mutable="batch_stats")


def nnx_in_training():
    net = networks.randomised(zoo.Net(width=w(5)))
    net.train()
    return lambda net, x: nnx.clone(net)(x), net, networks.inputs(6, 3)


def equinox_in_training():
    def build():
        norm = eqx.nn.BatchNorm(w(5), "batch", mode="ema")
        layers = [eqx.nn.Linear(4, w(5), key=KEY), norm, eqx.nn.LayerNorm(w(5)), eqx.nn.Dropout()]
        return eqx.nn.Sequential([*layers, eqx.nn.Linear(w(5), 2, key=KEY)])

    def fn(both, x):
        def one(x, key):
            return both[0](x, both[1], key=key)

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(
            x, jax.random.split(KEY, len(x))
        )

    model, state = eqx.nn.make_with_state(build)()
    return (
        fn,
        (vp.transfer(model, networks.randomised(model), where=vp.weights), state),
        networks.inputs(6, 4),
    )


@pytest.mark.parametrize("width", [3, 7])
@pytest.mark.parametrize("build", [linen_in_training, nnx_in_training, equinox_in_training])
def test_training_with_dropout_and_running_statistics(build, width):
    fn, tree, x = build()
    table = vp.find_units(lambda *args: jax.tree.leaves(fn(*args))[0], tree, x)
    assert [units.size for units in table.values()] == [5]
    compare(build, {5: width}, table)


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs_that_are_written_at_other_widths(seed):
    rng = np.random.default_rng(seed)
    widths = {size: int(rng.integers(2, 6)) for size in programs.SIZES}
    compare(functools.partial(programs.with_named_widths, seed), widths)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_the_guarantee_holds_for_any_generated_program_once_it_is_cut(first):
    for seed in range(first, first + 10):
        fn, tree, x = programs.generated(seed)
        table, rng = vp.find_units(fn, tree, x), np.random.default_rng(seed)
        choice = choice_of(
            table, tree, {units.size: units.size + 1 for units in table.values()}, rng
        )
        # A choice for each member follows its member, wherever another set moves that.
        again = {name: rng.permuted(kept, axis=-1) for name, kept in choice.items()}
        cut_fn = vp.take_fn(fn, tree, choice, table)
        with jax.default_matmul_precision("highest"):
            assert_close(*(cut_fn(vp.take(tree, each, table), x) for each in (choice, again)), seed)
