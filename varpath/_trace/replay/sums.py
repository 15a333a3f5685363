"""What a step sums over."""

import math

import numpy as np

from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.sites import Site
from varpath._trace.replay.recorder import Step


def is_sum(step: Step) -> bool:
    """Tell whether a step adds up its operands' elements, along axes or over devices."""
    return step.op is not None and (step.name == "reduce_sum" or step.name.startswith("psum"))


def summed_dims(step: Step) -> list[Dim]:
    """Return the dimensions that a sum or a product of matrices adds along."""
    assert step.op is not None
    params = step.op.params
    axes = params["dimension_numbers"][0][0] if step.name == "dot_general" else params["axes"]
    dims = [step.op.inputs[0][axis] for axis in axes if isinstance(axis, int | np.integer)]
    return [dim for dim in dims if dim]


def summed_devices(step: Step) -> int:
    """Return how many devices a sum adds over."""
    return math.prod(
        _devices_along(step.site, axis) for axis in step.equation.params.get("axes", ())
    )


def _devices_along(site: Site | None, axis: object) -> int:
    while site and not isinstance(axis, int | np.integer):
        if site.equation.primitive.name == "shard_map":
            return int(site.equation.params["mesh"].shape.get(axis, 1))
        site = site.caller
    return 1
