"""Replacing a model's values: `reset`, `reinit`, `stack` and `unstack`."""
