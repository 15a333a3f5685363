"""The primitives that work along some axes: reductions, cumulative ones, sorts and windows."""

import numpy as np

from varpath._trace.operation import Label, Operation, UnknownFormError, labels_except, without_axes
from varpath._trace.primitives import primitive
from varpath._trace.values import Dims

_WINDOW = "base_dilation padding window_dilation window_dimensions window_strides"


@primitive("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor", "axes")
@primitive("pmax pmin psum", "axes axis_index_groups")
def _reduction(op: Operation) -> list[Dims]:
    """Drop axes whose order does not matter."""
    axes = op.params["axes"]
    is_collective = not all(isinstance(axis, int | np.integer) for axis in axes)
    if is_collective or op.params.get("axis_index_groups"):
        raise UnknownFormError
    return [without_axes(dims, axes) for dims in op.inputs]


@primitive("unvmap_all unvmap_any unvmap_max")
def _reduce_all(op: Operation) -> list[Dims]:
    """Drop every axis, as these primitives of Equinox do."""
    return [()]


@primitive("argmax argmin", "axes index_dtype")
@primitive("reduce", "computation dimensions jaxpr")
def _ordered_reduction(op: Operation) -> list[Dims]:
    """Fix the reduced axes, as `argmax` must, or a reduction with the user's own function."""
    axes = op.params.get("axes", op.params.get("dimensions"))
    labels = labels_except(len(op.shape()), axes, Label.FIXED)
    dims = op.join(op.for_each_result(labels), without_axes(labels, axes))
    return op.for_each_result(dims)


@primitive("cumlogsumexp cummax cummin cumprod cumsum", "axis reverse")
@primitive("sort", "dimension is_stable num_keys")
@primitive("top_k", "axis is_stable k")
def _ordered(op: Operation) -> list[Dims]:
    """Fix the axis along which an operation such as `cumsum` or `sort` runs."""
    axis = op.params.get("axis", op.params.get("dimension", -1))  # The oldest `top_k` names none.
    return op.for_each_result(op.join_except([axis % len(op.shape())], Label.FIXED))


@primitive("fft", "fft_lengths fft_type")
def _fourier(op: Operation) -> list[Dims]:
    """Fix the transformed axes, which are the last."""
    ndim = len(op.shape())
    return [op.join_except(range(ndim - len(op.params["fft_lengths"]), ndim), Label.FIXED)]


@primitive("reduce_window_max reduce_window_min reduce_window_sum", _WINDOW)
@primitive("reduce_window", f"{_WINDOW} consts jaxpr")
@primitive("select_and_gather_add select_and_scatter_add", f"{_WINDOW} select_prim")
def _pooling(op: Operation) -> list[Dims]:
    """Fix the axes along which a window slides."""
    sliding = {axis for axis, padding in enumerate(op.params["padding"]) if any(padding)}
    for name in ("window_dimensions", "window_strides", "base_dilation", "window_dilation"):
        sliding.update(axis for axis, size in enumerate(op.params.get(name, ())) if size != 1)
    return op.for_each_result(op.join_except(sliding, Label.FIXED))
