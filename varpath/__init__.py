"""Work with part of a JAX or Flax model, by its path.

Each leaf of a tree has a path, such as `/head/kernel`. Most functions take a selector, `where`,
which says which leaves you mean. The simplest is a regex that matches whole keys of a path.

    >>> params = {"body": {"kernel": 1.0}, "head": {"kernel": 2.0}}
    >>> vp.flatten_with_paths(params)
    [('/body/kernel', 1.0), ('/head/kernel', 2.0)]
    >>> vp.tree_map(lambda leaf: 10 * leaf, params, where="head")
    {'body': {'kernel': 1.0}, 'head': {'kernel': 20.0}}

These are the functions to learn first. `help` on any of them shows an example.

    Select     flatten_with_paths, select, tree_map, mask
    Reset      reset
    Measure    group_norms
    Store      write_json, read_json
    Flatten    destructure
    Prune      find_units, take, take_fn

No function changes a tree in place. A call that cannot be right raises a `VarpathError`, which
names the path and the fix.
"""

from varpath import _compat, var_util
from varpath._convert.conversion import Conversion
from varpath._convert.rules.rule import Rule
from varpath._convert.transfer import transfer
from varpath._core.errors.exceptions import (
    FormatError,
    MismatchError,
    NoMatchError,
    VarpathError,
    VarpathWarning,
)
from varpath._core.public_classes import PublicClass as _PublicClass
from varpath._core.tree.paths import join_path, split_path
from varpath._edits.reinit import reinit
from varpath._edits.reset import reset
from varpath._edits.stack import stack, unstack
from varpath._inspect.assertion import assert_close
from varpath._inspect.diff import Diff, diff
from varpath._inspect.summary import size, summarize
from varpath._json.documents import from_json, read_json, to_json, write_json
from varpath._logs.jsonl import append_jsonl, read_jsonl
from varpath._logs.read_columns import read_columns
from varpath._measure.matrix import unit_matrix
from varpath._measure.norms import group_cosines, group_norms, l2_norm
from varpath._measure.stats import group_stats
from varpath._roles.roles import weights
from varpath._roles.with_slots import with_slots
from varpath._select.selectors import Selector, SelectorLike, exact, floating, optional
from varpath._trace.find_units import find_units
from varpath._trace.take_fn import take_fn
from varpath._trace.unit_activations import unit_activations
from varpath._trees.maps import tree_map, tree_map_with_path
from varpath._trees.masks import assign, labels, layer_numbers, mask, nnx_filter
from varpath._trees.partitions import combine, partition, select
from varpath._trees.paths import flatten_with_paths, get, path_tree, to_dict, update
from varpath._units.along import along
from varpath._units.axes import Axis
from varpath._units.take import take
from varpath._units.unit_table import UnitTable
from varpath._units.units import Units
from varpath._vector.view import FlatView, Restructure, destructure

__version__ = "0.5.0"

__all__ = [
    "Axis",
    "Conversion",
    "Diff",
    "FlatView",
    "FormatError",
    "MismatchError",
    "NoMatchError",
    "Restructure",
    "Rule",
    "Selector",
    "SelectorLike",
    "UnitTable",
    "Units",
    "VarpathError",
    "VarpathWarning",
    "__version__",
    "along",
    "append_jsonl",
    "assert_close",
    "assign",
    "combine",
    "destructure",
    "diff",
    "exact",
    "find_units",
    "flatten_with_paths",
    "floating",
    "from_json",
    "get",
    "group_cosines",
    "group_norms",
    "group_stats",
    "join_path",
    "l2_norm",
    "labels",
    "layer_numbers",
    "mask",
    "nnx_filter",
    "optional",
    "partition",
    "path_tree",
    "read_columns",
    "read_json",
    "read_jsonl",
    "reinit",
    "reset",
    "select",
    "size",
    "split_path",
    "stack",
    "summarize",
    "take",
    "take_fn",
    "to_dict",
    "to_json",
    "transfer",
    "tree_map",
    "tree_map_with_path",
    "unit_activations",
    "unit_matrix",
    "unstack",
    "update",
    "var_util",
    "weights",
    "with_slots",
    "write_json",
]

# Tracebacks then show the public names, and pickles store them, so the insides are free to move.
for _name in set(__all__) - {"SelectorLike", "__version__", "floating", "var_util", "weights"}:
    if not isinstance(globals()[_name], _PublicClass):
        globals()[_name].__module__ = __name__

_compat.install()
