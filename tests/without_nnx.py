"""Skipping what needs NNX, where Flax cannot import it with the installed JAX."""

import importlib
import sys
import types

import flax
import pytest


class _Skipping(type):
    """Stands for any name in NNX. A module can subclass it, and a test that calls it is skipped."""

    def __getattr__(cls, name):
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return _Name

    def __call__(cls, *args, **kwargs):
        pytest.skip("NNX cannot be imported.", allow_module_level=True)


class _Name(metaclass=_Skipping):
    def __init_subclass__(cls, **options):
        pass


class _Module(types.ModuleType):
    def __getattr__(self, name):
        return getattr(_Name, name)


def nnx_or_stand_in():
    """Return NNX. If it fails, `from flax import nnx` gives the stand-in from now on."""
    try:
        importlib.import_module("flax.nnx")
    except (AttributeError, ImportError, TypeError):
        for name in [name for name in sys.modules if name.startswith("flax.nnx")]:
            del sys.modules[name]
        flax.nnx = _Module("flax.nnx")
    return flax.nnx


def skip_if_absent():
    """Skip a test that only passes NNX's classes around, or lets varpath import it."""
    if isinstance(flax.nnx, _Module):
        pytest.skip("NNX cannot be imported.")
