"""The eight names of bobbin's `var_util`, for code that should run after changing the import."""

from varpath.var_util._bobbin import (
    dump_pytree_json,
    flatten_with_paths,
    nested_vars_to_paths,
    parse_pytree_json,
    read_pytree_json_file,
    summarize_shape,
    total_dimensionality,
    write_pytree_json_file,
)

__all__ = [
    "dump_pytree_json",
    "flatten_with_paths",
    "nested_vars_to_paths",
    "parse_pytree_json",
    "read_pytree_json_file",
    "summarize_shape",
    "total_dimensionality",
    "write_pytree_json_file",
]
