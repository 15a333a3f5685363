import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zoo
from flax import nnx

import varpath as vp

KEY = jax.random.key(0)
NORMAL = nn.initializers.normal(1.0)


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


@pytest.mark.parametrize("rename", [[], [("model", None)]])
def test_a_source_of_which_nothing_is_used_is_an_error(rename):
    options, source = {"allow_missing": True, "allow_extra": True}, {"model": {"w": 1.0}}
    with pytest.raises(vp.MismatchError, match="none of the source was used.*/w.*/model/w"):
        vp.transfer({"w": 0.0}, source, rename=rename, **options)
    assert vp.transfer({"b": 0.0, "w": 0.0}, source["model"], **options) == {"b": 0, "w": 1}
    assert vp.transfer({"w": 0.0}, {}, **options) == {"w": 0}


@pytest.mark.filterwarnings("ignore:::orbax")
def test_a_state_that_orbax_restored_loads(tmp_path):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    model, other = zoo.Net(0), zoo.Net(1)
    checkpointer.save(tmp_path / "state", nnx.state(other, (nnx.Param, nnx.BatchStat)))
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(tmp_path / "state")
    assert "value" in restored["head"]["kernel"]
    for loaded in (
        vp.transfer(model, restored, where=[nnx.Param, nnx.BatchStat]),
        vp.reset(model, nnx.Param, restored),
    ):
        chex.assert_trees_all_equal(nnx.state(loaded, nnx.Param), nnx.state(other, nnx.Param))


def test_a_key_named_value_is_unwrapped_only_for_a_box():
    with pytest.raises(vp.MismatchError, match="/w/value: extra"):
        vp.transfer({"w": 0.0}, {"w": {"value": 1.0}})
    loaded = vp.transfer({"value": nnx.Param(0.0)}, {"value": {"value": 1.0}})
    assert vp.get(loaded, "/value") == 1


def test_every_numpy_array_that_is_made_is_in_c_order():
    save, load = safetensors.numpy.save, safetensors.numpy.load
    w = np.arange(24, dtype="float32").reshape(2, 3, 4)
    template = {"w": np.zeros((4, 3, 2), "float32")}
    for result, expected in [
        (vp.transfer(template, {"w": w}, transform={"w": np.transpose}), w.T),
        (vp.transfer(template, {"w": w.T.astype(float)}, cast=True), w.T),
        (vp.reset(template, "w", {"w": w.T}), w.T),
        (vp.reset({"w": w.T}, vp.along([0], {"w": 0}), {"w": w.T}), w.T),
        (vp.take({"w": w}, [2, 0], {"w": -1}), w[..., [2, 0]]),
        (vp.take({"w": w.T}, [2, 0], {"w": 1}), w.T[:, [2, 0]]),
        (vp.stack({"a0": w.T, "a1": w.T}, r"a(\d)", "w", axis=1), np.stack([w.T] * 2, 1)),
        ({"w": vp.unstack({"w": w}, "w", "w{}", axis=2)["w1"]}, w[..., 1]),
    ]:
        np.testing.assert_array_equal(load(save(result))["w"], expected)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [([300, 0.5, np.nan], "int8"), ([300, 0, 1], "int8"), ([1j, 0, 0], "float32")],
)
def test_a_cast_that_a_trace_cannot_check_is_an_error(source, dtype):
    load = jax.jit(lambda x: vp.transfer([jnp.zeros(3, dtype)], [x], cast=True))
    with pytest.raises(vp.MismatchError, match="/0: it is traced, so its cast .*astype"):
        load(jnp.array(source))
    assert load(jnp.int8([1, 2, 3]))[0].tolist() == [1, 2, 3]


def test_a_transform_that_wins_no_leaf_is_an_error():
    with pytest.raises(vp.MismatchError, match="'a/b': earlier rules take /a/b"):
        vp.transfer(
            {"a": {"b": 0}, "c": 0}, {"a": {"b": 1}, "c": 1}, transform={"a": abs, "a/b": abs}
        )


@pytest.mark.parametrize("rename", [[("body", ["a"])], [(3, "a")]])
def test_a_rename_rule_of_the_wrong_kind_is_refused(rename):
    with pytest.raises(vp.VarpathError, match="not "):
        vp.transfer(zoo.params(), zoo.params(), rename=rename)


@pytest.mark.parametrize("sep", [".", "/", "__"])
def test_sep_reads_what_to_dict_writes(name, sep):
    tree, other = zoo.make(name), zoo.make(name, 1)
    named = vp.to_dict(zoo.arrays_only(other), sep=sep)
    zoo.assert_same(jax.tree.leaves(vp.transfer(tree, named, sep=sep)), jax.tree.leaves(other))


def test_sep_finds_keys_that_have_the_separator_in_them():
    tree = {"grad": {"/layers": 1, "a.b": 2}, "x/y": 3}
    assert vp.to_dict(tree, sep="/") == {"grad/layers": 1, "grad/a.b": 2, "x/y": 3}
    for sep in "/.":
        assert (
            vp.transfer(jax.tree.map(lambda _: 0, tree), vp.to_dict(tree, sep=sep), sep=sep) == tree
        )
    assert vp.transfer({"a": {"k": 0}}, {"a.w": 1}, sep=".", rename={"a/w": "a/k"}) == {
        "a": {"k": 1}
    }
    with pytest.raises(vp.FormatError, match="'a.b': /a/b and /a.b"):
        vp.to_dict({"a": {"b": 1}, "a.b": 2}, sep=".")
    with pytest.raises(vp.VarpathError, match="sep is text"):
        vp.to_dict(tree, sep="")


@pytest.mark.parametrize("arrays", [np, jnp])
def test_resize_copies_the_overlap(arrays):
    template = {"b": arrays.zeros(1, "int8"), "w": arrays.full((3, 2), 9, "int8")}
    source = {"b": arrays.ones(2, "int8"), "w": arrays.arange(6, dtype="int8").reshape(2, 3)}
    expected = {"b": arrays.ones(1, "int8"), "w": arrays.array([[0, 1], [3, 4], [9, 9]], "int8")}
    zoo.assert_same(vp.transfer(template, source, resize=["b", "w"]), expected)
    with pytest.raises(vp.MismatchError, match=r"(?s)/b: expected.*resize="):
        vp.transfer(template, source, resize="w")
    with pytest.raises(vp.MismatchError, match="/w: expected"):
        vp.transfer(template, source | {"w": source["b"]}, resize=".*")
    with pytest.raises(vp.MismatchError, match="/w is abstract"):
        vp.transfer(jax.eval_shape(lambda: template), source, resize=".*")


def test_a_sharded_nnx_template_needs_its_mesh():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh.abstract_mesh, jax.P("d"))
    with jax.set_mesh(mesh):
        variable = nnx.Param(nnx.with_partitioning(jnp.zeros, ("d",))(2))
    template = jax.tree.map(
        lambda _: jax.ShapeDtypeStruct((2,), "f4", sharding=sharding), [variable]
    )
    with pytest.raises(vp.VarpathError, match="names no devices.*set_mesh"):
        vp.transfer(template, [jnp.ones(2)])
    with jax.set_mesh(mesh):
        assert vp.transfer(template, [jnp.ones(2)])[0][...].sharding.spec == jax.P("d")


def test_a_rule_that_drops_too_much_is_named():
    source = {"Dense_1": {"w": 1.0}, "Dense_10": {"w": 10.0}}
    template = {"Dense_10": {"kernel": 0.0}}
    with pytest.raises(vp.MismatchError, match=r"(?s)rule \('Dense_1', None\) drops.*'Dense_1/'"):
        vp.transfer(template, source, rename=[("/w", "/kernel"), ("Dense_1", None)])
    rename = [("Dense_1/", None), ("/w", "/kernel")]
    assert vp.transfer(template, source, rename=rename) == {"Dense_10": {"kernel": 10.0}}


SAME = vp.Conversion([("{x}", "/{x}")])


@pytest.mark.parametrize(
    "fill",
    [SAME.load, SAME.plan, vp.transfer, lambda t, source: vp.from_json(vp.to_json(source), t)],
)
def test_shardings_are_not_a_template(fill):
    source = {"w": jnp.ones(2)}
    sharding = source["w"].sharding
    with pytest.raises(vp.MismatchError, match="/w: the template has a sharding, not an array"):
        fill({"w": sharding}, source)
    assert fill({"w": jax.ShapeDtypeStruct((2,), "float32", sharding=sharding)}, source)
