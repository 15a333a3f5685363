"""The primitives that draw random numbers, or make keys."""

from collections.abc import Mapping
from typing import Any

from varpath._trace.analysis.primitives import Category, primitive
from varpath._trace.dimensions.operation import Operation, UnknownFormError
from varpath._trace.dimensions.values import Dims
from varpath._trace.dimensions.widths import Resized


def _resize(new: Resized) -> Mapping[str, Any]:
    return {"shape": new.results[0][len(new.operands[0]) :]}


@primitive("random_bits", "bit_width num_streams shape", category=Category.DRAW, resize=_resize)
@primitive("random_split", "shape", resize=_resize)
@primitive("rng_uniform", "shape", category=Category.DRAW, resize=_resize)
def _draw(op: Operation) -> list[Dims]:
    """Add free axes to those of the keys. Independent draws have one distribution in any order."""
    shape = tuple(op.params["shape"])
    if op.result_shape() != (*op.shape(), *shape):
        raise UnknownFormError
    return op.for_each_result((*op.inputs[0], *op.joiner.fresh(shape)))


@primitive("random_gamma", "log_space", category=Category.DRAW)
@primitive("random_poisson", "dtype", category=Category.DRAW)
def _draw_for_each_element(op: Operation) -> list[Dims]:
    """Draw once for each element of a parameter. The draws differ even where it is constant."""
    keys, parameter = op.inputs
    dims = op.joiner.merge([parameter, op.joiner.fresh(op.result_shape())])
    op.joiner.merge([keys, dims[: len(keys)]])
    return [dims]
