"""Input just below and just past each stated limit, under a cap on memory."""

import contextlib
import json
import resource
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import varpath as vp

warnings.simplefilter("error")
jnp.zeros(1)  # JAX starts its threads before the cap.
in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**29,) * 2)


def refused(call, *args, **kwargs):
    with pytest.raises(vp.FormatError) as caught:
        call(*args, **kwargs)
    assert len(str(caught.value)) < 1000


def columns(*records, **options):
    Path("log").write_text("".join(f"{record}\n" for record in records))
    return vp.read_columns("log", **options)


def nested(depth, leaf=1.0):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def tagged(dtype='"float32"', data="[]", shape=None):
    extra = "" if shape is None else f',"shape":{shape}'
    return f'{{"a":{{"__array__":true,"dtype":{dtype},"data":{data}{extra}}}}}'


def size_of_a_text():
    assert vp.from_json("[1]", max_bytes=3) == [1]
    refused(vp.from_json, "[1]", max_bytes=2)


def more_numbers_than_orjson_has_room_for():
    for count in (5 * 10**6, 9 * 10**6, 2 * 10**7):
        with contextlib.suppress(MemoryError):
            assert len(vp.from_json(b"[" + b"0.25," * count + b"0]")) == count + 1
    assert len(vp.from_json(b"[" + b"0.25," * 3 * 10**6 + b"0]")) > 10**6


def depth_of_a_document():
    assert vp.from_json(vp.to_json(nested(128))) == nested(128)
    refused(vp.to_json, nested(129))
    for depth in (129, 10**6):
        refused(vp.from_json, "[" * depth + "]" * depth)


def depth_of_a_tree():
    tree = nested(200)
    assert vp.l2_norm(vp.reset(tree, None, tree)) == vp.size(vp.to_dict(tree)) == 1
    assert not vp.diff(tree, vp.combine(*vp.partition(tree, "0")))
    for depth in (201, 5000):
        refused(vp.size, nested(depth))


def axes():
    for ndim in (33, 63, 64):
        for dtype in ("float32", "int8", "bool", "bfloat16", "U1"):
            array = np.ones((1,) * ndim, dtype)
            for template in (..., array):
                assert vp.from_json(vp.to_json(array, indent=True), template).shape == array.shape
        plain = json.dumps(nested(ndim, 2.0**30))
        assert vp.from_json(plain, np.ones((1,) * ndim, "float32")).shape == (1,) * ndim
    record = vp.to_json({"a": np.ones((1,) * 63, bool)})
    assert columns(record, "{}")["a"].shape == (2,) + (1,) * 63
    assert len(columns(record, expand=True, where="a")) == 1
    assert vp.from_json(vp.to_json(np.ones((1,) * 63, "complex64"))).ndim == 63
    refused(columns, vp.to_json({"a": np.ones((1,) * 64)}))
    refused(vp.to_json, np.ones((1,) * 64, "complex64"))
    refused(vp.from_json, tagged(data=json.dumps(nested(65))))


def a_dtype_of_nested_lists():
    record = tagged("[" * 1000 + "]" * 1000)
    refused(vp.from_json, record)
    refused(columns, record)
    refused(columns, record, where="a")


def empty_arrays():
    record = tagged(shape=[2**32, 0])
    assert vp.from_json(record)["a"].shape == (2**32, 0)
    assert columns(record, expand=True) == {}
    assert columns(record, "{}")["a"].shape == (2, 2**32, 0)
    refused(vp.from_json, tagged(shape=[2**32 + 1, 0]))


def one_long_text_among_many():
    assert vp.from_json(tagged('"str"', json.dumps(["a" * 10**5, *[""] * 10**4])))["a"].size > 10**4


def digits():
    assert vp.from_json(vp.to_json(10**4200)) == 10**4200
    refused(vp.to_json, 10**4300)
    refused(vp.from_json, "1" * 10**6)


def names_of_columns():
    assert len(columns(json.dumps({"k" * 995: [0] * 10**4}))) == 10**4
    for length in (996, 10**5):
        refused(columns, json.dumps({"k" * length: [0] * 10**4}))


def cells():
    wide = vp.to_json({"a": np.zeros(2**17, "float16")})
    assert columns(wide, *["{}"] * 1023)["a"].shape == (1024, 2**17)
    refused(columns, wide, *["{}"] * 1024)


for check in (
    size_of_a_text,
    more_numbers_than_orjson_has_room_for,
    depth_of_a_document,
    depth_of_a_tree,
    axes,
    a_dtype_of_nested_lists,
    empty_arrays,
    one_long_text_among_many,
    digits,
    names_of_columns,
    cells,
):
    check()
print("ok")
