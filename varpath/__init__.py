"""Parts of JAX and Flax variable trees, by path: select, measure, replace, store and flatten."""

from varpath import var_util
from varpath._diff import Diff, diff
from varpath._errors import FormatError, MismatchError, NoMatchError, VarpathError
from varpath._files import append_jsonl, read_json, read_jsonl, write_json
from varpath._flat import FlatView
from varpath._json import from_json, to_json
from varpath._norms import group_norms, l2_norm
from varpath._paths import flatten_with_paths, get, path_tree, update
from varpath._restructure import Restructure, destructure
from varpath._selectors import Selector, SelectorLike, exact, optional
from varpath._spelling import join_path, split_path
from varpath._summary import size, summarize
from varpath._surgery import reinit, reset, transfer
from varpath._take import take
from varpath._tree_ops import (
    combine,
    labels,
    mask,
    partition,
    select,
    to_dict,
    tree_map,
    tree_map_with_path,
)

__version__ = "0.1.0"

__all__ = [
    "Diff",
    "FlatView",
    "FormatError",
    "MismatchError",
    "NoMatchError",
    "Restructure",
    "Selector",
    "SelectorLike",
    "VarpathError",
    "__version__",
    "append_jsonl",
    "combine",
    "destructure",
    "diff",
    "exact",
    "flatten_with_paths",
    "from_json",
    "get",
    "group_norms",
    "join_path",
    "l2_norm",
    "labels",
    "mask",
    "optional",
    "partition",
    "path_tree",
    "read_json",
    "read_jsonl",
    "reinit",
    "reset",
    "select",
    "size",
    "split_path",
    "summarize",
    "take",
    "to_dict",
    "to_json",
    "transfer",
    "tree_map",
    "tree_map_with_path",
    "update",
    "var_util",
    "write_json",
]
