"""Timing two ways in turn, warm or in fresh processes, and checking that they agree."""

import concurrent.futures
import gc
import multiprocessing
import subprocess
import sys
import time

import jax
import numpy as np

from benchmarks import files, pruning, trees, units

INPUTS = trees.TREES | {"SmolLM2": files.checkpoint, "200,000 records": files.log}
INPUTS["unrolled SmolLM2"] = units.transformer
INPUTS["6 layers"] = pruning.Pruning
FRESH_ROUNDS = 3


def timed(call, on_device):
    """Return the seconds until a call's result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call()) if on_device else call()
    return time.perf_counter() - start, result


def check_agreement(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if isinstance(a, str):
            assert a == b
        else:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7)


def take_turns(*calls, on_device, rounds=7, seconds=1.5):
    """Return the times of each warm call. They swap places from round to round."""
    times = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    deadline = time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < deadline:
        for call, own in turns:
            own.append(timed(call, on_device)[0])
        turns.reverse()
    return times


def warm(job, tree):
    ours, peer, comparable, on_device = job(INPUTS[tree]())
    check_agreement(comparable(ours()), comparable(peer()))
    return take_turns(ours, peer, on_device=on_device)


def in_fresh_process(function, *args):
    """Call a function in a process that has imported the libraries, and done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.files"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def _first_call(job, tree, side):
    contest = job(INPUTS[tree]())
    gc.collect()  # Or the full pass that the imports have made due would fall within one side.
    seconds, result = timed(contest[side], contest.on_device)
    return seconds, jax.device_get(contest.comparable(result))


def first(job, tree):
    times = [], []
    for _ in range(FRESH_ROUNDS):
        runs = [in_fresh_process(_first_call, job, tree, side) for side in (0, 1)]
        check_agreement(*(result for _, result in runs))
        for own, (seconds, _) in zip(times, runs, strict=True):
            own.append(seconds)
    return times


def imports(*modules):
    code = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    commands = [[sys.executable, "-c", code.format(module)] for module in modules]
    rounds = [[float(subprocess.check_output(each)) for each in commands] for _ in range(12)]
    return list(zip(*rounds[1:], strict=True))  # The first round compiles the byte code.
