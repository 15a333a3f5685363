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
import optax

import varpath as vp
from benchmarks import fast_paths, files, pruning, report, trees, units
from benchmarks.timing import FRESH_ROUNDS, in_fresh_process, timed


def _plan_by_name(blocks):
    tree = trees.transformer(blocks, 8)
    paths = dict(vp.flatten_with_paths(tree))
    conversion = vp.Conversion([(path[1:].replace("/", "."), path) for path in paths])
    return partial(conversion.plan, tree, vp.to_dict(tree, sep="."))


def _along_by_name(blocks):
    return fast_paths.along_by_name(trees.transformer(blocks, 8)).ours


def _take_with_a_table(blocks):
    params = [{"up": np.ones((4, 8), "float32"), "down": np.ones((8, 4), "float32")}] * blocks
    state = {"params": params, "opt_state": jax.device_get(optax.adam(0.1).init(params))}

    def apply(state, x):
        for block in state["params"]:
            x = x + x @ block["up"] @ block["down"]
        return x

    table = vp.find_units(apply, state, np.ones(4, "float32"))
    return partial(vp.take, state, dict.fromkeys(table, range(6)), table)


def _select_by_group(count):
    tree = {f"b{i}": {"kernel": 0, "bias": 1, "scale": 2} for i in range(count)}
    return partial(vp.select, tree, [f"b{i}/(kernel|bias)" for i in range(count)])


def _select_again(count):
    call = _select_by_group(count)
    call()
    return call


def _find_in_transformer(layers):
    return units.find(units.transformer(layers)).ours


def _find_in_densenet(depth):
    return units.find(units.densenet(depth)).ours


def _load(source):
    return files.load_checkpoint(source).ours


def _load_by_hand(source):
    return files.load_checkpoint(source).peer


def _flatten(_):
    tree = trees.TREES["9.5M floats"]()
    return partial(vp.FlatView(tree).flatten, tree)


def _to_json(_):
    return partial(vp.to_json, trees.TREES["9.5M floats"]())


# Work that a careless change would make quadratic: a job, and two sizes ten times apart.
GROWTH = {
    "`plan`, a rule for each leaf, 304 to 3,040 leaves": (_plan_by_name, 19, 190),
    "`along`, a pattern for each leaf, 300 to 3,000 leaves": (_along_by_name, 25, 250),
    "`select`, 80 to 800 patterns with groups": (_select_by_group, 80, 800),
    "`select` again, 200 to 2,000 patterns": (_select_again, 200, 2000),
    "`take` with a table and Adam's state, 30 to 300 blocks": (_take_with_a_table, 30, 300),
    "`find_units`, 30 to 300 layers": (_find_in_transformer, 30, 300),
    "`find_units`, a DenseNet of 2,550 to 25,440 runs": (_find_in_densenet, 50, 159),
    "tracing `take_fn`, 6 to 60 layers": (pruning.trace, 6, 60),
}


def _first(job, size):
    """Time a first call, since only small inputs fit in the caches. A tiny one warms the code."""
    job(2)()
    call = job(size)
    gc.collect()  # Or the full pass that the imports have made due would fall within the call.
    return timed(call, on_device=False)[0]


def _allocated(job, size):
    """Return the peak of Python's own allocations in a first call."""
    call = job(size)
    gc.collect()  # This empties Python's free lists, which would hide some.
    tracemalloc.start()
    call()
    return tracemalloc.get_traced_memory()[1]


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _peak(job, source):
    """Return the rise in resident size during a first call, and its result's bytes."""
    vp.l2_norm(jnp.ones(1)).block_until_ready()  # Load the compiler.
    call = job(source)
    ctypes.CDLL(None).malloc_trim(0)  # Return freed memory, which would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = _status("VmRSS")
    result = jax.block_until_ready(call())
    peak = _status("VmHWM") - before
    if isinstance(result, str):
        return peak, len(result)
    return peak, sum(leaf.nbytes for leaf in jax.tree.leaves(result))


def _megabytes(count):
    return f"{count / 1e6:,.1f} MB"


def _ratio(work, theirs, ours, show):
    report.line(work, show(theirs), show(ours), f"{ours / theirs:.3g}×")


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


def _many_cut_calls():
    """Return the resident size after 100 calls of a cut model outside `jit`, and after 200."""
    model = pruning.Pruning(2)
    apply = model.cut_apply(lambda variables, x, scale: scale * model.module.apply(variables, x))
    sizes = []
    for i in range(1, 201):
        apply(model.cut, model.x[:1], 1 + i / 1000).block_until_ready()
        if i in (100, 200):
            gc.collect()
            sizes.append(_status("VmRSS"))
    return sizes


def _seven_billion():
    shapes = trees.shapes(35, 4096)
    tree = trees.each_shape(lambda shape: jax.ShapeDtypeStruct(shape, "bfloat16"), shapes)
    start = time.perf_counter()
    vp.summarize(tree)
    size = vp.FlatView(tree).size
    return size, time.perf_counter() - start, len(jax.live_arrays())


def main(wanted):
    """Print the rows of growth and memory that are `wanted`."""
    growing = {work: case for work, case in GROWTH.items() if wanted(f"Growth: {work}")}
    if growing:
        report.header("Growth", "Small", "Large", "Ratio")
    for work, (job, *sizes) in growing.items():
        rounds = [[in_fresh_process(_first, job, x) for x in sizes] for _ in range(FRESH_ROUNDS)]
        _ratio(work, *np.median(rounds, axis=0), report.seconds)
        held = [in_fresh_process(_allocated, job, size) for size in sizes]
        _ratio(f"{work}, memory", *held, _megabytes)
    if not wanted("Memory"):
        return

    report.header("Memory", "Reference", "Peak", "Ratio")
    for work, job, source in [
        ("`flatten` of 9.5M floats, beside the vector", _flatten, None),
        ("`to_json` of 9.5M floats, beside the text", _to_json, None),
        ("`Conversion.load` of SmolLM2, beside the model", _load, files.checkpoint()),
        ("`load_file` and `np.stack`, beside the model", _load_by_hand, files.checkpoint()),
    ]:
        peak, result = in_fresh_process(_peak, job, source)
        _ratio(work, result, peak, _megabytes)
    for work, theirs, ours in pruning.working_memory():
        _ratio(work, theirs, ours, _megabytes)
    _ratio(
        "held after 10,000 structures, beside 1,000",
        *in_fresh_process(_many_structures),
        _megabytes,
    )
    _ratio(
        "resident after 200 calls of `take_fn`, beside 100",
        *in_fresh_process(_many_cut_calls),
        _megabytes,
    )
    size, seconds, arrays = in_fresh_process(_seven_billion)
    print(
        f"\n`summarize` and `FlatView` of {size / 1e9:.2f} billion abstract weights take "
        f"{report.seconds(seconds)}, and make {arrays} arrays."
    )
