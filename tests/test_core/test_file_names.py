"""What the name of a file means, to every reader and writer."""

import os
from pathlib import Path

import numpy as np
import pytest
import zoo

import varpath as vp

TREE = {"w": np.ones(2, "float32")}
SAME = vp.Conversion([("w", "/w")])
PAIRS = {
    "json": (lambda file: vp.write_json(file, TREE), vp.read_json),
    "log": (lambda file: vp.append_jsonl(file, TREE), lambda file: vp.read_jsonl(file)[0]),
    "columns": (
        lambda file: vp.append_jsonl(file, TREE),
        lambda f: {"w": vp.read_columns(f)["w"][0]},
    ),
    "bobbin": (
        lambda file: vp.var_util.write_pytree_json_file(file, TREE),
        lambda file: vp.var_util.read_pytree_json_file(file, TREE),
    ),
    "checkpoint": (lambda file: SAME.save(TREE, file), lambda file: SAME.load(TREE, file)),
}
pytestmark = pytest.mark.parametrize(("write", "read"), PAIRS.values(), ids=PAIRS)


def test_a_tilde_is_the_home_folder(write, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("~/run")
    assert os.listdir() == ["home"]
    zoo.assert_same(read(Path("~/run")), TREE)
    write("./~/run")
    zoo.assert_same(read(tmp_path / "~/run"), TREE)


def test_a_url_that_went_through_pathlib_is_refused(write, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (write, read):
        with pytest.raises(vp.VarpathError, match="lost a slash.*'memory://'"):
            call(Path("memory://bucket") / "run")
    assert os.listdir() == []
    write(tmp_path / "memory:" / "run")
