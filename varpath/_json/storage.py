"""Bytes to and from a file name or a URL."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from varpath._core.errors import FormatError, VarpathError, brief
from varpath._json.local import LocalFile
from varpath._json.parse import check_size
from varpath._json.remote import RemoteFile

File = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")  # Drivers may be chained.


def check_file(file: object) -> None:
    """Notice swapped arguments, and JSON text given as a file name."""
    if not isinstance(file, str | os.PathLike):
        raise VarpathError(f"the file name or URL comes first, but found {brief(file)} there.")
    if isinstance(file, str) and re.match(r'\s*\{\s*"', file):
        raise VarpathError(f"{brief(file)} is JSON text, not a file name: use from_json().")


def _locate(file: File, options: StorageOptions, *, writing: bool) -> LocalFile | RemoteFile:
    check_file(file)
    name = os.fspath(file)
    if writing and name.endswith(("/", os.sep, "/.")):
        raise VarpathError(f"{name!r} names a folder. Add the file's name.")
    if not _URL.match(name):
        return LocalFile(name)
    try:
        import fsspec  # Optional, and slow to import.

        system, path = fsspec.core.url_to_fs(name, **(options or {}))
    except (ImportError, ValueError) as error:
        raise VarpathError(
            f"cannot open {name}: {error}. URLs need varpath's extra `cloud`, and a scheme "
            "that fsspec knows."
        ) from error
    if not isinstance(system, fsspec.get_filesystem_class("file")):
        return RemoteFile(system, path)
    if writing and system.auto_mkdir:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return LocalFile(path)


def read_bytes(file: File, options: StorageOptions, max_bytes: int) -> bytes:
    """Read a whole file, unless it is longer than `max_bytes`."""
    return b"".join(read_chunks(file, options, max_bytes, is_log=False))


def read_chunks(
    file: File, options: StorageOptions, max_bytes: int, *, is_log: bool = True
) -> Iterator[bytes]:
    """Read a file in pieces, since a pipe has no size to check and a log may be long."""
    place = _locate(file, options, writing=False)
    check_size(place.size(), max_bytes)
    total = 0
    for chunk in place.log_chunks() if is_log else place.chunks():
        total += len(chunk)
        check_size(total, max_bytes)
        yield chunk


def write_bytes(file: File, options: StorageOptions, data: bytes) -> None:
    """Replace a file's contents, so that a reader sees all of the old or all of the new."""
    _locate(file, options, writing=True).replace(data)


def append_line(file: File, options: StorageOptions, line: bytes) -> None:
    """Add a line, on a fresh one if the file's last was cut short."""
    place = _locate(file, options, writing=True)
    try:
        place.append(line)
    except FormatError as error:
        raise FormatError(f"cannot append to {file}: {error}") from None
