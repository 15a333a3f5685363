"""Finding a kernel's layout, and refusing an initializer that would read it from other axes.

`initializers` says how a layout is spelled.
"""

from __future__ import annotations

import numpy as np

from varpath._core.arrays.leaves import shape_of
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.nodes import is_equinox, is_flax, node_at
from varpath._core.tree.paths import parent_of
from varpath._core.types import Shape, Tree
from varpath._edits.initializers import Initializer, examine

_EQUINOX_LAYERS = ("Linear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell")

_LAYERS = {
    "io": "a dense layer",
    "ioo": "attention's query, key or value",
    "iio": "attention's out",
    "wio": "a 1D convolution",
    "wwio": "a 2D convolution",
    "wwwio": "a 3D convolution",
}


class LayoutCheck:
    """Finds the leaves of one tree to which one initializer may give the wrong scale."""

    def __init__(
        self, indexed: IndexedTree[Tree], initializer: Initializer, batch_dims: int | None
    ) -> None:
        self.indexed = indexed
        self.initializer = examine(initializer)
        self.batch_dims = batch_dims

    def faults(self, path: str, shape: Shape) -> list[Fault]:
        """Report a leaf, unless the initializer suits its layout or the caller has stated that."""
        skipped = self.batch_dims or 0
        if self.batch_dims == 0 or len(shape) - skipped < 2:
            return []
        layouts = self._layouts(path, shape)
        if not layouts:
            return self._without_layout(path, shape)
        suited = [self._suits(layout[skipped:], shape[skipped:]) for layout in layouts]
        is_stated = self.batch_dims is not None or self.initializer.states_axes
        if all(suited) or (is_stated and any(suited)):
            return []
        verb = "may take" if any(suited) else "takes"
        detail = f"the initializer {verb} its scale from the wrong axes of {shape}"
        return [Fault(FaultKind.SHAPE, path, detail, self._advice(shape, layouts))]

    def _without_layout(self, path: str, shape: Shape) -> list[Fault]:
        ndim = len(shape)
        if self.batch_dims is not None or ndim < 3 or not self.initializer.reads_a_window(ndim):
            return []
        layouts = [layer.rjust(ndim, "b") for layer in _LAYERS if len(layer) <= ndim]
        detail = f"no class or bias shows whether {shape} is a convolution's kernel"
        return [Fault(FaultKind.SHAPE, path, detail, self._advice(shape, layouts))]

    def _layouts(self, path: str, shape: Shape) -> list[str]:
        """Return the layouts that a leaf may have, if its layer's class or bias shows them."""
        parent = parent_of(path)
        if layout := self._layout_of_layer(parent, path.rpartition("/")[2]):
            return [layout.rjust(len(shape), "b")]
        siblings = (self.indexed.index.position.get(f"{parent}/{key}") for key in ("bias", "b"))
        biases = [shape_of(self.indexed.leaves[i]) for i in siblings if i is not None]
        return _layouts_beside(biases[0], shape) if biases else []

    def _layout_of_layer(self, parent: str, key: str) -> str | None:
        """Return the layout of one layer's kernel, if its class is known."""
        cls = self.indexed.index.types.get(parent, object)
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
        return _is_flaxs_default(layout) or self.initializer.suits(layout, shape)

    def _advice(self, shape: Shape, layouts: list[str]) -> str:
        lines = [
            f"For {shape}, reset(tree, where, fresh) is always right, since it takes the layer's "
            "own draws. Or state the layout:"
        ]
        for layout in layouts:
            layer = layout.lstrip("b")
            stacked = len(layout) - len(layer)
            arguments = f"batch_dims={stacked}"
            if self.initializer.states_axes or not _is_flaxs_default(layer):
                arguments = f"{self.initializer.spelled_for(layer)} with {arguments}"
            name = _LAYERS.get(layer, "this layer") + (", stacked" if stacked else "")
            lines.append(f"  for {name}: {arguments}")
        return "\n".join(lines)


def _is_flaxs_default(layout: str) -> bool:
    return layout.lstrip("w") == "io"


def _layouts_beside(bias: Shape, kernel: Shape) -> list[str]:
    """Read a kernel's layout from its bias, which has the axes of stacked layers and of outputs."""
    others = len(kernel) - len(bias)
    layouts = []
    for stacked in range(len(bias) if others > 0 else 0):
        outputs = len(bias) - stacked
        if bias != kernel[:stacked] + kernel[-outputs:]:
            continue
        if outputs == 1 and others > 1:
            layouts.append("b" * stacked + "w" * (others - 1) + "io")
        if outputs > 1 or others < 3:  # Attention's out has two axes of inputs.
            layouts.append("b" * stacked + "i" * others + "o" * outputs)
    return layouts
