"""Changing a model: `reset`, `reinit`, `stack` and `unstack`."""
