"""Trees to and from JSON files, and logs with one record a line."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, TypeVar, overload

from varpath._dump import dump
from varpath._encode import Style
from varpath._errors import FormatError, MismatchError, VarpathError
from varpath._format import MAX_BYTES
from varpath._load import load
from varpath._parse import parse
from varpath._storage import File, StorageOptions, append_line, check_file, read_bytes, write_bytes

T = TypeVar("T")


def write_json(
    file: File,
    tree: Any,
    /,
    *,
    indent: bool = False,
    tag_scalars: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a tree to a JSON file. A local file is replaced atomically.

    Args:
        file: A path, or a URL that fsspec can open.
        tree: Any pytree of arrays, numbers, text and `None`.
        indent: As in `to_json`.
        tag_scalars: As in `to_json`.
        storage_options: Options for the URL's file system, such as credentials.

    Raises:
        FormatError: As `to_json` does, before the file is touched.
        OSError: If the write fails. The old file is then whole.

    Examples:
        >>> vp.write_json("metrics.json", {"accuracy": jnp.float32(0.9)})
        >>> vp.read_json("metrics.json")
        {'accuracy': 0.9}
    """
    check_file(file)
    write_bytes(file, storage_options, dump(tree, Style(bool(indent), tag_scalars)) + b"\n")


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
) -> Any: ...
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
    template: Any = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> Any:
    """Read a JSON file into a template, with the options and errors of `from_json`.

    `file` and `storage_options` are as in `write_json`.

    Examples:
        >>> vp.write_json("metrics.json", {"accuracy": 0.9})
        >>> vp.read_json("metrics.json", {"accuracy": jnp.float32(0)})
        {'accuracy': Array(0.9, dtype=float32)}
    """
    with naming(file):
        document = parse(read_bytes(file, storage_options, max_bytes))
        return load(
            document, template, cast=cast, allow_missing=allow_missing, allow_extra=allow_extra
        )


def append_jsonl(
    file: File,
    tree: Any,
    /,
    *,
    indent: bool = False,
    tag_scalars: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Add a tree to a log, as one whole line. Several processes may append to one local file.

    Args:
        file: A path, or a URL that fsspec can open. It is created if need be.
        tree: The record.
        indent: Must be false: a record is one line.
        tag_scalars: As in `to_json`.
        storage_options: Options for the URL's file system, such as credentials.

    Raises:
        FormatError: As `to_json` does, before the file is touched.

    Examples:
        >>> for step in range(2):
        ...     vp.append_jsonl("log.jsonl", {"step": step})
        >>> vp.read_jsonl("log.jsonl")
        [{'step': 0}, {'step': 1}]
    """
    check_file(file)
    if indent:
        raise VarpathError("a record of a log is one line, so it cannot be indented.")
    append_line(file, storage_options, dump(tree, Style(tag_scalars=tag_scalars)) + b"\n")


@overload
def read_jsonl(
    file: File,
    /,
    template: EllipsisType = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[Any]: ...
@overload
def read_jsonl(
    file: File,
    /,
    template: T,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[T]: ...
def read_jsonl(
    file: File,
    /,
    template: Any = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[Any]:
    """Read every whole record of a log into a template, with the options of `read_json`.

    A line that a crash cut short is skipped, with a `UserWarning` that gives its number.

    Raises:
        FormatError: If any other line is not JSON, or the file is past a limit.
        MismatchError: If a record does not fit the template.

    Examples:
        >>> vp.append_jsonl("losses.jsonl", {"loss": 2})
        >>> vp.read_jsonl("losses.jsonl", {"loss": 0.0})
        [{'loss': 2.0}]
    """
    with naming(file):
        lines = read_bytes(file, storage_options, max_bytes).splitlines()
    options = {"cast": cast, "allow_missing": allow_missing, "allow_extra": allow_extra}
    records, torn = [], []
    for number, line in enumerate(lines, 1):
        with naming(f"{file}, line {number}"):
            try:
                document = parse(line, number)
            except FormatError as error:
                if not line.decode("utf-8-sig", "replace").strip():
                    continue
                if not _is_cut_short(line):
                    raise FormatError(f"{error} {_WHAT_A_LOG_IS}") from None
                torn.append(number)
            else:
                records.append(load(document, template, **options))
    for number in torn:
        warnings.warn(f"{file}, line {number}: skipped a record that was cut short", stacklevel=2)
    return records


_WHAT_A_LOG_IS = "JSON Lines is UTF-8 with a whole value a line; for one document, use read_json()."


def _is_cut_short(line: bytes) -> bool:
    """Tell whether a line is the start of a record, as opposed to something else altogether."""
    # After a power cut, some file systems leave zeros where the rest would have been.
    text = line.rstrip(b"\0").decode("utf-8-sig", "replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            return True
        rest = text[error.pos :]  # What is left may only be the start of one literal or number.
        literals = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
        partial = re.fullmatch(r"\.|[eE][+-]?|\\?u[0-9a-fA-F]{0,4}\\?", rest) and error.pos
        return bool(partial) or any(literal.startswith(rest) for literal in literals)
    except (ValueError, RecursionError):
        pass
    return False


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Say which file a refusal of contents is about."""
    try:
        yield
    except (FormatError, MismatchError) as error:
        raise type(error)(f"{source}: {error}") from None
