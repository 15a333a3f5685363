"""Whole trees: paths, the walk, the index and templates."""
