"""The primitives that work along some axes: reductions, cumulative ones, sorts and windows."""

from collections.abc import Mapping, Sequence
from typing import Any

from varpath._core.arrays.leaves import dtype_kind
from varpath._core.errors.exceptions import MismatchError
from varpath._trace.analysis.positions import used
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.dimensions.algebra import is_symbolic
from varpath._trace.dimensions.operation import Label, Operation, labels_except, without_axes
from varpath._trace.dimensions.reasons import Reason
from varpath._trace.dimensions.sites import Site
from varpath._trace.dimensions.values import Chosen, Dims, Meaning
from varpath._trace.dimensions.widths import Resized

_WINDOW = "base_dilation padding window_dilation window_dimensions window_strides"


@primitive("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor", "axes")
@primitive("pmax pmin psum psum_invariant", "axes axis_index_groups")
def _reduction(op: Operation) -> list[Dims]:
    """Drop axes whose order does not matter. A named axis counts devices, and is no array's."""
    return [without_axes(dims, op.params["axes"]) for dims in op.inputs]


@primitive("unvmap_all unvmap_any unvmap_max")
def _reduce_all(op: Operation) -> list[Dims]:
    """Drop every axis, as these primitives of Equinox do."""
    return [()]


@primitive("reduce", "computation dimensions jaxpr")
def _ordered_reduction(op: Operation) -> list[Dims]:
    """Fix the reduced axes, since the function is the user's own."""
    axes = op.params["dimensions"]
    labels = labels_except(len(op.shape()), axes, Label.FIXED)
    dims = op.join(op.for_each_result(labels), without_axes(labels, axes))
    return op.for_each_result(dims)


@primitive("cumlogsumexp cummax cummin cumprod cumsum", "axis reverse")
@primitive("sort", "dimension is_stable num_keys")
def _ordered(op: Operation) -> list[Dims]:
    """Fix the axis along which an operation such as `cumsum` or `sort` runs."""
    axis = op.params.get("axis", op.params.get("dimension"))
    return op.for_each_result(op.join_except([axis], Label.FIXED))


def _ranked_axis(op: Operation) -> int:
    (axis,) = op.params.get("axes", [op.params.get("axis", -1)])  # The oldest `top_k` names none.
    return int(axis) % len(op.shape())


def _ranked_label(op: Operation) -> Label:
    """Ties are broken by position, and only floats can be taken to have none."""
    dtype = op.eqn.invars[0].aval.dtype  # type: ignore[attr-defined]
    return Label.APART if dtype_kind(dtype) == "float" else Label.FIXED


def _chosen(op: Operation) -> Sequence[Meaning | None]:
    """Return the meanings of the results, of which the last holds the positions."""
    meanings = list(used(op))
    if ranked := op.inputs[0][_ranked_axis(op)]:
        meanings[-1] = Chosen(ranked, object())
    return meanings


@primitive("argmax argmin", "axes index_dtype", category=Category.RANK, positions=_chosen)
def _best_position(op: Operation) -> list[Dims]:
    """Drop the ranked axis. It stays free until the position is used."""
    axes = [_ranked_axis(op)]
    labels = labels_except(len(op.shape()), axes, _ranked_label(op))
    return [op.join([labels], without_axes(labels, axes))]


def _resize_top_k(new: Resized) -> Mapping[str, Any]:
    count, k = new.operands[0][_ranked_axis(new.op)], new.op.params["k"]
    if not is_symbolic(count, k) and count < k:
        reason = Reason(
            f"only {count} units are left, but {{}} chooses {k}", Site(new.op.eqn, None)
        )
        raise MismatchError(f"{reason} Keep at least {k}.")
    return {}


@primitive(
    "top_k", "axis is_stable k", category=Category.RANK, positions=_chosen, resize=_resize_top_k
)
def _top_k(op: Operation) -> list[Dims]:
    """Put a fixed axis of ranks in place of the ranked one, which stays free as for `argmax`."""
    axis = _ranked_axis(op)
    labels = labels_except(len(op.shape()), [axis], _ranked_label(op))
    return op.for_each_result(op.join([labels], labels_except(len(labels), [axis], Label.FIXED)))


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
