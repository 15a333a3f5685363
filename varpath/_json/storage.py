"""Reading and replacing a file or a URL, so that no failure loses stored data."""

import contextlib
import errno
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import brief
from varpath._core.files import if_supported, local_path, sync
from varpath._json.parser import check_size

READ_BYTES = 2**20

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

    def replace(self, data: bytes) -> None:
        """Write a new file beside the old, and rename it into place."""
        if self.wrote_to_stream(data):
            return
        mode = self._mode()
        if mode is not None and not os.access(self.path, os.W_OK):  # Renaming would ignore this.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self.path)
        self.make_folder()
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

    def make_folder(self) -> None:
        """Create the folder that the file lies in."""
        os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)

    def _mode(self) -> int | None:
        try:
            return os.stat(self.path).st_mode
        except FileNotFoundError:
            return None

    def wrote_to_stream(self, data: bytes) -> bool:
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


def _descriptor(path: str) -> int | None:
    """Return the number of the open file that a name such as `/dev/stdout` stands for."""
    name = os.path.abspath(path)
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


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

    def _contents(self, system: FileSystem) -> bytes:
        # s3fs fetches a long file in several requests, unless it is asked for a range.
        if "s3" in self.protocols and system.size(self.path):
            return bytes(system.cat_file(self.path, start=0))
        return bytes(system.cat_file(self.path))

    def replace(self, data: bytes) -> None:
        """Write new contents."""
        is_safe = bool(self.protocols & REPLACE_ATOMICALLY)
        self.rewrite(None if is_safe else self.old_contents(), data)

    def old_contents(self) -> bytes | None:
        """Return what the store holds now, or `None` if there is no such file."""
        try:
            return self._contents(self.store)
        except FileNotFoundError:  # Not `exists`, which says no for any error, even a timeout.
            return None

    def rewrite(self, old: bytes | None, new: bytes) -> None:
        """Write new contents, and put the old ones back if that fails."""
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
            if self.old_contents() == old:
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


def locate(file: File, options: StorageOptions, *, writing: bool) -> LocalFile | RemoteFile:
    """Return the local or remote file that a name or a URL stands for."""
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
    place = locate(file, options, writing=False)
    return b"".join(within_limit(place, place.chunks(), max_bytes))


def within_limit(
    place: LocalFile | RemoteFile, chunks: Iterator[bytes], max_bytes: int
) -> Iterator[bytes]:
    """Yield a file's chunks, and count them too, since a pipe has no size to check."""
    check_size(place.size(), max_bytes)
    total = 0
    for chunk in chunks:
        total += len(chunk)
        check_size(total, max_bytes)
        yield chunk


def write_bytes(file: File, options: StorageOptions, data: bytes) -> None:
    """Replace a file's contents, so that a reader sees all of the old or all of the new."""
    locate(file, options, writing=True).replace(data)
