import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

AXES = {"body": -1, "head/kernel": 0}
ANCHORED = {"/params/body": -1, "/params/head/kernel": 0}
X = zoo.normal(9, 4, 7)


def shapes(tree):
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def test_the_narrow_network_equals_the_wide_one_with_that_unit_zeroed():
    wide = zoo.params()
    wide["body"]["bias"] += 5  # So that the last unit is active.
    narrow = vp.take(wide, range(12), AXES)
    assert shapes(narrow) == [(12,), (7, 12), (5,), (12, 5)]
    zeroed = vp.tree_map(lambda x: x.at[..., 12].set(0), wide, where="body")
    output = zoo.MLP(12).apply({"params": narrow}, X)
    np.testing.assert_allclose(output, zoo.MLP(13).apply({"params": zeroed}, X), atol=1e-5)
    assert not np.allclose(output, zoo.MLP(13).apply({"params": wide}, X), atol=1e-2)


def two_adams():
    labels = lambda params: vp.labels(params, {"a": "body"}, default="b")  # noqa: E731
    return optax.multi_transform({"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)}, labels)


@pytest.mark.parametrize("axes", [AXES, ANCHORED], ids=["anywhere", "anchored"])
@pytest.mark.parametrize("tx", [optax.adam(0.1), two_adams()], ids=["adam", "multi_transform"])
def test_optimizer_slots_are_cut_with_their_parameter(tx, axes):
    state = zoo.train_state(tx=tx)
    small = vp.take(state, [4, 0, 2], axes)
    assert shapes(small) == shapes(zoo.train_state(tx=tx, width=3, steps=0))
    # These optimizers act on each element alone, so a step and a cut commute.
    stepped = vp.take(state.apply_gradients(grads=state.params), [4, 0, 2], axes)
    assert not vp.diff(small.apply_gradients(grads=small.params), stepped, rtol=1e-6)


def test_each_train_state_keeps_its_own_slots():
    gan = {"critic": zoo.train_state(steps=0), "maker": zoo.train_state(steps=0)}
    small = vp.take(gan, [0], {"maker/params/body": -1, "maker/params/head/kernel": 0})
    assert shapes(small["critic"]) == shapes(gan["critic"])
    assert shapes(small["maker"]) == shapes(zoo.train_state(width=1, steps=0))


@pytest.mark.parametrize("axes", [AXES, ANCHORED, {"body/bias": 0}])
@pytest.mark.parametrize(
    "tx",
    # With 13 memories, the wrong axis even has the right length.
    [optax.lbfgs(memory_size=13), optax.adafactor(0.1, min_dim_size_to_factor=2)],
    ids=["lbfgs", "adafactor"],
)
def test_a_slot_of_another_shape_is_refused(tx, axes):
    state = zoo.train_state(tx=tx, steps=0)
    with pytest.raises(vp.MismatchError, match=r"(?s)this slot is .*but /params/body/.*again"):
        vp.take(state, range(12), axes)
    with pytest.raises(vp.MismatchError, match="this slot is"):
        vp.take(state.opt_state, range(12), {"body/bias": 0})


def test_conv_channels_and_batch_statistics():
    class Convs(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(self.width, (2, 2))(x))
            return nn.Conv(2, (2, 2))(x)

    x = zoo.normal(0, 1, 4, 4, 3)
    wide = jax.eval_shape(Convs(6).init, jax.random.key(0), x)
    wide = jax.tree.map(lambda s: abs(zoo.normal(s.size, *s.shape)), wide)
    narrow = vp.take(wide, [1, 3, 5], {("Conv_0", "BatchNorm_0"): -1, "Conv_1/kernel": -2})
    silenced = vp.tree_map(lambda k: k.at[:, :, ::2].set(0), wide, where="Conv_1/kernel")
    np.testing.assert_allclose(Convs(3).apply(narrow, x), Convs(6).apply(silenced, x), atol=1e-4)


def test_an_nnx_model_and_its_optimizer_go_on_training():
    model = zoo.Net()
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    axes = {"/0/layers/0": -1, nnx.BatchNorm: 0, "head/kernel": 0}
    small, small_optimizer = vp.take((model, optimizer), np.array([True, False, True, False]), axes)
    assert shapes(small) == shapes(zoo.Net(width=2))
    assert shapes(model) == shapes(zoo.Net())
    small.layers[0].out_features = small.norm.num_features = small.head.in_features = 2
    grads = nnx.grad(lambda net: net(zoo.normal(0, 5, 3)).sum())(small)
    small_optimizer.update(small, grads)
    assert int(small_optimizer.step[...]) == 1


def test_a_leaf_can_be_cut_along_two_axes():
    square = np.arange(9).reshape(3, 3)
    for axes in ({"w": (0, 1)}, {"w": 0, "/w": -1, ".*": 1}):
        zoo.assert_same(vp.take({"w": square}, [2, 0], axes), {"w": np.array([[8, 6], [2, 0]])})


def test_abstract_and_traced_trees_and_no_units():
    expected = shapes(zoo.params(width=2))
    assert shapes(vp.take(jax.eval_shape(zoo.params), [0, 1], AXES)) == expected
    assert shapes(jax.jit(lambda p: vp.take(p, [0, 1], AXES))(zoo.params())) == expected
    assert shapes(vp.take([jnp.ones(3)], [], {None: 0})) == [(0,)]


@pytest.mark.parametrize(
    ("indices", "axes", "message"),
    [
        ([0, 13], AXES, r"(?s)/body/bias: .*index 13 is out of range.*/head/kernel"),
        (jnp.array([-1]), AXES, "index -1 is out of range"),
        ([True] * 12, AXES, "the mask has 12"),
        (
            [0],
            {"body": 0, "head/kernel": 0},
            r"/body/kernel: axis 0 .* 7 units, but /body/bias has 13",
        ),
        ([0], {"body": 1}, r"/body/bias: float32 \(13,\) has no axis 1"),
    ],
)
def test_axes_and_indices_that_do_not_fit_are_refused(indices, axes, message):
    with pytest.raises(vp.MismatchError, match=message):
        vp.take(zoo.params(), indices, axes)


@pytest.mark.parametrize(
    ("indices", "axes"), [(3, AXES), ([0.5], AXES), (AXES, [0]), ([0], {}), ([0], {"body": "x"})]
)
def test_arguments_of_the_wrong_kind_are_refused(indices, axes):
    with pytest.raises(vp.VarpathError, match="not "):
        vp.take(zoo.params(), indices, axes)


def test_traced_indices_are_refused():
    with pytest.raises(vp.VarpathError, match="outside jit"):
        jax.jit(lambda i: vp.take(zoo.params(), i, AXES))(jnp.arange(2))


def test_a_list_of_zeros_and_ones_is_ambiguous():
    tree = [np.arange(4)]
    with pytest.raises(vp.MismatchError, match="For a mask, pass bools"):
        vp.take(tree, [1, 0, 1, 1], {None: 0})
    assert vp.take(tree, np.array([1, 0, 1, 1], bool), {None: 0})[0].tolist() == [0, 2, 3]
    assert vp.take([np.arange(2)], [1, 0], {None: 0})[0].tolist() == [1, 0]


@pytest.mark.parametrize("make", [tuple, np.array, jnp.array])
def test_a_tuple_or_an_array_of_ints_is_never_a_mask(make):
    params, indices = {"a": zoo.normal(0, 2, 4), "b": zoo.normal(1, 4)}, make([1, 0, 1, 1])
    (units,) = vp.find_units(lambda p, x: x @ p["a"] @ p["b"], params, jnp.ones(2)).values()
    for axes in (units, {"a": 1, "b": 0}):
        zoo.assert_same(vp.take(params, indices, axes)["b"], params["b"][np.array(indices)])
        selector = pickle.loads(pickle.dumps(vp.along(indices, axes)))
        assert vp.mask(params, selector)["b"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_narrow_indices_reach_into_a_long_axis(dtype):
    cut = vp.take([jnp.arange(600)], np.array([127, 0], dtype), {None: vp.Axis(0, inner=2)})
    assert cut[0].tolist() == [254, 255, 0, 1]


def test_new_shapes_compile_nothing_on_a_cpu_and_one_program_elsewhere():
    state = zoo.train_state(width=29)
    with zoo.compilations() as compiled:
        cut = vp.take(state, range(23), {"body": -1, "head/kernel": 0})
    assert len(compiled) == (jax.default_backend() != "cpu")
    kernel = state.params["body"]["kernel"]
    zoo.assert_same(cut.params["body"]["kernel"], kernel[:, :23])
    assert cut.params["body"]["kernel"].committed == kernel.committed


def test_keys_and_weak_types_share_one_program():
    tree = [jax.random.split(jax.random.key(0), 7), jnp.full(7, 2.0), jnp.full((7, 7), 3)]
    with zoo.compilations() as compiled:
        cut = vp.take(tree, [5, 1], {None: 0})
    assert len(compiled) == 1
    zoo.assert_same(cut, [leaf[np.array([5, 1])] for leaf in tree])


def test_arrays_of_text_and_objects():
    tree = [np.array(["a", "bc"]), np.array([None, "x"])]
    assert [leaf.tolist() for leaf in vp.take(tree, [1], {None: 0})] == [["bc"], ["x"]]


def test_a_regex_is_refused_and_the_advice_works():
    tree, regex = {f"block_{i}": np.full(2, i) for i in range(4)}, r"block_(\d+)"
    with pytest.raises(vp.VarpathError, match="stack"):
        vp.take(tree, [0, 3], regex)
    assert vp.take(vp.stack(tree, regex, "all"), [0, 3], {"all": 0})["all"][:, 0].tolist() == [0, 3]
    assert list(vp.to_dict(vp.select(tree, vp.along([0, 3], regex)))) == ["block_0", "block_3"]
