import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp
from varpath._logs import jsonl as logs

NAN = float("nan")


@pytest.fixture(params=[logs.BATCH_LINES, 1], ids=["batched", "line_by_line"])
def log(request, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "BATCH_LINES", request.param)

    def write(*records):
        file = tmp_path / "log.jsonl"
        file.write_text("".join(f"{vp.to_json(record)}\n" for record in records))
        return file

    return write


def objects(*items):
    return np.fromiter(items, object, len(items))


def check(columns, expected):
    assert columns.keys() == expected.keys()
    for name, column in columns.items():
        wanted = np.asarray(expected[name])
        assert (column.dtype, repr(column.tolist())) == (wanted.dtype, repr(wanted.tolist())), name


ABSENT = object()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], [1, 2]),
        ([1, ABSENT, None], [1, NAN, NAN]),
        ([1, 0.5, NAN], [1, 0.5, NAN]),
        ([NAN, -np.inf], [NAN, -np.inf]),
        ([2**53 + 1, 1], [2**53 + 1, 1]),
        ([2**53 + 1, ABSENT], objects(2**53 + 1, NAN)),
        ([2**53 + 1, 0.5], objects(2**53 + 1, 0.5)),
        ([2**70, 1], objects(2**70, 1)),
        ([True, False], [True, False]),
        ([True, ABSENT], objects(True, None)),
        ([True, 2], objects(True, 2)),
        (["a", "NaN", "007", ABSENT], objects("a", "NaN", "007", None)),
        (["a", 1], objects("a", 1)),
        ([np.float32([1, 2]), ABSENT], np.float32([[1, 2], [NAN, NAN]])),
        ([np.int8([1, 2])] * 2, np.int8([[1, 2]] * 2)),
        ([np.int8([1]), ABSENT], [[1], [NAN]]),
        ([np.array([1], jnp.bfloat16)], np.float32([[1]])),
        ([np.int8([1]), np.int8([1, 2])], objects(np.int8([1]), np.int8([1, 2]))),
        ([np.complex64(1j), ABSENT], np.complex64([1j, NAN])),
        ([jax.random.key(3)], np.uint32([[0, 3]])),
    ],
)
def test_a_columns_dtype_changes_no_value(log, values, expected):
    file = log(*({} if value is ABSENT else {"x": value} for value in values))
    check(vp.read_columns(file), {"x": expected})
    assert len(pd.DataFrame(vp.read_columns(file, expand=True))) == len(values)


RECORDS = st.lists(
    st.recursive(
        st.integers(-9, 9) | st.none(),
        lambda inner: (
            st.dictionaries(st.sampled_from(["a", "b", "/c"]), inner) | st.lists(inner, max_size=2)
        ),
        max_leaves=5,
    ),
    max_size=6,
)


@given(RECORDS)
def test_columns_are_named_and_filled_as_to_dict_would(tmp_path_factory, records):
    file = tmp_path_factory.mktemp("log") / "log"
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    rows = [vp.to_dict(record, sep="/") for record in records]
    columns = vp.read_columns(file)
    assert set(columns) == {name for row in rows for name in row}
    for name, column in columns.items():
        np.testing.assert_array_equal(column, [row.get(name, NAN) for row in rows])


def test_a_run_that_crashed_and_resumed(log):
    file = log({"config": {"rate": 0.1}}, *({"step": i, "loss": 9.0 - i} for i in range(5)))
    with file.open("ab") as stream:
        stream.write(
            b'{"step": 4, "eval": 0.5}\r\n\r\n{"step": 5, "lo\r\n{"step": 3, "loss": NaN}\r\n'
        )
        stream.write(b'{"step": 4, "loss": 1.0, "eval": null}\r\n{"step": 5, "loss": 0.5}')
    with pytest.warns(vp.VarpathWarning) as caught:
        columns = vp.read_columns(file, by="step", rewind=True)
    check(columns, {"step": range(6), "loss": [9, 8, 7, NAN, 1, 0.5]})  # The old eval is dropped.
    assert "line 9: skipped a record" in str(caught[0].message)
    assert "skipped 1 of 10 records, which lack 'step'" in str(caught[1].message)
    assert {warning.filename for warning in caught} == {__file__}


def test_by_several_columns_sorts_by_each_in_turn(log):
    file = log(
        *(
            {"run": r, "step": s, "x": i}
            for i, (r, s) in enumerate(zip("baab", (1, 10, 2, 1), strict=True))
        )
    )
    check(
        vp.read_columns(file, by=("run", "step"), rewind=False),
        {"run": objects("a", "a", "b"), "step": [2, 10, 1], "x": [2, 1, 3]},
    )


def test_where_and_expand(log):
    file = log(
        {"step": 0, "note": "a"},
        {"step": 1, "grad": {"/layers": np.float32([[1, 2]]), "/head": 3.0}},
    )
    assert list(vp.read_columns(file, where="grad/layers", by="step")) == ["step", "grad/layers"]
    assert list(vp.read_columns(file, where=vp.exact("/grad"))) == ["grad/layers", "grad/head"]
    assert list(vp.read_columns(file, where=vp.floating & ~vp.Selector("head"))) == ["grad/layers"]
    expanded = vp.read_columns(file, where="layers", expand=True)
    check(
        expanded, {"grad/layers/0/0": np.float32([NAN, 1]), "grad/layers/0/1": np.float32([NAN, 2])}
    )


@pytest.mark.parametrize(
    ("records", "options", "error", "message"),
    [
        (
            [{"step": 1}],
            {"by": "stpe"},
            vp.NoMatchError,
            "no record .* 'stpe'. The nearest are 'step'",
        ),
        ([], {"by": "step"}, vp.NoMatchError, "It is empty"),
        ([{"loss": 1}], {"where": "los"}, vp.NoMatchError, "Did you mean 'loss'"),
        ([{"a": 1}], {"by": 3}, vp.VarpathError, "by is a column's name"),
        ([{"a": 1}, {"a": "x"}], {"by": "a"}, vp.MismatchError, "cannot be sorted"),
        ([{"a": np.ones(2)}], {"by": "a"}, vp.MismatchError, "holds arrays"),
        ([{"a/b": 1, "a": {"b": 2}}], {}, vp.FormatError, "two leaves named 'a/b'"),
        ([{"a": 1}], {"max_bytes": 3}, vp.FormatError, "max_bytes"),
    ],
)
def test_refusals(log, records, options, error, message):
    with pytest.raises(error, match=message):
        vp.read_columns(log(*records), **options)


@pytest.mark.parametrize("read", [vp.read_columns, vp.read_jsonl])
def test_a_malformed_array_gives_its_line(tmp_path, read):
    (tmp_path / "log").write_text('{}\n\n{"a": {"__array__": true}}\n')
    with pytest.raises(vp.FormatError, match=r"(?s)line 3: .*/a: "):
        read(tmp_path / "log")


def test_ever_new_keys_are_refused_before_the_rest_is_read(tmp_path):
    (tmp_path / "log").write_text("".join(f'{{"k{i}": 1}}\n' for i in range(13_000)) + "not JSON")
    with pytest.raises(vp.FormatError, match="more than 134,217,728 cells.*where="):
        vp.read_columns(tmp_path / "log")


def test_memory_follows_the_columns_kept(tmp_path):
    (tmp_path / "log").write_text(f'{{"step": 1, "text": "{"x" * 2000}"}}\n' * 20_000)
    tracemalloc.start()
    assert vp.read_columns(tmp_path / "log", where="step")["step"].sum() == 20_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "log").stat().st_size / 4


def test_many_torn_lines_give_few_warnings(tmp_path):
    (tmp_path / "log").write_text('{"a\n' * 30)
    with pytest.warns(vp.VarpathWarning) as caught:
        assert vp.read_columns(tmp_path / "log") == {}
    assert "10 more records" in str(caught[-1].message)


@given(st.lists(zoo.trees(st.floats() | st.integers() | st.text(':N\\a"', max_size=3)), max_size=4))
def test_parsing_lines_together_gives_what_parsing_each_does(tmp_path_factory, records):
    file = tmp_path_factory.mktemp("log") / "log"
    file.write_text("".join(f"{vp.to_json(record)}\n" for record in records), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_parse_together", lambda *_: None)
        plain = vp.read_jsonl(file)
    zoo.assert_same(vp.read_jsonl(file), plain)
