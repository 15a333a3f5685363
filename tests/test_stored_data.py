"""What users have stored must keep its meaning. Add to `format_v1/`, but never change it."""

import collections
import json
import operator
import pickle
import pickletools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp
from varpath import var_util

FOLDER = zoo.ROOT / "tests/format_v1"
DTYPES = """bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64
float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2
float8_e5m2fnuz float8_e8m0fnu bfloat16 float16 float32 float64 complex64 complex128""".split()  # noqa: SIM905


def extremes(name):
    dtype = np.dtype(getattr(jnp, name))
    if name == "bool":
        return np.array([False, True])
    if "int" in name:
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    low, high = float(jnp.finfo(dtype).tiny), float(jnp.finfo(dtype).max)
    return np.array([low, complex(1, high) if "complex" in name else high], dtype)


def metrics():
    return {
        "step": jnp.int32(1200),
        "loss": jnp.float32(0.1),
        "per_class": {0: float("nan"), "macro/é~": 0.8},
        "curve": jnp.array([[-0.0, jnp.nan], [jnp.inf, -jnp.inf]]),
        "notes": ["NaN in text", None, True, 2**70, {}],
    }


def arrays():
    return {name: extremes(name) for name in DTYPES} | {
        "scalar": np.array(0.1, "float16"),
        "empty": np.zeros((0, 3), "int8"),
        "twice_rounded": np.array([0x15AE43FD], "uint32").view("float32"),
        "key": jax.random.wrap_key_data(jnp.array([1, 2], "uint32"), impl="threefry2x32"),
    }


def state():
    kernel = nn.Partitioned(jnp.array([[0.5, -1.25]]), (None, "model"))
    return zoo.Struct(head={"kernel": kernel}, body=zoo.Pair(jnp.bfloat16(3), (jnp.arange(2), 7)))


FILES = {
    "metrics.json": (metrics, {}),
    "arrays.json": (arrays, {"indent": True, "tag_scalars": True}),
    "state.json": (state, {"indent": True}),
}


def assert_same_in_order(a, b):
    """Compare dicts key by key, since JAX cannot sort keys of mixed types."""
    if type(a) is not dict:
        return zoo.assert_same(a, b)
    assert list(a) == list(b)
    for key in a:
        assert_same_in_order(a[key], b[key])
    return None


@pytest.mark.parametrize("file", FILES)
def test_a_version_1_file_opens_whole(file):
    make, _ = FILES[file]
    assert_same_in_order(vp.read_json(FOLDER / file, make()), make())


def by_value(members):
    """Compare small floats in their own dtype, since the format does not fix their digits."""
    if "float" in members.get("dtype", "") and jnp.dtype(members["dtype"]).itemsize < 4:
        return members | {"data": vp.from_json(json.dumps(members)).tobytes()}
    return members


@pytest.mark.parametrize("file", FILES)
def test_the_writer_still_writes_version_1(file):
    make, options = FILES[file]
    written = json.loads(vp.to_json(make(), **options), object_hook=by_value)
    if file == "state.json":  # The release that wrote it left static fields out.
        assert written.pop("note") == "static"
    assert written == json.loads((FOLDER / file).read_bytes(), object_hook=by_value)


def test_version_1_arrays_need_no_template():
    assert_same_in_order(vp.read_json(FOLDER / "arrays.json"), arrays())


def test_a_version_1_log_opens_whole():
    with pytest.warns(UserWarning, match="line 2"):
        first, second = vp.read_jsonl(FOLDER / "log.jsonl", metrics())
    assert_same_in_order(first, metrics())
    assert_same_in_order(second, metrics() | {"step": jnp.int32(1300)})


def test_a_version_1_var_util_file_opens_whole():
    tree = {"pair": (np.arange(2, dtype="int8"), float("nan")), "loss": np.array(0.1, "float32")}
    zoo.assert_same(var_util.read_pytree_json_file(FOLDER / "var_util.json", tree), tree)


def test_a_saved_fingerprint_still_matches():
    tree = {"a": jnp.zeros((2, 3)), "b": jnp.zeros(4, "bfloat16"), "c": jnp.zeros((2, 3))}
    assert vp.FlatView(tree, ties=[("/a", "/c")]).fingerprint == "c569afb614e47d297928a6c093dacf18"


def test_a_saved_key_still_gives_each_leaf_the_same_key():
    def keep_key(key, shape, dtype):
        return jax.random.key_data(key)

    drawn = vp.reinit({"head": jnp.zeros(2, "uint32")}, "head", keep_key, jax.random.key(0))
    assert drawn["head"].tolist() == [2168492478, 1805545881]


def pickled_tree():
    a = jnp.arange(6.0).reshape(2, 3)
    return {"a": a, "b": [jnp.ones(2, "bfloat16"), 0.5, None], "c": a + 0, "f": abs, "step": 7}


PICKLED = {
    "view": lambda: vp.FlatView(pickled_tree()),
    "used_view": lambda: vp.FlatView(pickled_tree(), "a|c", ties=[("/a", "/c")]),
    "ordered_view": lambda: vp.FlatView(
        collections.OrderedDict(z=jnp.ones(2), y=(jnp.zeros(1), True)), dtype="float16"
    ),
    "selector": lambda: (
        ~(vp.Selector("a") & ["b", re.compile("c", re.I), dict, operator.is_])
        | vp.optional(vp.exact("/c", "/d"))
        | None
        | "e"
    ),
    "diff": lambda: vp.diff(
        {"gone": 1, "s": jnp.ones(2), "v": jnp.ones(1)},
        {"new": 1, "s": jnp.ones(3, int), "v": jnp.zeros(1)},
    ),
}


def unpickled(name):
    return pickle.loads((FOLDER / f"pickles/{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED)
def test_a_released_pickle_equals_what_is_made_today(name):
    old, new = unpickled(name), PICKLED[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))
    assert pickle.loads(pickle.dumps(old)) == new


def test_released_pickles_still_work():
    tree = pickled_tree()
    vector, restructure = vp.destructure(tree, "a|b")
    zoo.assert_same(unpickled("restructure")(vector), restructure(vector))
    assert unpickled("restructure").view == restructure.view
    view = unpickled("view")
    zoo.assert_same(
        jax.jit(view.flatten)(vp.select(tree, vp.floating)), PICKLED["view"]().flatten(tree)
    )
    bare = unpickled("view_without_containers")
    assert bare.unflatten(np.zeros(2), {"w": None, "n": 3})["w"].tolist() == [0, 0]
    assert "value, by up to 1" in str(unpickled("diff"))


@pytest.mark.parametrize(
    "old", ["_norms.l2_norm", "_json.to_json", "_surgery.reset", "_tree_ops.mask"]
)
def test_a_pickle_that_names_a_released_function_finds_it(old):
    module, name = old.split(".")
    assert pickle.loads(f"cvarpath.{module}\n{name}\n.".encode()) is getattr(vp, name)


@pytest.mark.parametrize(
    "make",
    [
        *PICKLED.values(),
        lambda: vp.with_slots(vp.along([1], {"w": vp.Axis(0, inner=2)}), optimizers={"/s": "/p"}),
        lambda: vp.floating & vp.along([True, False], r"block_(\d)"),
        lambda: vp.destructure({"w": jnp.ones(2), "n": 1})[1],
        lambda: vp.Conversion([vp.Rule("a", "/b", optional=True)]),
        lambda: vp.summarize({"w": 1}),
        lambda: vp.l2_norm,
    ],
)
def test_a_new_pickle_names_no_private_module(make):
    thing = make()
    data = pickle.dumps(thing)
    texts = [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]
    assert not [text for text in texts if re.match(r"(varpath|jax|jaxlib)\._", text)]
    copy = pickle.loads(data)
    assert copy == thing or repr(copy) == repr(thing)


def test_a_plan_is_pickled_as_its_three_lists():
    data = pickle.dumps(vp.Conversion([("a", "/a")]).plan({"a": 1.0, "b": 1.0}, {"a": 1.0, "c": 1}))
    assert b"varpath" not in data
    assert vars(pickle.loads(data)) == {"loaded": ("/a",), "kept": ("/b",), "unused": ("c",)}


def raised(call):
    with pytest.raises(vp.VarpathError) as caught:
        call()
    return caught.value


PICKLED_BY_0_2 = PICKLED | {
    "axis": lambda: vp.Axis(-1, outer=3, inner=2),
    "along": lambda: vp.along([1, 0], {"w": (0, vp.Axis(1, inner=2)), vp.exact("/b"): -1}),
    "along_tuple": lambda: vp.along((0, 1, 1), {"w": 0}),
    "along_layers": lambda: vp.floating & vp.along([True, False], r"block_(\d)"),
    "with_slots": lambda: vp.with_slots(vp.along([1], {...: 0}), optimizers={"/s": "/p"}),
    "function": lambda: vp.l2_norm,
    "bobbin_function": lambda: var_util.dump_pytree_json,
    "summary": lambda: str(vp.summarize({"w": 1})),
}
RULES = [
    vp.Rule("h.{layer}.w", "/w", "o i -> layer i o", functions=(np.negative, np.negative)),
    vp.Rule(["q", "k"], "/qk", split=(0, [1, 2]), optional=True),
    ("mask", None),
]
ERRORS = {
    "not_close": lambda: raised(lambda: vp.assert_close(1, 2)),
    "idle_rule": lambda: raised(lambda: vp.Conversion([("a", "/a")]).load({"a": 1}, {"b": 1})),
    "no_match": lambda: raised(lambda: vp.select({"a": 1}, "b")),
}


def unpickled_0_2(name):
    return pickle.loads((FOLDER / f"pickles_0_2/{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED_BY_0_2)
def test_a_pickle_of_0_2_equals_what_is_made_today(name):
    old, new = unpickled_0_2(name), PICKLED_BY_0_2[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))
    assert pickle.loads(pickle.dumps(old)) == new


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_pickled_by_0_2_keeps_its_class(name):
    old = unpickled_0_2(name)
    assert type(old) is type(ERRORS[name]())
    assert str(old)


def test_pickles_of_0_2_still_work():
    vector, restructure = vp.destructure(pickled_tree(), "a|b")
    zoo.assert_same(unpickled_0_2("restructure")(vector), restructure(vector))
    conversion = unpickled_0_2("conversion")
    assert repr(conversion) == repr(vp.Conversion(RULES))
    assert conversion.export({"w": np.ones((1, 1, 2))})["h.0.w"].tolist() == [[-1], [-1]]
    assert vp.size({"w": np.ones((3, 2))}, where=unpickled_0_2("along_tuple")) == 4
    assert vp.take(np.arange(12), [1], {...: unpickled_0_2("axis")}).tolist() == [
        2,
        3,
        6,
        7,
        10,
        11,
    ]
    assert unpickled_0_2("plan").loaded == ("/a",)
