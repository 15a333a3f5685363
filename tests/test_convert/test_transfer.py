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


def test_reset_takes_the_selected_leaves_from_fresh(name):
    tree, fresh = zoo.make(name), zoo.make(name, 1)
    result = vp.reset(tree, "head", fresh)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    for path, leaf in vp.flatten_with_paths(result):
        zoo.assert_same_leaf(leaf, vp.get(fresh if "head" in path.split("/") else tree, path))


def test_reset_matches_train_states_from_separate_optimizers():
    state, fresh = zoo.train_state(), zoo.train_state(1, steps=0)
    assert jax.tree.structure(state) != jax.tree.structure(fresh)
    result = jax.jit(lambda s: vp.reset(s, ["head", "step"], fresh))(state)
    assert vp.diff(state, result).value == (
        "/step",
        *(f"/{root}/head/{leaf}" for root in ROOTS for leaf in ("bias", "kernel")),
    )
    assert jax.typeof(result.step) == jax.typeof(state.step)
    zoo.assert_same(vp.reset(fresh, "step", state).step, state.step)


ROOTS = ("params", "opt_state/0/mu", "opt_state/0/nu")


def test_adagrads_accumulator_returns_to_its_start():
    state, fresh = (zoo.train_state(tx=optax.adagrad(0.1), steps=steps) for steps in (1, 0))
    result = vp.reset(state, "head", fresh)
    np.testing.assert_array_equal(
        result.opt_state[0].sum_of_squares["head"]["bias"], np.float32(0.1)
    )


@pytest.mark.parametrize(("own_count", "low", "high"), [(False, 3, 7), (True, 0.99, 1.01)])
def test_steps_after_a_reset_are_oversized_unless_the_layer_has_its_own_count(own_count, low, high):
    params = {"body": jnp.ones(1), "head": jnp.ones(1)}
    tx = optax.adam(1.0)
    if own_count:
        labels = vp.labels(params, {"head": "head"}, default="rest")
        tx = optax.multi_transform({"head": tx, "rest": tx}, labels)

    def run(state, steps):
        return jax.lax.scan(lambda s, _: tx.update(params, s)[::-1], state, length=steps)

    state = vp.reset(run(tx.init(params), 5000)[0], "head", tx.init(params))
    sizes = -run(state, 12)[1]["head"]
    assert low < sizes.min() <= sizes.max() < high


def test_reset_works_under_grad_and_vmap():
    def total(tree, fresh):
        return sum(jax.tree.leaves(vp.reset(tree, "a", fresh)))

    ones = {"a": jnp.ones(2), "b": jnp.ones(2)}
    slopes = jax.vmap(jax.grad(total, (0, 1)))(ones, ones)
    assert [x.tolist() for x in jax.tree.leaves(slopes)] == [[0, 0], [1, 1], [1, 1], [0, 0]]


def test_reset_lists_every_fault():
    fresh = zoo.params(width=12)
    fresh["head"] = {"kernel": jnp.ones((13, 5), jnp.bfloat16), "biases": jnp.ones(5)}
    with pytest.raises(vp.MismatchError) as caught:
        vp.reset(zoo.params(), None, fresh)
    assert str(caught.value).splitlines()[1:5] == [
        "  /head/bias: missing, expected float32 (5,); the nearest unused path is /head/biases",
        "  /body/bias: expected float32 (13,), found float32 (12,)",
        "  /body/kernel: expected float32 (7, 13), found float32 (7, 12)",
        "  /head/kernel: expected float32 (13, 5), found bfloat16 (13, 5)",
    ]


def test_reset_needs_values():
    with pytest.raises(vp.MismatchError, match="/head/bias: the source's leaf is abstract"):
        vp.reset(zoo.params(), "head", jax.eval_shape(zoo.params))


@pytest.mark.parametrize("like", [np.zeros(4096, "float32"), jnp.zeros(4096)], ids=["numpy", "jax"])
def test_a_result_shares_no_memory_with_a_numpy_source(like):
    source = np.ones(4096, "float32")
    result = vp.reset([like], None, [source])[0]
    source[:] = 7
    assert type(result) is type(like)
    assert result.max() == 1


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


def checkpoint():
    """`zoo.params(1)`, as PyTorch would have saved it."""
    flat = {"num_batches": np.int64(3)}
    for layer, values in jax.device_get(zoo.params(1)).items():
        flat[f"net.{layer}.weight"], flat[f"net.{layer}.bias"] = values["kernel"].T, values["bias"]
    return flat


RENAME = [("num_batches", None), (r"^/net\.(\w+)\.", r"/\1/"), ("weight$", "kernel")]
TRANSPOSE = {"kernel": np.transpose}


@pytest.mark.parametrize("template", [zoo.params(), jax.eval_shape(zoo.params)])
def test_transfer_fills_a_template_from_a_flat_checkpoint(template):
    result = vp.transfer(template, checkpoint(), rename=RENAME, transform=TRANSPOSE)
    zoo.assert_same(result, zoo.params(1))


def test_transfer_fills_any_container_from_plain_dicts(name):
    tree, other = zoo.make(name), zoo.make(name, 1)
    result = vp.transfer(tree, vp.to_dict(zoo.arrays_only(other)))
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    zoo.assert_same(jax.tree.leaves(result), jax.tree.leaves(other))


def test_unselected_leaves_keep_their_values_whatever_the_source_has():
    source = zoo.params(1) | {"head": {"kernel": np.ones((13, 1000))}}
    result = vp.transfer(zoo.params(), source, where="body")
    zoo.assert_same(result, {"body": zoo.params(1)["body"], "head": zoo.params()["head"]})


def test_the_first_transform_wins_and_rename_may_be_a_dict():
    transform = {"a": lambda x: x + 1, vp.Selector(None): lambda x: x * 10}
    result = vp.transfer({"a": 0, "b": 0}, {"a": 1, "c": 2}, rename={"c": "b"}, transform=transform)
    assert result == {"a": 2, "b": 20}


def test_transfer_lists_every_fault_with_its_fix():
    with pytest.raises(vp.MismatchError) as caught:
        vp.transfer(zoo.params(), checkpoint(), rename=RENAME[1:2])
    for part in (
        "/body/kernel: missing, expected float32 (7, 13); the nearest unused path is /body/weight",
        "/head/kernel: missing",
        "/num_batches: extra, found int64 ()",
        "rename=",
        "allow_extra=True",
    ):
        assert part in str(caught.value)
    with pytest.raises(vp.MismatchError, match=r"(?s)found float32 \(13, 7\).*transform="):
        vp.transfer(zoo.params(), checkpoint(), rename=RENAME)


def test_allow_missing_and_allow_extra():
    result = vp.transfer({"a": 0, "b": 0}, {"a": 1, "c": 2}, allow_missing=True, allow_extra=True)
    assert result == {"a": 1, "b": 0}


@pytest.mark.parametrize("options", [{"where": "body"}, {"allow_missing": True}])
def test_an_abstract_leaf_may_not_stay_unfilled(options):
    source = {"body": zoo.params()["body"]}
    with pytest.raises(vp.MismatchError, match=r"(?s)/head/bias: nothing fills it.*/head/kernel"):
        vp.transfer(jax.eval_shape(zoo.params), source, **options)


def test_cast_rounds_floats_and_refuses_any_other_change():
    template = {"w": jnp.zeros(1, "float16"), "n": jnp.int8(0), "p": 0.0}
    source = {"w": np.array([0.1]), "n": np.float32(3), "p": np.int8(2)}
    with pytest.raises(vp.MismatchError, match="cast=True"):
        vp.transfer(template, source)
    expected = {"w": jnp.array([0.1], "float16"), "n": jnp.int8(3), "p": 2.0}
    zoo.assert_same(vp.transfer(template, source, cast=True), expected)
    traced = jax.jit(lambda w: vp.transfer([template["w"]], [w], cast=True))(jnp.array([0.1]))
    zoo.assert_same(traced, [expected["w"]])
    with pytest.raises(vp.MismatchError, match=r"(?s)/n: .*64 bits.*/p: .*/w: 100000.0 at \[0\]"):
        vp.transfer(template, {"w": np.array([1e5]), "n": 2**70, "p": 1j}, cast=True)
    with pytest.raises(vp.MismatchError, match="/0: expected key<fry>"):
        vp.transfer([KEY], [np.uint32(1)], cast=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rename": [("wieght", "k"), ("zz", None)]}, vp.NoMatchError, r"(?s)'wieght'.*'zz'"),
        ({"transform": {"kernle": abs}}, vp.NoMatchError, "Did you mean 'kernel'"),
        (
            {"rename": [("head", "body")]},
            vp.MismatchError,
            "two sources, /body/bias and /head/bias",
        ),
        ({"transform": {"bias": lambda x: x[0, 0]}}, vp.MismatchError, "/body/bias: the transform"),
        ({"rename": ("head", "body")}, vp.VarpathError, "list of .regex, replacement."),
        ({"rename": [("head(", "")]}, vp.VarpathError, "not a valid regex"),
        ({"rename": [("head", r"\2")]}, vp.VarpathError, "replacement .* is invalid"),
        ({"transform": np.transpose}, vp.VarpathError, "transform is {where: function}"),
    ],
)
def test_bad_rules_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        vp.transfer(zoo.params(), zoo.params(1), **options)
