"""Trees to and from JSON files."""

import contextlib
from collections.abc import Iterator
from types import EllipsisType
from typing import overload

from varpath._core.errors import FormatError, MismatchError
from varpath._core.filling import Options
from varpath._core.types import T, Tree
from varpath._json.dump import dump
from varpath._json.encode import Default, Style
from varpath._json.format import MAX_BYTES
from varpath._json.load import load
from varpath._json.parse import parse
from varpath._json.storage import File, StorageOptions, check_file, read_bytes, write_bytes


def write_json(
    file: File,
    tree: Tree,
    /,
    *,
    indent: bool = False,
    tag_scalars: bool = False,
    storage_options: StorageOptions = None,
    default: Default = None,
) -> None:
    """Write a tree to a JSON file. A local file is replaced atomically.

    Args:
        file: A path, or a URL that fsspec can open.
        tree: Any pytree of arrays, numbers, text and `None`.
        indent: As in `to_json`.
        tag_scalars: As in `to_json`.
        storage_options: Options for the URL's file system, such as credentials.
        default: As in `to_json`.

    Raises:
        FormatError: As `to_json` does, before the file is touched.
        OSError: If the write fails. The old file is then whole.

    Examples:
        >>> vp.write_json("metrics.json", {"accuracy": jnp.float32(0.9)})
        >>> vp.read_json("metrics.json")
        {'accuracy': 0.9}
    """
    check_file(file)
    style = Style(bool(indent), tag_scalars, default=default)
    write_bytes(file, storage_options, dump(tree, style) + b"\n")


@overload
def read_json(
    file: File,
    /,
    template: EllipsisType = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> Tree: ...
@overload
def read_json(
    file: File,
    /,
    template: T,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> T: ...
def read_json(
    file: File,
    /,
    template: Tree = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> Tree:
    """Read a JSON file into a template, with the options and errors of `from_json`.

    `file` and `storage_options` are as in `write_json`.

    Examples:
        >>> vp.write_json("metrics.json", {"accuracy": 0.9})
        >>> vp.read_json("metrics.json", {"accuracy": jnp.float32(0)})
        {'accuracy': Array(0.9, dtype=float32)}
    """
    with errors_naming(file):
        document = parse(read_bytes(file, storage_options, max_bytes))
        return load(document, template, Options(cast, allow_missing, allow_extra))


@contextlib.contextmanager
def errors_naming(source: object) -> Iterator[None]:
    """Say which file a refusal of contents is about."""
    try:
        yield
    except (FormatError, MismatchError) as error:
        raise type(error)(f"{source}: {error}") from None
