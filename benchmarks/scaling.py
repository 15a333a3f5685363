"""How time and memory grow with a tree, and what stays bounded. It needs Linux and glibc."""

import ctypes
import gc
import re
import time
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import numpy as np

import varpath as vp
from benchmarks import report, trees
from benchmarks.timing import FRESH_ROUNDS, in_fresh_process, take_turns, timed

GROWTH = 12
SIZES = {"leaves": [(32, 8), (320, 8)], "elements": [(12, 81), (12, 256)]}  # Blocks and width.


def _vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


# Each takes a tree, and returns the call to measure. Those in brackets are for comparison.
STRUCTURE_JOBS = {
    "(`jax.tree.flatten`)": lambda tree: partial(jax.tree.flatten, tree),
    "(`jit` of nothing)": lambda tree: partial(jax.jit(lambda _: None, keep_unused=True), tree),
    "`flatten_with_paths`": lambda tree: partial(vp.flatten_with_paths, tree),
    "`tree_map`": lambda tree: partial(vp.tree_map, lambda x: x, tree, where="kernel"),
}
ARRAY_JOBS = {
    "`l2_norm`": lambda tree: partial(vp.l2_norm, tree),
    "`flatten`": lambda tree: partial(vp.FlatView(tree).flatten, tree),
    "`unflatten`": lambda tree: partial(vp.FlatView(tree).unflatten, jax.device_put(_vector(tree))),
    "`to_json`": lambda tree: partial(vp.to_json, tree),
    "`from_json`": lambda tree: partial(vp.from_json, vp.to_json(tree), tree),
}
COPY = {"(a plain copy)": lambda tree: _vector(tree).copy}
JOBS = STRUCTURE_JOBS | COPY | ARRAY_JOBS
COMPILED = ("`l2_norm`", "`flatten`", "`unflatten`")


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _first(job, size):
    """Return a first call's seconds, its peak of extra memory, and its result's bytes."""
    timed(JOBS[job](trees.transformer(1, 2)), on_device=True)  # Load the compiler.
    call = JOBS[job](trees.transformer(*size))
    ctypes.CDLL(None).malloc_trim(0)  # Return freed memory, which would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = _status("VmRSS")
    seconds, result = timed(call, job in ARRAY_JOBS)
    peak = _status("VmHWM") - before
    if peak < 2**23:  # Python's own pools can hide this much, so count its allocations too.
        gc.collect()  # This empties Python's free lists, which would hide some too.
        tracemalloc.start()
        call()
        peak = max(peak, tracemalloc.get_traced_memory()[1])
    return seconds, peak, len(result) if isinstance(result, str) else getattr(result, "nbytes", 0)


def _warm(job, sizes):
    """Time the sizes in bursts. Call by call, the large one would cool the small one's caches."""
    calls = [JOBS[job](trees.transformer(*size)) for size in sizes]
    jax.block_until_ready([call() for call in calls])
    burst = partial(take_turns, on_device=job in ARRAY_JOBS, rounds=1, seconds=0.1)
    return np.median([[np.median(burst(call)) for call in calls] for _ in range(5)], axis=0)


def _growth(job, small, big):
    is_met = job.startswith("(") or big <= GROWTH * small
    return report.verdict(f"{big / small:.1f}×", is_met)


def _many_structures():
    """Return the memory that Python holds after 1,000 different structures, and after 10,000."""
    tracemalloc.start()
    held = []
    for i in range(1, 10_001):
        vp.mask({f"key_{i}": {"a": [0] * (i % 50), "b": 0}}, f"key_{i}/b")
        if i in (1000, 10_000):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    return held


def _seven_billion():
    shapes = trees.shapes(35, 4096)
    tree = trees.each_shape(lambda shape: jax.ShapeDtypeStruct(shape, "bfloat16"), shapes)
    start = time.perf_counter()
    vp.summarize(tree)
    size = vp.FlatView(tree).size
    return size, time.perf_counter() - start, len(jax.live_arrays())


def main():
    report.header("Scaling", "Work", "10× the", "Warm time", "First call", "Peak extra memory")
    shares = {}
    for what, jobs in (("leaves", STRUCTURE_JOBS), ("elements", COPY)):
        for job in jobs | ARRAY_JOBS:
            compiles = what == "leaves" and job in COMPILED  # Only then is a first call special.
            runs = [
                [in_fresh_process(_first, job, size) for size in SIZES[what]]
                for _ in range(FRESH_ROUNDS if compiles else 1)
            ]
            first, peak, result = np.median(runs, axis=0).T
            warm = _growth(job, *in_fresh_process(_warm, job, SIZES[what]))
            report.line(
                job, what, warm, _growth(job, *first) if compiles else "", _growth(job, *peak)
            )
            shares[job.strip("`")] = peak[1] / max(result[1], 1)

    report.header("Bounds", "Measure", "Figure", "Target")
    for job, of, most in (("flatten", "vector", 1.2), ("to_json", "text", 4)):
        target = report.verdict(f"{most}×", shares[job] <= most)
        report.line(
            f"`{job}`, large: extra memory over the {of}'s size", f"{shares[job]:.2f}×", target
        )
    early, late = in_fresh_process(_many_structures)
    figure = f"{early / 1e6:.1f} MB, {late / 1e6:.1f} MB"
    report.line("Memory held after 1,000 and 10,000 structures", figure, "bounded")
    size, seconds, arrays = in_fresh_process(_seven_billion)
    report.line(
        f"`summarize` and `FlatView`, {size / 1e9:.2f} billion abstract weights",
        f"{1000 * seconds:.0f} ms, {arrays} arrays allocated",
        report.verdict("1 s", seconds < 1),
    )
