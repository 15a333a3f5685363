"""`take_fn`: what the returned function takes, keeps and refuses."""

import dataclasses
import functools
import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from jax import lax
from networks import ROWS, assert_close, weights

import varpath as vp

KEY = jax.random.key(0)
KEEP = [4, 0, 3]


def cut(f, keep=KEEP, **options):
    """Return `f(h)` between two layers as `take_fn` runs it, and as plain JAX runs it."""

    def fn(p, x):
        return f(jnp.tanh(x @ p["up"] + p["bias"])) @ p["down"]

    params = networks.members()
    hidden = vp.find_units(networks.two_layers, params, ROWS).find("bias", 0)
    smaller = vp.take(params, keep, hidden)
    return vp.take_fn(fn, params, keep, hidden, **options), fn, smaller


def assert_same_function(cut_fn, rebuilt, *args):
    def with_gradient(f):
        def both(tree, *rest):
            return f(tree, *rest), jax.grad(lambda t: jnp.sin(f(t, *rest)).sum())(tree)

        return jax.jit(both)(*args)

    with jax.default_matmul_precision("highest"):
        assert_close(with_gradient(cut_fn), with_gradient(rebuilt))


@jax.custom_vjp
def reversed_gradient(h, scale):
    return h


reversed_gradient.defvjp(lambda h, scale: (h, scale), lambda scale, g: (-scale * g, None))


@jax.custom_jvp
def straight_through(h):
    return jnp.sign(h), (h > 0).sum()


straight_through.defjvp(
    lambda xs, ts: (straight_through(*xs), (ts[0] - ts[0].mean(), np.zeros((), jax.dtypes.float0)))
)


@pytest.mark.parametrize(
    "f",
    [
        jax.nn.relu,
        jax.nn.softplus,
        lambda h: reversed_gradient(h, 2),
        lambda h: h + reversed_gradient(jnp.full_like(h, h.max()), h),
        lambda h: straight_through(h)[0],
        lambda h: h * jax.nn.relu(jnp.ones_like(h)),
    ],
)
def test_custom_derivatives_are_kept(f):
    ours, theirs, smaller = cut(f, recount=True)  # A rule's traceback does not show its means.
    assert_same_function(ours, theirs, smaller, ROWS)


def test_second_and_forward_derivatives():
    ours, theirs, smaller = cut(lambda h: jax.nn.softplus(jax.nn.standardize(h)) * jax.nn.relu(h))
    assert_close(*(jax.jit(jax.hessian(f, 1))(smaller, ROWS) for f in (ours, theirs)))


def test_loops_branches_and_checkpoints_stay_what_they_are():
    def f(h):
        h = jax.checkpoint(jnp.sin, policy=jax.checkpoint_policies.dots_saveable)(h)
        h = lax.cond(h.sum() > 0, jnp.cos, jnp.ones_like, h)
        h = lax.scan(lambda c, row: (c + row, c), jnp.zeros(h.shape[1]), h, reverse=True)[1]
        grown = lax.while_loop(lambda c: c.sum() < 9, lambda c: c + abs(h) + 1, jnp.zeros(h.shape))
        return jnp.dot(grown, jnp.outer(h[0], h[1]), precision="highest").astype("bfloat16")

    ours, theirs, smaller = cut(f)
    assert_close(ours(smaller, ROWS), theirs(smaller, ROWS))
    text = str(jax.make_jaxpr(ours)(smaller, ROWS))
    for word in ("scan[", "while[", "cond[", "dots_saveable", "HIGHEST", "bf16[2,3]"):
        assert word in text or (word == "dots_saveable" and "Saveable" in text)


def test_one_constant_serves_layers_of_other_widths():
    def fn(p, x):
        zeros = jnp.full(6, 0.5)
        return (jnp.tanh(x @ p["a"] + zeros) @ p["b"] * zeros) @ p["c"]

    params = weights(a=(4, 6), b=(6, 6), c=(6, 2))
    table = vp.find_units(fn, params, ROWS)
    keep = dict(zip(table, ([0, 1], [5, 4, 3, 2]), strict=True))
    p = vp.take(params, keep, table)
    expected = (jnp.tanh(ROWS @ p["a"] + 0.5) @ p["b"] * 0.5) @ p["c"]
    assert_close(vp.take_fn(fn, params, keep, table)(p, ROWS), expected)


class Net(nn.Module):
    width: int = 6

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train)(nn.Dense(self.width)(x))
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(nn.relu(x)))


@pytest.fixture(scope="module")
def linen():
    variables = networks.randomised(jax.eval_shape(Net().init, KEY, ROWS))
    (hidden,) = vp.find_units(Net().apply, variables, ROWS).values()
    return variables, hidden, vp.take(variables, KEEP, hidden)


def test_it_takes_whatever_fn_takes(linen):
    variables, hidden, smaller = linen
    apply = vp.take_fn(Net().apply, variables, KEEP, hidden)
    options = {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": KEY}}
    for x in (ROWS, networks.inputs(7, 4)):
        assert_close(apply(smaller, x), Net(3).apply(smaller, x))
        assert_close(apply(smaller, x, **options), Net(3).apply(smaller, x, **options))
    assert_close(jax.vmap(apply, (None, 0))(smaller, ROWS), Net(3).apply(smaller, ROWS))


def test_each_call_sees_what_has_changed_since_the_last(linen):
    variables, hidden, smaller = linen
    settings, closed_over = dataclasses.make_dataclass("Settings", ["scale"], eq=False)(1), {}

    def fn(variables, x, settings):
        return settings.scale * Net().apply(variables, x) + closed_over["shift"]

    apply = vp.take_fn(fn, variables, KEEP, hidden)
    for settings.scale, closed_over["shift"] in [(1, 0), (2, 0), (2, jnp.ones(2))]:
        expected = settings.scale * Net(3).apply(smaller, ROWS) + closed_over["shift"]
        assert_close(apply(smaller, ROWS, settings), expected)
    with zoo.compilations() as compiled:
        for settings.scale in (3, 4, 5):
            apply(smaller, ROWS, settings)
    assert not compiled


def test_calls_outside_jit_keep_no_compiled_loop():
    def fn(p, x, scale):
        return lax.scan(lambda x, own: (scale * networks.two_layers(own, x), None), x, p)[0]

    params = networks.members(3)
    (hidden,) = vp.find_units(fn, params, ROWS, 1).values()
    apply, smaller = vp.take_fn(fn, params, KEEP, hidden), vp.take(params, KEEP, hidden)
    alive = []
    for scale in range(4):
        apply(smaller, ROWS, scale)
        vp.unit_activations(fn, params, hidden, ROWS, scale)
        gc.collect()
        alive.append(len(jax.devices()[0].client.live_executables()))
    assert alive[1] >= alive[3]


def test_a_training_step_returns_everything_at_the_new_widths():
    def step(state, x):
        grads = jax.grad(lambda p: state.apply_fn({"params": p}, x).sum() ** 2)(state.params)
        return state.apply_gradients(grads=grads), grads

    state, x = zoo.train_state(), networks.inputs(2, 7)
    table = vp.find_units(lambda s, x: s.apply_fn({"params": s.params}, x), state, x)
    keep = dict.fromkeys(table, KEEP)
    smaller = vp.take(state, keep, table)
    expected = step(smaller.replace(apply_fn=zoo.MLP(3).apply), x)
    assert_close(vp.take_fn(step, state, keep, table)(smaller, x), expected)


def test_slots_whose_owner_only_take_was_told():
    def step(tree, x):
        grads = jax.grad(lambda p: (networks.two_layers(p, x) ** 2).sum())(tree["actor"])
        return optax.adam(0.1).update(grads, tree["adam"])

    actor, critic = networks.members(), networks.members()
    tree = {"actor": actor, "critic": critic | {"more": ROWS}, "adam": optax.adam(0.1).init(actor)}
    fn = lambda t, x: networks.two_layers(t["actor"], x) + networks.two_layers(t["critic"], x)  # noqa: E731
    hidden = vp.find_units(fn, tree, ROWS).find("/actor/bias", 0)
    smaller = vp.take(tree, KEEP, hidden, optimizers={"/adam": "/actor"})
    cut_step = vp.take_fn(step, tree, KEEP, hidden)
    assert_close(cut_step(smaller, ROWS), step(smaller, ROWS))
    with pytest.raises(vp.MismatchError, match="/adam/0/mu/bias: expected"):
        cut_step(smaller | {"adam": tree["adam"]}, ROWS)


def test_constant_results():
    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()
    smaller = vp.take(params, KEEP, hidden)
    gradient = jax.grad(lambda p, x: (x @ p["up"] + p["bias"]).sum())
    assert_close(vp.take_fn(gradient, params, KEEP, hidden)(smaller, ROWS), gradient(smaller, ROWS))
    with pytest.raises(vp.VarpathError, match="constant along axis 0.*0 \\* h"):
        vp.take_fn(lambda p: jnp.zeros_like(p["bias"]), params, KEEP, hidden)(smaller)
    assert vp.take_fn(lambda p: 0 * p["bias"], params, KEEP, hidden)(smaller).shape == (3,)


@pytest.mark.parametrize(
    ("params", "apply", "key"),
    [
        (networks.members(), networks.two_layers, "bias"),
        (
            [(jnp.ones((4, 6)), jnp.ones(6)), (jnp.ones((6, 2)), jnp.ones(2))],
            lambda p, x: jnp.tanh(x @ p[0][0] + p[0][1]) @ p[1][0] + p[1][1],
            1,
        ),
        (zoo.Net(width=6), lambda net, x: net(x[:, :3]), "bias"),
    ],
    ids=["dict", "tuples", "nnx"],
)
def test_a_constant_result_is_not_cut_for_its_name(params, apply, key):
    x = networks.inputs(6, 4)  # The batch is as large as the width.
    (hidden,) = vp.find_units(apply, params, x).values()
    smaller = vp.take(params, KEEP, hidden)

    def run(ones):
        return vp.take_fn(lambda p, x: {key: ones(x)}, params, KEEP, hidden)(smaller, x)[key]

    with pytest.raises(vp.VarpathError, match="constant along axis 0"):
        run(lambda x: jnp.ones(len(x)))
    np.testing.assert_array_equal(run(lambda x: 0 * x[:, 0] + 1), np.ones(6))


def test_the_zero_gradients_of_an_nnx_model_have_its_new_shapes():
    net, x = zoo.Net(width=6), networks.inputs(5, 3)
    (hidden,) = vp.find_units(lambda net, x: net(x), net, x).values()
    smaller = vp.take(net, KEEP, hidden)
    gradient = nnx.grad(lambda net, x: x.sum())
    assert_close(vp.take_fn(gradient, net, KEEP, hidden)(smaller, x), gradient(smaller, x))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_nnx_variables_are_written_to_the_model_that_was_passed(wrap):
    def call(net, x):
        return net(x)

    net, x = networks.randomised(zoo.Net(width=6)), networks.inputs(5, 3)
    (hidden,) = vp.find_units(call, net, x).values()
    smaller = vp.take(net, KEEP, hidden)
    rebuilt = vp.transfer(zoo.Net(width=3), smaller)
    apply = wrap(vp.take_fn(call, net, KEEP, hidden))
    for mode in ("train", "train", "eval"):
        for model in (smaller, rebuilt):
            getattr(model, mode)()
        assert_close(apply(smaller, x), rebuilt(x))
        vp.assert_close(smaller, rebuilt)
    assert smaller.drop.rngs.count[...] == 2
    grads = nnx.grad(lambda net: apply(net, x).sum())(smaller)
    assert_close(grads, nnx.grad(lambda net: net(x).sum())(rebuilt))


def test_an_nnx_training_step_and_its_random_numbers():
    def step(both, x, rngs):
        net, optimizer = both
        optimizer.update(
            net, nnx.grad(lambda net, noise: (net(x) * noise).sum())(net, rngs.normal(()))
        )

    def start(width):
        net = networks.randomised(zoo.Net(width=width))
        return net, nnx.Optimizer(net, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    both, x = start(6), networks.inputs(5, 3)
    (hidden,) = vp.find_units(lambda both, x: both[0](x), both, x).values()
    smaller = vp.take(both, KEEP, hidden)
    rebuilt, streams = vp.transfer(start(3), smaller), (nnx.Rngs(0), nnx.Rngs(0))
    cut_step = vp.take_fn(step, both, KEEP, hidden)
    for _ in range(2):
        assert cut_step(smaller, x, streams[0]) is step(rebuilt, x, streams[1]) is None
    vp.assert_close([smaller, streams[0]], [rebuilt, streams[1]], atol=1e-3)


def test_a_new_variable_is_refused():
    def sowing(net, x):
        net.logits = nnx.Intermediate(net(x))

    net, x = zoo.Net(width=6), networks.inputs(5, 3)
    (hidden,) = vp.find_units(lambda net, x: net(x), net, x).values()
    with pytest.raises(vp.VarpathError, match="adds variables.*/logits"):
        vp.take_fn(sowing, net, KEEP, hidden)(vp.take(net, KEEP, hidden), x)


def test_pruning_in_two_rounds():
    def body(width):
        return lambda x: nn.Dense(2)(nn.relu(nn.LayerNorm()(nn.Dense(width)(x))))

    apply, variables, x = networks.linen(body(8), ROWS)
    for keep in ([7, 1, 2, 4, 5], [3, 0, 1]):
        (hidden,) = vp.find_units(apply, variables, x).values()
        apply, variables = (
            vp.take_fn(apply, variables, keep, hidden),
            vp.take(variables, keep, hidden),
        )
    assert_same_function(apply, networks.linen(body(3), x)[0], variables, x)


def test_no_array_of_the_tree_is_kept():
    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()
    apply, smaller = (
        f(params, KEEP, hidden)
        for f in (functools.partial(vp.take_fn, networks.two_layers), vp.take)
    )
    apply(smaller, ROWS)
    alive = [weakref.ref(tree["up"]) for tree in (params, smaller)]
    del params, smaller
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_cut_model_is_reloaded_in_a_new_process(tmp_path):
    apply, variables, x = networks.resnet()
    table = vp.find_units(apply, variables, x)
    keep = {name: np.arange(units.size)[1::2] for name, units in table.items()}
    smaller = vp.take(variables, keep, table)
    vp.write_json(tmp_path / "keep.json", keep)
    vp.Conversion([("{name*}", "/{name*}")]).save(smaller, tmp_path)
    code = """if True:
        import jax, networks, varpath as vp
        apply, variables, x = networks.resnet()
        abstract, keep = jax.eval_shape(lambda: variables), vp.read_json("keep.json")
        table = vp.find_units(apply, abstract, x)
        smaller = vp.Conversion([("{name*}", "/{name*}")]).load(vp.take(abstract, keep, table), ".")
        print(vp.to_json(vp.take_fn(apply, abstract, keep, table)(smaller, x)))
    """
    reloaded = vp.from_json(zoo.python("-c", code, cwd=tmp_path))
    assert_close(reloaded, vp.take_fn(apply, variables, keep, table)(smaller, x))


def sorted_between(h):
    return jnp.sort(h)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (sorted_between, r"order matters to `sort`, at .*test_take_fn.py:\d+ \(sorted_between\)"),
        (lambda h: jnp.linalg.qr(h.T)[0].T, r"`qr`, for which varpath has no rule, at .*py:\d+"),
        (lambda h: h * h.reshape(2, 2, 3).sum((1, 2))[:, None], "`reshape` splits its positions"),
        (lambda h: h * np.arange(6), "closes over"),
    ],
)
def test_a_set_that_is_no_set_in_fn(f, message):
    ours, _, smaller = cut(f)
    with pytest.raises(vp.NoMatchError, match=f"'/up:1' is no set in fn, .*{message}"):
        ours(smaller, ROWS)


@pytest.mark.parametrize("keep", [KEEP, [5, 4, 3, 2, 1, 0]])
def test_a_set_that_fn_ties_to_more(keep):
    params = networks.members() | {"other": {"gate": jnp.ones(6)}}
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()
    apply = vp.take_fn(lambda p: p["bias"] @ p["other"]["gate"], params, keep, hidden)
    with pytest.raises(vp.NoMatchError, match="ties its units to axis 0 of /other/gate"):
        apply(vp.take(params, keep, hidden, leave="gate"))


def test_members_that_fn_mixes_cannot_have_their_own_units():
    apart, params, x = networks.mixed_members(jnp.sin)
    mixed, *_ = networks.mixed_members(lambda h: h - h.mean(0))
    hidden, keep = vp.find_units(apart, params, x).find("bias", 1), np.array([[0], [1], [2]])
    smaller = vp.take(params, keep, hidden)
    assert_close(vp.take_fn(apart, params, keep, hidden)(smaller, x), apart(smaller, x))
    with pytest.raises(vp.NoMatchError, match="share the units"):
        vp.take_fn(mixed, params, keep, hidden)(smaller, x)


def test_mistakes():
    params = networks.members()
    (hidden,) = vp.find_units(networks.two_layers, params, ROWS).values()
    apply = vp.take_fn(networks.two_layers, params, KEEP, hidden)
    for mistake, message in [
        (lambda: apply(params, ROWS), r"/bias: expected \(3,\), found \(6,\)"),
        (lambda: apply({"params": params}, ROWS), "none of the leaves"),
        (lambda: vp.take_fn(networks.two_layers, params, KEEP, {"bias": 0}), "named by hand"),
        (lambda: vp.take_fn(networks.two_layers, params, KEEP, hidden.outgoing), "the set itself"),
        (lambda: vp.take_fn(networks.two_layers, params, [], hidden), "at least one"),
        (lambda: vp.take_fn(networks.two_layers, params, [6], hidden), "out of range"),
        (lambda: vp.take_fn(params, networks.two_layers, KEEP, hidden), "function first"),
        (lambda: vp.take_fn(networks.two_layers, params, KEEP, hidden, recount=1), "True, False"),
    ]:
        with pytest.raises(vp.VarpathError, match=message):
            mistake()
