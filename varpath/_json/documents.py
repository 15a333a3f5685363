"""One tree to and from JSON text, or a JSON file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from types import EllipsisType
from typing import overload

from varpath._core.errors.exceptions import FormatError, MismatchError
from varpath._core.errors.messages import brief
from varpath._core.tree.template import Options
from varpath._core.types import T, Tree
from varpath._json.format import MAX_BYTES, Json
from varpath._json.parser import check_size, parse
from varpath._json.reader import load
from varpath._json.storage import File, StorageOptions, check_file, read_bytes, write_bytes
from varpath._json.writer import Default, Style, dump


def to_json(
    tree: Tree, /, *, indent: bool = False, tag_scalars: bool = False, default: Default = None
) -> str:
    """Write a tree as strict JSON, from which `from_json` restores it exactly.

    Args:
        tree: Any pytree of arrays, numbers, text and `None`. Enums, paths and dates are
            written as their value or text.
        indent: Use one line for each key and for each row of numbers.
        tag_scalars: Write 0-d arrays with their dtype, so that they need no template.
        default: Takes a leaf of any other type, and returns something that can be written.

    Raises:
        FormatError: If a leaf has no JSON form or no readable value, a key is named
            `__array__`, or the tree is cyclic or more than 128 levels deep.

    Examples:
        >>> print(vp.to_json({"loss": jnp.float32(jnp.nan), "hits": jnp.array([3, 4])}))
        {"loss":"NaN","hits":{"__array__":true,"dtype":"int32","data":[3,4]}}
    """
    return dump(tree, Style(bool(indent), tag_scalars, default=default)).decode()


@overload
def from_json(
    text: str | bytes,
    /,
    template: EllipsisType = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Tree: ...
@overload
def from_json(
    text: str | bytes,
    /,
    template: T,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
) -> T: ...
def from_json(
    text: str | bytes,
    /,
    template: Tree = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Tree:
    """Read JSON into the structure, shapes and dtypes of a template.

    Args:
        text: The JSON itself. For a file, use `read_json`.
        template: A tree, concrete or abstract, that says what comes back. `...`, as the
            whole or as a leaf, takes whatever is stored there.
        cast: Convert stored dtypes. Numbers may round to a float; any other change is an error.
        allow_missing: Keep the template's value where nothing is stored; for `...`, `None`.
        allow_extra: Ignore what the template has no place for.
        max_bytes: The longest text to accept; 1 GiB by default.

    Raises:
        FormatError: If the text is not JSON, holds a malformed array, or is past a limit.
        MismatchError: If its paths, shapes, dtypes or values do not fit the template.

    Examples:
        >>> vp.from_json('{"loss": 0.25, "tags": ["a"]}', {"loss": jnp.float16(0), "tags": ...})
        {'loss': Array(0.25, dtype=float16), 'tags': ['a']}
    """
    document = parse_text(text, max_bytes)
    return load(document, template, Options(cast, allow_missing, allow_extra))


def parse_text(text: str | bytes, max_bytes: int = MAX_BYTES) -> Json:
    """Parse what a caller passed as JSON text, and notice when it is something else."""
    if not isinstance(text, str | bytes | bytearray):
        is_file = isinstance(text, os.PathLike) or hasattr(text, "read")
        advice = "For a file, use read_json() with its path." if is_file else ""
        raise FormatError(f"expected JSON text first, found {brief(text)}. {advice}".strip())
    check_size(len(text), max_bytes)
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    check_size(len(data), max_bytes)
    try:
        return parse(data)
    except FormatError as error:
        if re.fullmatch(rb'[^"{\[\n]{0,1000}(\.[A-Za-z]{2,5}|[/\\]\w+)', data):
            raise FormatError(f"{error} This looks like a file name: use read_json().") from None
        raise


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
