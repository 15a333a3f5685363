"""Why an axis is fixed, and at which line of the user's code."""

import contextlib
import functools
import os
import sys
from typing import NamedTuple

from jax.extend.core import JaxprEqn

_LIBRARIES = ("jax", "flax", "equinox", "haiku", "optax", "chex", "einops", "opt_einsum", "varpath")


class Site(NamedTuple):
    """An equation of a jaxpr, and the call or loop that it lies in."""

    equation: JaxprEqn
    caller: "Site | None"


class Reason(NamedTuple):
    """Why the order of an axis matters. `cause` has `{}` for the name of the operation."""

    cause: str
    site: Site | None = None  # For an input, it is filled in where the input is first used.
    advice: str = ""

    def __str__(self) -> str:
        if self.site is None:
            return f"{self.cause.format('fn')}.{self.advice}"
        cause = self.cause.format(f"`{self.site.equation.primitive.name}`")
        return f"{cause}{_user_line(self.site)}.{self.advice}"


ORDER_MATTERS = "its order matters to {}"
REGROUPED = "{} groups its positions in a way that does not fit their other uses"
GROUPED = "{} splits its positions into groups"
SINGLE_POSITIONS = "{} treats its positions one by one"
NO_RULE = "it meets {}, for which varpath has no rule"
COUNTED = "it meets the positions that {} counts"
NEW_SHAPE = "{} gives a variable another shape than it had"
RANDOM_FEATURES = "it meets random numbers that {} uses as weights"
KEY_REUSED = "it meets random numbers from a key that {} draws from a second time"
POSITIONS_USED = "the positions that were chosen along it are used by {}, and not only to pick"
OUTPUT = "it reaches an output of fn, through {}"
INPUT = Reason("it meets an input of fn, in {}")
CLOSED_OVER = Reason(
    "it meets an array that fn closes over, in {}",
    advice=" If that array belongs to the model, as batch statistics do, put it in `tree`.",
)


def _user_line(site: Site) -> str:
    sites = [site]
    while sites[-1].caller:
        sites.append(sites[-1].caller)
    # JAX traces its own jitted functions once. The tracebacks inside them are those of the first
    # call, which may be anywhere, so the outermost such call stands for all that is in it.
    innermost = max((i for i, each in enumerate(sites) if _calls_jax(each.equation)), default=0)
    libraries = _library_files(*_LIBRARIES)
    for each in sites[innermost:]:
        traceback = each.equation.source_info.traceback
        if traceback is None:
            continue
        for frame in traceback.frames:
            if not frame.file_name.startswith(libraries):
                return f", at {frame.file_name}:{frame.line_num} ({frame.function_name})"
    return ""


def _calls_jax(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit":
        return False
    source = equation.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
    return source.partition(" at ")[2].startswith(_library_files("jax"))


def _library_files(*names: str) -> tuple[str, ...]:
    """Return the folders of those libraries that are in use, and Python's own wrappers."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in names)
    folders = [os.path.dirname(file) + os.sep for file in files if file]
    return (*folders, contextlib.__file__, functools.__file__)
