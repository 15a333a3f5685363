"""Reading documents that do not fit, that other tools wrote, or that are damaged."""

import contextlib
import json
import pathlib
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import varpath as vp


def tagged(dtype, data, **more):
    return json.dumps({"__array__": True, "dtype": dtype, "data": data, **more})


@pytest.mark.parametrize(
    ("text", "template", "expected"),
    [
        ("3", 0.0, 3.0),
        ("3.0", 0, 3),
        ("1e3", 0, 1000),
        ('"-Infinity"', 0.0, -np.inf),
        ("2", 0j, 2 + 0j),
        ("0.1", jnp.bfloat16(0), jnp.bfloat16(0.1)),
        ("1e-60", np.float32(1), np.float32(0)),
        ("3", np.zeros((), "int8"), np.array(3, "int8")),
        ("[[1, 2.5]]", jnp.zeros((1, 2)), jnp.array([[1, 2.5]])),
        ("[18446744073709551615, 0.0]", np.zeros(2, "uint64"), np.array([2**64 - 1, 0], "uint64")),
        ("[9007199254740993, 1.0]", np.zeros(2, "int64"), np.array([2**53 + 1, 1])),
        ("[]", np.zeros((0, 3)), np.zeros((0, 3))),
        ("[true]", np.zeros(1, bool), np.ones(1, bool)),
        (tagged("float32", 0.5), 0.0, 0.5),
        (tagged("int8", [[], []], shape=[2, 0, 3]), ..., np.zeros((2, 0, 3), "int8")),
        (tagged("int8", [1], shape=[1]), ..., np.ones(1, "int8")),
        ('{"a": [1, "NaN", "x"], "b": 2}', {"a": ..., "b": 0.0}, {"a": [1, np.nan, "x"], "b": 2.0}),
        ("{}", {"none": None, "empty": {}}, {"none": None, "empty": {}}),
        ('{"0": 1, "1": {}}', (0, ()), (1, ())),
    ],
)
def test_the_template_says_what_comes_back(text, template, expected):
    zoo.assert_same(vp.from_json(text, template), expected)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *(
            (v, d)
            for v in ("1.5", "300", "null", '"1.0"', '"NaN"')
            for d in ("int8", "int4", "bool")
        ),
        *((v, "float32") for v in ("null", '"1.0"', "1e300", "true", "{}", "1" + "0" * 400)),
        ("8", "int4"),
        ("-1", "uint8"),
        ("-9223372036854775809", "int64"),
        ("18446744073709551616", "uint64"),
        ("65520", "float16"),
        ("500", "float8_e4m3fn"),
        ('"Infinity"', "float8_e4m3fn"),
        ("100", "float4_e2m1fn"),
        ('"NaN"', "float4_e2m1fn"),
        ("0", "float8_e8m0fnu"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_path(value, dtype):
    dtype = np.dtype(getattr(jnp, dtype))
    for text, template in ((value, np.zeros((), dtype)), (f"[{value}]", np.zeros(1, dtype))):
        with pytest.raises(vp.MismatchError, match="/x: "):
            vp.from_json(f'{{"x": {text}}}', {"x": template})
    with pytest.raises(vp.FormatError, match="/x: "):
        vp.from_json(f'{{"x": {{"__array__": true, "dtype": "{dtype}", "data": [{value}]}}}}')


@pytest.mark.parametrize(
    ("text", "template"),
    [
        ("0.5", 0),
        ("true", 0),
        ("1", False),
        ("1", ""),
        ('"1"', 0.0),
        ("[1]", 0),
        ("1", None),
        ("1", abs),
    ],
)
def test_python_leaves_keep_their_type(text, template):
    with pytest.raises(vp.MismatchError, match="/0: "):
        vp.from_json(f"[{text}]", [template])


def test_64_bits_are_never_narrowed_into_a_jax_array():
    big = 2**40 + 5
    for text in (str(big), tagged("int64", big)):
        for template in (jnp.int32(0), jax.ShapeDtypeStruct((), np.dtype("int64"))):
            with pytest.raises(vp.MismatchError):
                vp.from_json(text, template, cast=True)
        zoo.assert_same(vp.from_json(text, np.int64(0)), np.int64(big))


def test_one_error_has_every_fault_and_its_fix():
    text = vp.to_json({"w": np.ones(5, "int8"), "lose": 1.0, "list": [1, 2], "sub": 3})
    template = {"w": jnp.ones((2, 3)), "loss": 0.0, "list": [0], "sub": {"a": ...}}
    with pytest.raises(vp.MismatchError) as caught:
        vp.from_json(text, template)
    for part in (
        "/w: expected float32 (2, 3), found int8 (5,)",
        "/loss: missing, expected 0.0; the nearest unused path is /lose",
        "/lose: extra",
        "/list/1: extra",
        "/sub: extra, found 3",
        "/sub/a: missing",
        "cast=True",
        "allow_missing=True",
        "allow_extra=True",
    ):
        assert part in str(caught.value)


def test_allow_missing_and_allow_extra():
    template = {"kept": jnp.ones(2), "new": 0, "any": ...}
    result = vp.from_json('{"new": 1, "x": {}}', template, allow_missing=True, allow_extra=True)
    assert result == template | {"new": 1, "any": None}
    with pytest.raises(vp.MismatchError, match="/w: nothing fills it"):
        vp.from_json("{}", {"w": jax.ShapeDtypeStruct((), "float32")}, allow_missing=True)
    with pytest.raises(vp.MismatchError, match="/w: null does not fit"):  # It may have been a NaN.
        vp.from_json('{"w": null}', {"w": 0.0}, allow_missing=True)


@pytest.mark.parametrize(
    ("stored", "dtype", "fits"),
    [
        (np.array([0.1]), "bfloat16", True),
        (np.array([3.0], "float32"), "int4", True),
        (np.array([0, 1]), "bool", True),
        (np.array([True]), "float16", True),
        (np.array([2], "uint64"), "complex64", True),
        (np.array([2 + 0j]), "int8", True),
        (np.array([np.inf], "float32"), "float16", True),
        (np.array([2j]), "float32", False),
        (np.array([1e300j]), "complex64", False),
        (np.array([0.5]), "int32", False),
        (np.array([np.nan]), "int32", False),
        (np.array([2.0**63]), "int64", False),
        (np.array([2**63], "uint64"), "int64", False),
        (np.array([-1], "int8"), "uint64", False),
        (np.array([2]), "bool", False),
        (np.array([70000], "int32"), "float16", False),
    ],
)
def test_cast_converts_what_fits(stored, dtype, fits):
    text, template = vp.to_json(stored), np.zeros(stored.shape, getattr(jnp, dtype))
    with pytest.raises(vp.MismatchError, match="cast=True"):
        vp.from_json(text, template)
    if fits:
        zoo.assert_same(vp.from_json(text, template, cast=True), stored.real.astype(template.dtype))
    else:
        with pytest.raises(vp.MismatchError, match=r"at \[0\] does not fit"):
            vp.from_json(text, template, cast=True)


def test_cast_converts_between_bools_and_numbers():
    assert vp.from_json("[1, true, true]", [False, 0, 0.0], cast=True) == [True, 1, 1.0]


@pytest.mark.parametrize(
    "text",
    [
        *(
            tagged(name, [1])
            for name in ("O", "V1000000000", "f4", "float128", "float_", 4, ["int8"])
        ),
        *(
            tagged("int8", [], shape=s)
            for s in ([10**6] * 3, [0, 10**18], [-1], [0.0], 0, [0] * 65)
        ),
        tagged("int8", [1], shape=[10**12]),
        tagged("int8", [[1], [1, 2]]),
        tagged("int8", [[1], 2]),
        tagged("int8", json.loads("[" * 65 + "]" * 65)),
        tagged("int8", [1], unit="m"),
        tagged("complex64", [1, 2, 3]),
        tagged("uint32", [1, 2], prng="unknown"),
        tagged("uint32", [1], prng="threefry2x32"),
        tagged("int32", [1, 2], prng="threefry2x32"),
        '{"__array__": true, "data": [1]}',
        '{"__array__": 1, "dtype": "int8", "data": [1]}',
    ],
)
def test_a_malformed_array_is_refused_and_allocates_nothing(text):
    tracemalloc.start()
    try:
        with pytest.raises(vp.FormatError, match="/x: "):
            vp.from_json(f'{{"x": {text}}}')
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_state_dicts_with_boxes_and_numbered_sequences_are_read():
    text = '{"w": {"value": [1, 2]}, "t": {"0": NaN, "1": Infinity}, "v": {"value": 5}}'
    template = {"w": nn.Partitioned(jnp.zeros(2), ("x",)), "t": (0.0, 0.0)}
    result = vp.from_json(text, template | {"v": nnx.Variable({"value": 0})})
    assert (result["w"].value.tolist(), result["w"].names) == ([1, 2], ("x",))
    assert (repr(result["t"]), vp.get(result, "/v/value")) == ("(nan, inf)", 5)


CLEAN = '{\n "précision": 0.25,\n "steps": 1200,\n "run": "a:é",\n "f1": [0.5, "NaN"]\n}\n'
TEMPLATE = {"précision": np.float32(0), "steps": 0, "run": "", "f1": np.zeros(2)}


@pytest.mark.parametrize(
    "variant",
    [
        *(CLEAN.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("é", "\\u00e9").replace("a:", "a\\u003a"),
        CLEAN.replace('"NaN"', "NaN"),
        CLEAN.replace("0.25", "2.5E-1").replace("1200", "1.2e+3"),
        json.dumps(json.loads(CLEAN), sort_keys=True),
    ],
)
def test_ordinary_variants_give_the_clean_result(variant):
    expected = {
        "précision": np.float32(0.25),
        "steps": 1200,
        "run": "a:é",
        "f1": np.array([0.5, np.nan]),
    }
    zoo.assert_same(vp.from_json(variant, TEMPLATE), expected)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        (CLEAN.replace("0.25", "0,25"), "line 2, column 17"),
        (CLEAN.replace('"', "'"), "line 2, column 2.*double quotes"),
        (CLEAN.replace("0.25", "1e400"), "'1e400' is too large"),
        (CLEAN.replace("0.25", "9" * 5000), "digits"),
        (CLEAN.replace('"run"', '"steps"'), "the key 'steps' 2 times"),
        ('{"a": {"__array__": true, "dtype": "int8", "data": [1], "data": [2]}}', "'data' 2 times"),
        (CLEAN[:-3], "line 5"),
        ("{}\n{}\n", "read_jsonl"),
        (" \n", "It is empty"),
        ("runs/metrics.json", r"file name: use read_json\(\)"),
        (pathlib.Path("metrics.json"), r"use read_json\(\)"),
        (TEMPLATE, "expected JSON text first"),
    ],
)
def test_other_variants_name_their_cause(variant, message):
    with pytest.raises(vp.FormatError, match=message):
        vp.from_json(variant, TEMPLATE)


def test_max_bytes_counts_bytes():
    assert vp.from_json('"é"', max_bytes=4) == "é"
    with pytest.raises(vp.FormatError, match="more than 3 bytes"):
        vp.from_json('"é"', max_bytes=3)


SAMPLE = {
    "w": np.array([[1.5, np.nan]], "float32"),
    "n": [np.int8(1), True, "s", None, 2.5],
    "z": np.array([1j], "complex64"),
    "e": np.zeros((0, 2), "uint8"),
    "k": jax.random.key(0),
    "b": nn.Partitioned(np.ones(1, jnp.bfloat16), (None,)),
}
WORDS = ["__array__", "dtype", "data", "shape", "prng", "value", "0", "NaN", "int4", "rbg", "bool"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=4,
)


def loads_or_is_refused(text):
    for template in (..., SAMPLE):
        for lenient in (False, True):
            with contextlib.suppress(vp.VarpathError):
                options = dict.fromkeys(("cast", "allow_missing", "allow_extra"), lenient)
                result = vp.from_json(text, template, **options)
                if template is SAMPLE:
                    assert vp.diff(result, SAMPLE) == vp.Diff(value=vp.diff(result, SAMPLE).value)


@settings(max_examples=400)
@pytest.mark.filterwarnings("ignore:.*the integer .* becomes")
@given(st.data())
def test_documents_with_a_value_replaced_load_or_are_refused(data):
    document = json.loads(vp.to_json(SAMPLE))
    places = [(document, key) for key in document]
    for container, key in places:
        if isinstance(child := container[key], dict | list):
            places += [
                (child, k) for k in (child if isinstance(child, dict) else range(len(child)))
            ]
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(VALUES)
    loads_or_is_refused(json.dumps(document))


@settings(max_examples=400)
@given(
    st.integers(0, 400),
    st.integers(0, 3),
    st.binary(max_size=2) | st.sampled_from([b"e99", b"-", b"[]"]),
)
def test_documents_with_bytes_replaced_load_or_are_refused(start, length, patch):
    text = vp.to_json(SAMPLE).encode()
    loads_or_is_refused(text[:start] + patch + text[start + length :])


@pytest.mark.parametrize("template", [0, np.int64(0), np.zeros((), "uint64")])
def test_a_float_that_may_be_rounded_is_no_int(template):
    assert vp.from_json("9007199254740991.0", template) == 2**53 - 1
    assert vp.from_json("9007199254740993", template) == 2**53 + 1
    with pytest.raises(vp.MismatchError, match="does not fit"):
        vp.from_json("9007199254740993.0", template)


@pytest.mark.parametrize("place", [[], [0.0], None])
def test_data_with_no_place_is_told_how_to_keep_it(place):
    text = '{"hist": [0.5, 0.4]}'
    with pytest.raises(vp.MismatchError, match=r"put \.\.\. in place") as caught:
        vp.from_json(text, {"hist": place})
    assert "allow_extra" not in str(caught.value)
    assert vp.from_json(text, {"hist": ...}) == {"hist": [0.5, 0.4]}
    with pytest.raises(vp.MismatchError, match=r"put \.\.\. in place"):
        vp.from_json(text, None)


@pytest.mark.parametrize("value", [jnp.bfloat16(4096), np.float16(65504), jnp.float32(123456792)])
def test_a_whole_number_reads_back_without_a_template(tmp_path, value):
    vp.append_jsonl(tmp_path / "log", {"tokens": value})
    assert vp.read_jsonl(tmp_path / "log") == [{"tokens": float(value)}]


@pytest.mark.parametrize("text", ["{}", "[0.3, {}]"])
@pytest.mark.parametrize(("n", "dtype"), [(257, "bfloat16"), (2**24 + 1, "float32")])
def test_an_integer_rounds_only_with_cast(text, n, dtype):
    like = jnp.zeros(np.shape(json.loads(text.format(0))), dtype)
    with pytest.raises(vp.MismatchError, match=f"integer {n} would become {n - 1}.*cast=True"):
        vp.from_json(text.format(n), like)
    assert float(vp.from_json(text.format(n), like, cast=True).max()) == n - 1
    for exact in (n - 1, float(n)):
        assert float(vp.from_json(text.format(exact), like).max()) == n - 1


@pytest.mark.parametrize(
    "load",
    [
        lambda like, source, **options: vp.from_json(vp.to_json(source), like, **options),
        vp.transfer,
        vp.Conversion([("n", "/n")]).load,
    ],
)
def test_an_array_of_integers_rounds_only_with_cast(load):
    like, source = {"n": jnp.zeros(1, "bfloat16")}, {"n": np.array([257])}
    with pytest.raises(vp.MismatchError, match="cast=True"):
        load(like, source)
    assert load(like, source, cast=True)["n"].tolist() == [256]


def test_an_integer_that_a_python_float_cannot_hold_is_an_error():
    with pytest.raises(vp.MismatchError, match="the integer 9007199254740993"):
        vp.from_json(str(2**53 + 1), 0.0)
