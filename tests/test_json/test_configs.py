"""Leaves that are not numbers: enums, paths, dates, keys, and whatever `default` takes."""

import dataclasses
import datetime
import enum
import json
import pathlib

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp


class Mode(enum.Enum):
    FAST = "fast"
    SQUARE = (2, 2)
    OFF = None


@dataclasses.dataclass
class Config:
    modes: list
    folder: pathlib.PurePath
    day: datetime.date
    start: datetime.datetime


CONFIG = Config(
    list(Mode),
    pathlib.PurePosixPath("runs/é"),
    datetime.date(2026, 1, 2),
    datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC),
)
BLANK = Config([Mode.FAST] * 3, pathlib.PurePosixPath(), datetime.date.min, datetime.datetime.min)


def test_a_config_is_written_as_values_and_text_and_a_template_restores_it():
    text = vp.to_json(CONFIG)
    assert json.loads(text) == {
        "modes": ["fast", [2, 2], None],
        "folder": "runs/é",
        "day": "2026-01-02",
        "start": "2026-01-02T03:04:05.000006+00:00",
    }
    assert vp.from_json(text, BLANK) == CONFIG


@pytest.mark.parametrize(
    ("text", "like", "message"),
    [
        ('"slow"', Mode.FAST, "not a valid Mode"),
        ("3", BLANK.folder, "as text"),
        ('"x"', BLANK.day, "not a date"),
    ],
)
def test_a_value_that_does_not_fit_the_type_is_refused(text, like, message):
    with pytest.raises(vp.MismatchError, match=f"/0: .*{message}"):
        vp.from_json(f"[{text}]", [like])


def test_default_takes_the_rest(tmp_path):
    tree = {"dtype": jnp.dtype("int8"), "set": {np.float32(1)}, "names": np.array(["a"], object)}
    with pytest.raises(
        vp.FormatError, match="/set: a value of type set has no JSON form.*default="
    ):
        vp.to_json(tree)

    def default(leaf):
        return str(leaf) if isinstance(leaf, np.dtype) else list(leaf)

    expected = {"dtype": "int8", "set": [1], "names": ["a"]}
    assert json.loads(vp.to_json(tree, default=default)) == expected
    vp.write_json(tmp_path / "a", tree, default=default)
    vp.append_jsonl(tmp_path / "a", tree, default=default)
    assert vp.read_jsonl(tmp_path / "a") == [expected] * 2


@pytest.mark.parametrize(
    ("default", "message"),
    [
        (lambda x: x, "/0: default returned .* unchanged"),
        (float, "/0: default refuses a value of type object"),
        (lambda x: object(), "never returns"),
        (lambda x: [x], "128 levels"),
        ("str", "default is a function"),
    ],
)
def test_a_default_that_does_not_help_is_refused(default, message):
    with pytest.raises(vp.VarpathError, match=message):
        vp.to_json([object()], default=default)


def test_a_key_of_a_custom_implementation_round_trips_with_a_template():
    implementation = jax.extend.random.define_prng_impl(
        key_shape=(3,),
        seed=lambda seed: jnp.full(3, seed, "uint32"),
        split=None,
        random_bits=None,
        fold_in=None,
        name="mine",
        tag="my",
    )
    key, like = (jax.random.key(seed, impl=implementation) for seed in (7, 0))
    for template in (like, jax.eval_shape(lambda: like)):
        zoo.assert_same(vp.from_json(vp.to_json(key), template), key)
    with pytest.raises(vp.FormatError, match="give the template such a key"):
        vp.from_json(vp.to_json(key))


@pytest.mark.parametrize("colon", [r"\u003a", r"\u003A", r"\\u003a", ":"])
def test_an_escaped_colon_does_not_hide_a_repeated_key(tmp_path, colon):
    (tmp_path / "a").write_text(f'{{"a":1,"a":2,"b":"{colon}"}}\n')
    for read in (vp.read_json, vp.read_jsonl, vp.read_columns):
        with pytest.raises(vp.FormatError, match="the key 'a' 2 times"):
            read(tmp_path / "a")
    assert vp.from_json(f'"{colon}"') == json.loads(f'"{colon}"')


def test_a_missing_ellipsis_is_none():
    assert vp.from_json("{}", {"a": ...}, allow_missing=True) == {"a": None}


def test_a_document_of_which_nothing_is_used_is_an_error(tmp_path):
    options, text = {"allow_missing": True, "allow_extra": True}, '{"model": {"w": 1.0}}\n'
    (tmp_path / "a").write_text(text * 2)
    for read in (
        lambda *a, **k: vp.from_json(text, *a, **k),
        lambda *a, **k: vp.read_jsonl(tmp_path / "a", *a, **k),
    ):
        with pytest.raises(vp.MismatchError, match="none of the document was used.*/w.*/model"):
            read({"w": 0.0}, **options)
    vp.append_jsonl(tmp_path / "a", {"w": 2.0})
    assert vp.read_jsonl(tmp_path / "a", {"w": 0.0}, **options)[-1] == {"w": 2}


def test_the_least_power_of_two_reads_back():
    least = np.zeros(1, "uint8").view(jnp.float8_e8m0fnu)
    for text in (vp.to_json(least), "[6e-39]"):
        assert vp.from_json(text, least).view("uint8") == 0
    assert vp.from_json("6e-39", least[0]).view("uint8") == 0
