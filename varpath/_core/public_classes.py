"""Classes that are pickled under their public names, so that their modules are free to move."""

import abc
import copyreg
import pkgutil


class PublicClass(abc.ABCMeta):
    """The type of each public class. It is an `ABCMeta`, so that a subclass may be abstract.

    Setting a class's `__module__` would do the same for pickles, but `inspect.getsource`, and so
    IPython's `??`, would then look for the class in the wrong file.
    """


def _by_name(cls: PublicClass) -> str | tuple[object, tuple[str]]:
    if not cls.__module__.startswith("varpath."):  # A user's subclass.
        return cls.__qualname__
    return pkgutil.resolve_name, (f"varpath:{cls.__name__}",)


copyreg.pickle(PublicClass, _by_name)  # type: ignore[arg-type]
