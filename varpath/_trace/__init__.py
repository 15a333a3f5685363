"""Finding the units of a model from its own function."""
