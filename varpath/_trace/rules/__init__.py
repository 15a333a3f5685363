"""The rule of each primitive. Importing this package registers them all."""

from varpath._trace.rules import (  # noqa: F401
    control,
    draws,
    elementwise,
    indexing,
    products,
    reductions,
    references,
    shaping,
)
