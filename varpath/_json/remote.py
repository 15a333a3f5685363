"""Reading, replacing and appending to a file of an fsspec driver."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from varpath._json.log_ends import PEEK, check_start, fresh_line

FileSystem = Any  # fsspec.AbstractFileSystem, which has no annotations.

# fsspec has no way to ask a driver these things, and some overwrite when asked to append.
REALLY_APPEND = frozenset({"memory", "sftp", "ssh", "smb", "hdfs", "arrow_hdfs", "webhdfs"})
REPLACE_ATOMICALLY = frozenset({"s3", "s3a", "gs", "gcs", "abfs", "az"})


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
        """Add a line, with the driver's own append if it has a real one."""
        if self.protocols.isdisjoint(REALLY_APPEND):
            old = self._old_contents()
            kept = old or b""
            check_start(kept[:PEEK])
            self._rewrite(old, kept + fresh_line(kept[-PEEK:]) + line)
            return
        try:
            size = self.store.size(self.path)
        except FileNotFoundError:
            self._rewrite(None, line)
            return
        check_start(self.store.cat_file(self.path, 0, min(size, PEEK)))
        tail = self.store.cat_file(self.path, max(size - PEEK, 0), size)
        with self.store.open(self.path, "ab") as stream:
            stream.write(fresh_line(tail) + line)
        self._forget()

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
            # That leaves the copy of `simplecache`, which keeps no list of its files.
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self.system.storage[-1], self.system.hash_name(self.path)))
