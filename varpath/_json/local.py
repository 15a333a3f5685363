"""Reading, replacing and appending to a local file, so that no failure loses a stored record."""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import IO

from varpath._json.log_ends import PEEK, check_start, fresh_line

READ_BYTES = 2**20

# How a file system says that it does not do something at all, as some network ones do.
_UNSUPPORTED = {
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EINVAL,
    errno.ENOLCK,
    errno.EPERM,
    errno.EACCES,
}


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
                remaining = os.fstat(stream.fileno()).st_size
            while chunk := stream.read(min(READ_BYTES, remaining)):
                remaining -= len(chunk)
                yield chunk

    def replace(self, data: bytes) -> None:
        """Write a new file beside the old, and rename it into place."""
        if self._wrote_to_stream(data):
            return
        mode = self._mode()
        if mode is not None and not os.access(self.path, os.W_OK):  # Renaming would ignore this.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), self.path)
        target = os.path.realpath(self.path)
        temporary = os.path.join(os.path.dirname(target), f".varpath-{os.urandom(8).hex()}.tmp")
        try:
            with open(temporary, "xb") as stream:
                if mode is not None:
                    with _if_supported():
                        os.chmod(temporary, stat.S_IMODE(mode))
                stream.write(data)
                stream.flush()
                with _if_supported():
                    os.fsync(stream.fileno())
            os.replace(temporary, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None  # The caller's name.
        finally:
            with contextlib.suppress(OSError):
                os.remove(temporary)

    def append(self, line: bytes) -> None:
        """Add a line under a lock. If that fails, take back what was written of it."""
        if self._wrote_to_stream(line):
            return
        with open(self.path, "a+b", buffering=0) as stream, _locked(stream) as is_locked:
            stream.seek(0)
            check_start(stream.read(PEEK))
            end = stream.seek(0, os.SEEK_END)
            stream.seek(max(end - PEEK, 0))
            data = memoryview(fresh_line(stream.read(PEEK)) + line)
            try:
                while data:
                    data = data[stream.write(data) :]
            except BaseException:
                if is_locked:  # Otherwise the bytes past `end` may be another writer's.
                    with contextlib.suppress(OSError):
                        stream.truncate(end)
                raise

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


def _descriptor(path: str) -> int | None:
    """Return the number of the open file that a name such as `/dev/stdout` stands for."""
    name = os.path.abspath(path)
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(match[1])
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextlib.contextmanager
def _locked(stream: IO[bytes], *, exclusive: bool = True) -> Iterator[bool]:
    """Keep appenders out, where the file system can; yield whether it could."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl  # Not on Windows.

    is_locked = False
    with _if_supported():
        fcntl.flock(stream, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        is_locked = True
    try:
        yield is_locked
    finally:
        if is_locked:  # Closing is not enough: a child forked meanwhile has the file open too.
            with contextlib.suppress(OSError):
                fcntl.flock(stream, fcntl.LOCK_UN)
