"""One row for each step, in logs that were resumed, and columns whose dtype shows late."""

import json
import os
import re
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp


@pytest.fixture
def read(tmp_path):
    def read(records, **options):
        (tmp_path / "log").write_text("".join(vp.to_json(record) + "\n" for record in records))
        return {
            name: x.tolist() for name, x in vp.read_columns(tmp_path / "log", **options).items()
        }

    return read


def losses(*pairs, **more):
    return [{"step": step, "loss": loss} | more for step, loss in pairs]


RESUMED = losses((0, 9), (1, 8), (2, 70), (3, 80), (1, 7))


def follow_the_advice(read, records, keyword, **options):
    """Read a log as its error suggests with this keyword. Return the suggestion too."""
    with pytest.raises(vp.MismatchError) as caught:
        read(records, **options)
    suggestion = re.search(rf"pass {keyword}=(.*)\.$", str(caught.value), re.M)[1]
    value = eval(suggestion, vars(vp).copy())
    return value, read(records, **options | {keyword: value})


def test_a_record_that_goes_back_is_an_error_until_the_caller_says_what_it_means(read):
    message = "line 5 goes back to step 1, after line 4 has logged 'loss' for step 3"
    for where in (None, "step"):
        with pytest.raises(vp.MismatchError, match=f"(?s){message}.*=True.*=False") as caught:
            read(RESUMED, by="step", where=where)
        assert "where=" not in str(caught.value)
    assert read(RESUMED, by="step", rewind=True) == {"step": [0, 1], "loss": [9, 7]}
    assert read(RESUMED, by="step", rewind=False)["loss"] == [9, 7, 70, 80]
    assert read(RESUMED, by="step", rewind=True, where="step") == {"step": [0, 1]}
    with pytest.raises(vp.VarpathError, match="by='step'"):
        read(RESUMED, rewind=True)


@pytest.mark.parametrize("where", [None, "loss", vp.floating])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("name", "runs"),
    [("seed", [0, 1, 2]), ("rank", [-1, -2]), ("algorithm", ["ppo", "sac"]), ("epoch", range(12))],
)
def test_several_runs_suggest_the_column_that_tells_them_apart(
    read, name, runs, interleaved, where
):
    records = [
        {"tick": 3 * number + step, "job": "a", name: run, "step": step, "loss": number + step / 4}
        for number, run in enumerate(runs)
        for step in range(3)
    ]
    if interleaved:
        records.sort(key=lambda record: record["step"])
    by, columns = follow_the_advice(read, records, "by", by="step", where=where)
    assert by == (name, "step")
    assert sorted(columns["loss"]) == sorted(record["loss"] for record in records)


def test_a_seed_that_was_stored_with_its_dtype_is_suggested(tmp_path):
    for seed in range(2):
        record = {"seed": np.int32(seed), "step": np.int32(0), "loss": np.float32(seed)}
        vp.append_jsonl(tmp_path / "log", record, tag_scalars=True)
    with pytest.raises(vp.MismatchError, match=r"by=\('seed', 'step'\)"):
        vp.read_columns(tmp_path / "log", by="step", where="loss")


def evaluations(*steps):
    return [{"step": step, "accuracy": number / 16} for number, step in enumerate(steps)]


@pytest.mark.parametrize(
    ("records", "rows"),
    [
        (evaluations(100, 200, 300, 400, 100), 4),
        ([*losses(*[(i, 0.5) for i in range(1, 5)]), *evaluations(0, 0)], 5),
        ([*losses(*[(i, 0.5) for i in range(10)]), {"step": 3, "loss": 0.2, "accuracy": 0.9}], 10),
        (losses((0, 0.5), (2, 0.5), (1, 0.5), (3, 0.5)), 4),
    ],
)
def test_records_out_of_order_are_sorted_on_request(read, records, rows):
    with pytest.raises(vp.MismatchError):
        read(records, by="step")
    assert len(read(records, by="step", rewind=False)["step"]) == rows


@pytest.mark.parametrize("more", [{}, {"rate": 0.1}])
def test_a_resume_need_not_repeat_a_step(read, more):
    records = [
        *losses(*[(i, 0.5) for i in (10, 20, 30, 40)]),
        *losses((25, 0.1), (35, 0.1), **more),
    ]
    with pytest.raises(vp.MismatchError, match="goes back to step 25"):
        read(records, by="step")
    assert read(records, by="step", rewind=True)["step"] == [10, 20, 25, 35]


def test_evaluations_that_share_a_step_get_advice_that_works(read):
    records = evaluations(*[500] * 10)
    message = "lines 1 and 10 give 'accuracy' two values for step 500"
    with pytest.raises(vp.MismatchError, match=f"(?s){message}.*leave out by=") as caught:
        read(records, by="step")
    assert not re.search("pass (by|where)=", str(caught.value))
    assert len(read(records)["accuracy"]) == 10

    same_epoch = [record | {"epoch": 1, "fold": i} for i, record in enumerate(records)]
    by, columns = follow_the_advice(read, same_epoch, "by", by=("epoch", "step"))
    assert (by, len(columns["accuracy"])) == (("fold", "epoch", "step"), 10)


@pytest.mark.parametrize("where", [None, vp.floating])
def test_only_the_columns_that_are_kept_can_have_two_values(read, where):
    records = [{"step": 0, "time": 0.1, "loss": 2.5}, {"step": 0, "time": 0.2, "accuracy": 0.5}]
    _, columns = follow_the_advice(read, records, "where", by="step", where=where)
    assert columns == {"step": [0], "loss": [2.5], "accuracy": [0.5]}


@pytest.mark.parametrize("value", [1, np.nan, "a", [1, np.nan], np.array([np.nan, 2]), 2**70])
def test_an_equal_value_may_be_written_twice(read, value):
    other = [{"step": 1, "x": "text"}]
    assert read([{"step": 0, "x": value}] * 2, by="step")["step"] == [0]
    assert read([{"step": 0, "x": value}] * 2 + other, by="step")["step"] == [0, 1]


def replayed(entries, rewind):
    """Apply the manual's rules record by record. Return the rows, or `None` for an error."""
    standing = []
    for run, step, values in entries:
        later = [old for old in standing if old[0] == run and old[1] > step]
        pairs = [(values.keys(), old[2].keys()) for old in later if values and old[2]]
        if any(new <= old or old <= new for new, old in pairs) and rewind is not False:
            if rewind is None:
                return None
            standing = [old for old in standing if old not in later]
        standing.append((run, step, values))
    rows = {}
    for run, step, values in standing:
        row = rows.setdefault((run, step), {"run": run, "step": step})
        if rewind is None and any(row.get(name, x) != x for name, x in values.items()):
            return None
        row.update(values)
    return [rows[key] for key in sorted(rows)]


VALUES = st.dictionaries(st.sampled_from("abc"), st.integers(0, 1))


@pytest.mark.parametrize("rewind", [None, True, False])
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4), VALUES), min_size=1, max_size=9))
def test_the_result_is_that_of_a_record_by_record_replay(tmp_path_factory, rewind, entries):
    file = tmp_path_factory.mktemp("log") / "log"
    records = [{"run": run, "step": step, "null": None} | values for run, step, values in entries]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    rows = replayed(entries, rewind)
    if rows is None:
        with pytest.raises(vp.MismatchError):
            vp.read_columns(file, by=("run", "step"), rewind=rewind)
        return
    columns = vp.read_columns(file, by=("run", "step"), rewind=rewind)
    assert columns.keys() == {name for row in rows for name in row}
    for name, column in columns.items():
        np.testing.assert_array_equal(column, [row.get(name, np.nan) for row in rows])


@pytest.mark.parametrize("make", [list, np.array])
def test_a_later_list_replaces_the_whole_of_an_earlier_one(read, make):
    records = [{"step": 1, "ids": make([3, 5, 7])}, {"step": 1, "ids": make([2])}]
    options = {"by": "step", "expand": True, "rewind": False}
    assert read(records, **options) == {"step": [1], "ids/0": [2]}
    assert read([*records, {"step": 1, "ids": make([])}], **options) == {"step": [1]}
    for shorter in ([3, 5], []):
        with pytest.raises(vp.MismatchError, match="two values"):
            read([records[0], {"step": 1, "ids": make(shorter)}], by="step", expand=True)


@pytest.mark.parametrize("zeros", [1, 1000])
def test_a_selector_sees_the_columns_dtype(read, zeros):
    records = [*losses(*[(1, 0)] * zeros, note=0.5), *losses((2, 0.5), note="text")]
    assert read(records, where=vp.floating) == {"loss": [0] * zeros + [0.5]}
    assert list(read(records, where=~vp.floating)) == ["step", "note"]
    assert list(read([{"a": np.array([1])}, {"a": np.array([0.5])}], where=vp.floating)) == ["a"]


def test_a_selector_sees_the_dtype_in_a_pipe_too(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    text = '{"a": 0, "n": 1}\n' * 1000 + '{"a": 0.5}\n'
    writer = threading.Thread(target=(tmp_path / "pipe").write_text, args=[text])
    writer.start()
    columns = vp.read_columns(tmp_path / "pipe", where=vp.floating)
    writer.join()
    assert {name: x.sum() for name, x in columns.items()} == {"a": 0.5}


@pytest.mark.parametrize("where", [None, vp.floating])
def test_text_in_a_skipped_header_leaves_a_column_numeric(read, where):
    with pytest.warns(vp.VarpathWarning, match="skipped 1 of 3"):
        columns = read([{"loss": "mse"}, *losses((0, 0.5), (1, np.nan))], by="step", where=where)
    np.testing.assert_array_equal(columns["loss"], [0.5, np.nan])


@pytest.mark.parametrize(
    "header", ["train_loss,step", "false_positives", "num,x", '"step","loss"', "0,1.5", "[INFO] up"]
)
def test_a_file_that_only_starts_like_json_is_not_appended_to(tmp_path, header):
    (tmp_path / "log").write_text(header + "\n")
    with pytest.raises(vp.FormatError, match="not UTF-8 JSON Lines"):
        vp.append_jsonl(tmp_path / "log", {"step": 1})
    assert (tmp_path / "log").read_text() == header + "\n"


def test_a_step_that_is_nan_names_no_row(read):
    with pytest.warns(vp.VarpathWarning, match="skipped 1 of 3"):
        columns = read(losses((0, 9), (np.nan, 8), (1, 7)), by="step")
    assert columns == {"step": [0, 1], "loss": [9, 7]}


TRAINING = losses((0, 9), (1, 8), (2, 7), (3, 6), epoch=0)
EVALUATION = {"step": 1, "epoch": 0, "accuracy": 0.5}


@pytest.mark.parametrize(
    "records",
    [
        [*TRAINING, EVALUATION],
        [*TRAINING[:3], EVALUATION, TRAINING[3], EVALUATION],
        [*TRAINING, EVALUATION | {"loss": None}],
        [{"step": 0}, *TRAINING, {"step": 0}],
    ],
    ids=["late", "twice", "null", "bare"],
)
@pytest.mark.parametrize("rewind", [None, True, False])
def test_ordinary_logs_keep_all_their_rows(read, records, rewind):
    assert read(records, by="step", rewind=rewind)["loss"] == [9, 8, 7, 6]


def test_a_run_may_be_resumed_many_times(read):
    records = [*TRAINING, *TRAINING[1:], *TRAINING[1:3], *TRAINING[1:], EVALUATION]
    assert read(records, by="step", rewind=True)["loss"] == [9, 8, 7, 6]
