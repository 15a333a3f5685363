"""The rule of each primitive. Importing this package registers them all."""

from varpath._trace.rules import (  # noqa: F401
    calls,
    draws,
    elementwise,
    indexing,
    loops,
    products,
    reductions,
    references,
    shaping,
    sharded,
)
