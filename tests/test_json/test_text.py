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
