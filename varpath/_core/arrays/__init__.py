"""One leaf at a time: its kind, its dtype and its place."""
