"""How each axis of a leaf is used: summed over by a product, or in any other way."""

from collections.abc import Container
from typing import NamedTuple, TypeAlias

from varpath._trace.algebra import Dim
from varpath._trace.operation import Dims, Operation
from varpath._trace.shaping import reshape_groups

LeafAxis: TypeAlias = tuple[int, int]  # A leaf's position in the tree, and one of its axes.
Origins: TypeAlias = tuple[frozenset[LeafAxis], ...]  # For each axis of an array.

_NONE: frozenset[LeafAxis] = frozenset()
_SAME_AXES = frozenset(
    [
        "convert_element_type",
        "copy",
        "dynamic_slice",
        "name",
        "reshard",
        "rev",
        "sharding_constraint",
        "slice",
        "split",
        "stop_gradient",
    ]
)


class View(NamedTuple):
    """An array that is still the weights of some leaves: reshaped, transposed, cast or sliced."""

    leaves: tuple[int, ...]
    origins: Origins

    @classmethod
    def of_leaf(cls, position: int, ndim: int) -> "View":
        """Return the view that a leaf has of itself."""
        return cls((position,), tuple(frozenset({(position, axis)}) for axis in range(ndim)))


class Uses:
    """The leaves that have been read, in order, and what was done with their axes."""

    def __init__(self) -> None:
        self.read: dict[int, None] = {}
        self.by_axis: dict[LeafAxis, set[tuple[Dim, bool]]] = {}  # With whether it is summed.

    def add(self, view: View | None, dims: Dims, summed: Container[int] = ()) -> None:
        """Note that an array is used, if it is a view."""
        if view is None:
            return
        self.read.update(dict.fromkeys(view.leaves))
        for axis, dim in enumerate(dims):
            if dim is None:
                continue
            for origin in view.origins[axis]:
                self.by_axis.setdefault(origin, set()).add((dim, axis in summed))

    def inherit(self, heir: int, leaf: int, ndim: int) -> None:
        """Count the uses of one leaf as those of another."""
        self.read[heir] = None
        for axis in range(ndim):
            self.by_axis.setdefault((heir, axis), set()).update(self.by_axis.get((leaf, axis), ()))

    def follow(self, op: Operation, views: list[View | None]) -> list[View | None]:
        """Return the views that an operation's results are, or else note its uses."""
        name, count = op.equation.primitive.name, len(op.equation.outvars)
        if name in ("device_put", "optimization_barrier"):
            return views
        if name in ("concatenate", "stack") and all(views):
            return [self._joined(op, list(filter(None, views)))]
        first = views[0]
        origins = _moved(op, first.origins) if first else None
        for number, view in enumerate(views):
            if number or origins is None:
                self.add(view, op.inputs[number], _summed_axes(op, number))
        return [first._replace(origins=origins) if first and origins is not None else None] * count

    def _joined(self, op: Operation, views: list[View]) -> View:
        leaves = tuple(dict.fromkeys(leaf for view in views for leaf in view.leaves))
        self.read.update(dict.fromkeys(leaves))  # Their axes are joined, even if nothing follows.
        origins = [_NONE.union(*same) for same in zip(*(v.origins for v in views), strict=True)]
        if op.equation.primitive.name == "stack":
            origins.insert(op.params["axis"], _NONE)
        return View(leaves, tuple(origins))


def _moved(op: Operation, origins: Origins) -> Origins | None:
    """Follow the first operand's axes into the results, if those are only views of it."""
    name, params = op.equation.primitive.name, op.params
    if name in _SAME_AXES:
        return origins
    if name == "transpose":
        return tuple(origins[axis] for axis in params["permutation"])
    if name == "unstack":
        return origins[: params["axis"]] + origins[params["axis"] + 1 :]
    if name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], origins, strict=True))
    elif name in ("reshape", "squeeze"):
        placed = {}
        for old, new in reshape_groups(op):
            placed |= dict.fromkeys(new, _NONE.union(*(origins[axis] for axis in old)))
    else:
        return None
    return tuple(placed.get(axis, _NONE) for axis in range(len(op.result_shape())))


def _summed_axes(op: Operation, number: int) -> Container[int]:
    """Return the axes of an operand that a product or a convolution sums over."""
    name = op.equation.primitive.name
    if name == "conv_general_dilated":
        return [op.params["dimension_numbers"][number][1]]
    if name == "dot_general":
        return list(op.params["dimension_numbers"][0][number])
    if name == "ragged_dot_general" and number < 2:
        return list(op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][number])
    return ()
