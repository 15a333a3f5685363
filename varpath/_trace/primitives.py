"""The rule of each primitive, and the parameters that the rule is known to be right for.

A primitive with no rule fixes every axis that it meets. So does one with a parameter that is not
listed, since a later JAX may have given it a new meaning.
"""

from collections.abc import Callable
from typing import TypeAlias

from varpath._trace import computing, shaping
from varpath._trace.operation import Dims, Operation

PrimitiveRule: TypeAlias = Callable[[Operation], list[Dims]]

# These say how exactly, or on which devices, a result is computed.
_ANYWHERE = "accuracy out_dtype out_sharding precision preferred_element_type sharding"

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex copy cos cosh cospi digamma div eq erf erf_inv
    erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag is_finite
    le lgamma log log1p log2 log2p1 logistic lt max min mul mulhi ne neg nextafter not
    one_minus_square or polygamma population_count pow random_clone random_fold_in real
    regularized_incomplete_beta rem rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta
"""
_WINDOW = "base_dilation padding window_dilation window_dimensions window_strides"

# Some primitives, their rule, and their parameters.
_TABLE: list[tuple[str, PrimitiveRule, str]] = [
    (_ELEMENTWISE, computing.elementwise, ""),
    ("conj", computing.elementwise, "input_dtype"),
    ("convert_element_type", computing.elementwise, "new_dtype weak_type"),
    ("integer_pow", computing.elementwise, "y"),
    ("name", computing.elementwise, "name"),
    ("random_gamma", computing.elementwise, "log_space"),
    ("random_seed", computing.elementwise, "impl"),
    ("reduce_precision", computing.elementwise, "exponent_bits mantissa_bits"),
    ("reshard", computing.elementwise, "concrete_mesh dst_sharding reduction_order"),
    ("round", computing.elementwise, "rounding_method"),
    ("sharding_constraint", computing.elementwise, "context_mesh layout unconstrained_dims"),
    ("device_put", computing.identity, "copy_semantics devices srcs"),
    ("optimization_barrier", computing.identity, ""),
    ("debug_callback", computing.constant, "callback effect partitioned"),
    (
        "debug_print",
        computing.constant,
        "fmt has_placeholders in_tree logging_record np_printoptions ordered partitioned "
        "static_args",
    ),
    ("empty", computing.constant, "dtype shape"),
    ("iota", computing.iota, "dimension dtype shape"),
    (
        "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor",
        computing.reduction,
        "axes",
    ),
    ("pmax pmin psum", computing.reduction, "axes axis_index_groups"),
    ("argmax argmin", computing.ordered_reduction, "axes index_dtype"),
    ("reduce", computing.ordered_reduction, "computation dimensions jaxpr"),
    ("cumlogsumexp cummax cummin cumprod cumsum", computing.ordered, "axis reverse"),
    ("sort", computing.ordered, "dimension is_stable num_keys"),
    ("top_k", computing.ordered, "axis is_stable k"),
    ("rev", computing.reverse, "dimensions"),
    ("fft", computing.fourier, "fft_lengths fft_type"),
    ("reduce_window_max reduce_window_min reduce_window_sum", computing.pooling, _WINDOW),
    ("reduce_window", computing.pooling, f"{_WINDOW} consts jaxpr"),
    ("bitcast_convert_type", computing.reinterpret, "new_dtype"),
    ("random_unwrap random_wrap", computing.reinterpret, "impl"),
    ("random_bits random_split", computing.draw, "bit_width num_streams shape"),
    ("rng_uniform", computing.draw, "shape"),
    ("dot_general", computing.dot, "dimension_numbers"),
    ("ragged_dot_general", computing.ragged_dot, "group_offset ragged_dot_dimension_numbers"),
    (
        "conv_general_dilated",
        computing.convolution,
        "batch_group_count dimension_numbers feature_group_count lhs_dilation padding rhs_dilation "
        "window_strides",
    ),
    ("broadcast_in_dim", shaping.broadcast, "broadcast_dimensions shape"),
    ("concatenate", shaping.concatenate, "dimension"),
    ("dynamic_slice", shaping.dynamic_slice, "slice_sizes"),
    ("dynamic_update_slice", shaping.dynamic_update_slice, ""),
    (
        "gather",
        shaping.gather,
        "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    ),
    ("pad", shaping.pad, "padding_config"),
    ("reshape", shaping.reshape, "dimensions new_sizes"),
    (
        "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
        shaping.scatter,
        "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr",
    ),
    ("slice", shaping.static_slice, "limit_indices start_indices strides"),
    ("split", shaping.split, "axis sizes"),
    ("squeeze", shaping.squeeze, "dimensions"),
    ("stack", shaping.stack, "axis"),
    ("tile", shaping.tile, "reps"),
    ("transpose", shaping.transpose, "permutation"),
    ("unstack", shaping.unstack, "axis"),
]

# The primitives that hold jaxprs. The walk enters those itself.
_HOLDERS = {
    "cond": "branches branches_platforms",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "call in_tree out_tree rule",
    "jit": "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
    "keep_unused name out_layouts out_shardings",
    "remat2": "differentiated jaxpr policy prevent_cse",
    "scan": "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
}

RULES = {name: rule for names, rule, _ in _TABLE for name in names.split()}
KNOWN_PARAMETERS = {
    name: frozenset(f"{parameters} {_ANYWHERE}".split())
    for names, parameters in [*((row[0], row[2]) for row in _TABLE), *_HOLDERS.items()]
    for name in names.split()
}
