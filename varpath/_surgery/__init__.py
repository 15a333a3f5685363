"""Changing a model: `reset`, `reinit` and `take`."""
