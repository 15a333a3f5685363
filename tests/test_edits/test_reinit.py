import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

KEY = jax.random.key(0)
NORMAL = nn.initializers.normal(1.0)


@pytest.mark.parametrize(
    "initializer",
    [nn.initializers.lecun_normal(), jax.nn.initializers.orthogonal(), nnx.initializers.ones],
)
def test_reinit_changes_only_the_selection(initializer):
    state = zoo.make("train_state")
    result = vp.reinit(state, "/params/head/kernel", initializer, KEY)
    changed = vp.diff(state, result)
    assert changed == vp.Diff(value=("/params/head/kernel",))


def test_a_leafs_values_depend_on_the_key_and_its_path_alone():
    tree = {"a": jnp.zeros(3), "b": jnp.zeros(3)}
    both = vp.reinit(tree, None, NORMAL, KEY)
    alone = jax.jit(lambda key: vp.reinit({"b": jnp.ones(3)}, "b", NORMAL, key))(KEY)
    np.testing.assert_allclose(both["b"], alone["b"], rtol=1e-6)
    assert not np.allclose(both["a"], both["b"])
    assert not np.allclose(both["a"], vp.reinit(tree, "a", NORMAL, jax.random.key(1))["a"])
    zoo.assert_same(vp.reinit(tree, None, NORMAL, jax.random.PRNGKey(0)), both)
    batch = jax.vmap(lambda key: vp.reinit(tree, "a", NORMAL, key))(jnp.stack([KEY, KEY]))
    np.testing.assert_allclose(batch["a"][1], both["a"], rtol=1e-6)


def test_reinit_and_fingerprints_are_the_same_in_every_process():
    code = (
        "import jax, varpath as vp; t = {'b': jax.numpy.zeros(3)}; "
        "print(vp.reinit(t, 'b', jax.random.normal, jax.random.key(0)), vp.FlatView(t).fingerprint)"
    )
    tree = {"b": jnp.zeros(3)}
    here = f"{vp.reinit(tree, 'b', jax.random.normal, KEY)} {vp.FlatView(tree).fingerprint}\n"
    assert zoo.python("-c", code, PYTHONHASHSEED="123") == here


def test_reinit_keeps_dtypes_and_fills_abstract_leaves():
    tree = [jnp.zeros(2, jnp.bfloat16), np.zeros(2), jax.ShapeDtypeStruct((2,), "float16")]
    result = vp.reinit(tree, None, nn.initializers.ones, KEY)
    zoo.assert_same(result, [jnp.ones(2, jnp.bfloat16), np.ones(2), jnp.ones(2, "float16")])


def test_reinit_lists_every_leaf_that_it_cannot_draw():
    tree = {"bias": jnp.ones(2), "f": abs, "kernel": jnp.ones((2, 2))}
    with pytest.raises(
        vp.MismatchError, match=r"(?s)/bias: the initializer fails.*/f: .* no numbers"
    ):
        vp.reinit(tree, None, nn.initializers.lecun_normal(), KEY)
    with pytest.raises(
        vp.MismatchError, match=r"/kernel: expected float32 \(2, 2\), found .*\(3,\)"
    ):
        vp.reinit(tree, "kernel", lambda *_: jnp.ones(3), KEY)
    for arguments in ((KEY, NORMAL), (NORMAL, 0)):
        with pytest.raises(vp.VarpathError, match="a function and then a key"):
            vp.reinit(tree, "kernel", *arguments)


def test_batch_dims_give_each_layer_the_deviation_of_one():
    tree, lecun = {"k": jnp.zeros((12, 64, 64))}, nn.initializers.lecun_normal()
    assert vp.reinit(tree, "k", lecun, KEY, batch_dims=0)["k"].std() == pytest.approx(
        0.036, abs=0.002
    )
    drawn = vp.reinit(tree, "k", lecun, KEY, batch_dims=1)["k"]
    np.testing.assert_allclose(drawn.std((1, 2)), 0.125, atol=0.006)
    assert len({layer.tobytes() for layer in np.asarray(drawn)}) == 12
    grid = vp.reinit(
        [jnp.zeros((2, 3, 4, 4))], "0", nn.initializers.orthogonal(), KEY, batch_dims=2
    )
    np.testing.assert_allclose(
        grid[0] @ grid[0].mT, np.broadcast_to(np.eye(4), (2, 3, 4, 4)), atol=1e-5
    )
    with pytest.raises(vp.MismatchError, match="/0: expected 2 or more axes"):
        vp.reinit([jnp.zeros(3)], "0", NORMAL, KEY, batch_dims=2)


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.rprop(0.1), optax.sm3(0.1)])
@pytest.mark.parametrize("under", [lambda f: f, jax.jit])
def test_the_slots_of_a_drawn_weight_stay(tx, under):
    state = zoo.train_state(tx=tx)
    result = under(lambda state: vp.reinit(state, "head/kernel", NORMAL, KEY))(state)
    assert vp.diff(state, result).value == ("/params/head/kernel",)


def test_slots_are_drawn_if_their_weight_is_not():
    state = zoo.make("train_state")
    result = vp.reinit(state, ["mu/head/bias", "body/bias"], NORMAL, KEY)
    assert vp.diff(state, result).value == ("/params/body/bias", "/opt_state/0/mu/head/bias")


def test_statistics_are_drawn_only_if_no_weight_is_selected():
    variables = nn.BatchNorm(False).init(KEY, jnp.ones((2, 3)))
    for model in (zoo.Net(), {name: {"norm": layer} for name, layer in variables.items()}):
        drawn = vp.diff(model, vp.reinit(model, "norm", NORMAL, KEY)).value
        assert [path.rpartition("/")[2] for path in drawn] == ["bias", "scale"]
        assert len(vp.diff(model, vp.reinit(model, "mean|var", NORMAL, KEY)).value) == 2


def test_settings_are_not_drawn():
    layer = eqx.nn.MultiheadAttention(1, 2, dropout_p=0.1, key=KEY)
    assert vp.reinit(layer, vp.floating, NORMAL, KEY).dropout.p == 0.1
