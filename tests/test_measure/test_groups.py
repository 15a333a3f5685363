"""`where` and `batch_dims` on the group measures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp

STATS = {
    "norm": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(x**2)),
    "max_abs": lambda x: abs(x).max(),
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "zeros": lambda x: (x == 0).sum(),
    "nonfinite": lambda x: 0,
}


def test_the_layers_of_an_nnx_model_without_their_statistics():
    net = zoo.Net()
    norms = vp.group_norms(net, 1, where=nnx.Param)
    assert list(norms) == ["/head", "/layers", "/norm"]
    np.testing.assert_allclose(norms["/norm"], 2)  # Four scales, and not four variances too.
    np.testing.assert_allclose(norms["/head"], zoo.norm64(net.head), rtol=1e-6)
    assert list(vp.group_stats(net, 1, where="kernel")) == ["/head", "/layers"]
    assert vp.group_cosines(net, zoo.Net(1), {"all": None}, where="norm")["all"] == pytest.approx(1)
    with pytest.raises(vp.NoMatchError, match="haed"):
        vp.group_norms(net, 1, where="haed")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_where_takes_parts_and_gives_one_result_for_every_mask(wrap):
    tree = {"b_0": np.float32([[3, 4], [1, 1]]), "b_1": np.float32([[1, 2], [2, 2]])}

    @wrap
    def norms(rows, layers):
        groups = {"first column": vp.along([0], {None: 1})}
        by_row = vp.group_norms(tree, groups, where=vp.along(rows, {None: 0}), squared=True)
        return by_row | vp.group_norms(tree, 1, where=vp.along(layers, r"b_(\d)"), squared=True)

    flags = np.array([True, False])
    assert norms(flags, flags) == {"first column": 10, "/b_0": 27, "/b_1": 0}


@pytest.mark.parametrize("width", [3, 3000], ids=["joined", "apart"])
@pytest.mark.parametrize("keep", [None, {"up": -1, "down": 2}])
def test_a_value_for_each_layer_and_expert(width, keep, strict):
    def experts(seed):
        return {
            "up": zoo.normal(seed, 2, 3, width, 4),
            "down": zoo.normal(seed + 1, 2, 3, 4, width),
        }

    def rows(tree):
        both = np.concatenate([np.swapaxes(tree["up"], 2, 3), tree["down"]], -1).astype(np.float64)
        return both if keep else both.reshape(2, 3, -1)

    a, b = experts(0), experts(2)
    stats = vp.group_stats(a, 0, list(STATS), keep=keep, batch_dims=2)[""]
    for name, f in STATS.items():
        np.testing.assert_allclose(
            stats[name], np.apply_along_axis(f, -1, rows(a)), atol=1e-5, rtol=1e-4
        )
    cosines = vp.group_cosines(a, b, 0, keep=keep, batch_dims=2)[""]
    lengths = np.linalg.norm(rows(a), axis=-1) * np.linalg.norm(rows(b), axis=-1)
    np.testing.assert_allclose(cosines, (rows(a) * rows(b)).sum(-1) / lengths, atol=1e-5)


def test_batch_axes_that_differ_name_the_leaf():
    tree = {"a": np.ones((2, 3)), "b": np.ones((2, 3)), "c": np.ones((3, 3))}
    with pytest.raises(vp.MismatchError, match=r"/c: expected leading axes \(2,\)"):
        vp.group_stats(tree, 0, batch_dims=1)
    assert vp.group_stats(tree, 0, batch_dims=1, where="a|b")[""]["rms"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("groups", "default", "squares"),
    [
        (["a", "b|c"], None, {"a": 2, "b|c": 26}),
        (["a"], "rest", {"a": 2, "rest": 26}),
        ("a", "rest", {"/a": 2, "rest": 26}),
        ({"x": "a", "y": "b"}, "y", {"x": 2, "y": 26}),
        ({"first": vp.along([0], {"a|b": 0})}, "rest", {"first": 5, "rest": 23}),
        (["a|b|c"], "rest", {"a|b|c": 28}),
    ],
)
def test_a_list_names_its_groups_and_a_default_takes_the_rest(groups, default, squares):
    tree = {"a": jnp.ones(2), "b": jnp.full(2, 2.0), "c": jnp.full(2, 3.0), "step": 7}
    assert vp.group_norms(tree, groups, squared=True, default=default) == squares
    assert list(vp.group_stats(tree, groups, default=default)) == list(squares)
    assert list(vp.group_cosines(tree, tree, groups, default=default)) == list(squares)
