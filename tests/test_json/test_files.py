import errno
import gzip
import json
import os
import random
import signal
import stat
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import zoo

import varpath as vp

TREE = {"loss": jnp.float32(0.5), "hits": np.arange(3)}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "metrics.json"


def test_a_file_round_trips_and_nothing_else_is_left(file):
    for name in (file, str(file), file.as_uri()):
        vp.write_json(name, TREE, indent=True, tag_scalars=True)
        zoo.assert_same(vp.read_json(name, TREE), TREE)
    assert file.read_text() == vp.to_json(TREE, indent=True, tag_scalars=True) + "\n"
    assert os.listdir(file.parent) == [file.name]


def test_errors_name_the_file(file):
    file.write_text('{\n  "a": 1,,\n}')
    with pytest.raises(vp.FormatError, match=r"metrics.json: not JSON at line 2, column 10"):
        vp.read_json(file)
    file.write_text('{"a": 1}')
    with pytest.raises(vp.MismatchError, match=r"(?s)metrics.json: .*/a: extra"):
        vp.read_json(file, {})
    with pytest.raises(NotADirectoryError, match="metrics.json.m.json"):
        vp.write_json(file / "m.json", 1)


def test_misplaced_arguments_are_explained(file):
    for write in (vp.write_json, vp.append_jsonl):
        with pytest.raises(vp.VarpathError, match="file name or URL comes first"):
            write(TREE, file)
    with pytest.raises(vp.VarpathError, match=r"use from_json\(\)"):
        vp.read_json('{"a": 1}')
    with pytest.raises(vp.VarpathError, match="cannot be indented"):
        vp.append_jsonl(file, TREE, indent=True)


@pytest.mark.parametrize("read", [vp.read_json, vp.read_jsonl])
def test_max_bytes(file, read):
    file.write_text("[1]")
    assert read(file, max_bytes=3)
    with pytest.raises(vp.FormatError, match="more than 2 bytes"):
        read(file, max_bytes=2)


@posix
def test_a_file_past_the_default_limit_is_refused_unread(file):
    file.touch()
    os.truncate(file, 2**30 + 1)
    with pytest.raises(vp.FormatError, match="more than 1,073,741,824 bytes"):
        vp.read_json(file)


@posix
def test_mode_and_symlinks_survive_a_write(file):
    link = file.with_name("latest.json")
    link.symlink_to(file.name)
    vp.write_json(link, 1)
    file.chmod(0o640)
    vp.write_json(link, 2)
    assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode), file.read_text()) == (
        True,
        0o640,
        "2\n",
    )


@posix
def test_a_pipe_is_written_to_and_read_within_the_limit(file):
    os.mkfifo(file)
    writer = threading.Thread(target=vp.write_json, args=(file, [1, 2, 3]))
    writer.start()
    with pytest.raises(vp.FormatError, match="more than 4 bytes"):
        vp.read_json(file, max_bytes=4)
    writer.join()
    assert file.is_fifo()


def test_a_read_only_file_is_not_replaced(file, monkeypatch):
    file.write_text("1")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Modes do not bind root.
    with pytest.raises(PermissionError):
        vp.write_json(file, 2)
    assert file.read_text() == "1"


@pytest.mark.parametrize("failure", ["full disk", "bad tree"])
def test_a_failed_write_leaves_the_old_file_whole(file, monkeypatch, failure):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_text("1")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError if failure == "full disk" else vp.FormatError):
        vp.write_json(file, [2, abs if failure == "bad tree" else 3])
    assert (file.read_text(), os.listdir(file.parent)) == ("1", [file.name])


@posix
def test_real_failures_kills_and_concurrent_appends(tmp_path):
    report = json.loads(zoo.python(zoo.ROOT / "tests/processes/writers.py", tmp_path))
    assert report["out of space"] == {"errno": errno.EFBIG, "old file": [1], "files": 1}
    assert report["kills"]["signals"] == [signal.SIGKILL] * 100
    assert report["kills"]["whole"] == 100
    assert report["kills"]["versions"] > 10  # The writers really were replacing the file.
    records = vp.read_jsonl(tmp_path / "shared.jsonl")
    for worker in range(4):
        assert [r["i"] for r in records if r["worker"] == worker] == list(range(1000))
    assert len((tmp_path / "shared.jsonl").read_bytes().splitlines()) == 4000


def test_a_log_round_trips_and_pandas_reads_floats(file):
    losses = [jnp.float32(0.5), jnp.float32(jnp.nan), jnp.float32(jnp.inf)]
    records = [
        {"step": step, "loss": loss, "note": "a\nb\u2028"} for step, loss in enumerate(losses)
    ]
    for record in records:
        vp.append_jsonl(file, record)
    zoo.assert_same(vp.read_jsonl(file, records[0]), records)
    column = pd.read_json(file, lines=True)["loss"]
    assert column.dtype == float
    np.testing.assert_array_equal(column, losses)


def test_a_record_torn_at_any_byte_costs_only_itself(file):
    line = '{"é\\n\\u00e9\\ud83d\\ude00": [-1.5e-7, true, null, NaN, -Infinity], "b": {}}'.encode()
    for cut in range(1, len(line)):
        torn = b"[1]\n" + line[:cut] + b"\0" * random.Random(cut).choice([0, 3])
        file.write_bytes(torn + b"\n[3]\n")
        with pytest.warns(UserWarning, match="metrics.json, line 2: skipped") as caught:
            assert vp.read_jsonl(file) == [[1], [3]]
        assert caught[0].filename == __file__
        file.write_bytes(torn)
        with pytest.warns(vp.VarpathWarning, match="removed a last record.*'{"):
            vp.append_jsonl(file, [3])
        assert file.read_bytes() == b"[1]\n[3]\n"


def test_a_long_half_line_is_removed_whole(file):
    file.write_bytes(b'[1]\n["' + b"x" * 3_000_000)
    with pytest.warns(vp.VarpathWarning, match=r"xxx'\.\.\.$"):
        vp.append_jsonl(file, [3])
    assert file.read_bytes() == b"[1]\n[3]\n"


def test_a_half_line_stays_where_the_file_cannot_be_locked(file, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    file.write_bytes(b'[1]\n{"a')
    vp.append_jsonl(file, [3])
    assert file.read_bytes() == b'[1]\n{"a\n[3]\n'


@pytest.mark.parametrize(
    "data",
    [b"[1]\r\n[2]\r\n", b"\n[1]\n \n\n[2]", b"\xef\xbb\xbf[1]\r[2]\r", b"\xef\xbb\xbf\n[1]\n[2]"],
)
def test_blank_lines_line_ends_and_a_byte_order_mark_are_fine(file, data):
    file.write_bytes(data)
    vp.append_jsonl(file, [3])
    assert vp.read_jsonl(file) == [[1], [2], [3]]


def test_an_empty_log_has_no_records(file):
    file.touch()
    assert vp.read_jsonl(file) == []


@pytest.mark.parametrize(
    "data",
    [
        b"step,loss\n1,0.5\n",
        b"e",
        b"{'step': 1}\n",
        b'{"a": 1},\n{"a": 2}\n',
        json.dumps({"a": [1, 2]}, indent=2).encode(),
        json.dumps([1], indent=2).encode(),
        '{"a": 1}\n{"a": 2}\n'.encode("utf-16"),
        '{"a": "é"}\n'.encode("cp1252"),
        b'{"a": 1, "a": 2}\n',
        b"\x89PNG\r\n\x1a\n",
        b"[" * 100_000,
    ],
    ids=range(11),
)
def test_a_file_that_is_not_json_lines_is_an_error(file, data):
    file.write_bytes(data)
    with pytest.raises(vp.FormatError, match=r"metrics.json(, line \d|: this is UTF-16)"):
        vp.read_jsonl(file)


def test_a_record_that_does_not_fit_gives_its_line(file):
    file.write_text('{"a": 1}\n\n{"b": 1}\n')
    with pytest.raises(vp.MismatchError, match="line 3"):
        vp.read_jsonl(file, {"a": 0})
    assert vp.read_jsonl(file, {"a": 0}, allow_missing=True, allow_extra=True) == [
        {"a": 1},
        {"a": 0},
    ]


def test_batch_dims_give_a_record_for_each_step(file):
    outputs = {"step": jnp.arange(3), "run": "a", "grad": {"w": zoo.normal(0, 3, 2)}}
    vp.append_jsonl(file, outputs, batch_dims=1)
    rows = [outputs | {"step": i, "grad": {"w": outputs["grad"]["w"][i]}} for i in range(3)]
    assert file.read_text() == "".join(vp.to_json(row) + "\n" for row in rows)
    for wrong in (outputs | {"loss": jnp.ones(2)}, {"loss": 1.0}):
        with pytest.raises(vp.MismatchError, match="do not share batch_dims=1"):
            vp.append_jsonl(file, wrong, batch_dims=1)
    vp.append_jsonl(file, np.ones((2, 2)), batch_dims=2)
    assert len(vp.read_jsonl(file)) == 7


def test_the_folder_is_synced_after_the_file_is_in_place(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append(
            (os.path.samestat(os.fstat(descriptor), tmp_path.stat()), os.listdir(tmp_path))
        )

    monkeypatch.setattr(os, "fsync", fsync)
    vp.write_json(tmp_path / "a.json", 1)
    assert synced[-1] == (True, ["a.json"])


@pytest.mark.parametrize(
    "text", ['\ufeff{\n  "a": 1\n}\n', '[\n{"a":1},\n{"a":2}\n]', '{\r\n"a":1}', "t\n0.1\n", "n\n"]
)
def test_a_file_whose_first_line_only_starts_like_a_record_is_left_alone(tmp_path, text):
    file = tmp_path / "other"
    file.write_bytes(text.encode())
    with pytest.raises(vp.FormatError, match="would spoil it"):
        vp.append_jsonl(file, {"a": 3})
    assert file.read_bytes() == text.encode()


@pytest.mark.parametrize("read", [vp.read_json, vp.read_jsonl, vp.read_columns])
def test_a_compressed_or_wide_file_is_told_its_cause_once(tmp_path, read):
    file, text = tmp_path / "log", '{"a":1}\n{"a":2}\n'
    causes = {gzip.compress(text.encode()): "gzip. Unpack it first"}
    if read is not vp.read_json:
        causes |= {
            text.encode(name): "UTF-16.* Save it as UTF-8" for name in ("utf-16", "utf-16-be")
        }
    for data, cause in causes.items():
        file.write_bytes(data)
        with pytest.raises(vp.FormatError, match=f"^[^,]*log: this is .*{cause}.$"):
            read(file)


def test_writers_make_folders(tmp_path):
    vp.write_json(tmp_path / "new/folder/m.json", 1)
    vp.append_jsonl(f"file://{tmp_path}/other/folder/log", {"a": 1})
    assert vp.read_json(tmp_path / "new/folder/m.json") == 1
    assert vp.read_jsonl(tmp_path / "other/folder/log") == [{"a": 1}]


def test_an_append_survives_a_lock_that_is_not_supported(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr("fcntl.flock", refuse)
    vp.append_jsonl(tmp_path / "log", {"a": 1})
    assert vp.read_jsonl(tmp_path / "log") == [{"a": 1}]
