"""Writing trees as JSON, and getting the same trees back."""

import collections
import dataclasses
import enum
import json
import re
import types

import jax
import jax.numpy as jnp
import jsonpointer
import numpy as np
import pytest
import zoo
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp


def strict_loads(text):
    return json.loads(text, parse_constant=pytest.fail)


def round_trip(tree, template=None, **options):
    text = vp.to_json(tree, **options)
    strict_loads(text)
    return vp.from_json(text, tree if template is None else template)


def test_every_container_round_trips_into_a_template_with_other_values(name):
    tree, template = zoo.make(name), zoo.make(name, 1)
    before = jax.tree.leaves(template)
    result = round_trip(zoo.arrays_only(tree), template)
    assert jax.tree.structure(result) == jax.tree.structure(template)
    zoo.assert_same(jax.tree.leaves(result), jax.tree.leaves(tree))
    assert list(map(id, jax.tree.leaves(template))) == list(map(id, before))


def test_abstract_templates_and_options(tree):
    tree = zoo.arrays_only(tree)
    template = jax.eval_shape(lambda: tree)
    zoo.assert_same(round_trip(tree, template, indent=True, tag_scalars=True), tree)


def test_each_path_resolves_with_an_independent_json_pointer_library(tree):
    tree = {"a/b~c": zoo.arrays_only(tree)}
    document = strict_loads(vp.to_json(tree, tag_scalars=True))
    for path, leaf in vp.flatten_with_paths(tree):
        stored = jsonpointer.resolve_pointer(document, path)
        values = jax.random.key_data(leaf) if zoo.is_key(leaf) else leaf
        np.testing.assert_array_equal(np.array(stored["data"], stored["dtype"]), values)


def tagged(dtype, data, **more):
    return {"__array__": True, "dtype": dtype, "data": data, **more}


@pytest.mark.parametrize(
    ("tree", "document"),
    [
        ({"b": (1, [2.5]), "a": None, "é": "ü\n"}, {"b": [1, [2.5]], "a": None, "é": "ü\n"}),
        ({1: 0.9, "macro": 0.8, np.str_("s"): np.str_("t")}, {"1": 0.9, "macro": 0.8, "s": "t"}),
        (zoo.Pair(True, ()), {"head": True, "body": []}),
        (
            [jnp.float32(0.1), np.float16(0.1), jnp.bfloat16(0.1), np.True_],
            [0.1, 0.099975586, 0.100097656, True],
        ),
        ([np.nan, jnp.float32(np.inf), np.float64(-np.inf)], ["NaN", "Infinity", "-Infinity"]),
        (np.array([[np.nan, 1], [2, -np.inf]]), tagged("float64", [["NaN", 1], [2, "-Infinity"]])),
        (np.zeros((0, 3), "int8"), tagged("int8", [], shape=[0, 3])),
        (jnp.array([1 + 2j]), tagged("complex64", [[1, 2]])),
        (1 - 2j, tagged("complex128", [1, -2])),
        (jax.random.key(7), tagged("uint32", [0, 7], prng="threefry2x32")),
        ([2**64, -(10**30)], [2**64, -(10**30)]),
    ],
)
def test_layout(tree, document):
    assert re.sub(
        r"\.0\b", "", json.dumps(strict_loads(vp.to_json(tree)), default=str)
    ) == json.dumps(document)


def test_an_nnx_module_shows_only_its_variables():
    layer = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    assert set(strict_loads(vp.to_json(layer))) == {"bias", "kernel"}


def test_indent_keeps_a_row_on_one_line():
    tree = {"m": np.eye(2, dtype="int8"), "row": [1, np.float32(0.5)], "z": np.ones((1, 2), "F")}
    lines = [line.strip() for line in vp.to_json(tree, indent=True).splitlines()]
    assert {"[1,0],", "[0,1]", '"row": [1,0.5],', "[[1.0,0.0],[1.0,0.0]]"} < set(lines)
    assert vp.to_json(["a", [1]], indent=True) == '[\n  "a",\n  [1]\n]'


@pytest.mark.parametrize("dtype", zoo.DTYPES)
@pytest.mark.parametrize("shape", [(), (3,), (0, 3), (2, 0), (2, 1, 2)])
def test_every_dtype_round_trips(dtype, shape):
    array = np.ones(shape, getattr(jnp, dtype)) if dtype != "int1" else np.full(shape, -1, jnp.int1)
    zoo.assert_same(round_trip(array, np.zeros_like(array)), array)
    zoo.assert_same(vp.from_json(vp.to_json(array, tag_scalars=True)), array)
    zoo.assert_same(round_trip(array[()]), array[()])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int4", "uint2"])
def test_small_dtypes_come_back_as_jax_arrays(dtype):
    tree = [jnp.ones(3, dtype), jnp.ones((), dtype)]
    zoo.assert_same(round_trip(tree), tree)


@pytest.mark.parametrize(
    "name", [name for name in zoo.FLOATS if name not in ("float32", "float64")]
)
def test_every_value_of_every_small_float_round_trips_in_the_digits_of_a_float32(name):
    dtype = np.dtype(getattr(jnp, name))
    count = 2 ** zoo.bits_of(dtype)
    values = np.arange(count).astype(f"u{dtype.itemsize}").view(dtype)
    text = vp.to_json(values)
    zoo.assert_same(vp.from_json(text), values)
    with np.errstate(invalid="ignore"):
        exact = values.astype("float32")
    np.testing.assert_array_equal(np.array(json.loads(text)["data"], "float32"), exact)


def test_other_tools_read_a_bfloat16_as_it_is():
    assert vp.to_json(jnp.bfloat16(1.09375)) == "1.09375"
    assert json.loads(vp.to_json(jnp.array([1232], jnp.bfloat16)))["data"] == [1232]


@pytest.mark.parametrize("bits", [0x15AE43FD, 0x95AE43FD, 0x7F7FFFFF, 0xFF7FFFFF, 1, 0x80000000])
def test_awkward_float32_values_are_exact(bits):
    value = np.uint32(bits).view(np.float32)
    tree = [value, np.array([1, value], "float32"), np.array([value, value], "float32").view("F")]
    zoo.assert_same(round_trip(tree), tree)
    assert np.float32(json.loads(vp.to_json(value))).view(np.uint32) == bits


def test_any_memory_layout_is_written_by_value():
    grid = np.arange(6, dtype="float32").reshape(2, 3)
    unaligned = np.frombuffer(b"\0" + grid.tobytes(), "float32", offset=1)
    odd = [
        grid.T,
        grid[:, ::-2],
        grid.astype(">f4"),
        grid.astype(">i8"),
        grid.astype("q"),
        unaligned,
    ]
    for array in [*odd, grid.astype("float16").T, np.broadcast_to(grid, (2, 2, 3))]:
        assert strict_loads(vp.to_json(array))["data"] == array.tolist()
        np.testing.assert_array_equal(round_trip(array), array)


def test_64_bit_values_stay_exact():
    tree = [
        np.array([2**64 - 1, 0], "uint64"),
        np.int64(2**40 + 5),
        np.array([0.1]),
        2**70,
        -(2**63) - 1,
    ]
    zoo.assert_same(round_trip(tree), tree)
    assert vp.from_json(vp.to_json(tree))[3:] == tree[3:]


def test_64_bit_jax_arrays(x64):
    tree = [jnp.array([2**40 + 5]), jnp.array(0.1), jnp.array([0.1j])]
    zoo.assert_same(round_trip(tree), tree)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("shape", [(), (2,), (0,)])
def test_typed_keys(impl, shape):
    keys = jax.random.split(jax.random.key(1, impl=impl), shape)
    zoo.assert_same(round_trip(keys, jax.eval_shape(lambda: keys)), keys)
    zoo.assert_same(vp.from_json(vp.to_json(keys)), keys)


def test_weak_types_survive_so_a_restored_state_does_not_recompile():
    weak = [jnp.asarray(1), jnp.full((2, 2), 0.5), jnp.float32(1), jnp.full(0, 1.0)]
    zoo.assert_same(round_trip(weak), weak)
    traces = []

    @jax.jit
    def step(state):
        traces.append(1)
        return state.apply_gradients(grads=state.params)

    state = step(zoo.make("train_state"))
    assert state.step.weak_type
    step(round_trip(state))
    assert len(traces) == 1


def test_the_template_decides_what_keys_are():
    tree = {"007": 1, 7: 2, (1, 2): 3, "7.0": 4}
    assert list(round_trip(tree, dict.fromkeys(tree, 0)).items()) == list(tree.items())


def test_text_stays_text():
    tree = {"name": "NaN", "id": "007", "when": "2024-01-02", "__array": "Infinity"}
    assert round_trip(tree, dict.fromkeys(tree, "")) == tree


@dataclasses.dataclass(frozen=True)
class Plain:
    loss: float
    hits: collections.Counter


class Phase(enum.IntEnum):
    TRAIN = 1
    EVAL = 2


def test_mappings_dataclasses_and_enums_that_jax_does_not_know():
    tree = [Plain(0.5, collections.Counter(b=2)), types.MappingProxyType({"a": 1}), Phase.EVAL]
    template = [Plain(0.0, collections.Counter(b=0)), types.MappingProxyType({"a": 0}), Phase.TRAIN]
    assert repr(round_trip(tree, template)) == repr(tree)
    assert template[0] == Plain(0.0, collections.Counter(b=0))
    with pytest.raises(vp.MismatchError, match="3 is not a valid Phase"):
        vp.from_json("3", Phase.TRAIN)


def test_everything_that_cannot_be_written_is_listed():
    tree = {
        "f": abs,
        "set": {1},
        "bytes": np.array([b"a"]),
        "abstract": jax.ShapeDtypeStruct((), "float32"),
        "masked": np.ma.array([1], mask=[True]),
        "m": {"__array__": 1},
        "surrogate": "\ud800",
        "key": {"\ud800": 1},
        "huge": 10**5000,
        "wide": np.zeros((0, 2**40)),
        "date": np.datetime64("2024-01-01"),
    }
    with pytest.raises(vp.FormatError) as caught:
        vp.to_json(tree)
    listed = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert listed == [f"/{key}" if key != "m" else "/m/__array__" for key in tree]
    assert "select(tree, jax.Array)" in str(caught.value)
    with pytest.raises(vp.FormatError, match="/x: is traced"):
        jax.jit(lambda x: vp.to_json({"x": x}))(1.0)
    with pytest.raises(vp.FormatError, match="spell the same path"):
        vp.to_json({1: 0, "1": 0})


def nested(depth, leaf):
    for level in range(depth):
        leaf = [leaf] if level % 2 else {"k": leaf}
    return leaf


def test_128_levels_are_the_limit_for_writing_and_reading():
    deepest = nested(128, np.ones((1,) * 20))
    zoo.assert_same(round_trip(deepest, indent=True), deepest)
    loop = {"a": [], "b": []}
    loop["a"] += [loop, loop]
    for tree in (nested(129, 1), nested(5000, 1), loop):
        with pytest.raises(vp.FormatError, match="more than 128 levels"):
            vp.to_json(tree)
        with pytest.raises(vp.FormatError, match="more than 128 levels"):
            vp.from_json("{}", tree)
    for depth in (129, 2000, 1_000_000):
        for leaf in ("1", "NaN"):
            with pytest.raises(vp.FormatError, match="more than 128 levels"):
                vp.from_json("[" * depth + leaf + "]" * depth)


LEAVES = (
    zoo.bit_patterns(zoo.DTYPES)
    | st.floats()
    | st.integers()
    | st.booleans()
    | st.text(max_size=4)
    | st.complex_numbers()
)


@given(zoo.trees(LEAVES), st.booleans(), st.booleans())
def test_random_trees_round_trip(tree, indent, tag_scalars):
    text = vp.to_json(tree, indent=indent, tag_scalars=tag_scalars)
    strict_loads(text)
    zoo.assert_same(vp.from_json(text, tree), tree)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint64", "complex64"])
def test_random_bits_round_trip(dtype):
    array = np.frombuffer(np.random.default_rng(0).bytes(400_000), dtype)
    zoo.assert_same(round_trip(array), array)
