"""Statistics and cosines, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from jax.test_util import check_grads

import varpath as vp
from varpath._measure import groups as measuring

pytestmark = pytest.mark.usefixtures("joining")

REFERENCE = {
    "norm": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(abs(x) ** 2)),
    "max_abs": lambda x: abs(x).max(),
    "nonfinite": lambda x: (~np.isfinite(x)).sum(),
    "mean": np.mean,
    "std": np.std,
    "zeros": lambda x: (x == 0).sum(),
    "min": np.min,
    "max": np.max,
}
ALL = list(REFERENCE)


@pytest.fixture(params=[measuring.JOIN_UP_TO, -1], ids=["joined", "in_place"])
def joining(request, monkeypatch):
    monkeypatch.setattr(measuring, "JOIN_UP_TO", request.param)


def wide(leaves):
    dtype = complex if any(map(np.iscomplexobj, leaves)) else float
    return np.concatenate([np.asarray(x).astype(dtype).ravel() for x in leaves])


def check(stats, values, rtol=2e-5):
    for name, value in stats.items():
        np.testing.assert_allclose(value, REFERENCE[name](values), rtol, 1e-6, err_msg=name)


def cosine(a, b):
    return np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b)


def test_real_trees(tree):
    stats = vp.group_stats(tree, {"head": "head"}, ALL)["head"]
    assert list(stats) == ALL
    check(stats, wide(zoo.floats(vp.select(tree, "head"))))
    assert stats["zeros"].dtype == stats["nonfinite"].dtype == jnp.int32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_small_floats_accumulate_in_float32(dtype, strict):
    leaves = [
        np.asarray(90 * zoo.normal(i, n)).astype(dtype) for i, n in enumerate([5000, 3, 0, 7])
    ]
    leaves.append(np.zeros((2, 2), "float32"))
    stats = vp.group_stats(leaves, 0, ALL)[""]
    check(stats, wide(leaves))
    other = [x[::-1] for x in leaves]
    assert vp.group_cosines(leaves, other, 0)[""] == pytest.approx(
        cosine(wide(leaves), wide(other)), abs=1e-6
    )


def test_complex_leaves(strict):
    leaves = [np.complex64([1 + 2j, 0, -3j]), np.float32([4, 5])]
    check(vp.group_stats(leaves, 0, ALL[:-2])[""], wide(leaves))
    other = [np.float32([1, 2, 3]), np.complex64([1j, 2])]
    for b in (other, [x * x for x in leaves]):
        assert vp.group_cosines(leaves, b, 0)[""] == pytest.approx(cosine(wide(leaves), wide(b)))
    with pytest.raises(vp.MismatchError, match="no min or max: /0"):
        vp.group_stats(leaves, 0, "min")


@pytest.mark.parametrize("offset", [1e4, 1e6])
def test_the_deviation_of_values_far_from_zero(offset):
    leaves = [zoo.normal(0, 100_000) + offset, zoo.normal(1, 50) + offset]
    check(vp.group_stats(leaves, 0, ["std", "mean"])[""], wide(leaves), rtol=1e-4)


def test_no_elements():
    for tree, groups in (([jnp.zeros((0, 3))], {"": None}), ([1.0], {"": vp.optional("x")})):
        stats = vp.group_stats(tree, groups, ALL)[""]
        np.testing.assert_array_equal(
            [*stats.values()], [0, 0, 0, 0, np.nan, np.nan, 0, np.inf, -np.inf]
        )
        assert vp.group_cosines(tree, tree, groups)[""] == 0


def test_non_finite_values_show_in_their_own_group():
    stats = vp.group_stats({"a": jnp.array([jnp.nan, jnp.inf, 1]), "b": jnp.ones(2), "n": 1}, 1)
    assert list(stats) == ["/a", "/b"]
    np.testing.assert_array_equal([*stats["/a"].values()], [np.nan, np.nan, np.nan, 2])
    check(stats["/b"], np.ones(2))


STACKED = {
    "blocks": {"b": zoo.normal(0, 3, 4), "w": zoo.normal(1, 4, 3, 4)},
    "head": zoo.normal(2, 5),
}
KEEP = {"blocks/b": 0, "blocks/w": 1}


def layer(tree, i):
    return wide([tree["blocks"]["b"][i], tree["blocks"]["w"][:, i]])


def test_keep_gives_a_value_for_each_unit_and_leaves_other_groups_scalar():
    other = jax.tree.map(jnp.cos, STACKED)
    stats = vp.group_stats(STACKED, 1, ALL, keep=KEEP)
    cosines = vp.group_cosines(STACKED, other, 1, keep=KEEP)
    norms = vp.group_norms(STACKED, 1, keep=KEEP)
    for i in range(3):
        check({name: value[i] for name, value in stats["/blocks"].items()}, layer(STACKED, i))
        assert cosines["/blocks"][i] == pytest.approx(
            cosine(layer(STACKED, i), layer(other, i)), abs=1e-6
        )
    check(stats["/head"], wide([STACKED["head"]]))
    vp.assert_close(norms, {name: each["norm"] for name, each in stats.items()})
    vp.assert_close(vp.l2_norm(STACKED, keep=KEEP), norms["/blocks"])


def test_keep_with_heads_two_axes_and_a_batch():
    w = np.asarray(zoo.normal(0, 2, 12, 12), float)
    axis = lambda number: vp.Axis(number, outer=2, inner=2)  # noqa: E731
    norms = vp.l2_norm([w], keep={None: (axis(1), axis(2))}, batch_dims=1)
    unit = np.arange(12) // 2 % 3
    expected = [
        [np.linalg.norm(x[(unit == u)[:, None] | (unit == u)]) for u in range(3)] for x in w
    ]
    np.testing.assert_allclose(norms, expected, rtol=1e-6)
    stats = vp.group_stats([w[0]], 0, ALL, keep={None: (axis(0), axis(1))})[""]
    check({k: v[1] for k, v in stats.items()}, w[0][(unit == 1)[:, None] | (unit == 1)])


def test_along_counts_only_its_elements_even_beside_a_nan():
    tree = vp.tree_map(lambda x: x * jnp.nan, STACKED, where=vp.along([0, 2], KEEP))

    @jax.jit
    def measure(tree, flags):
        groups = {"g": vp.along(flags, KEEP)}
        return vp.group_stats(tree, groups, ALL)["g"], vp.group_cosines(tree, tree, groups)["g"]

    flags = np.array([False, True, False])
    stats, same = measure(tree, flags)
    check(stats, layer(STACKED, 1))
    assert same == pytest.approx(1)
    slopes = jax.grad(
        lambda t: sum(x for x in jax.tree.leaves(measure(t, flags)) if x.dtype == "float32")
    )(tree)
    assert np.isfinite(wide(jax.tree.leaves(slopes))).all()


def test_vmap_and_derivatives():
    batch = [zoo.normal(0, 2, 5), zoo.normal(1, 2, 3, 2)]
    stats = jax.vmap(lambda t: vp.group_stats(t, 0, ALL)[""])(batch)
    check({name: value[1] for name, value in stats.items()}, wide([x[1] for x in batch]))

    def smooth(tree):
        stats = vp.group_stats(tree, 0, ["rms", "std", "mean"])
        return stats, vp.group_cosines(tree, jax.tree.map(jnp.cos, tree), 0)

    check_grads(jax.jit(smooth), (batch,), order=1, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_cosine_does_not_depend_on_scale(scale):
    a, b = [jnp.array([3.0, 4.0]) * scale], [jnp.array([4.0, 3.0]) * scale]
    assert vp.group_cosines(a, b, 0)[""] == pytest.approx(0.96)


def test_a_cosine_with_zeros_is_zero_and_so_is_its_gradient():
    value, slope = jax.value_and_grad(lambda a: vp.group_cosines(a, jnp.ones(2), 0)[""])(
        jnp.zeros(2)
    )
    assert (value, slope.tolist()) == (0, [0, 0])


def test_cosines_match_by_path_in_any_container():
    model = zoo.make("nnx_module")
    cosines = vp.group_cosines(model, vp.to_dict(model), "head|norm")
    assert cosines == pytest.approx({"/head": 1, "/norm": 1})
    with pytest.raises(vp.MismatchError, match=r"(?s)/a: missing.*/c: extra.*/b: expected"):
        vp.group_cosines({"a": 1.0, "b": 1.0}, {"b": jnp.ones(2), "c": 1.0}, 1)


INTS = {"q": jnp.ones(3, "int8"), "w": jnp.ones(1)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.group_stats(STACKED, 1, ["maxabs"]), "Did you mean 'max_abs'"),
        (
            lambda: vp.group_stats(STACKED, 1, keep={"blocks/b": 0}),
            "/blocks/w: is in group '/blocks'",
        ),
        (
            lambda: vp.group_norms(STACKED, 1, keep={"blocks": 0}),
            "has 4 units, but /blocks/b has 3",
        ),
        (lambda: vp.l2_norm(STACKED, where="head", keep=KEEP), "nothing to measure"),
        (lambda: vp.l2_norm(STACKED, keep={"head": 0}, batch_dims=1), "names a batch axis"),
        (lambda: vp.group_stats(INTS, {"q": "q"}), "group 'q': only floating"),
        (lambda: vp.group_cosines(INTS, INTS, {"q": "q"}), "group 'q': only floating"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(vp.VarpathError, match=message):
        call()


def test_a_norm_of_integers_alone_is_refused():
    for call in (
        lambda: vp.l2_norm(INTS, where="q"),
        lambda: vp.l2_norm([INTS["q"]]),
        lambda: vp.l2_norm({"count": 3}),
        lambda: vp.group_norms(INTS, {"q": "q"})["q"],
    ):
        with pytest.raises(vp.MismatchError, match=r"no norm.*optional\(floating\)"):
            call()
    assert vp.l2_norm(INTS, where="q" & vp.optional(vp.floating)) == 0
    assert vp.l2_norm(optax.sgd(optax.constant_schedule(1)).init({"w": jnp.ones(2)})) == 0


def test_each_function_keeps_its_order_of_groups():
    tree = {f"l{i}": 1.0 for i in (1, 2, 10)}
    assert list(vp.group_norms(tree, 1)) == list(vp.group_stats(tree, 1)) == ["/l1", "/l10", "/l2"]
    assert vp.summarize(tree, depth=1).split()[5::5][:3] == ["/l1", "/l2", "/l10"]


def test_many_groups_share_their_compiled_code():
    rng = np.random.default_rng(0)
    tree = {f"{i:03}": {"w": rng.normal(size=(3, 2)).astype("f"), "n": i} for i in range(400)}
    groups = {key: vp.exact(f"/{key}") & vp.along([1], {"w": 1}) for key in tree}
    with zoo.compilations() as compiled:
        stats = vp.group_stats(tree, groups, "max", keep={"w": 0})
    assert len(compiled) <= 2
    for key, layer in tree.items():
        np.testing.assert_array_equal(stats[key]["max"], layer["w"][:, 1])
