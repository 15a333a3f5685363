"""Finding where the outgoing weights of some sets read their activations."""

import collections
import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

from varpath._core.errors.exceptions import VarpathError
from varpath._core.types import flattened
from varpath._trace.analysis.lineages import is_outgoing
from varpath._trace.analysis.primitives import PRIMITIVES, HigherOrderPrimitive
from varpath._trace.analysis.uses import is_plain_weight, origin_dims
from varpath._trace.dimensions.algebra import Dim
from varpath._trace.dimensions.operation import shape_in_jaxpr
from varpath._trace.dimensions.reasons import Reason
from varpath._trace.dimensions.sites import jax_function
from varpath._trace.dimensions.values import Dims, Value
from varpath._trace.replay.evaluator import Watch
from varpath._trace.replay.numbers import CASTS
from varpath._trace.replay.recorder import Equation, Recorder

# After these it is still the same array, so it counts once however many weights it meets.
_SAME_ARRAY = CASTS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


class Reading(NamedTuple):
    """An operand of a product, or what it was before it was padded.

    Attributes:
        summed: Its axes on which the product sums over the units.
        around: The scans and shard maps around the product, from the outside in.
        first_constant: The first of those that is given the array from outside, and so repeats it.
    """

    watch: Watch
    dims: Dims
    summed: list[int]
    around: list[Equation]
    first_constant: int


def find_readings(recorder: Recorder, atoms: Container[Dim]) -> dict[Dim, list[Reading]]:
    """Return the readings of each atom that has any, in the order of the computation."""
    first_use: dict[int, tuple[int, int]] = {}  # By a value's id: that of its source, and a depth.
    readings: dict[Dim, dict[int, Reading]] = collections.defaultdict(dict)
    pads: dict[int, Equation] = {}  # By the id of their result.
    for equation in recorder.equations:
        around = _stacking_callers(equation)
        if _is_padding(equation):
            pads.setdefault(id(equation.results[0]), equation)
        for value in equation.operands:
            first_use.setdefault(id(value), (id(value), len(around)))
        if equation.op is None:
            continue
        if equation.name in _SAME_ARRAY:
            first_use[id(equation.results[0])] = first_use[id(equation.operands[0])]
        else:
            first_use.update({id(value): (id(value), len(around)) for value in equation.results})
        for operand, atom, summed in _units_read(equation, atoms):
            _refuse_unknown_count(equation, equation.operands[1 - operand])
            source, depth = first_use[id(equation.operands[operand])]
            reading = Reading(
                Watch(equation, operand), equation.op.inputs[operand], summed, around, depth
            )
            while source in pads and (axes := _unpadded_axes(pads[source], atom, len(summed))):
                pad, unpadded = pads[source], pads[source].operands[0]
                source, depth = first_use[id(unpadded)]
                reading = Reading(Watch(pad, 0), unpadded.dims, axes, _stacking_callers(pad), depth)
            readings[atom].setdefault(source, reading)
    return {atom: list(by_source.values()) for atom, by_source in readings.items()}


def _is_padding(equation: Equation) -> bool:
    """Tell whether an equation only adds positions around an array."""
    if equation.name == "pad":
        config = equation.eqn.params["padding_config"]
        return not any(isinstance(width, int) and width < 0 for width in flattened(config))
    is_jnp_pad = jax_function(equation.eqn) == "_pad"
    return is_jnp_pad and equation.results[0] is not equation.operands[0]


def _unpadded_axes(pad: Equation, atom: Dim, count: int) -> list[int]:
    """Return the axes that have the units, if there are `count`, and none of them is padded."""
    before, after = pad.operands[0].dims, pad.results[0].dims
    axes = [axis for axis, dim in enumerate(after) if dim and atom in dim.walk()]
    shapes = shape_in_jaxpr(pad.eqn.invars[0]), shape_in_jaxpr(pad.eqn.outvars[0])
    is_unchanged = all(before[axis] and shapes[0][axis] == shapes[1][axis] for axis in axes)
    return axes if is_unchanged and len(axes) == count else []


def _callers(equation: Equation) -> list[Equation]:
    callers = []
    while equation.parent:
        equation = equation.parent
        callers.append(equation)
    return callers[::-1]


def _stacking_callers(equation: Equation) -> list[Equation]:
    """Return the scans and shard maps that add a leading axis to what is watched inside them."""
    chain = [*_callers(equation), equation]
    stacking = []
    for caller, inside in itertools.pairwise(chain):
        if caller.name == "shard_map" or len(inside.loops) > len(caller.loops):
            stacking.append(caller)
    return stacking


def _units_read(equation: Equation, atoms: Container[Dim]) -> Iterator[tuple[int, Dim, list[int]]]:
    """Yield each operand of a product that weights read, with an atom and its summed axes."""
    known = PRIMITIVES[equation.name]
    if equation.op is None or isinstance(known, HigherOrderPrimitive) or known.summed is None:
        return
    summed = known.summed(equation.op)
    for side in (0, 1):
        weights, other = equation.operands[side], equation.operands[1 - side]
        if is_plain_weight(other) or not is_outgoing(weights, other):
            continue
        axes: dict[Dim, list[int]] = collections.defaultdict(list)
        for weight_axis, other_axis in zip(summed[side], summed[1 - side], strict=True):
            for dim in {dim for _, dim in origin_dims(weights, [weight_axis])}:
                for atom in dict.fromkeys(filter(atoms.__contains__, dim.walk())):
                    axes[atom].append(other_axis)
        for atom, on_axes in axes.items():
            yield 1 - side, atom, on_axes


def _refuse_unknown_count(equation: Equation, weights: Value) -> None:
    names = {caller.name for caller in _callers(equation)}
    if "while" in names:
        place, advice = "in a while loop", "Use lax.scan, with a fixed number of steps."
    elif "cond" in names:
        place, advice = "in a branch of cond", "Compute both branches, and choose with jnp.where."
    elif weights.has_input:
        place = "by weights that are gathered for each token"
        advice = "Use a version of fn in which every expert gets every token."
    else:
        return
    reason = Reason(
        f"the units are read {place}, so their number of values is not known", equation.site
    )
    raise VarpathError(f"{reason} {advice} Or pass only the other sets.")
