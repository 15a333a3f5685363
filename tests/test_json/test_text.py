"""Users' text stays text."""

import enum
import json
from pathlib import Path

import numpy as np
import pytest

import varpath as vp

NAMES = ["NaN", "Infinity", "-Infinity"]


@pytest.mark.parametrize("text", NAMES)
def test_the_name_of_a_float_comes_back_as_text(text):
    kind = enum.Enum("Kind", {"odd": text})
    tree = {"text": text, "number": float(text), "kind": kind.odd, "path": Path(text)}
    written = vp.to_json(tree)
    assert json.loads(written)["text"] == {"__array__": True, "dtype": "str", "data": text}
    assert repr(vp.from_json(written)) == repr(tree | {"kind": text, "path": text})
    assert repr(vp.from_json(written, tree | {"text": ""})) == repr(tree)
    with pytest.raises(vp.MismatchError, match="/text"):
        vp.from_json(written, tree | {"text": 0.0})
    assert json.loads(vp.var_util.dump_pytree_json({"text": text})) == {"text": text}


def test_a_column_of_such_names_is_text(tmp_path):
    for step, text in enumerate(NAMES):
        vp.append_jsonl(tmp_path / "log", {"step": step, "text": text, "number": float(text)})
    columns = vp.read_columns(tmp_path / "log", by="step")
    assert [(type(x), x) for x in columns["text"]] == [(str, text) for text in NAMES]
    np.testing.assert_array_equal(columns["number"], [np.nan, np.inf, -np.inf])
    assert [record["text"] for record in vp.read_jsonl(tmp_path / "log")] == NAMES
    assert list(vp.read_columns(tmp_path / "log", where=vp.floating)) == ["number"]


@pytest.mark.parametrize("items", [["cat", "dog"], [["NaN", ""], ["é", "1"]], [[], []]])
def test_an_array_of_text_is_stored(items):
    array = np.array(items, str)
    text = vp.to_json({"classes": array})
    assert json.loads(text)["classes"]["data"] == (items if array.size else [])
    for template in (..., array, np.full(array.shape, "a"), array.astype(np.dtypes.StringDType())):
        read = vp.from_json(text, {"classes": template})["classes"]
        assert (read.tolist(), read.shape) == (items, array.shape)
    assert vp.from_json(text)["classes"].dtype == array.dtype


def test_text_and_numbers_do_not_fill_each_other():
    names = np.array(["1", "2"])
    for stored, template in [(names, np.zeros(2)), (np.ones(2), names), (names, names[:1])]:
        with pytest.raises(vp.MismatchError, match="expected"):
            vp.from_json(vp.to_json(stored), template, cast=True)
    assert vp.from_json('["cat", "dog"]', names).tolist() == ["cat", "dog"]


def test_arrays_of_text_in_columns(tmp_path):
    for names in (["a", "b"], ["cat", "NaN"]):
        vp.append_jsonl(tmp_path / "log", {"top": np.array(names)})
    assert vp.read_columns(tmp_path / "log")["top"].tolist() == [["a", "b"], ["cat", "NaN"]]
