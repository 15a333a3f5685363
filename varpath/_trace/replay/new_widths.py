"""Checking that a recorded trace can be evaluated at new widths, and making its evaluator."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.messages import listing
from varpath._core.types import Length
from varpath._trace.dimensions.algebra import Dim, Form
from varpath._trace.dimensions.reasons import GROUPED, Reason
from varpath._trace.dimensions.sites import Site, is_in_jax_mean, user_line
from varpath._trace.dimensions.widths import Widths
from varpath._trace.replay.constants import ConstantAxes
from varpath._trace.replay.evaluator import Evaluator
from varpath._trace.replay.lookalikes import find_lookalikes
from varpath._trace.replay.means import Means, find_means
from varpath._trace.replay.numbers import Number, known_numbers
from varpath._trace.replay.recorder import Equation, Recorder
from varpath._trace.replay.sums import is_sum, summed_dims

_USE_MEAN = "Write the means with .mean(), whose count always follows the width."
_STATE_WHICH = (
    "If they all count the units, as a mean's divisor does, pass recount=True to take_fn.\n"
    "If none does, as with a coefficient or a batch size, pass recount=False.\n"
    "If only some do, write the means with .mean(), and pass recount=False."
)


class _Question(NamedTuple):
    """A number that may count the units, and what it would become if it did."""

    site: Site
    subject: str
    answers: set[Number]

    def __str__(self) -> str:
        new = " or ".join(sorted(map(str, self.answers)))
        return f"{self.subject}{user_line(self.site)}, which as a count would become {new}"


class _Counted(NamedTuple):
    """A constant axis, at a place where its length shows."""

    atom: Dim
    site: Site
    place: str
    must_be_known: bool


class Resizing(NamedTuple):
    """A trace at new widths."""

    evaluator: Evaluator
    constants: ConstantAxes


def why_no_set(atom: Dim) -> str | None:
    """Say why the units of an atom cannot be put in any order, if they cannot."""
    atom = atom.root()
    if atom.form is Form.ATOM or atom.reason:
        return str(atom.reason) if atom.reason else None
    reasons = [part.reason for part in atom.walk() if part.reason]
    return str(reasons[0] if reasons else Reason(GROUPED, atom.site))


def resize(
    recorder: Recorder, units: Mapping[Dim, int], recount: bool | None, *, is_rule: bool = False
) -> Resizing:
    """Give some free atoms other numbers of units, and JAX's means their new counts.

    `is_rule` says that the trace is the rule of a custom derivative, so the user wrote all of it.
    """
    constants = ConstantAxes(recorder, Widths(units))
    numbers = known_numbers(recorder)
    means = find_means(recorder, numbers, constants)
    lengths, questions = _constant_lengths(recorder, constants, means, recount)
    widths = Widths({**units, **lengths})

    lookalikes = {} if recount is False else find_lookalikes(recorder, numbers, widths, constants)
    new_numbers = {}
    for operand, mean in means.counts.items():
        if mean.terms and widths.change(tuple(mean.terms)):
            new_numbers[operand] = mean.new_count(widths)
        elif (
            mean.terms is None and mean.divisor.value in constants.changed and recount is not False
        ):
            lookalikes[operand] = set(map(Number, constants.changed[mean.divisor.value]))
    for operand, answers in lookalikes.items():
        number = numbers[id(operand.equation.operands[operand.number])]
        questions.append(
            _Question(operand.equation.site, f"{number} in `{operand.equation.name}`", answers)
        )
        new_numbers[operand] = next(iter(answers))
    _refuse_open(questions, recount)
    if lookalikes and not is_rule:
        _refuse_gradient_through([operand.equation for operand in lookalikes], recorder)
    return Resizing(Evaluator(widths, new_numbers, recount=recount), constants)


def _constant_lengths(
    recorder: Recorder,
    constants: ConstantAxes,
    means: Means,
    recount: bool | None,
) -> tuple[dict[Dim, Length], list[_Question]]:
    """Return the new lengths of the constant axes that are counted, and ask about the others."""
    lengths, questions = {}, []
    for atom, site, place, must_be_known in _counted_stand_ins(recorder, constants, means):
        met = constants.new_lengths(atom)
        possible = met or constants.changed.get(atom.size, set())
        if len(met) == 1:
            (lengths[atom],) = met
        elif not (possible and must_be_known):
            continue
        elif met:
            widths = " and ".join(sorted(map(str, met)))
            raise MismatchError(
                f"a constant in {place}{user_line(site)} meets units of two widths, {widths}. "
                "Make one such array for each layer."
            )
        elif recount is not False:
            subject = f"the length {atom.size} of a constant axis in {place}"
            questions.append(_Question(site, subject, set(map(Number, possible))))
            lengths[atom] = next(iter(possible))
    return {atom: new for atom, new in lengths.items() if new != atom.size}, questions


def _counted_stand_ins(
    recorder: Recorder, constants: ConstantAxes, means: Means
) -> Iterator[_Counted]:
    """Yield the stand-ins whose length shows in a sum or in a result."""
    divided_by = set(means.divided_by)
    for equation, dim in [*_summed_axes(recorder), *means.divided_by]:
        for atom in constants.stand_ins_in(dim):
            # The mean over copies of an array is the same for any number of them.
            is_mean = (equation, dim) not in divided_by and is_in_jax_mean(equation.site)
            is_mean_of_copies = is_mean and atom in dim.flattened(Form.PRODUCT)
            yield _Counted(atom, equation.site, f"`{equation.name}`", not is_mean_of_copies)
    for result in recorder.bodies[0].outputs:
        if result.site is None:  # It is an argument, or all its dimensions are fixed.
            continue
        for dim in filter(None, result.dims):
            for atom in constants.stand_ins_in(dim):
                is_whole_axis = atom is dim.root()  # Then `fit_results` can still resize it.
                yield _Counted(atom, result.site, "a result", not is_whole_axis)


def _summed_axes(recorder: Recorder) -> Iterator[tuple[Equation, Dim]]:
    for equation in recorder.equations:
        if is_sum(equation) or (equation.op and equation.name in ("dot_general", "reduce_prod")):
            yield from ((equation, dim) for dim in summed_dims(equation))


def _refuse_open(questions: list[_Question], recount: bool | None) -> None:
    if questions and recount is None:
        title = "these numbers in fn equal a count of the units that are cut, perhaps by chance"
        raise MismatchError(listing(title, list(dict.fromkeys(map(str, questions))), _STATE_WHICH))
    if unclear := [str(question) for question in questions if len(question.answers) > 1]:
        title = "these numbers in fn equal several counts, which are no longer equal"
        raise MismatchError(listing(title, list(dict.fromkeys(unclear)), _USE_MEAN))


def _refuse_gradient_through(equations: list[Equation], recorder: Recorder) -> None:
    # The backward pass has the number too, but not beside a sum, so it cannot be recognised.
    differentiated = [equation for equation in equations if _is_under(equation.site, "jvp(")]
    if differentiated and any(
        _is_under(equation.site, "transpose(") for equation in recorder.equations
    ):
        cause = "fn takes a gradient through a number that is recounted, in {}"
        raise VarpathError(
            f"{Reason(cause, differentiated[0].site)}\n{_USE_MEAN} Or give take_fn the loss, and "
            "differentiate the function that it returns."
        )


def _is_under(site: Site | None, transform: str) -> bool:
    """Tell whether JAX has made an equation, or one around it, in differentiating."""
    while site:
        if transform in str(site.eqn.source_info.name_stack):
            return True
        site = site.caller
    return False
