"""Each fast path, on beside off. One that does not pay should be deleted."""

import functools
import math
import pkgutil
import types

import jax
import numpy as np
import orjson

import varpath as vp
from benchmarks import contests as c
from benchmarks import files as f
from benchmarks.table import LOG, row
from benchmarks.timing import first, warm
from varpath._core.tree.index import Indexer


def _no_orjson(_):
    raise orjson.JSONDecodeError("", "", 0)


def _opening_every_leaf(is_leaf, *_):
    return Indexer(is_leaf)


def _nothing(*_):
    return None


def transposed(tensors):
    conversion = vp.Conversion([("w", "/w", "o i -> i o")])
    return c.on_host(
        lambda: conversion.load(tensors, tensors), None, lambda tree: tree["w"][::64].tolist()
    )


def widened(tensors):
    conversion, template = vp.Conversion([("w", "/w")]), {"w": tensors["w"].astype("float32")}
    return c.on_host(lambda: conversion.load(template, tensors, cast=True), None)


def along_by_name(tree):
    axes = {path: 0 for path, _ in vp.flatten_with_paths(tree, where="norm_.|attention")}
    return c.on_host(lambda: vp.mask(tree, vp.along([0], axes)), None)


# A name, an input, how it is timed, the job, and what to put where to turn the path off.
_PATHS = [
    (
        "cached paths",
        "1,024 leaves",
        warm,
        c.paths_bare,
        "_core.tree.index._CACHE",
        types.SimpleNamespace(find=_nothing, add=_nothing),
    ),
    (
        "leaves are not opened",
        "1,024 leaves",
        warm,
        c.new_index,
        "_core.tree.index.Indexer",
        _opening_every_leaf,
    ),
    (
        "patterns look up keys",
        "1,024 leaves",
        first,
        along_by_name,
        "_select.matchers._LOOK_UP_AFTER",
        math.inf,
    ),
    ("small leaves are joined", "1,024 leaves", first, c.norm, "_measure.groups.JOIN_UP_TO", -1),
    (
        "groups in batches",
        "1,000 groups",
        first,
        c.stats_by_group,
        "_measure.groups.GROUPS_AT_ONCE",
        math.inf,
    ),
    (
        "`take` uses NumPy",
        "ResNet-18",
        warm,
        c.take_new_shapes,
        "_units.cuts._numpy_can_cut",
        _nothing,
    ),
    (
        "`unflatten` shares kernels",
        "1,024 leaves",
        first,
        c.unflatten_jit,
        "_vector.unflatten.SHARED_SPLIT_FROM",
        math.inf,
    ),
    (
        "`flatten` uses NumPy",
        "9.5M floats",
        warm,
        c.flatten_jit,
        "_vector.flatten.HOST_JOIN_FROM",
        2**40,
    ),
    (
        "`flatten` joins in chunks",
        "5,120 leaves",
        first,
        c.flatten_jit,
        "_vector.flatten.CHUNKED_JOIN_FROM",
        math.inf,
    ),
    (
        "transposing in strips",
        "a 4,096 × 4,096 kernel",
        warm,
        transposed,
        "_convert.rules.assembly.STRIP_FROM_BYTES",
        math.inf,
    ),
    (
        "exact casts are not checked",
        "a 4,096 × 4,096 kernel",
        warm,
        widened,
        "_convert.rules.dtypes.holds_exactly",
        _nothing,
    ),
    ("rows are packed", "0.8M floats", warm, c.load, "_json.decoder._pack_rows", _nothing),
    (
        "orjson's parse is kept",
        "0.8M floats",
        warm,
        c.load,
        "_json.parser.orjson",
        types.SimpleNamespace(loads=_no_orjson, JSONDecodeError=orjson.JSONDecodeError),
    ),
    (
        "scalars in range are not checked",
        "200 metrics",
        warm,
        c.load,
        "_json.reader.in_range",
        _nothing,
    ),
    (
        "scalars move through `jit`",
        "200 metrics",
        warm,
        c.load,
        "_core.arrays.placement._scalars_to_device",
        jax.device_put,
    ),
    (
        "like arrays are copied together",
        "TrainState",
        warm,
        c.reset_one_block,
        "_core.tree.template.needs_only_a_copy",
        _nothing,
    ),
    (
        "float32 scalars are written directly",
        "200 metrics",
        warm,
        c.dump,
        "_json.writer._FLOAT32",
        np.dtype(object),
    ),
    (
        "Python floats are read directly",
        "200 Python floats",
        warm,
        c.load,
        "_json.reader._PLAIN",
        (),
    ),
    ("lines are parsed together", LOG, warm, f.read_log, "_logs.jsonl._parse_together", _nothing),
]


def on_beside_off(number, tree):
    *_, job, target, stand_in = _PATHS[number]
    on, off = job(tree), job(tree)
    place, _, name = f"varpath.{target}".rpartition(".")
    owner = pkgutil.resolve_name(place)
    original = getattr(owner, name)

    def without():
        setattr(owner, name, stand_in)
        try:
            return off.ours()
        finally:
            setattr(owner, name, original)

    return on._replace(peer=without)


FAST_PATHS = [
    row(name, tree, how, functools.partial(on_beside_off, number), "off")
    for number, (name, tree, how, *_) in enumerate(_PATHS)
]
