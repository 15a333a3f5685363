"""Norms, statistics and cosines."""
