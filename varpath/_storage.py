"""Bytes to and from local files and URLs."""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Mapping
from typing import IO, Any

from varpath._errors import VarpathError, brief
from varpath._parse import check_size

File = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_CHUNK = 2**24


def check_file(file: object) -> None:
    """Notice swapped arguments, and JSON text given as a file name."""
    if not isinstance(file, str | os.PathLike):
        raise VarpathError(f"the file name or URL comes first, but found {brief(file)} there.")
    if isinstance(file, str) and re.match(r'\s*\{\s*"', file):
        raise VarpathError(f"{brief(file)} is JSON text, not a file name: use from_json().")


def _locate(file: File, options: StorageOptions) -> tuple[Any, str]:
    """Return the fsspec file system, or `None` for the local one, and the path in it."""
    check_file(file)
    name = os.fspath(file)
    if not _URL.match(name):
        return None, name
    try:
        import fsspec  # Optional, and slow to import.

        system, path = fsspec.core.url_to_fs(name, **(options or {}))
    except (ImportError, ValueError) as error:
        raise VarpathError(
            f"cannot open {name}: {error}. URLs need varpath's extra `cloud`, and a scheme "
            "that fsspec knows."
        ) from error
    system.invalidate_cache(path)  # Another process may have written since the last listing.
    is_local = isinstance(system, fsspec.get_filesystem_class("file"))
    return None if is_local else system, path


def read_bytes(file: File, options: StorageOptions, max_bytes: int) -> bytes:
    """Read a whole file, unless it is longer than `max_bytes`."""
    system, path = _locate(file, options)
    check_size((system.size(path) or 0) if system else os.stat(path).st_size, max_bytes)
    chunks, total = [], 0
    with (system.open if system else open)(path, "rb") as stream:
        # In pieces, since a pipe has no size and a log may grow.
        while chunk := stream.read(_CHUNK):
            chunks.append(chunk)
            total += len(chunk)
            check_size(total, max_bytes)
    return b"".join(chunks)


def write_bytes(file: File, options: StorageOptions, data: bytes) -> None:
    """Replace a file's contents, so that a reader sees all of the old or all of the new."""
    system, path = _locate(file, options)
    if system:
        system.pipe_file(path, data)
        return
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if mode is not None and not stat.S_ISREG(mode):  # A pipe or a device must not be replaced.
        with open(path, "wb") as stream:
            stream.write(data)
        return
    if mode is not None and not os.access(path, os.W_OK):  # Renaming would ignore this.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".varpath-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as stream:
            if mode is not None:
                os.chmod(temporary, stat.S_IMODE(mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None  # Name the caller's file.
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def append_line(file: File, options: StorageOptions, line: bytes) -> None:
    """Add a line, on a fresh one if the file's last was cut short."""
    system, path = _locate(file, options)
    if system:  # Object stores cannot append, and some of them overwrite when asked to.
        old = system.cat_file(path) if system.exists(path) else b""
        system.pipe_file(path, old + _line_break_after(old[-1:]) + line)
        return
    with open(path, "a+b") as stream:
        _lock(stream)
        stream.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
        stream.write(_line_break_after(stream.read(1)) + line)


def _line_break_after(last_byte: bytes) -> bytes:
    return b"" if last_byte in (b"", b"\n") else b"\n"


def _lock(stream: IO[bytes]) -> None:
    """Keep other appenders out until the file is closed."""
    if sys.platform != "win32":
        import fcntl  # Not on Windows.

        fcntl.flock(stream, fcntl.LOCK_EX)
