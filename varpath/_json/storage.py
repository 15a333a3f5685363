"""Reading, replacing and appending to a file or a URL, so that no failure loses stored data."""

import contextlib
import errno
import io
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from varpath._core.errors import FormatError, VarpathError, brief, warn
from varpath._core.files import if_supported, local_path, sync
from varpath._json.lines import PEEK, check_start, fresh_line, is_cut_short, zeros_after_record
from varpath._json.parse import check_size

READ_BYTES = 2**20
MAX_SHOWN = 1000  # Characters of a removed half line, in the warning about it.

FileSystem = Any  # fsspec.AbstractFileSystem, which has no annotations.

# fsspec has no way to ask a driver whether a failed write leaves the old contents.
REPLACE_ATOMICALLY = frozenset({"s3", "s3a"})

File = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")  # Drivers may be chained.


class LocalFile:
    """A path on this machine."""

    def __init__(self, path: str) -> None:
        self.path = path

    def size(self) -> int:
        """Return the length; 0 for a pipe."""
        return os.stat(self.path).st_size

    def chunks(self) -> Iterator[bytes]:
        """Yield the contents."""
        with open(self.path, "rb") as stream:
            while chunk := stream.read(READ_BYTES):
                yield chunk

    def log_chunks(self) -> Iterator[bytes]:
        """Yield the contents as they were at a moment when nobody was appending."""
        if not os.path.isfile(self.path):
            yield from self.chunks()
            return
        with open(self.path, "rb") as stream:
            with _locked(stream, exclusive=False):
                # Whole lines never change, but the next append may remove an unfinished one.
                remaining, unfinished = _unfinished_line(stream)
            stream.seek(0)
            while chunk := stream.read(min(READ_BYTES, remaining)):
                remaining -= len(chunk)
                yield chunk
            yield unfinished

    def replace(self, data: bytes) -> None:
        """Write a new file beside the old, and rename it into place."""
        if self._wrote_to_stream(data):
            return
        mode = self._mode()
        if mode is not None and not os.access(self.path, os.W_OK):  # Renaming would ignore this.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self.path)
        self._make_folder()
        target = os.path.realpath(self.path)
        temporary = os.path.join(os.path.dirname(target), f".varpath-{os.urandom(8).hex()}.tmp")
        try:
            with open(temporary, "xb") as stream:
                if mode is not None:
                    with if_supported():
                        os.chmod(temporary, stat.S_IMODE(mode))
                stream.write(data)
                stream.flush()
                with if_supported():
                    os.fsync(stream.fileno())
            os.replace(temporary, target)
            with contextlib.suppress(OSError):  # An error would say that the old file is there.
                sync(os.path.dirname(target))
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None  # The caller's name.
        finally:
            with contextlib.suppress(OSError):
                os.remove(temporary)

    def append(self, line: bytes) -> None:
        """Add a line under a lock, in place of any half line that a crash has left."""
        if self._wrote_to_stream(line):
            return
        self._make_folder()
        with open(self.path, "a+b", buffering=0) as stream, _locked(stream) as is_locked:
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
            warn(f"{self.path}: removed a last record that was cut short: {shown}")

    def _make_folder(self) -> None:
        os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)

    def _mode(self) -> int | None:
        try:
            return os.stat(self.path).st_mode
        except FileNotFoundError:
            return None

    def _wrote_to_stream(self, data: bytes) -> bool:
        """Write to a pipe, a device or an open descriptor, none of which may be replaced."""
        descriptor = _descriptor(self.path)
        if descriptor is not None:
            # Not by name: that would open the file behind a redirection again, at its start.
            for text_stream in filter(None, (sys.stdout, sys.stderr)):
                text_stream.flush()
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
            return True
        mode = self._mode()
        if mode is None or stat.S_ISREG(mode):
            return False
        with open(self.path, "wb") as stream:
            stream.write(data)
        return True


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


def _descriptor(path: str) -> int | None:
    """Return the number of the open file that a name such as `/dev/stdout` stands for."""
    name = os.path.abspath(path)
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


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


class RemoteFile:
    """A path in an fsspec file system."""

    def __init__(self, system: FileSystem, path: str) -> None:
        self.system = system
        self.path = path
        # A cache in front of the driver would show an old log to append to, so writes go past it.
        self.is_cached = hasattr(type(system), "pop_from_cache")
        self.store = system.fs if self.is_cached else system
        protocol = self.store.protocol
        self.protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self.store.invalidate_cache(path)  # Another process may have written since a listing.

    def size(self) -> int:
        """Return the length, or 0 if the driver does not know it."""
        return int(self.system.size(self.path) or 0)

    def chunks(self) -> Iterator[bytes]:
        """Yield the contents, from one request: between two, another process may replace them."""
        yield self._contents(self.system)

    log_chunks = chunks

    def _contents(self, system: FileSystem) -> bytes:
        # s3fs fetches a long file in several requests, unless it is asked for a range.
        if "s3" in self.protocols and system.size(self.path):
            return bytes(system.cat_file(self.path, start=0))
        return bytes(system.cat_file(self.path))

    def replace(self, data: bytes) -> None:
        """Write new contents."""
        is_safe = bool(self.protocols & REPLACE_ATOMICALLY)
        self._rewrite(None if is_safe else self._old_contents(), data)

    def append(self, line: bytes) -> None:
        """Add a line by writing the log again, since some drivers overwrite when they append."""
        old = self._old_contents()
        kept = old or b""
        check_start(io.BytesIO(kept))
        self._rewrite(old, kept + fresh_line(kept[-PEEK:]) + line)

    def _old_contents(self) -> bytes | None:
        try:
            return self._contents(self.store)
        except FileNotFoundError:  # Not `exists`, which says no for any error, even a timeout.
            return None

    def _rewrite(self, old: bytes | None, new: bytes) -> None:
        try:
            self.store.pipe_file(self.path, new)
        except BaseException as error:
            if old and self.protocols.isdisjoint(REPLACE_ATOMICALLY):
                self._restore(old, error)
            raise
        finally:
            self._forget()

    def _restore(self, old: bytes, failure: BaseException) -> None:
        """Put back what a failed write may have truncated, or else keep it on this machine."""
        with contextlib.suppress(Exception):
            if self._old_contents() == old:
                return
        try:
            self.store.pipe_file(self.path, old)
        except Exception:
            name = os.path.basename(self.path)
            with tempfile.NamedTemporaryFile(suffix=f"-{name}", delete=False) as copy:
                copy.write(old)
            failure.add_note(f"{self.path} may be damaged. What it held is in {copy.name}.")

    def _forget(self) -> None:
        if self.is_cached:
            self.system.pop_from_cache(self.path)
            # `simplecache` keeps no list of its files, so that call leaves its copy in place. The
            # only public way to drop the copy is `clear_cache`, which would also delete every
            # other file that the user has cached. So we remove this one by its hashed name.
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self.system.storage[-1], self.system.hash_name(self.path)))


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
        return LocalFile(local_path(name))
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
    return LocalFile(path)


def is_stream(file: File) -> bool:
    """Tell whether a file is a pipe or a device, which can be read only once."""
    check_file(file)
    path = local_path(os.fspath(file).removeprefix("file://"))
    return os.path.exists(path) and not os.path.isfile(path)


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
    chunks = place.log_chunks() if is_log else place.chunks()
    for chunk in chunks:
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
