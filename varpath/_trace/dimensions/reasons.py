"""Why an axis is fixed, and at which line of the user's code."""

from typing import NamedTuple

from varpath._trace.dimensions.sites import Site, user_line


class Reason(NamedTuple):
    """Why the order of an axis matters. `cause` has `{}` for the name of the operation."""

    cause: str
    site: Site | None = None  # For an input, it is filled in where the input is first used.
    advice: str = ""

    def __str__(self) -> str:
        if self.site is None:
            return f"{self.cause.format('fn')}.{self.advice}"
        cause = self.cause.format(f"`{self.site.eqn.primitive.name}`")
        return f"{cause}{user_line(self.site)}.{self.advice}"


ORDER_MATTERS = "its order matters to {}"
REGROUPED = "{} groups its positions in a way that does not fit their other uses"
GROUPED = "{} splits its positions into groups"
SINGLE_POSITIONS = "{} treats its positions one by one"
NO_RULE = "it meets {}, for which varpath has no rule"
COUNTED = "it meets the positions that {} counts"
NEW_SHAPE = "{} gives a variable another shape than it had"
RANDOM_FEATURES = "it meets random numbers that {} uses as weights"
KEY_REUSED = "it meets random numbers from a key that {} draws from a second time"
POSITIONS_USED = "the positions that were chosen along it are used by {}, and not only to pick"
OUTPUT = "it reaches an output of fn, through {}"
INPUT = Reason("it meets an input of fn, in {}")
CLOSED_OVER = Reason(
    "it meets an array that fn closes over, in {}",
    advice=" If that array belongs to the model, as batch statistics do, put it in `tree`.",
)
