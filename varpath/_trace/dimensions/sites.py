"""Where an equation lies in a jaxpr, and which code wrote it."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

_LIBRARIES = (
    "jax",
    "flax",
    "equinox",
    "haiku",
    "optax",
    "chex",
    "einops",
    "opt_einsum",
    "keras",
    "varpath",
)

# JAX's own means: the functions in each of its files, and those of their names after a `_`.
_MEANS = {
    ("numpy", "reductions.py"): {"mean", "var", "std", "average", "nanmean", "nanvar", "nanstd"},
    ("nn", "functions.py"): {"logmeanexp"},
    ("lax", "parallel.py"): {"pmean"},
}


class Site(NamedTuple):
    """An equation of a jaxpr, and the call or loop that it lies in."""

    eqn: JaxprEqn
    caller: "Site | None"


def user_line(site: Site) -> str:
    """Name the line of the user's code that led to an equation, for the end of a sentence."""
    sites = [site]
    while sites[-1].caller:
        sites.append(sites[-1].caller)
    # JAX traces its own jitted functions once. The tracebacks inside them are those of the first
    # call, which may be anywhere, so the outermost such call stands for all that is in it.
    innermost = max((i for i, each in enumerate(sites) if jax_function(each.eqn)), default=0)
    libraries = _library_files(*_LIBRARIES)
    # A Keras model is built before it is called, so its layers are the nearest to the user's code.
    keras_layers = tuple(os.path.join(folder, "src", "layers", "") for folder in _folders("keras"))
    for each in sites[innermost:]:
        traceback = each.eqn.source_info.traceback
        if traceback is None:
            continue
        for frame in traceback.frames:
            is_in_library = frame.file_name.startswith(libraries)
            if not is_in_library or frame.file_name.startswith(keras_layers):
                return f", at {frame.file_name}:{frame.line_num} ({frame.function_name})"
    return ""


def is_in_jax_mean(site: Site) -> bool:
    """Tell whether one of JAX's own means wrote an equation."""
    jax_files = _library_files("jax")
    for frame in _frames(site):
        if not frame.file_name.startswith(jax_files):
            break
        file = tuple(frame.file_name.split(os.sep)[-2:])
        if frame.function_name.removeprefix("_") in _MEANS.get(file, ()):
            return True
    return False


def is_written_by(site: Site, *libraries: str) -> bool:
    """Tell whether the code that called JAX for an equation is that of one of some libraries."""
    jax_files = _library_files("jax")
    for frame in _frames(site):
        if not frame.file_name.startswith(jax_files):
            return bool(frame.file_name.startswith(_folders(*libraries)))
    return False


def _frames(site: Site) -> Iterator[Any]:
    """Yield the calls that led to an equation, the innermost first."""
    function = site.caller and jax_function(site.caller.eqn)
    traceback = site.eqn.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    for frame in frames:
        yield frame
        # JAX traces its own jitted functions once, so the outer frames are those of the first call.
        if frame.function_name == function:
            break
    if site.caller and function:
        yield from _frames(site.caller)


def jax_function(eqn: JaxprEqn) -> str | None:
    """Return the name of the function that an equation calls, if it is a jitted one of JAX's."""
    if eqn.primitive.name != "jit":
        return None
    source: str = eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
    name, _, place = source.partition(" at ")
    return name if place.startswith(_library_files("jax")) else None


def _library_files(*names: str) -> tuple[str, ...]:
    """Return the folders of some libraries, and Python's own wrappers."""
    return (*_folders(*names), contextlib.__file__, functools.__file__)


def _folders(*names: str) -> tuple[str, ...]:
    """Return the folders of those libraries that are in use."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)
