"""Write files from processes that fail, are killed or compete; print what was left.

It runs as a process of its own, which can fork because it never starts a JAX back end.
"""

import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import varpath as vp

folder = Path(sys.argv[1])


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def out_of_space():
    file = folder / "limited" / "state.json"
    file.parent.mkdir()
    vp.write_json(file, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        vp.write_json(file, "x" * 100_000)
    except OSError as error:
        left = {"old file": json.loads(file.read_text()), "files": len(os.listdir(file.parent))}
        return {"errno": error.errno, **left}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def kills():
    file = folder / "killed.json"
    padding = "x" * 200_000
    vp.write_json(file, [None, padding])

    def write_forever():
        for i in itertools.count():
            vp.write_json(file, [f"{os.getpid()}.{i}", padding])

    moments = random.Random(0)
    signals, versions, whole = [], set(), 0
    for _ in range(100):
        pid = fork(write_forever)
        time.sleep(moments.uniform(0, 0.06))
        os.kill(pid, signal.SIGKILL)
        signals.append(os.WTERMSIG(os.waitpid(pid, 0)[1]))
        version, rest = json.loads(file.read_text())
        versions.add(version)
        whole += rest == padding
    return {"signals": signals, "whole": whole, "versions": len(versions)}


def append(worker):
    for i in range(1000):
        # Some records are longer than a write buffer.
        vp.append_jsonl(folder / "shared.jsonl", {"worker": worker, "i": i, "pad": "x" * (i * 10)})


report = {"out of space": out_of_space(), "kills": kills()}
for pid in [fork(lambda worker=worker: append(worker)) for worker in range(4)]:
    os.waitpid(pid, 0)
print(json.dumps(report))
