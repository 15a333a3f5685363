"""How an initializer reads a shape, and so whether it suits a kernel's layout.

A layout is spelled with a letter for each axis: `i` for inputs, `o` for outputs, `w` for a
convolution's window, and `b` for stacked layers. Flax's dense kernel is "io", and Equinox's "oi".
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.types import Array, Shape

Initializer = Callable[..., Array]

_STRETCH = 16  # How much longer an axis is made, to see whether the scale depends on it.
_NOISE = 0.07  # Well above the error of an exponent that is estimated from 1,000 draws.

_FAMILIES = {(1.0, "fan_in"): "lecun", (2.0, "fan_in"): "he", (1.0, "fan_avg"): "glorot"}
_DISTRIBUTIONS = {"truncated_normal": "normal", "uniform": "uniform"}


@dataclasses.dataclass(frozen=True)
class VarianceScaling:
    """The arguments of JAX's `variance_scaling`, which most initializers are made by."""

    scale: float = 1.0
    mode: str = "fan_in"
    distribution: str = "truncated_normal"
    in_axis: int | Sequence[int] = -2
    out_axis: int | Sequence[int] = -1
    batch_axis: int | Sequence[int] = ()

    @property
    def states_axes(self) -> bool:
        """Whether the caller has said which axes are which."""
        return (self.in_axis, self.out_axis, self.batch_axis) != (-2, -1, ())

    def reads_a_window(self, ndim: int) -> bool:
        """Tell whether it takes a kernel of this rank for a convolution's."""
        return "w" in self._layout(ndim)

    def suits(self, layout: str, shape: Shape) -> bool:
        """Tell whether it gives a kernel the scale that it would if it knew the layout."""
        return self._fan(self._layout(len(shape)), shape) == self._fan(layout, shape)

    def spelled_for(self, layout: str) -> str:
        """Spell the call that makes this initializer for a layout."""
        inputs = [axis for axis, letter in enumerate(layout) if letter == "i"]
        outputs = [axis for axis, letter in enumerate(layout) if letter == "o"]
        axes = f"in_axis={inputs}, out_axis={outputs}"
        family = _FAMILIES.get((float(self.scale), self.mode))
        if family and self.distribution in _DISTRIBUTIONS:
            return f"{family}_{_DISTRIBUTIONS[self.distribution]}({axes})"
        return f"variance_scaling({self.scale}, {self.mode!r}, {self.distribution!r}, {axes})"

    def _layout(self, ndim: int) -> str:
        letters = ["w"] * ndim
        for letter, axes in (("b", self.batch_axis), ("i", self.in_axis), ("o", self.out_axis)):
            for axis in np.ravel(axes).tolist():
                letters[axis % ndim] = letter
        return "".join(letters)

    def _fan(self, layout: str, shape: Shape) -> int:
        axes = list(zip(layout, shape, strict=True))
        fan_in = math.prod(length for letter, length in axes if letter in "iw")
        fan_out = math.prod(length for letter, length in axes if letter in "ow")
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": fan_in + fan_out}
        return fans.get(self.mode, fan_in * fan_out)


class OpaqueInitializer:
    """Any other function. It is tried on a few shapes, to see which axes set its scale."""

    states_axes = False

    def __init__(self, initializer: Initializer) -> None:
        self.exponents = functools.cache(functools.partial(_exponents, initializer))

    def reads_a_window(self, ndim: int) -> bool:
        """Tell whether it takes a kernel of this rank for a convolution's."""
        exponents = self.exponents(ndim)
        return exponents is not None and min(*exponents[:-2], max(exponents[-2:])) > _NOISE

    def suits(self, layout: str, shape: Shape) -> bool:
        """Tell whether it treats alike the axes that have one letter, and ignores a stack's."""
        if layout == "oi" and shape[0] == shape[1]:
            return True
        exponents = self.exponents(len(shape))
        if exponents is None:
            return True
        by_letter: dict[str, list[float]] = {letter: [] for letter in "biow"}
        for letter, exponent, length in zip(layout, exponents, shape, strict=True):
            if length > 1 or letter in "io":
                by_letter[letter].append(exponent)
        if any(np.ptp(group) > _NOISE for group in by_letter.values() if group):
            return False
        stacked, inputs, outputs = (max(by_letter[letter], default=0) for letter in "bio")
        if stacked > _NOISE or (layout.endswith("oi") and outputs > inputs + _NOISE):
            return False
        # Where inputs and outputs both count in full, one of them is taken for a window.
        return "w" not in layout or inputs + outputs < 1 - _NOISE

    def spelled_for(self, layout: str) -> str:
        """Spell the call that makes Flax's default initializer for a layout."""
        return VarianceScaling().spelled_for(layout)


def examine(initializer: Initializer) -> VarianceScaling | OpaqueInitializer:
    """Return what can be known of an initializer.

    Draws alone would not do: for a matrix, `fan_out` with Equinox's axes gives the same ones as
    `fan_in` with Flax's. Only the first is meant for Equinox.
    """
    is_from_jax = inspect.isfunction(initializer) and initializer.__module__.startswith("jax.")
    closure = inspect.getclosurevars(initializer).nonlocals if is_from_jax else {}
    names = [field.name for field in dataclasses.fields(VarianceScaling)]
    if closure.keys() >= set(names):
        return VarianceScaling(*(closure[name] for name in names))
    return OpaqueInitializer(initializer)


def _exponents(initializer: Initializer, ndim: int) -> list[float] | None:
    """Measure how the scale falls with each axis's length: 0.5 for `1 / sqrt(length)`, or 0.

    For `lecun_normal()` and three axes the result is `[0.5, 0.5, 0]`. It is `None` if the scale
    cannot be measured.
    """
    length = max(round(1024 ** (1 / ndim)), 2)
    shapes = [(length,) * ndim]
    for axis in range(ndim):
        shape = [length] * ndim
        shape[axis] *= _STRETCH
        shapes.append(tuple(shape))
    try:
        with jax.ensure_compile_time_eval():
            draws = [initializer(jax.random.key(0), shape, jnp.float32) for shape in shapes]
            plain, *stretched = [float(np.std(np.asarray(draw))) for draw in draws]
    except (TypeError, ValueError, IndexError):  # It takes only its own shape, or is traced.
        return None
    if not (plain and all(stretched)):
        return None
    return [math.log(plain / scale, _STRETCH) for scale in stretched]
