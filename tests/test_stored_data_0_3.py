"""What release 0.3.0 wrote must keep opening. Add to `format_v1/`, but never change it."""

import datetime
import pathlib
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from test_stored_data import ERRORS, PICKLED_BY_0_2, RULES, assert_same_in_order, raised

import varpath as vp

FOLDER = zoo.ROOT / "tests/format_v1/release_0_3"


def network():
    return {"a": zoo.normal(0, 4, 6), "b": zoo.normal(1, 4, 3), "out": zoo.normal(2, 9, 2)}


def apply(params, x):
    return jnp.tanh(jnp.concatenate([x @ params["a"], x @ params["b"]])) @ params["out"]


def table():
    return vp.find_units(apply, network(), jnp.ones(4))


def with_dropout():
    return [eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.Dropout(0.25)]


def record():
    return {
        "half": jnp.float16(0.1),
        "brain": jnp.array([1.09375, 1232], jnp.bfloat16),
        "struct": zoo.Struct(head=jnp.float32(0.5), body=7, note="kept"),
        "text": "NaN",
        "data": pathlib.PurePosixPath("data/digits"),
        "day": datetime.date(2026, 1, 2),
    }


PICKLED = PICKLED_BY_0_2 | {
    "axis_with_ends": lambda: vp.Axis(0, start=2, stop=-1),
    "units": lambda: table()["/b:1"],
    "outgoing": lambda: table()["/b:1"].outgoing,
    "along_units": lambda: vp.along([0, 2], table()["/a:1"]),
    "along_table": lambda: vp.along({"/a:1": [1], "/b:1": [True, False, True]}, table()),
}
PICKLED_ERRORS = ERRORS | {
    "unknown_set": lambda: raised(lambda: table()["x"]),
    "argument": lambda: raised(lambda: vp.select({}, 3)),
    "mismatch": lambda: raised(lambda: vp.reset([1.0], None, [])),
    "format": lambda: raised(lambda: vp.from_json("{")),
    "warning": lambda: vp.VarpathWarning("skipped"),
}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_equals_what_is_made_today(name):
    old, new = unpickled(name), PICKLED[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))
    assert pickle.loads(pickle.dumps(old)) == new


@pytest.mark.parametrize("name", PICKLED_ERRORS)
def test_a_pickled_error_keeps_its_class(name):
    old = unpickled(name)
    assert type(old) is type(PICKLED_ERRORS[name]())
    assert str(old)


def test_a_pickled_table_finds_explains_and_cuts():
    old, params = unpickled("table"), network()
    assert str(old) == str(table())
    assert old.find("b", -1) == table()["/b:1"]
    with pytest.raises(vp.NoMatchError, match="meets an input"):
        old.find("a", 0)
    smaller = vp.take(params, {"/b:1": [2]}, old)
    zoo.assert_same(smaller["out"], params["out"][np.array([0, 1, 2, 3, 4, 5, 8])])


def test_a_pickled_conversion_keeps_its_prefix():
    assert repr(unpickled("conversion")) == repr(vp.Conversion(RULES, optional_prefix="module."))


def test_a_pickled_view_keeps_a_dropout_rate_in_its_layout():
    view, model = unpickled("view_with_dropout"), with_dropout()
    assert (view.size, view.slices["/1/p"]) == (10, slice(9, 10))
    vector = view.flatten(model)
    assert vector[-1] == 0.25
    assert view.unflatten(2 * vector, model)[1].p == 0.5


def test_a_document_opens_whole():
    assert_same_in_order(vp.read_json(FOLDER / "record.json", record()), record())


def test_a_resumed_log_opens_whole():
    with pytest.warns(vp.VarpathWarning, match="line 4"):
        records = vp.read_jsonl(FOLDER / "log.jsonl", record() | {"step": 0})
    assert [each.pop("step") for each in records] == [0, 1, 2, 1, 2]
    for each in records:
        assert_same_in_order(each, record())
