"""Appending to a log's file and reading it, while other processes may append too."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import IO

from varpath._core.errors.exceptions import FormatError, warn
from varpath._core.files import if_supported
from varpath._json.storage import (
    READ_BYTES,
    File,
    LocalFile,
    RemoteFile,
    StorageOptions,
    locate,
    within_limit,
)
from varpath._logs.lines import PEEK, check_start, fresh_line, is_cut_short, zeros_after_record

MAX_SHOWN = 1000  # Characters of a removed half line, in the warning about it.


def _unfinished_line(stream: IO[bytes]) -> tuple[int, bytes]:
    """Return where the last whole line of a file ends, and what follows it."""
    start = stream.seek(0, os.SEEK_END)
    pieces: list[bytes] = []
    while start:
        size = min(start, READ_BYTES if pieces else PEEK)
        stream.seek(start - size)
        block = stream.read(size)
        pieces.append(block[max(block.rfind(b"\n"), block.rfind(b"\r")) + 1 :])
        start -= len(pieces[-1])
        if len(pieces[-1]) < size:
            break
    return start, b"".join(reversed(pieces))


def _write_or_take_back(stream: IO[bytes], line: bytes, *, may_take_back: bool) -> None:
    """Append a line. If that fails, remove what was written of it."""
    end = stream.seek(0, os.SEEK_END)
    data = memoryview(line)
    try:
        while data:
            data = data[stream.write(data) :]
    except BaseException:
        if may_take_back:  # Otherwise the bytes past `end` may be another writer's.
            with contextlib.suppress(OSError):
                stream.truncate(end)
        raise


@contextlib.contextmanager
def _locked(stream: IO[bytes], *, exclusive: bool = True) -> Iterator[bool]:
    """Keep appenders out, where the file system can; yield whether it could."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl  # Not on Windows.

    is_locked = False
    with if_supported():
        fcntl.flock(stream, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        is_locked = True
    try:
        yield is_locked
    finally:
        if is_locked:  # Closing is not enough: a child forked meanwhile has the file open too.
            with contextlib.suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_UN)


def read_chunks(file: File, options: StorageOptions, max_bytes: int) -> Iterator[bytes]:
    """Read a log in pieces, since it may be long."""
    place = locate(file, options, writing=False)
    chunks = _local_chunks(place) if isinstance(place, LocalFile) else place.chunks()
    return within_limit(place, chunks, max_bytes)


def append_line(file: File, options: StorageOptions, line: bytes) -> None:
    """Add a line, on a fresh one if the file's last was cut short."""
    place = locate(file, options, writing=True)
    try:
        if isinstance(place, LocalFile):
            _append_locally(place, line)
        else:
            _append_remotely(place, line)
    except FormatError as error:
        raise FormatError(f"cannot append to {file}: {error}") from None


def _local_chunks(place: LocalFile) -> Iterator[bytes]:
    """Yield the contents as they were at a moment when nobody was appending."""
    if not os.path.isfile(place.path):
        yield from place.chunks()
        return
    with open(place.path, "rb") as stream:
        with _locked(stream, exclusive=False):
            # Whole lines never change, but the next append may remove an unfinished one.
            remaining, unfinished = _unfinished_line(stream)
        stream.seek(0)
        while chunk := stream.read(min(READ_BYTES, remaining)):
            remaining -= len(chunk)
            yield chunk
        yield unfinished


def _append_locally(place: LocalFile, line: bytes) -> None:
    """Add a line under a lock, in place of any half line that a crash has left."""
    if place.wrote_to_stream(line):
        return
    place.make_folder()
    with open(place.path, "a+b", buffering=0) as stream, _locked(stream) as is_locked:
        check_start(stream)
        start, unfinished = _unfinished_line(stream)
        # Without the lock, the half line may be one that another process is still writing.
        removed = b""
        if is_locked and unfinished.strip() and is_cut_short(unfinished):
            removed = b"\0" * zeros_after_record(unfinished) or unfinished
            unfinished = unfinished.removesuffix(removed)
            stream.truncate(start + len(unfinished))
        _write_or_take_back(stream, fresh_line(unfinished) + line, may_take_back=is_locked)
    if removed:
        text = removed.decode(errors="replace")
        shown = repr(text[:MAX_SHOWN]) + ("..." if len(text) > MAX_SHOWN else "")
        warn(f"{place.path}: removed a last record that was cut short: {shown}")


def _append_remotely(place: RemoteFile, line: bytes) -> None:
    """Add a line by writing the log again, since some drivers overwrite when they append."""
    old = place.old_contents()
    kept = old or b""
    check_start(io.BytesIO(kept))
    place.rewrite(old, kept + fresh_line(kept[-PEEK:]) + line)
