"""Logs: files with one record a line."""

from types import EllipsisType
from typing import overload

from varpath._core.errors import VarpathError, warn
from varpath._core.filling import Options
from varpath._core.types import T, Tree
from varpath._json.dump import dump
from varpath._json.encode import Default, Style
from varpath._json.files import errors_naming
from varpath._json.format import MAX_BYTES
from varpath._json.lines import read_batches
from varpath._json.load import load_quietly
from varpath._json.storage import File, StorageOptions, append_line, check_file


def append_jsonl(
    file: File,
    tree: Tree,
    /,
    *,
    indent: bool = False,
    tag_scalars: bool = False,
    storage_options: StorageOptions = None,
    default: Default = None,
) -> None:
    """Add a tree to a log, as one whole line. Several processes may append to one local file.

    Args:
        file: A path, or a URL that fsspec can open. It is created if need be.
        tree: The record.
        indent: Must be false: a record is one line.
        tag_scalars: As in `to_json`.
        storage_options: Options for the URL's file system, such as credentials.
        default: As in `to_json`.

    Raises:
        FormatError: As `to_json` does, before the file is touched; or if the file is
            something other than a log, such as a compressed one.
        OSError: If the write fails. The earlier records are then whole.

    Examples:
        >>> for step in range(2):
        ...     vp.append_jsonl("log.jsonl", {"step": step})
        >>> vp.read_jsonl("log.jsonl")
        [{'step': 0}, {'step': 1}]
    """
    check_file(file)
    if indent:
        raise VarpathError("a record of a log is one line, so it cannot be indented.")
    style = Style(tag_scalars=tag_scalars, default=default)
    append_line(file, storage_options, dump(tree, style) + b"\n")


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
) -> list[Tree]: ...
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
    template: Tree = ...,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    max_bytes: int = MAX_BYTES,
    storage_options: StorageOptions = None,
) -> list[Tree]:
    """Read every whole record of a log into a template, with the options of `read_json`.

    A line that a crash cut short is skipped, with a `VarpathWarning` that gives its number.

    Raises:
        FormatError: If any other line is not JSON, or the file is past a limit.
        MismatchError: If a record does not fit the template.

    Examples:
        >>> vp.append_jsonl("losses.jsonl", {"loss": 2})
        >>> vp.read_jsonl("losses.jsonl", {"loss": 0.0})
        [{'loss': 2.0}]
    """
    options = Options(cast, allow_missing, allow_extra)
    records: list[Tree] = []
    complaints = []
    for batch in read_batches(file, storage_options, max_bytes):
        if template is ...:
            records += batch.decoded(file)
            continue
        for number, document in zip(batch.numbers, batch.documents, strict=True):
            with errors_naming(f"{file}, line {number}"):
                record, unused = load_quietly(document, template, options)
            records.append(record)
            complaints.append(unused)
    if complaints and all(complaints):  # A header, say, may rightly have nothing for the template.
        warn(f"{file}: {complaints[0]}")
    return records
