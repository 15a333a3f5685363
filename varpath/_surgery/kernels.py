"""Checking that an initializer reads a kernel's inputs and outputs from the right axes.

A layout is spelled with a letter for each axis: `i` for inputs, `o` for outputs, `w` for a
convolution's window, and `b` for stacked layers. Flax's dense kernel is "io", and Equinox's "oi".
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from varpath._core.faults import Fault, FaultKind
from varpath._core.index import IndexedTree
from varpath._core.leaves import shape_of
from varpath._core.nodes import is_equinox, is_flax, node_at
from varpath._core.spelling import parent_of
from varpath._core.types import Array, Shape, Tree

_STRETCH = 16  # How much longer an axis is made, to see whether the scale depends on it.
_NOISE = 0.07  # Well above the error of an exponent that is estimated from 1,000 draws.

_EQUINOX_LAYERS = ("Linear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell")


class LayoutCheck:
    """Finds the leaves of one tree to which one initializer would give the wrong scale."""

    def __init__(
        self, indexed: IndexedTree[Tree], initializer: Callable[..., Array], batch_dims: int | None
    ) -> None:
        self.indexed = indexed
        self.initializer = initializer
        self.batch_dims = batch_dims
        self.types = {node.path: node.type for node in indexed.index.nodes}
        self.exponents: dict[int, list[float] | None] = {}  # By the number of axes.

    def faults(self, path: str, shape: Shape) -> list[Fault]:
        """Report a leaf, unless the initializer suits one of the layouts that it may have."""
        if self.batch_dims == 0 or len(shape) < 2:
            return []
        layouts = self._layouts(path, shape)
        skipped = self.batch_dims or 0
        if not layouts or len(shape) - skipped < 2:
            return []
        if any(self._suits(layout[skipped:], shape[skipped:]) for layout in layouts):
            return []
        advice = " or ".join(map(_right_call, layouts))
        detail = f"the initializer takes its scale from the wrong axes of {shape}; use {advice}"
        return [Fault(FaultKind.SHAPE, path, detail)]

    def _layouts(self, path: str, shape: Shape) -> list[str]:
        """Return the layouts that a leaf may have; none if nothing shows that it is unusual."""
        parent, ndim = parent_of(path), len(shape)
        if layout := self._layout_of_layer(parent, path.rpartition("/")[2]):
            return [layout.rjust(ndim, "b")]
        siblings = (self.indexed.index.position.get(f"{parent}/{key}") for key in ("bias", "b"))
        biases = [shape_of(self.indexed.leaves[i]) for i in siblings if i is not None]
        if not biases:
            return ["bio", "ioo"] if ndim == 3 and self.batch_dims is None else []
        return _layouts_beside(biases[0], shape)

    def _layout_of_layer(self, parent: str, key: str) -> str | None:
        """Return the layout of one layer's kernel, if its class is known."""
        cls = self.types.get(parent, object)
        if is_equinox(cls, *_EQUINOX_LAYERS) and key.startswith("weight"):
            return "oi" + "w" * getattr(node_at(self.indexed.tree, parent), "num_spatial_dims", 0)
        if key != "kernel" or not is_flax(cls, "nnx", "Linear", "LinearGeneral", "Conv"):
            return None
        layer = node_at(self.indexed.tree, parent)
        if is_flax(cls, "nnx", "Conv"):
            return "w" * np.size(layer.kernel_size) + "io"
        # NNX's general layer calls an initializer with a matrix, however many axes it has.
        return "i" * np.size(layer.in_features) + "o" * np.size(layer.out_features)

    def _suits(self, layout: str, shape: Shape) -> bool:
        if layout.lstrip("w") == "io" or (layout == "oi" and shape[0] == shape[1]):
            return True
        if len(shape) not in self.exponents:
            self.exponents[len(shape)] = _exponents(self.initializer, len(shape))
        exponents = self.exponents[len(shape)]
        if exponents is None:
            return True
        by_letter: dict[str, list[float]] = {letter: [] for letter in "biow"}
        for letter, exponent, length in zip(layout, exponents, shape, strict=True):
            if length > 1 or letter in "io":
                by_letter[letter].append(exponent)
        if any(
            max(group, default=0) - min(group, default=0) > _NOISE for group in by_letter.values()
        ):
            return False
        stacked, inputs, outputs = (max(by_letter[letter], default=0) for letter in "bio")
        if stacked > _NOISE or (layout.endswith("oi") and outputs > inputs + _NOISE):
            return False
        # Where inputs and outputs both count in full, one of them is taken for a window.
        return "w" not in layout or inputs + outputs < 1 - _NOISE


def _layouts_beside(bias: Shape, kernel: Shape) -> list[str]:
    """Read a kernel's layout from its bias, which has the axes of stacked layers and of outputs."""
    if not 1 < len(bias) < len(kernel):
        return []
    layouts = []
    for stacked in range(len(bias)):
        outputs = len(bias) - stacked
        if bias == kernel[:stacked] + kernel[-outputs:]:
            layouts.append("b" * stacked + "i" * (len(kernel) - len(bias)) + "o" * outputs)
    return layouts


def _exponents(initializer: Callable[..., Array], ndim: int) -> list[float] | None:
    """Measure how the scale falls with each axis's length: 0.5 for `1 / sqrt(length)`, or 0.

    An initializer is an opaque function, so it is tried on a few shapes. For `lecun_normal()` and
    three axes the result is `[0.5, 0.5, 0]`. It is `None` if the scale cannot be measured.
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


def _right_call(layout: str) -> str:
    """Spell the arguments that make a variance-scaling initializer right for a layout."""
    layer = layout.lstrip("b")
    arguments = []
    if layer != "io":
        inputs = [axis for axis, letter in enumerate(layer) if letter == "i"]
        outputs = [axis for axis, letter in enumerate(layer) if letter == "o"]
        arguments.append(f"lecun_normal(in_axis={inputs}, out_axis={outputs})")
    if layer != layout:
        arguments.append(f"batch_dims={len(layout) - len(layer)}")
    return " with ".join(arguments)
