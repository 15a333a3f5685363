"""What the writers of files share."""

import contextlib
import errno
from collections.abc import Iterator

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
