"""What the readers and writers of files share."""

import collections
import contextlib
import errno
import os
import re
from collections.abc import Iterator

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import brief
from varpath._core.types import T

# How a file system says that it does not do something at all, as some network ones do.
_UNSUPPORTED = {
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EINVAL,
    errno.ENOLCK,
    errno.EPERM,
    errno.EACCES,
    524,  # ENOTSUPP, which is internal to Linux, but leaks from Lustre and NFS.
}


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """Go on if the file system cannot lock, sync or set modes at all."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def local_path(file: str | os.PathLike[str]) -> str:
    """Return the path that a local file's name stands for."""
    name = os.fspath(file)
    if match := re.match(r"((?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+):[/\\](?!/)", name):
        raise VarpathError(
            f"{name!r} looks like a URL that has lost a slash, as pathlib makes it. Pass it as "
            f"text that starts with '{match[1]}://'. For a local folder of that name, pass an "
            "absolute path."
        )
    return os.path.expanduser(name)


def sync(path: str | os.PathLike[str]) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    # Windows syncs only what is open for writing, and does not open folders at all.
    with if_supported():
        descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def unique_keys(pairs: list[tuple[str, T]]) -> dict[str, T]:
    """Build a JSON object for `json.loads`, which by itself keeps the last of two equal keys."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((key, count),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {brief(key)} {count} times. Keep one")
    return entries
