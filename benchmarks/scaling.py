"""How time and memory grow with the work, and what stays bounded. It needs Linux and glibc."""

import ctypes
import gc
import re
import time
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import varpath as vp
from benchmarks import files, report, trees, units
from benchmarks.timing import FRESH_ROUNDS, in_fresh_process, take_turns, timed

GROWTH = 12
BLOCKS = r"block_(\d+)"


def _vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _shifted(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf) + 1, tree)


def _units(tree):
    width = len(tree["block_0"]["norm_1"]["bias"])
    return vp.along(np.arange(4 * width) % 2 == 0, {"mlp/up": -1, "down/kernel": 0})


def _with_adam(tree):
    return {"params": tree, "opt_state": {"mu": tree, "nu": tree}}


def _plan_by_name(tree):
    leaves = dict(vp.flatten_with_paths(tree))
    conversion = vp.Conversion([(path[1:].replace("/", "."), path) for path in leaves])
    return partial(conversion.plan, tree, vp.to_dict(tree, sep="."))


def _along_by_name(tree):
    axes = {path: 0 for path, _ in vp.flatten_with_paths(tree, where="norm_.|attention")}
    return partial(vp.mask, tree, vp.along([0], axes))


# Each takes its input, and returns the call to measure. Those in brackets are not varpath.
STRUCTURE_JOBS = {
    "(`jax.tree.flatten`)": lambda tree: partial(jax.tree.flatten, tree),
    "(`jit` of nothing)": lambda tree: partial(jax.jit(lambda _: None, keep_unused=True), tree),
    "paths": lambda tree: partial(vp.flatten_with_paths, tree),
    "`tree_map`": lambda tree: partial(vp.tree_map, lambda x: x, tree, where="kernel"),
    "`with_slots`": lambda tree: partial(vp.mask, _with_adam(tree), vp.with_slots("/params/.*/up")),
    "`assign`": lambda tree: partial(vp.assign, tree, {"kernel": 1}, default=0),
    "`layer_numbers`": lambda tree: partial(vp.layer_numbers, tree, BLOCKS),
    "`plan`, a rule for each leaf": _plan_by_name,
    "`along`, a pattern for each leaf": _along_by_name,
    "`stack`": lambda tree: partial(vp.stack, jax.device_get(tree), BLOCKS, "blocks"),
}
ARRAY_JOBS = {
    "`l2_norm`": lambda tree: partial(vp.l2_norm, tree),
    "`flatten`": lambda tree: partial(vp.FlatView(tree).flatten, tree),
    "`unflatten`": lambda tree: partial(vp.FlatView(tree).unflatten, jax.device_put(_vector(tree))),
    "`to_json`": lambda tree: partial(vp.to_json, tree),
    "`from_json`": lambda tree: partial(vp.from_json, vp.to_json(tree), tree),
    "`group_stats`": lambda tree: partial(vp.group_stats, tree, 1),
    "`group_cosines`": lambda tree: partial(vp.group_cosines, tree, tree, 1),
    "`reset` with `along`": lambda tree: partial(vp.reset, tree, _units(tree), tree),
    "`assert_close`": lambda tree: partial(vp.assert_close, tree, _shifted(tree), atol=2),
}
COPY = {"(a plain copy)": lambda tree: _vector(tree).copy}
CHECKPOINT_JOBS = {
    "`Conversion.load`": lambda source: files.load_checkpoint(source).ours,
    "`Conversion.export`": lambda source: partial(
        files.CONVERSION.export, files.load_checkpoint(source).ours()
    ),
}
LOG_JOBS = {
    "`read_jsonl`": lambda file: partial(vp.read_jsonl, file),
    "`read_columns`": lambda file: partial(vp.read_columns, file),
}
UNROLLED_JOBS = {"`find_units`": lambda layers: units.find(units.transformer(layers)).ours}
DENSE_JOBS = {"`find_units`, DenseNet": lambda depth: units.find(units.densenet(depth)).ours}
HOST_JOBS = STRUCTURE_JOBS | LOG_JOBS | UNROLLED_JOBS | DENSE_JOBS
JOBS = HOST_JOBS | COPY | ARRAY_JOBS | CHECKPOINT_JOBS
JOBS["(by hand)"] = lambda source: files.load_checkpoint(source).peer
COMPILED = ("`l2_norm`", "`flatten`", "`unflatten`")

# What grows tenfold, the jobs, and the two sizes: blocks and width, layers, or records.
SERIES = [
    ("leaves", STRUCTURE_JOBS | ARRAY_JOBS, [(64, 8), (640, 8)]),
    ("elements", COPY | ARRAY_JOBS, [(12, 81), (12, 256)]),
    ("layers", CHECKPOINT_JOBS, [30, 300]),
    ("records", LOG_JOBS, [200_000, 2_000_000]),
    ("blocks", UNROLLED_JOBS, [30, 300]),
    ("runs", DENSE_JOBS, [50, 159]),
]


def _described(what, size):
    """Write an input's file here, so that a fresh process need not; a tree is made there."""
    if what == "layers":
        return files.checkpoint(size)
    if what in ("blocks", "runs"):
        return size
    return files.log(size) if what == "records" else list(size)


def _call(job, source):
    return JOBS[job](trees.transformer(*source) if isinstance(source, list) else source)


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _first(job, source):
    """Return a first call's seconds, its peak of extra memory, and its result's bytes."""
    vp.l2_norm(jnp.ones(1)).block_until_ready()  # Load the compiler.
    call = _call(job, source)
    ctypes.CDLL(None).malloc_trim(0)  # Return freed memory, which would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = _status("VmRSS")
    seconds, result = timed(call, _waits(job))
    peak = _status("VmHWM") - before
    if isinstance(result, str):
        return seconds, peak, len(result)
    leaves = jax.tree.leaves(result) if _waits(job) else []
    return seconds, peak, sum(getattr(leaf, "nbytes", 0) for leaf in leaves)


def _allocated(job, source):
    """Return the peak of Python's own allocations in a first call."""
    call = _call(job, source)
    gc.collect()  # This empties Python's free lists, which would hide some.
    tracemalloc.start()
    call()
    return tracemalloc.get_traced_memory()[1]


def _waits(job):
    return job not in HOST_JOBS


def _warm(job, sources):
    """Time the sizes in bursts. Call by call, the large one would cool the small one's caches."""
    calls = [_call(job, source) for source in sources]
    for call in calls:
        timed(call, _waits(job))
    burst = partial(take_turns, on_device=_waits(job), rounds=1, seconds=0.1)
    return np.median([[np.median(burst(call)) for call in calls] for _ in range(3)], axis=0)


def _growth(job, work, beside, small, big, show):
    target = "" if job.startswith("(") else report.verdict(f"≤ {GROWTH}×", big <= GROWTH * small)
    report.line(work, beside, show(big), show(small), f"{big / small:.1f}×", target)


def _bound(work, beside, ours, theirs, most):
    target = report.verdict(f"≤ {most}×", ours <= most * theirs)
    report.line(work, beside, _megabytes(ours), _megabytes(theirs), f"{ours / theirs:.2f}×", target)


def _megabytes(count):
    return f"{count / 1e6:,.1f} MB"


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


def main(wanted):
    """Print the rows of growth and memory whose work is `wanted`."""
    report.section("Growth with ten times the work")
    peaks = {}
    for what, jobs, sizes in SERIES:
        for job in filter(lambda job, what=what: wanted(f"scaling {job} {what}"), jobs):
            sources = [_described(what, size) for size in sizes]
            compiles = what == "leaves" and job in COMPILED  # Only then is a first call special.
            runs = [
                [in_fresh_process(_first, job, source) for source in sources]
                for _ in range(FRESH_ROUNDS if compiles else 1)
            ]
            first, peak, result = np.median(runs, axis=0).T
            if peak.min() < 2**23:  # Python's pools can hide this much from the resident size.
                peak = np.maximum(peak, [in_fresh_process(_allocated, job, x) for x in sources])
            peaks[job, what] = peak, result
            warm = in_fresh_process(_warm, job, sources)
            beside = f"a tenth of the {what}"
            _growth(job, job, beside, *warm, report.seconds)
            if compiles:
                _growth(job, f"{job}, first call", beside, *first, report.seconds)
            if not job.startswith("("):
                _growth(job, f"{job}, memory", beside, *peak, _megabytes)
    if not wanted("scaling"):
        return

    report.section("Memory")
    for job, of, most in (("`flatten`", "the vector", 1.2), ("`to_json`", "the text", 4)):
        peak, result = peaks[job, "elements"]
        _bound(f"{job}, large", of, peak[1], result[1], most)
    peak, result = peaks["`Conversion.load`", "layers"]
    _, by_hand, _ = in_fresh_process(_first, "(by hand)", files.checkpoint(30))
    _bound("`Conversion.load`, SmolLM2", "the model", peak[0], result[0], 1.3)
    _bound("`Conversion.load`, SmolLM2", "`load_file`, `np.stack`", peak[0], by_hand, 0.5)
    early, late = in_fresh_process(_many_structures)
    _bound("held after 10,000 structures", "after 1,000", late, early, 1.1)
    size, seconds, arrays = in_fresh_process(_seven_billion)
    work = f"`summarize` and `FlatView`, {size / 1e9:.2f} billion abstract weights"
    figure = f"{report.seconds(seconds)}, {arrays} arrays"
    report.line(work, "", figure, "", "", report.verdict("≤ 1 s", seconds < 1))
