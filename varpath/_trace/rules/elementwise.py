"""The primitives that treat each element by itself."""

from collections.abc import Sequence

from varpath._trace.analysis.lineages import (
    added,
    keeps_zero,
    masked,
    same_axes,
    same_lineages,
    scaled,
)
from varpath._trace.analysis.positions import (
    cast,
    compared,
    counted_axis,
    same_elements,
    selected,
    tested_for_sign,
    wrapped,
)
from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.dimensions.operation import (
    Label,
    Operation,
    UnknownFormError,
    labels_except,
    shape_in_jaxpr,
    with_axis,
)
from varpath._trace.dimensions.reasons import COUNTED, Reason
from varpath._trace.dimensions.values import Counting, Dims, Meaning

_FUNCTIONS = """
    acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor
    fma fmuladd ge gt igamma igamma_grad_a igammac imag is_finite le lgamma log log1p log2 log2p1
    logistic max min mulhi nextafter not one_minus_square or polygamma population_count pow
    random_clone random_fold_in real regularized_incomplete_beta rem rsqrt shift_left
    shift_right_arithmetic shift_right_logical sin sinh sinpi sqrt square tan tanh tanpi xor zeta
"""


@primitive(_FUNCTIONS)
@primitive("add", lineages=added, positions=wrapped)
@primitive("add_any sub", lineages=added)
@primitive("lt", positions=tested_for_sign)
@primitive("mul", lineages=scaled)
@primitive("select_n", lineages=masked, positions=selected)
@primitive("abs div neg sign", lineages=keeps_zero)
@primitive("conj", "input_dtype")
@primitive("integer_pow", "y")
@primitive("polynomial", "unroll")
@primitive("random_seed", "impl")
@primitive("reduce_precision", "exponent_bits mantissa_bits", lineages=keeps_zero)
@primitive("round", "rounding_method", lineages=keeps_zero)
@primitive("copy stop_gradient", lineages=same_axes, positions=same_elements)
@primitive("convert_element_type", "new_dtype weak_type", lineages=same_axes, positions=cast)
@primitive("layout_constraint", "layout", lineages=same_axes)
@primitive("name", "name", lineages=same_axes, positions=same_elements)
@primitive(
    "reshard",
    "concrete_mesh dst_sharding reduction_order",
    lineages=same_axes,
    positions=same_elements,
)
@primitive(
    "sharding_constraint",
    "context_mesh layout unconstrained_dims",
    lineages=same_axes,
    positions=same_elements,
)
def _elementwise(op: Operation) -> list[Dims]:
    """Join the operands axis by axis."""
    dims = op.joiner.merge(op.inputs)
    if len(dims) != len(op.result_shape()):
        raise UnknownFormError
    return [dims]


@primitive("eq ne", positions=compared)
def _equality(op: Operation) -> list[Dims]:
    """In `one_hot` of chosen positions, give the axis that is counted along to their set."""
    if counted := counted_axis(op):
        number, axis, ranked = counted
        op.inputs[number] = with_axis(op.inputs[number], axis, ranked)
        op.counters[number] = axis
    return _elementwise(op)


@primitive("device_put", "copy_semantics devices srcs", lineages=same_lineages)
@primitive("optimization_barrier", lineages=same_lineages)
def _identity(op: Operation) -> list[Dims]:
    """Return each operand."""
    return op.inputs


@primitive("debug_callback", "callback effect partitioned")
@primitive(
    "debug_print",
    "fmt has_placeholders in_tree logging_record np_printoptions ordered partitioned static_args",
)
@primitive("empty", "dtype shape")
def _constant(op: Operation) -> list[Dims]:
    """Return results that depend on no operand and no position, if there are any."""
    return [(None,) * len(shape_in_jaxpr(result)) for result in op.eqn.outvars]


@primitive("pure_callback", "callback result_avals vmap_method")
def _callback(op: Operation) -> list[Dims]:
    """Allow the callbacks of Equinox's `error_if`, which raise or give NaN. Others do anything."""
    function = getattr(op.params["callback"], "callback_func", None)
    if not getattr(function, "__qualname__", "").startswith("_error.<locals>."):
        raise UnknownFormError
    if not getattr(function, "__module__", "").startswith("equinox."):
        raise UnknownFormError
    return _constant(op)


def _counting(op: Operation) -> Sequence[Meaning | None]:
    (dim,) = op.pieces[op.params["dimension"]]
    return [Counting(dim) if dim else None]


@primitive("iota", "dimension dtype shape", category=Category.RANK, positions=_counting)
def _iota(op: Operation) -> list[Dims]:
    """Fix the axis that is counted along."""
    shape, axis = op.result_shape(), op.params["dimension"]
    op.pieces[axis] = op.joiner.fresh((shape[axis],), Reason(COUNTED, op.joiner.site))
    return [with_axis((None,) * len(shape), axis, *op.pieces[axis])]


@primitive("bitcast_convert_type", "new_dtype")
@primitive("random_unwrap random_wrap", "impl")
def _reinterpret(op: Operation) -> list[Dims]:
    """Fix the last axes, where the bits of one element are spread over them."""
    before, after = len(op.shape()), len(op.result_shape())
    spread = range(min(before, after), max(before, after))
    labels = labels_except(before, spread, Label.FIXED)
    return [op.join([labels], labels_except(after, spread, Label.FIXED))]
