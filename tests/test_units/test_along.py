"""`along`, and its combinations, against masks built with NumPy."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp

SHAPES = {"a": (6, 6), "b": (6, 2, 6), "c": (6,)}
TREE = {key: np.asarray(zoo.normal(i, *shape)) for i, (key, shape) in enumerate(SHAPES.items())}


@st.composite
def atoms(draw):
    """A selector, and the full mask that it stands for in each leaf."""
    keys = draw(st.lists(st.sampled_from("abc"), min_size=1, unique=True))
    masks = {key: np.zeros(shape, bool) for key, shape in SHAPES.items()}
    if draw(st.integers(0, 3)) == 0:
        return vp.Selector(keys), {key: mask | (key in keys) for key, mask in masks.items()}
    outer, inner = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 3), (1, 3)]))
    units = 6 // (outer * inner)
    flags = np.array(draw(st.lists(st.booleans(), min_size=units, max_size=units)))
    axes = {}
    for key in keys:
        numbers = draw(st.sampled_from([(0,), (-1,), (0, -1)]))
        axes[key] = tuple(vp.Axis(number, outer=outer, inner=inner) for number in numbers)
        for number in numbers:
            for position in range(6):
                np.moveaxis(masks[key], number, 0)[position, ...] |= flags[
                    position // inner % units
                ]
    indices = flags if draw(st.booleans()) else tuple(np.flatnonzero(flags))
    return vp.along(indices, axes), masks


def combined(children):
    def apply(operator, *pairs):
        wheres, masks = zip(*pairs, strict=True)
        return operator(*wheres), jax.tree.map(operator, *masks)

    return (
        st.builds(apply, st.just(lambda a: ~a), children)
        | st.builds(apply, st.just(lambda a, b: a & b), children, children)
        | st.builds(apply, st.just(lambda a, b: a | b), children, children)
    )


SELECTORS = st.recursive(atoms(), combined, max_leaves=5)


@given(SELECTORS)
def test_every_function_agrees_with_numpy(case):
    where, masks = case
    for key, mask in vp.mask(TREE, where).items():
        np.testing.assert_array_equal(np.broadcast_to(mask, SHAPES[key]), masks[key])
    assert vp.size(TREE, where=where) == sum(mask.sum() for mask in masks.values())
    negated = {key: np.where(masks[key], -x, x) for key, x in TREE.items()}
    zoo.assert_same(vp.tree_map(np.negative, TREE, where=where), negated)
    zoo.assert_same(vp.reset(TREE, vp.optional(where), jax.tree.map(np.negative, TREE)), negated)
    assert not vp.diff(TREE, negated, where=vp.optional(~where))
    assert vp.diff(TREE, negated, where=vp.optional(where)).value == tuple(
        f"/{k}" for k in TREE if masks[k].any()
    )
    flat = np.concatenate([mask.ravel() for mask in masks.values()])
    np.testing.assert_array_equal(vp.FlatView(TREE).indices(where), np.flatnonzero(flat))
    holed = {key: np.where(masks[key], x, np.float32("nan")) for key, x in TREE.items()}
    expected = np.sqrt(sum(np.square(TREE[k][masks[k]], dtype=float).sum() for k in TREE))
    np.testing.assert_allclose(vp.l2_norm(holed, where=vp.optional(where)), expected, rtol=1e-5)


def test_a_traced_mask_combines_like_a_concrete_one():
    def use(rows, columns):
        where = vp.along(rows, {"a|b": 0}) & ~vp.along(columns, {"a|b": vp.Axis(-1, inner=2)}) | "c"
        return vp.tree_map(jnp.zeros_like, TREE, where=where), vp.l2_norm(TREE, where=where)

    masks = np.arange(6) % 2 == 0, np.array([True, False, False])
    vp.assert_close(jax.jit(use)(*masks), use(*masks))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"])
def test_the_other_elements_keep_their_bits(dtype):
    dtype = np.dtype(getattr(jnp, dtype))
    raw = np.array([1, 0x80, 0x7E, 0x7B] * 2, "uint8").repeat(dtype.itemsize)
    old = np.concatenate([raw.view(dtype), np.array([-0.0], dtype)])
    old.view(f"u{dtype.itemsize}")[1] = 1  # The least subnormal, which arithmetic would flush.
    new = vp.tree_map(jnp.ones_like, jnp.asarray(old), where=vp.along([0], {None: 0}))
    assert np.asarray(new)[1:].tobytes() == old[1:].tobytes()


def test_a_nan_elsewhere_reaches_neither_value_nor_gradient():
    tree = jnp.array([[3.0, 4.0], [jnp.nan, jnp.inf]])
    where = vp.along([0], {None: 0})
    value, slope = jax.value_and_grad(lambda t: vp.l2_norm(t, where=where))(tree)
    assert value == 5
    np.testing.assert_allclose(slope, [[0.6, 0.8], [0, 0]], rtol=1e-6)


def test_masks_stay_as_small_as_their_axis():
    tree = {"w": jax.ShapeDtypeStruct((100_000, 100_000), "float32")}
    cross = vp.along(range(10), {"w": (0, 1)})
    tracemalloc.start()
    assert vp.size(tree, where=~cross) == 99_990**2
    assert vp.mask(tree, vp.along([3], {"w": 1}))["w"].shape == (1, 100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_other_units_compile_nothing_new(caplog):
    tree = {"w": jnp.ones((5, 7))}
    for units in ([0], [1, 2]):
        caplog.clear()
        with jax.log_compiles():
            vp.reset(tree, vp.along(units, {"w": 0}), tree)
            vp.l2_norm(tree, where=vp.along(units, {"w": 0}))
    assert not caplog.records


LAYERS = {f"block_{i}": {"w": jnp.full(2, i + 1.0)} for i in range(12)} | {"head": jnp.ones(1)}
NUMBERED = r"block_(\d+)"


def test_layers_that_are_not_stacked_are_selected_by_number():
    flags = np.isin(np.arange(12), [1, 10])
    for indices in ([10, 1], flags):
        assert list(vp.to_dict(LAYERS, where=vp.along(indices, NUMBERED))) == [
            "block_1",
            "block_10",
        ]

    def use(flags):
        where = vp.along(flags, NUMBERED)
        return vp.tree_map(jnp.zeros_like, LAYERS, where=~where), vp.l2_norm(LAYERS, where=where)

    vp.assert_close(jax.jit(use)(flags), use(flags))


@pytest.mark.parametrize(
    ("indices", "axes", "message"),
    [
        ([True] * 5, {"a": 0}, r"/a: axis 0 of \(6, 6\) has 6 units, but the mask has 5"),
        ([6], {"a": 0}, "/a: .*index 6 is out of range; they run from 0 to 5"),
        ([-7], {"a": 0}, "index -7 is out of range; they run from -6 to 5"),
        (np.array([-1]), {"a": 0}, "index -1 is out of range.*fill value"),
        ([0], {"a|b": 1}, r"(?s)/b: axis 1 .* 2 units, but /a has 6.*Axis\("),
        ([0], {"c": 1}, "/c: .* has no axis 1"),
        ([0], {"c": vp.Axis(0, inner=4)}, "/c: .* does not divide"),
        ([0], {"c": (0, vp.Axis(0, inner=2))}, "/c: .* two different ways"),
        ([0, 1, 1, 0, 0, 0], {"a": 0}, "For a mask, pass bools"),
    ],
)
def test_units_that_do_not_fit_are_refused(indices, axes, message):
    with pytest.raises(vp.MismatchError, match=message):
        vp.mask(TREE, vp.along(indices, axes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.mask(LAYERS, vp.along([12], NUMBERED)), r"0 to 11 \(/block_11/w\).*index 12"),
        (lambda: vp.mask(LAYERS, vp.along([True], NUMBERED)), "the mask has 1"),
        (lambda: vp.mask(LAYERS, vp.along([0], r"blok_(\d+)")), "matches none"),
        (lambda: vp.mask(LAYERS, vp.along([0], r"(b)lock_\d+")), "not digits"),
        (lambda: vp.mask({"b1": {"b2": 0}}, vp.along([1], r"b(\d)")), "more than one layer"),
        (lambda: vp.along([0], "blocks"), r"has 0 groups.*\{where: axis\}"),
        (lambda: vp.along([0.5], {"a": 0}), "ints or bools"),
        (lambda: vp.along([0], {"a": True}), "an axis is"),
        (lambda: vp.mask(TREE, vp.along([0], {"z": 0})), "'z' matches none"),
        (lambda: vp.mask(TREE, vp.along([0], {vp.along([0], {"a": 0}): 1})), "name leaves"),
        (lambda: vp.Axis(0, inner=0), "1 or more"),
        (lambda: jax.jit(lambda i: vp.along(i, {"a": 0}))(np.arange(2)), r"'a'.*\.at\[indices\]"),
        (lambda: jax.jit(lambda i: vp.along([i], {"a": 0}))(1), "Traced indices"),
        (
            lambda: jax.jit(lambda m: vp.size(TREE, where=vp.along(m, {"a": 0})))(np.ones(6, bool)),
            "/a .*traced mask",
        ),
        (
            lambda: vp.tree_map(np.sum, TREE, where=vp.along([0], {"a": 0})),
            r"(?s)keep its shape.*/a: ",
        ),
        (lambda: vp.tree_map(np.isnan, TREE, where=vp.along([0], {"a": 0})), "found bool"),
    ],
)
def test_mistakes_lead_to_the_fix(call, message):
    with pytest.raises(vp.VarpathError, match=message):
        call()


def test_it_hashes_by_value_and_prints_as_typed():
    def build(indices):
        return vp.along(indices, {"a": 0, "b": (1, vp.Axis(2, inner=4))})

    assert {build(range(2)): 1}[build(np.arange(2))] == 1
    assert build([0, 1]) != build([False, True])
    assert repr(build([1])) == "along([1], {'a': 0, 'b': (1, Axis(axis=2, outer=1, inner=4))})"
    assert repr(vp.along(range(99), NUMBERED)) == f"along(<int64 (99,)>, {NUMBERED!r})"
    assert vp.size(TREE, where=vp.along([0], {vp.optional("z"): 0})) == 0


@pytest.mark.parametrize(
    "measure",
    [
        lambda t, w: vp.l2_norm(t, where=w, batch_dims=1),
        lambda t, w: vp.l2_norm(t, where=~~w, keep={...: 0}),
        lambda t, w: vp.group_norms(t, {"g": w}, batch_dims=1),
        lambda t, w: vp.group_stats(t, {"g": w}, ["norm", "max"], keep={...: 0}),
        lambda t, w: vp.group_cosines(t, t, {"g": w}, keep={...: 0}),
    ],
)
@pytest.mark.parametrize("mask", [[False, False], [True, False]])
def test_a_measure_has_one_shape_for_every_mask(measure, mask):
    tree = {"b_0": jnp.ones((5, 2)), "b_1": jnp.ones((5, 3))}
    call = lambda mask: measure(tree, vp.along(mask, r"b_(\d+)"))  # noqa: E731
    vp.assert_close(call(np.array(mask)), jax.jit(call)(np.array(mask)))
    assert {x.shape for x in jax.tree.leaves(call(mask))} == {(5,)}


def test_a_traced_mask_does_not_narrow_a_numpy_leaf():
    def clear(leaf, mask):
        return vp.tree_map(np.zeros_like, {"n": leaf}, where=vp.along(mask, {"n": 0}))["n"]

    big, mask = np.array([2**40, 2]), np.array([False, True])
    with pytest.raises(vp.MismatchError, match="/n: JAX would narrow int64.*outside jit"):
        jax.jit(lambda mask: clear(big, mask))(mask)
    assert clear(big, mask).tolist() == [2**40, 0]
    assert jax.jit(lambda mask: clear(np.array([7, 2]), mask))(mask).tolist() == [7, 0]


@pytest.mark.parametrize("use", [vp.take, lambda t, i, axes: vp.mask(t, vp.along(i, axes))])
def test_masks_that_are_not_one_bool_for_each_unit(use):
    tree, mask = {"w": jnp.ones(4)}, jnp.arange(4) > 1
    with pytest.raises(vp.MismatchError, match="has 4 units, but the mask has 0"):
        use(tree, np.zeros(0, bool), {"w": 0})
    with pytest.raises(vp.VarpathError, match="Pass the mask itself"):
        use(tree, jnp.where(mask), {"w": 0})
    assert use(tree, mask, {"w": 0})["w"].sum() == 2
    assert use(tree, [], {"w": 0})["w"].sum() == 0
