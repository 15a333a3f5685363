"""Axes that count units: naming them, selecting along them and cutting them."""
