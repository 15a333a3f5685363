"""Filling a model from another tree or a checkpoint, and writing it back."""
