"""Logs: appending records, and reading them as records or as columns."""
