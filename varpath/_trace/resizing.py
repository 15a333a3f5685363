"""Checking that a recorded trace can be evaluated at new widths, and making its evaluator."""

from collections.abc import Mapping

from varpath._core.errors import VarpathError
from varpath._trace.algebra import Dim, Form
from varpath._trace.evaluator import Evaluator
from varpath._trace.means import find_means
from varpath._trace.reasons import GROUPED, Reason
from varpath._trace.recording import Recorder, Step
from varpath._trace.sites import Site
from varpath._trace.widths import Widths

_DIFFERENTIATE_OUTSIDE = (
    "Give take_fn the model's function or the loss, and differentiate the function that it returns."
)


def why_no_set(atom: Dim) -> str | None:
    """Say why the units of an atom cannot be put in any order, if they cannot."""
    atom = atom.root()
    if atom.form is Form.ATOM or atom.reason:
        return str(atom.reason) if atom.reason else None
    reasons = [part.reason for part in atom.walk() if part.reason]
    return str(reasons[0] if reasons else Reason(GROUPED, atom.site))


def resizing_evaluator(recorder: Recorder, units: Mapping[Dim, int]) -> Evaluator:
    """Return the evaluator that gives some free atoms other numbers of units."""
    means = find_means(recorder)  # It joins dimensions, so it comes before their lengths.
    evaluator = Evaluator(Widths(units), means)
    backward = [step for step in recorder.steps if _is_under(step.site, "transpose(")]
    if backward:
        _refuse_gradient_of_mean(evaluator)
        _refuse_sums_of_unknown_length(evaluator, recorder, backward)
    return evaluator


def _is_under(site: Site | None, transform: str) -> bool:
    """Tell whether JAX has made an equation, or one around it, in differentiating."""
    while site:
        if transform in str(site.equation.source_info.name_stack):
            return True
        site = site.caller
    return False


def _refuse_gradient_of_mean(evaluator: Evaluator) -> None:
    # In the backward pass the divisor comes before the terms, so it cannot be recognised.
    for step in evaluator.means:
        if _is_under(step.site, "jvp("):
            reason = Reason("fn takes a gradient through a mean over the units, in {}", step.site)
            raise VarpathError(f"{reason} {_DIFFERENTIATE_OUTSIDE}")


def _refuse_sums_of_unknown_length(
    evaluator: Evaluator, recorder: Recorder, backward: list[Step]
) -> None:
    # The gradient of `(h + s).sum()` for `s` adds up ones, which nothing ties to the units.
    for step in recorder.steps:
        evaluator.is_resized(step)  # So that every length has been asked for.
    widths = evaluator.widths.old_lengths()
    for step in backward:
        if step.name != "reduce_sum" or step.op is None:
            continue
        for axis in step.op.params["axes"]:
            if step.operands[0].dims[axis] is None and step.op.shape()[axis] in widths:
                cause = "fn takes a gradient that sums a constant as long as the units, in {}"
                raise VarpathError(f"{Reason(cause, step.site)} {_DIFFERENTIATE_OUTSIDE}")
