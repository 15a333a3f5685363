"""Each error says what to do, and doing so works."""

import argparse
import collections
import functools
import io
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from advice import follow

import varpath as vp


def call(function, *args):
    return functools.partial(function, *args)


def test_the_arguments_of_the_readers(tmp_path):
    log = tmp_path / "log"
    log.write_text('{"step": 0, "a": 1}\n{"a": 2}\n')
    with pytest.warns(vp.VarpathWarning, match="leave out by="):
        vp.read_columns(log, by="step")
    assert vp.read_columns(log)["a"].tolist() == [1, 2]
    with pytest.raises(vp.FormatError, match="max_bytes"):
        vp.read_jsonl(log, max_bytes=10)
    assert len(vp.read_jsonl(log, max_bytes=100)) == 2
    log.write_text("".join(f'{{"c{i}": 1}}\n' for i in range(12_000)))
    with pytest.raises(vp.FormatError, match="fewer columns with where="):
        vp.read_columns(log)
    assert np.nansum(vp.read_columns(log, where="c1.")["c15"]) == 1


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"),
    [
        (call(vp.from_json, "true", 0.0), "cast=True", {"cast": True}, 1.0),
        (call(vp.to_json, {"a": {1}}), "default=", {"default": list}, '{"a":[1]}'),
    ],
)
def test_an_argument_that_is_advised_works(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: vp.from_json("metrics.json"), "use read_json"),
        (lambda: vp.from_json(io.StringIO("{}")), "use read_json"),
        (lambda: vp.from_json('["1", null]', [0.0, ""]), "(?s)the text '1' does.*expected text"),
    ],
)
def test_the_message_leads_to_the_fix(mistake, fix):
    with pytest.raises(vp.VarpathError, match=fix):
        mistake()


@pytest.mark.parametrize(
    ("leaf", "stored"),
    [
        (collections.deque([1.0, jnp.float32(2)]), [1.0, 2.0]),
        ({3}, [3]),
        (range(2), [0, 1]),
        (argparse.Namespace(rate=0.1), {"rate": 0.1}),
        (b"a", "61"),
    ],
)
def test_the_default_that_is_advised_keeps_the_contents(leaf, stored):
    with pytest.raises(vp.FormatError) as caught:
        vp.to_json([leaf])
    default = eval(re.search("default=(.*)", str(caught.value))[1])
    assert json.loads(vp.to_json([leaf], default=default)) == [stored]
