"""Which numbers follow the width in a cut model, which are kept, and which are asked about."""

import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
from jax import lax
from networks import assert_close, weights
from spellings import AMBIGUOUS, FOLLOWING, KEPT, MASK_STEPS

import varpath as vp

WIDTH = 8
PARAMS = weights(up=(4, WIDTH), bias=(WIDTH,), down=(WIDTH, 2))
(HIDDEN,) = vp.find_units(networks.two_layers, PARAMS, networks.ROWS).values()
KEEP = [4, 0, 3, 7, 1]
SMALLER = vp.take(PARAMS, KEEP, HIDDEN)


def loss_with(spelling, n):
    def loss(p, x):
        return jnp.sin(spelling(jnp.tanh(x @ p["up"] + p["bias"]), n)).sum()

    return loss


def cut(fn, keep=KEEP, **options):
    return vp.take_fn(fn, PARAMS, keep, HIDDEN, **options)


def results(fn, *args):
    with jax.default_matmul_precision("highest"):
        return jax.jit(fn)(*args)


@pytest.mark.parametrize(("keep", "batch"), [(KEEP, WIDTH), ((*range(WIDTH), 0, 1), 3)])
@pytest.mark.parametrize("name", FOLLOWING)
def test_jaxs_means_and_masks_follow_and_other_numbers_stay(name, keep, batch):
    loss, x = loss_with(FOLLOWING[name], WIDTH), networks.inputs(batch, 4)
    smaller = vp.take(PARAMS, keep, HIDDEN)
    expected = results(jax.value_and_grad(loss), smaller, x)
    assert_close(results(jax.value_and_grad(cut(loss, keep)), smaller, x), expected)
    assert_close(results(cut(jax.value_and_grad(loss), keep), smaller, x), expected)


@pytest.mark.parametrize("name", KEPT)
def test_a_number_that_scales_no_sum_is_kept(name):
    loss, x = loss_with(KEPT[name], WIDTH), networks.ROWS
    assert_close(*(results(jax.value_and_grad(f), SMALLER, x) for f in (cut(loss), loss)))


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_number_that_may_be_a_count_is_asked_about_and_each_answer_works(name):
    x = networks.inputs(3, 4)
    loss = loss_with(AMBIGUOUS[name], WIDTH)
    with pytest.raises(
        vp.MismatchError, match=r"(?s)spellings.py:\d+.*recount=True.*recount=False"
    ):
        cut(loss)(SMALLER, x)
    for recount, n in [(True, len(KEEP)), (False, WIDTH)]:
        ours, theirs = cut(loss, recount=recount), loss_with(AMBIGUOUS[name], n)
        assert_close(*(results(jax.value_and_grad(f), SMALLER, x) for f in (ours, theirs)))


def test_reordering_asks_nothing():
    loss, backwards = loss_with(AMBIGUOUS["sum / n"], WIDTH), range(WIDTH - 1, -1, -1)
    reordered = vp.take(PARAMS, backwards, HIDDEN)
    assert_close(cut(loss, backwards)(reordered, networks.ROWS), loss(PARAMS, networks.ROWS))


def test_weight_decay_on_a_square_kernel_keeps_its_coefficient():
    params = weights(a=(4, 100), w=(100, 100), b=(100, 2))

    def loss(p, x):
        return (x @ p["a"] @ p["w"] @ p["b"]).mean() + 1e-4 * (p["w"] ** 2).sum()

    table = vp.find_units(loss, params, networks.ROWS).find_all("a|w", 1)
    choice = dict(zip(table, [range(25), range(50)], strict=True))
    smaller = vp.take(params, choice, table)
    with pytest.raises(vp.MismatchError, match=r"0\.0001 in `mul`, at .*test_counts.py.* 1/1250"):
        vp.take_fn(loss, params, choice, table)(smaller, networks.ROWS)
    kept = vp.take_fn(loss, params, choice, table, recount=False)
    assert_close(kept(smaller, networks.ROWS), loss(smaller, networks.ROWS))

    unclear = vp.take_fn(lambda p: p["w"].sum() / 100, params, choice, table, recount=True)
    with pytest.raises(vp.MismatchError, match=r"(?s)25 or 50.*\.mean\(\)"):
        unclear(smaller)


def test_numbers_of_both_kinds_are_all_listed_and_the_advice_works():
    x = networks.inputs(WIDTH, 4)
    mixed = loss_with(lambda h, n: h.sum() / len(h) / h.shape[-1], None)
    with pytest.raises(vp.MismatchError, match="write the means with .mean"):
        cut(mixed)(SMALLER, x)
    advised = loss_with(lambda h, n: h.mean(-1).sum() / len(h), None)
    assert_close(cut(advised, recount=False)(SMALLER, x), mixed(SMALLER, x))


def test_a_product_with_weights_is_no_sum():
    def fn(p, x):
        return networks.two_layers(p, x) / WIDTH + (p["up"] @ p["down"]).sum() / WIDTH

    assert_close(cut(fn)(SMALLER, networks.ROWS), fn(SMALLER, networks.ROWS))


def test_a_gradient_through_a_recounted_number_is_refused_and_the_advice_works():
    loss, x = loss_with(AMBIGUOUS["sum / n"], WIDTH), networks.ROWS
    with pytest.raises(vp.VarpathError, match=r"(?s)gradient through.*\.mean.*differentiate the"):
        cut(jax.grad(loss), recount=True)(SMALLER, x)
    expected = jax.grad(loss_with(AMBIGUOUS["sum / n"], len(KEEP)))(SMALLER, x)
    assert_close(cut(jax.grad(loss_with(lambda h, n: h.mean(-1), None)))(SMALLER, x), expected)
    assert_close(jax.grad(cut(loss, recount=True))(SMALLER, x), expected)
    assert_close(cut(jax.grad(loss), recount=False)(SMALLER, x), jax.grad(loss)(SMALLER, x))


def test_the_gradient_of_a_mean_over_a_batch_as_large_as_the_width():
    x = networks.inputs(WIDTH, 4)
    params = PARAMS | {"offset": jnp.zeros(2)}
    gradient = jax.grad(lambda p, x: -(networks.two_layers(p, x) + p["offset"]).mean())
    smaller = vp.take(params, KEEP, HIDDEN)
    assert_close(vp.take_fn(gradient, params, KEEP, HIDDEN)(smaller, x), gradient(smaller, x))


def test_a_gradient_that_sums_a_constant_is_asked_about():
    gradient = jax.grad(lambda p: (p["bias"] + p["down"].max()).sum() + p["bias"].mean())
    with pytest.raises(vp.MismatchError, match="length 8 of a constant axis"):
        cut(gradient)(SMALLER)
    assert_close(cut(gradient, recount=True)(SMALLER), gradient(SMALLER))


@pytest.mark.parametrize("step", MASK_STEPS.values(), ids=MASK_STEPS)
def test_a_returned_mask_has_the_width_that_it_meets(step):
    def fn(p, x, is_used):
        h = x @ p["up"]
        mask = jnp.broadcast_to(x[:, :1] ** 2, h.shape)
        return h * mask if is_used else h, step(mask)

    assert_close(cut(fn)(SMALLER, networks.ROWS, True), fn(SMALLER, networks.ROWS, True))
    with pytest.raises(vp.VarpathError, match="constant (along axis|axis in a result)"):
        cut(fn)(SMALLER, networks.ROWS, False)


def test_a_result_that_is_repeated_as_often_as_there_are_units_is_asked_about():
    def repeated(p, x, times=WIDTH):
        return jnp.repeat(networks.two_layers(p, x), times, 0)

    x = networks.ROWS
    with pytest.raises(vp.MismatchError, match="length 8 of a constant axis in a result, at"):
        cut(repeated)(SMALLER, x)
    assert_close(cut(repeated, recount=False)(SMALLER, x), repeated(SMALLER, x))
    assert_close(cut(repeated, recount=True)(SMALLER, x), repeated(SMALLER, x, len(KEEP)))


def test_gradients_that_a_scan_adds_up_have_the_new_shapes():
    def accumulated(p, x):
        def add(total, row):
            gradient = jax.grad(lambda p: (row @ p["up"]).sum())(p)  # Of zeros, but for `up`.
            return jax.tree.map(jnp.add, total, gradient), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, p), x)[0]

    assert_close(cut(accumulated)(SMALLER, networks.ROWS), accumulated(SMALLER, networks.ROWS))


@pytest.mark.parametrize("recount", [None, True])
@pytest.mark.parametrize(
    "total",
    [
        lambda labels: labels.sum(),
        lambda labels: jnp.sum(np.arange(WIDTH)),
        lambda labels: jax.random.normal(jax.random.key(0), (WIDTH,)).sum(),
        lambda labels: lax.scan(lambda c, _: (c, 1.0), None, length=WIDTH)[1].sum(),
    ],
    ids=["input", "closed over", "draw", "steps"],
)
def test_an_array_that_is_only_summed_is_no_constant(total, recount):
    labels = np.arange(WIDTH)  # There are as many as there are units.
    ours = cut(lambda p, labels: total(labels), recount=recount)(SMALLER, labels)
    assert_close(ours, total(labels))


def test_a_constant_that_meets_two_widths_cannot_be_summed():
    def fn(p, x, second):
        first = jnp.ones(6)
        return (x @ p["a"] * first) @ p["b"] * second(first) @ p["c"] / first.sum()

    params = weights(a=(4, 6), b=(6, 6), c=(6, 2))
    hidden = vp.find_units(fn, params, networks.ROWS, jnp.sin).find("a", 1)
    p, apply = vp.take(params, [0, 1], hidden), vp.take_fn(fn, params, [0, 1], hidden)
    with pytest.raises(vp.MismatchError, match="two widths, 2 and 6.*one such array for each"):
        apply(p, networks.ROWS, lambda first: first)
    expected = networks.ROWS @ p["a"] @ p["b"] @ p["c"] / 2
    assert_close(apply(p, networks.ROWS, lambda first: jnp.ones(6)), expected)


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_mean_in_a_custom_rule_counts_as_written_by_hand(in_forward):
    def centred(h):
        return h - h.mean(-1, keepdims=True)

    @jax.custom_vjp
    def layer(h):
        return centred(h) if in_forward else h

    layer.defvjp(
        lambda h: (centred(h) if in_forward else h, None),
        lambda _, g: (2 * g if in_forward else centred(g),),
    )
    loss, x = loss_with(lambda h, n: layer(h), None), networks.ROWS
    assert_close(cut(loss)(SMALLER, x), loss(SMALLER, x))
    assert_close(jax.grad(cut(loss, recount=True))(SMALLER, x), jax.grad(loss)(SMALLER, x))


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_is_rebuilt_or_asked_about(seed):
    """The batch equals the width, and so does a constant of the program."""
    rng = np.random.default_rng(seed)
    following = rng.choice(list(FOLLOWING), 3)
    ambiguous = rng.choice(list(AMBIGUOUS), seed % 2)
    x = networks.inputs(WIDTH if seed % 4 < 2 else 3, 4)

    def program(width):
        def spelling(h, _):
            steps = [(FOLLOWING[name], WIDTH) for name in following]
            steps.insert(seed % 3, (AMBIGUOUS[ambiguous[0]], width) if seed % 2 else steps[0])
            for step, n in steps:
                h = jnp.tanh(h + jnp.sin(step(h, n)).mean()) + 1 / WIDTH
            return h

        return loss_with(spelling, None)

    if not seed % 2:
        gradient = jax.value_and_grad(program(WIDTH))
        assert_close(results(cut(gradient), SMALLER, x), results(gradient, SMALLER, x), following)
        return
    with pytest.raises(vp.MismatchError, match="recount=True"):
        cut(program(WIDTH))(SMALLER, x)
    for recount, width in [(True, len(KEEP)), (False, WIDTH)]:
        ours = results(cut(program(WIDTH), recount=recount), SMALLER, x)
        assert_close(ours, results(program(width), SMALLER, x), (following, ambiguous))
