"""Opening any kind of source: files, a mapping of names to arrays, or a tree."""

import contextlib
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from varpath._convert.files.reader import open_checkpoint
from varpath._convert.files.source import Source
from varpath._convert.rules.rule import without_prefixes
from varpath._core.arrays.host import to_host
from varpath._core.arrays.leaves import Spec, is_array, is_python_number, spec_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import brief
from varpath._core.files import local_path
from varpath._core.tree.contents import refuse_hidden
from varpath._core.tree.index import index_tree
from varpath._core.types import Leaf, Tree


@contextlib.contextmanager
def open_source(source: Tree, *, prefer_paths: bool) -> Iterator[Source]:
    """Open any kind of source. `prefer_paths` decides for a flat dict, which is also a tree."""
    if isinstance(source, str | os.PathLike):
        with contextlib.ExitStack() as files:
            yield open_checkpoint(pathlib.Path(local_path(source)), files)
        return
    indexed = index_tree(source)
    paths = indexed.index.paths
    if isinstance(source, Mapping) and all(isinstance(name, str) for name in source):
        is_flat = len(indexed.index.nodes) == 1
        has_paths = any(name.startswith("/") for name in source)
        if paths == ("",) or (is_flat and (has_paths or not prefer_paths)):
            yield _from_mapping(source)
            return
    if paths == ("",):
        raise VarpathError(
            f"a source is a mapping, a tree or the path of a safetensors file, not {brief(source)}."
        )
    yield _from_mapping(indexed.by_path())


def _from_mapping(tensors: Mapping[str, Leaf]) -> Source:
    # A lazy mapping is asked for each tensor here and again later, and neither answer is kept.
    specs = {name: _spec(name, tensors[name]) for name in tensors}
    return Source(specs, lambda name: to_host(name, tensors[name]))


def _spec(name: str, tensor: Leaf) -> Spec | None:
    if is_array(tensor) or is_python_number(tensor):
        return spec_of(tensor)
    if isinstance(getattr(tensor, "dtype", None), np.dtype):  # Such as an HDF5 dataset.
        return Spec(tuple(tensor.shape), tensor.dtype.newbyteorder("="))
    refuse_hidden({name: tensor})
    return None


def without_optional_prefixes(source: Source, prefixes: Sequence[str]) -> Source:
    """Remove optional prefixes from the names."""
    spellings: dict[str, str] = {}
    faults = []
    for name in source.specs:
        other = spellings.setdefault(without_prefixes(name, prefixes), name)
        if other != name:
            faults.append(Fault(FaultKind.VALUE, name, f"is the same name as {other}"))
    refuse("once optional_prefix is removed, two tensors have one name", faults)
    return Source(
        {name: source.specs[old] for name, old in spellings.items()},
        lambda name: source.read(spellings[name]),
        spellings,
        source.packaging,
    )
