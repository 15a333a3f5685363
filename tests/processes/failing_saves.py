"""Save over a checkpoint, with a kill or a full disk at each step in turn, and load it."""

import errno
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import varpath as vp

root, fate = Path(sys.argv[1]), sys.argv[2]
conversion = vp.Conversion([vp.Rule("mask", None, optional=True), ("{name}", "/{name}")])
OLD, NEW = ({name: np.full(256, value, "float32") for name in "abc"} for value in (1, 2))
SIZES = {1: 10**6, 2: 2048, 3: 1024}  # By the number of shards.


def fail_at(step):
    """Make the step-th write, sync, rename or removal fail."""
    steps = iter(range(10**6))

    def wrap(owner, name):
        function = getattr(owner, name)

        def failing(*args, **kwargs):
            if next(steps) != step:
                return function(*args, **kwargs)
            (root / "failed").touch()
            if name in ("save_file", "write_text"):  # The system itself stops it halfway.
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fate == "kill" else signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
                return function(*args, **kwargs)
            if fate == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        setattr(owner, name, failing)

    for name in ("replace", "unlink", "rmdir", "mkdir", "fsync"):
        wrap(os, name)
    wrap(safetensors.numpy, "save_file")
    wrap(Path, "write_text")


def in_child(action):
    """Run something in a fork, and return its status. JAX must start only there."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        action()
    except OSError:
        os._exit(3)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(4)
    os._exit(0)


def outcome(path):
    try:
        template = {name: np.zeros(256, "float32") for name in "abc"}
        loaded = conversion.load(template, path, allow_missing=True)
    except vp.FormatError:
        return "error"
    (value,) = np.unique(list(loaded.values()))  # Never a mixture.
    return {1: "old", 2: "new"}[value]


def check(name, old_shards, new_shards):
    start, work = root / "start", root / "work"
    shutil.rmtree(start, ignore_errors=True)
    like = OLD | {"mask": np.zeros(0, bool)}
    first = lambda: conversion.save(OLD, start / name, like=like, max_shard_bytes=SIZES[old_shards])  # noqa: E731
    assert in_child(first) == 0
    (start / "config.json").write_text("{}")
    outcomes = []
    while not outcomes or (root / "failed").exists():
        (root / "failed").unlink(missing_ok=True)
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(start, work)

        def save():
            fail_at(len(outcomes))
            conversion.save(NEW, work / name, like=work / name, max_shard_bytes=SIZES[new_shards])

        status = in_child(save)
        outcomes.append(outcome(work / name))
        assert status != 4
        assert status != 0 or outcomes[-1] == "new"
        assert (work / "config.json").exists()
        if outcomes[-1] == "error":  # Another save mends it.
            assert list(work.glob(".*.saving"))
            assert in_child(lambda: conversion.save(NEW, work / name)) == 0
            assert sorted(os.listdir(work)) == ["config.json", "model.safetensors"]
    assert outcomes == sorted(outcomes, key=["old", "error", "new"].index), outcomes
    assert outcomes[0] == "old"
    assert len(outcomes) > 5
    assert "error" not in outcomes or (old_shards, new_shards) != (1, 1)


for counts in [(1, 1), (1, 3), (3, 1), (3, 3), (3, 2)]:
    check("", *counts)
check("model.safetensors", 1, 1)
print("ok")
