"""The flat view."""
