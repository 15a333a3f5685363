"""One row for each step, in logs that were resumed, and columns whose dtype shows late."""

import collections
import json
import os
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


def test_an_abandoned_run_is_dropped_unless_it_is_asked_for(read):
    assert read(RESUMED, by="step")["loss"] == [9, 7]
    assert read(RESUMED, by="step", rewind=True) == {"step": [0, 1], "loss": [9, 7]}
    assert read(RESUMED, by="step", rewind=False)["loss"] == [9, 7, 70, 80]
    assert read(RESUMED, by="step", rewind=True, where="step") == {"step": [0, 1]}
    with pytest.raises(vp.VarpathError, match="by='step'"):
        read(RESUMED, rewind=True)


def test_a_run_that_caught_up_and_a_late_evaluation_are_quiet(read):
    records = [*RESUMED, *losses((2, 6), (3, 5)), {"step": 0, "accuracy": 1}]
    assert read(records, by="step")["loss"] == [9, 7, 6, 5]


@pytest.mark.parametrize("start", [[], [{"epoch": 0, "iter": 250, "loss": 1}]])
def test_evaluations_that_share_a_step_suggest_a_tuple(read, start):
    records = list(start)
    for epoch in range(1, 11):
        records += [
            {"epoch": epoch, "iter": 1000 * epoch},
            {"epoch": epoch, "iter": 250, "iou": epoch},
        ]
    with pytest.raises(vp.MismatchError, match=r"is 250 again.*by=\('epoch', 'iter'\)"):
        read(records, by="iter")
    assert read(records, by=("epoch", "iter"))["iou"][len(start) :: 2] == list(range(1, 11))


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 4), st.sets(st.sampled_from("ab"))),
        min_size=1,
        max_size=14,
    )
)
def test_rewinding_agrees_with_a_record_by_record_replay(tmp_path_factory, entries):
    file, table, first = tmp_path_factory.mktemp("log") / "log", {}, {}
    with file.open("w") as stream:
        for number, (run, step, names) in enumerate(entries):
            record = {"run": run, "step": step} | dict.fromkeys(sorted(names), number)
            stream.write(json.dumps(record) + "\n")
            if (run, step) not in table:
                first[run, step] = names
            elif first[run, step] and names >= first[run, step]:
                table = {key: row for key, row in table.items() if key[0] != run or key[1] <= step}
            table.setdefault((run, step), {}).update(record)
    try:
        columns = vp.read_columns(file, by=("run", "step"))
    except vp.MismatchError:
        assert max(collections.Counter(entry[:2] for entry in entries).values()) >= 3
        return
    assert columns.keys() == {name for row in table.values() for name in row}
    for name, column in columns.items():
        np.testing.assert_array_equal(
            column, [table[key].get(name, np.nan) for key in sorted(table)]
        )


@pytest.mark.parametrize("make", [list, np.array])
def test_a_later_list_replaces_the_whole_of_an_earlier_one(read, make):
    records = [{"step": 1, "ids": make([3, 5, 7])}, {"step": 1, "ids": make([2])}]
    assert read(records, by="step", expand=True) == {"step": [1], "ids/0": [2]}
    assert read([*records, {"step": 1, "ids": make([])}], by="step", expand=True) == {"step": [1]}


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
        [*TRAINING[:3], EVALUATION, TRAINING[3], EVALUATION | {"accuracy": 0.6}],
        [TRAINING[i] for i in (0, 2, 1, 3)],
        [*TRAINING, *TRAINING[1:], *TRAINING[1:3], *TRAINING[1:]],
        [
            *losses((0, 1), (1, 1), (2, 1), (3, 1), (4, 1), epoch=0, run="a"),
            *(x | {"run": "b"} for x in TRAINING),
        ],
        [
            y
            for x in TRAINING
            for y in (x | {"phase": "fit"}, EVALUATION | {"step": x["step"], "phase": "test"})
        ],
        [{"step": 0}, *TRAINING, {"step": 0}],
    ],
    ids=["late", "twice", "out of order", "three resumes", "run twice", "phases", "bare"],
)
def test_ordinary_logs_keep_all_their_rows(read, records):
    assert read(records, by="step")["loss"] == [9, 8, 7, 6]


@pytest.mark.parametrize("where", [None, "loss"])
def test_records_that_a_text_tells_apart_suggest_a_tuple(read, where):
    records = []
    for step in range(2):
        records += [*losses((step, 9), split="train"), *losses((step, 5), split="val")]
    with pytest.raises(vp.MismatchError, match=r"by=\('split', 'step'\).*rewind=False"):
        read(records, by="step", where=where)
    assert read(records, by=("split", "step"), where=where)["loss"] == [9, 9, 5, 5]
    assert read(records, by="step", where=where, rewind=False)["loss"] == [5, 5]
