"""Where an equation lies in a jaxpr, and which code wrote it."""

import contextlib
import functools
import os
import sys
from typing import NamedTuple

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


class Site(NamedTuple):
    """An equation of a jaxpr, and the call or loop that it lies in."""

    equation: JaxprEqn
    caller: "Site | None"


def user_line(site: Site) -> str:
    """Name the line of the user's code that led to an equation, for the end of a sentence."""
    sites = [site]
    while sites[-1].caller:
        sites.append(sites[-1].caller)
    # JAX traces its own jitted functions once. The tracebacks inside them are those of the first
    # call, which may be anywhere, so the outermost such call stands for all that is in it.
    innermost = max((i for i, each in enumerate(sites) if jax_function(each.equation)), default=0)
    libraries = _library_files(*_LIBRARIES)
    # A Keras model is built before it is called, so its layers are the nearest to the user's code.
    keras_layers = tuple(os.path.join(folder, "src", "layers", "") for folder in _folders("keras"))
    for each in sites[innermost:]:
        traceback = each.equation.source_info.traceback
        if traceback is None:
            continue
        for frame in traceback.frames:
            if frame.file_name.startswith(keras_layers) or not frame.file_name.startswith(
                libraries
            ):
                return f", at {frame.file_name}:{frame.line_num} ({frame.function_name})"
    return ""


def jax_function(equation: JaxprEqn) -> str | None:
    """Return the name of the function that an equation calls, if it is a jitted one of JAX's."""
    if equation.primitive.name != "jit":
        return None
    source: str = equation.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
    name, _, place = source.partition(" at ")
    return name if place.startswith(_library_files("jax")) else None


def _library_files(*names: str) -> tuple[str, ...]:
    """Return the folders of some libraries, and Python's own wrappers."""
    return (*_folders(*names), contextlib.__file__, functools.__file__)


def _folders(*names: str) -> tuple[str, ...]:
    """Return the folders of those libraries that are in use."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)
