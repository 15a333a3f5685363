"""Finding the units of a model from its own function."""

from varpath._trace import rules  # noqa: F401 (Importing the rules registers them.)
