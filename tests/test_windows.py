"""Files are written as Windows requires. The mocks refuse what it refuses."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import zoo

import varpath as vp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc for open files.")

TREE = {"a": np.arange(4.0), "b": np.ones(3)}
CONVERSION = vp.Conversion([("{name}", "/{name}")])


@pytest.fixture(autouse=True)
def _as_on_windows(monkeypatch):
    real = {name: getattr(os, name) for name in ("open", "fsync", "replace", "unlink")}

    def refuse_open(*paths):
        in_use = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        if in_use.intersection(map(os.path.realpath, paths)):
            raise PermissionError(errno.EACCES, "The file is being used by another process")

    def open_no_folder(path, flags, *args, **options):
        is_rmtree = sys._getframe(1).f_globals["__name__"] == "shutil"  # It has another way there.
        if os.path.isdir(path) and not is_rmtree:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real["open"](path, flags, *args, **options)

    def sync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real["fsync"](descriptor)

    def replace(source, target):
        refuse_open(source, target)
        real["replace"](source, target)

    def unlink(path, **options):
        refuse_open(path)
        real["unlink"](path, **options)

    mocks = open_no_folder, sync_if_writable, replace, unlink
    for name, mock in zip(real, mocks, strict=True):
        monkeypatch.setattr(os, name, mock)


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
@pytest.mark.parametrize(("before", "after"), [(32, 32), (32, 999), (999, 32), (999, 999)])
def test_a_checkpoint_is_saved_and_then_replaced_in_place(tmp_path, name, before, after):
    path, new = tmp_path / name, {"a": -TREE["a"]}
    CONVERSION.save(TREE, path, max_shard_bytes=before)
    CONVERSION.save(TREE | new, path, where="a", like=path, max_shard_bytes=after)
    zoo.assert_same(CONVERSION.load(TREE, path), TREE | new)


def test_json_is_replaced_and_appended_to(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    for value in (1, 2):
        vp.write_json(tmp_path / "a.json", value)
        vp.append_jsonl(tmp_path / "a.jsonl", value)
    assert (vp.read_json(tmp_path / "a.json"), vp.read_jsonl(tmp_path / "a.jsonl")) == (2, [1, 2])
