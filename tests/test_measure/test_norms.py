import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from jax.test_util import check_grads

import varpath as vp
from varpath._measure import groups as measuring

pytestmark = pytest.mark.usefixtures("stacking")


@pytest.fixture(params=[measuring.JOIN_UP_TO, -1], ids=["stacked", "in_place"])
def stacking(request, monkeypatch):
    monkeypatch.setattr(measuring, "JOIN_UP_TO", request.param)


def values(norms):
    return {name: float(norm) for name, norm in norms.items()}


def test_norms_agree_with_numpy(tree):
    np.testing.assert_allclose(vp.l2_norm(tree), zoo.norm64(tree), rtol=1e-6)
    head = vp.select(tree, "head")
    squared = vp.l2_norm(tree, where=lambda path, _: "/head" in path, squared=True)
    np.testing.assert_allclose(squared, zoo.norm64(head) ** 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ([np.array([300, 400], "float16")], 500),
        ([np.ones(1, jnp.bfloat16)] * 1000, 1000**0.5),
        ([np.full(5000, 400, jnp.float8_e4m3fn)], 384 * 5000**0.5),
        ([np.array([3 + 4j], "complex64"), np.float32(12)], 13),
        ([3.0, 4.0, np.zeros((0, 3))], 5),
        ([np.array([3, 4], ">f4")], 5),
        ([], 0),
    ],
)
def test_norms_accumulate_in_float32(tree, expected, strict):
    norm = vp.l2_norm(tree)
    assert norm.dtype == jnp.float32
    np.testing.assert_allclose(norm, expected, rtol=1e-6)


def test_every_leaf_counts_once_where_they_fill_several_stacks():
    rows = np.arange(2 * (257), dtype="float32").reshape(-1, 2) % 7 + 1
    assert float(vp.l2_norm(list(rows), squared=True)) == np.square(rows, dtype="float64").sum()


def test_float64_stays_float64(x64):
    norm = vp.l2_norm([jnp.array([3e200]) / 1e100, jnp.float32(1)])
    assert (norm.dtype, float(norm)) == (jnp.float64, pytest.approx(3e100))


def test_what_is_not_floating_is_skipped():
    tree = [jax.random.key(0), jnp.int32(9), np.zeros(2, jax.dtypes.float0), abs, "s", True, 2.0]
    assert float(vp.l2_norm(tree)) == 2


def test_the_gradient_at_zero_is_zero_and_nan_is_not_hidden():
    zeros = {"a": jnp.zeros(3), "b": jnp.zeros(3)}
    zoo.assert_same(jax.grad(vp.l2_norm)(zeros), zeros)
    norms = values(vp.group_norms({"a": jnp.array([jnp.nan]), "b": jnp.ones(1)}, 1))
    assert np.isnan(norms["/a"])
    assert norms["/b"] == 1


def test_derivatives_are_right():
    tree = {"a": zoo.normal(0, 3), "b": zoo.normal(1, 3), "c": zoo.normal(2, 2) * (1 + 2j)}
    check_grads(jax.jit(vp.l2_norm), (tree,), order=2, atol=1e-2, rtol=1e-2)


BLOCKS = {
    "block_0": {"w": jnp.ones(4), "block_1": {"w": jnp.ones(5)}},
    "block_10": {"w": jnp.ones(16)},
    "block_norm": jnp.ones(1),
    "step": 3,
}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({"all": None, "w": "w", "none": vp.optional("x")}, {"all": 26, "w": 25, "none": 0}),
        (0, {"": 26}),
        (1, {"/block_0": 9, "/block_10": 16, "/block_norm": 1}),
        (2, {"/block_0/block_1": 5, "/block_0/w": 4, "/block_10/w": 16, "/block_norm": 1}),
        (r"block_\d+", {"/block_0": 9, "/block_0/block_1": 5, "/block_10": 16}),
        (re.compile(r"/block_\d+"), {"/block_0": 9, "/block_10": 16}),
        ({}, {}),
    ],
)
def test_groups(groups, expected):
    assert values(vp.group_norms(BLOCKS, groups, squared=True)) == expected
    assert values(jax.jit(lambda t: vp.group_norms(t, groups, squared=True))(BLOCKS)) == expected


def test_a_pattern_groups_keys_that_hold_slashes():
    haiku = {"mlp/~/linear_0": {"w": 3.0, "b": 4.0}, "mlp/~/linear_1": {"w": 1.0}}
    assert values(vp.group_norms(haiku, r"linear_\d")) == {
        "/mlp~1~0~1linear_0": 5,
        "/mlp~1~0~1linear_1": 1,
    }


@pytest.mark.parametrize("groups", ["blcok_0", {"a": "w", "b": "blcok_0"}, "step"])
def test_a_group_that_matches_nothing_is_not_a_norm_of_zero(groups):
    with pytest.raises(vp.NoMatchError):
        vp.group_norms(BLOCKS, groups)


@pytest.mark.parametrize("batch_dims", [1, 2])
def test_batch_dims_equal_vmap(batch_dims):
    shapes = [(2, 3), (2, 3), (2, 3, 4), (2, 3, 4), (2, 3, 1, 2)]
    tree = [zoo.normal(i, *shape) for i, shape in enumerate(shapes)]
    mapped = jax.vmap(vp.l2_norm) if batch_dims == 1 else jax.vmap(jax.vmap(vp.l2_norm))
    rows = np.concatenate([np.reshape(x, (*x.shape[:batch_dims], -1)) for x in tree], -1)
    for norms in (vp.l2_norm(tree, batch_dims=batch_dims), mapped(tree)):
        np.testing.assert_allclose(norms, np.linalg.norm(rows.astype(float), axis=-1), rtol=1e-6)


def test_leaves_must_share_the_batch_axes():
    tree = {"a": jnp.ones((4, 2)), "b": jnp.ones((1, 2)), "c": 1.0}
    with pytest.raises(vp.MismatchError, match=r"(?s)/b: expected leading axes \(4,\).*/c: "):
        vp.l2_norm(tree, batch_dims=1)
    norms = vp.group_norms(tree, "a|b", batch_dims=1)
    assert [norm.shape for norm in norms.values()] == [(4,), (1,)]


def test_bad_arguments_are_refused():
    for groups in (-1, [1]):
        with pytest.raises(vp.VarpathError, match="groups is"):
            vp.group_norms(BLOCKS, groups)
    with pytest.raises(vp.VarpathError, match="batch_dims"):
        vp.l2_norm(BLOCKS, batch_dims=-1)
    with pytest.raises(vp.MismatchError, match="/w: is abstract"):
        vp.l2_norm({"w": jax.ShapeDtypeStruct((2,), "float32")})


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_each_leafs_gradient_is_exact_and_keeps_its_dtype(dtype, shape, strict):
    value = 1 + 2j if dtype == "complex64" else 3
    tree = [jnp.full(shape, value * i, dtype) for i in (1, 2, 3)]
    slope = jax.grad(lambda t: vp.l2_norm(t, squared=True, batch_dims=1).sum())(tree)
    zoo.assert_same(slope, [2 * leaf.conj() for leaf in tree])


def test_a_compiled_regex_in_a_list_names_its_group():
    assert vp.group_norms({"a": 3.0, "b": 4.0}, [re.compile("a|b"), "b"]) == {"a|b": 5, "b": 4}


@pytest.mark.parametrize(
    ("measure", "where", "weights"),
    [
        (vp.l2_norm, "kernel", "kernel"),
        (vp.l2_norm, ("head", "body"), None),
        (vp.l2_norm, vp.floating & "head", "head"),
        (vp.l2_norm, ~vp.Selector("body"), "head"),
        (
            lambda state, where: vp.group_norms(state, ["body", "head"], where=where)["head"],
            None,
            "head",
        ),
        (lambda state, where: vp.group_norms(state, 0, where=where)[""], "bias", "bias"),
    ],
)
def test_a_pattern_does_not_put_a_weight_and_its_slot_into_one_norm(measure, where, weights):
    state = zoo.train_state()
    with pytest.raises(vp.MismatchError, match="and its optimizer slot") as caught:
        measure(state, where)
    alone, meant = (
        eval(x, vars(vp).copy()) for x in re.findall(r"where=(.*?)\.(?: |$)", str(caught.value))
    )
    trees = [vp.select(tree, weights) for tree in (state.params, *state.opt_state[0][1:])]
    assert measure(state, alone) == pytest.approx(zoo.norm64(trees[0]))
    assert measure(state, meant) == pytest.approx(zoo.norm64(trees))


@pytest.mark.parametrize(
    "where", [None, vp.floating, ["params", "opt_state"], ~vp.Selector("step")]
)
def test_a_whole_states_norm_counts_every_role(where):
    state = zoo.train_state()
    assert vp.l2_norm(state, where) == pytest.approx(zoo.norm64(state))
    assert vp.group_norms(state, "head")["/params/head"] == vp.l2_norm(state.params, "head")
