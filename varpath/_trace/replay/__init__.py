"""Evaluating a jaxpr again: at other widths, or to watch some operands."""
