"""What an equation sums over."""

import math

import numpy as np

from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.sites import Site
from varpath._trace.replay.recorder import Equation


def is_sum(equation: Equation) -> bool:
    """Tell whether an equation adds up its operands' elements, along axes or over devices."""
    return equation.op is not None and (
        equation.name == "reduce_sum" or equation.name.startswith("psum")
    )


def summed_dims(equation: Equation) -> list[Dim]:
    """Return the dimensions that a sum or a product of matrices adds along."""
    assert equation.op is not None
    params = equation.op.params
    axes = params["dimension_numbers"][0][0] if equation.name == "dot_general" else params["axes"]
    dims = [equation.op.inputs[0][axis] for axis in axes if isinstance(axis, int | np.integer)]
    return [dim for dim in dims if dim]


def summed_devices(equation: Equation) -> int:
    """Return how many devices a sum adds over."""
    return math.prod(
        _devices_along(equation.site, axis) for axis in equation.eqn.params.get("axes", ())
    )


def _devices_along(site: Site | None, axis: object) -> int:
    while site and not isinstance(axis, int | np.integer):
        if site.eqn.primitive.name == "shard_map":
            return int(site.eqn.params["mesh"].shape.get(axis, 1))
        site = site.caller
    return 1
