"""The errors and the warning."""

import inspect
import operator
import warnings
from typing import Any, TypeVar

from varpath._core.errors.messages import escaped, printable_lines

ErrorT = TypeVar("ErrorT", bound=Exception)

_LIBRARIES = ("varpath", "jax", "contextlib")


class _JoinedClass:
    """Is pickled as a new class with the same bases, so that it does not name its module."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        members = {"__module__": "varpath", "__str__": Exception.__str__}
        return type, (self.cls.__name__, self.cls.__bases__, members)


class VarpathError(Exception):
    """The base of every error. It is raised itself when an argument is of the wrong kind."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable_lines(x) if isinstance(x, str) else x for x in args))

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        # A few errors are of two classes at once. The class that joins them has no public name.
        is_joined = cls.__module__.partition(".")[0] == "varpath" and cls not in _PUBLIC
        if not is_joined:
            return cls, self.args, vars(self)
        return operator.call, (_JoinedClass(cls), *self.args), vars(self)


class NoMatchError(VarpathError, LookupError):
    """A path, pattern, class or rule matches nothing."""


class MismatchError(VarpathError, ValueError):
    """Trees, or a tree and a vector or document, disagree in paths, shapes, dtypes or values."""


class FormatError(VarpathError, ValueError):
    """A tree or a document is malformed, cannot be stored, or is past a limit."""


_PUBLIC = (VarpathError, NoMatchError, MismatchError, FormatError)


def shown_as_first_base(cls: type[ErrorT]) -> type[ErrorT]:
    """Give a class that joins two errors the name of the first, which users can catch."""
    cls.__module__ = "varpath"
    cls.__name__ = cls.__qualname__ = cls.__bases__[0].__name__
    return cls


@shown_as_first_base
class IdleRuleError(NoMatchError, MismatchError):
    """A rule wins nothing, which usually leaves two sides mismatched as well."""


class VarpathWarning(UserWarning):
    """Some input was rightly skipped or removed, such as a line that a crash cut short."""


def warn(message: str) -> None:
    """Issue a `VarpathWarning` at the caller's line, however deep in varpath or JAX we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(escaped(message), VarpathWarning, stacklevel=level)
