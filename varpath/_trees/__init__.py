"""Paths, maps, partitions, masks and other trees of values."""
