"""varpath beside its peers. `python -m benchmarks [REGEX]` runs all the rows, or some."""
