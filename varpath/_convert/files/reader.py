"""Reading safetensors files: one file, or shards and their index."""

import contextlib
import functools
import json
import os
import pathlib
import re
from collections.abc import Mapping
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from varpath._convert.files.source import Packaging, Source
from varpath._core.arrays.leaves import Spec
from varpath._core.errors.exceptions import FormatError, VarpathError
from varpath._core.errors.messages import brief, first_few
from varpath._core.files import unique_keys
from varpath._core.limits import MAX_AXES, MAX_EMPTY_EXTENT, empty_extent

MAX_INDEX_BYTES = 2**27
STAGING_SUFFIX = ".saving"  # Of the hidden folder in which a save writes its files first.


NUMBERED_SHARD = re.compile(r"(?P<stem>.+)-\d+-of-(?P<count>\d+)\.safetensors")


DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_checkpoint(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    """Open a file, an index or a folder. `files` closes it."""
    folder = path if path.is_dir() else path.parent
    before = _checkpoint_files(folder)
    try:
        return _open_as_it_is(path, files)
    except (FormatError, FileNotFoundError) as error:
        after = _checkpoint_files(folder)
        staging = [name for name in after if name.endswith(STAGING_SUFFIX)]
        if after == before and not staging:
            raise
        raise FormatError(
            f"a save to {folder} was not finished when this load began. Load it again, once "
            f"the save is done. If none is running, it was interrupted: {error}"
        ) from None


def _checkpoint_files(folder: pathlib.Path) -> dict[str, int]:
    """Return the inode of each entry that a save may write."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries if ".safetensors" in entry.name}
    return {}


def _open_as_it_is(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    if path.is_dir():
        path = _main_file(path)
    check_regular(path)
    # A save removes the index before it replaces any shard, and an open shard keeps its contents.
    # So if the index is the same file once all are open, they all come from one save.
    main = files.enter_context(path.open("rb"))
    try:
        return _open_shards(path, files)
    finally:
        if not _is_still_at(main, path):
            raise FormatError(f"{path} was replaced while it was being opened. Load it again.")


def _is_still_at(stream: IO[bytes], path: pathlib.Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _open_shards(path: pathlib.Path, files: contextlib.ExitStack) -> Source:
    listed = read_index(path) if path.suffix == ".json" else {}
    paths = list(dict.fromkeys(listed.values())) or [path]
    for shard_path in paths:
        check_regular(shard_path)
    if absent := [shard_path.name for shard_path in paths if not shard_path.is_file()]:
        raise FormatError(f"{path} lists shards that are missing: {first_few(absent)}.")

    shard_of: dict[str, _Shard] = {}
    header = dict(Packaging().header)
    for shard_path in paths:
        shard = _Shard(shard_path, files)
        header |= shard.file.metadata() or {}
        for name in shard.specs:
            if name in shard_of:
                raise FormatError(f"{name!r} is in both {shard_of[name].path} and {shard_path}.")
            shard_of[name] = shard
    if lost := [name for name in listed if name not in shard_of]:
        raise FormatError(f"{path} lists tensors that its shards lack: {first_few(lost)}.")
    specs = {name: shard.specs[name] for name, shard in shard_of.items()}
    packaging = _packaging(path, paths[0], header)
    return Source(specs, lambda name: shard_of[name].read(name), packaging=packaging)


class _Shard:
    """One open safetensors file."""

    def __init__(self, path: pathlib.Path, files: contextlib.ExitStack) -> None:
        self.path = path
        self.file = files.enter_context(_open_shard(path))
        self.specs = {name: self._spec(name) for name in self.file.keys()}  # noqa: SIM118
        if any(map(_is_float8, self.specs.values())):
            self.stream = files.enter_context(path.open("rb"))

    def _spec(self, name: str) -> Spec | None:
        described = self.file.get_slice(name)
        dtype = DTYPES.get(described.get_dtype())
        shape = tuple(described.get_shape())
        if len(shape) > MAX_AXES or (0 in shape and empty_extent(shape) > MAX_EMPTY_EXTENT):
            raise FormatError(
                f"{name!r} in {self.path} has too many axes, or one that is too long."
            )
        return Spec(shape, jnp.dtype(dtype)) if dtype else None

    def read(self, name: str) -> np.ndarray:
        """Return one tensor."""
        from safetensors import SafetensorError

        spec = self.specs[name]
        try:
            if spec and _is_float8(spec):
                return self._read_bytes(name).view(spec.dtype).reshape(spec.shape)
            return np.asarray(self.file.get_tensor(name))
        except (SafetensorError, AttributeError, TypeError, ValueError) as error:
            raise FormatError(
                f"safetensors cannot read {name!r} in {self.path}: {error}."
            ) from None

    def _read_bytes(self, name: str) -> np.ndarray:
        data_start, header = self._header
        start, stop = header[name]["data_offsets"]
        self.stream.seek(data_start + start)
        return np.frombuffer(self.stream.read(stop - start), np.uint8)

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data starts, and the header, which safetensors has checked already."""
        self.stream.seek(0)
        length = int.from_bytes(self.stream.read(8), "little")
        return 8 + length, json.loads(self.stream.read(length))


def _is_float8(spec: Spec | None) -> bool:
    """Tell whether a tensor has a dtype that safetensors writes, but does not give to NumPy."""
    return spec is not None and spec.dtype.name.startswith("float8")


def _packaging(main: pathlib.Path, shard: pathlib.Path, header: Mapping[str, str]) -> Packaging:
    numbered = NUMBERED_SHARD.fullmatch(shard.name)
    stem = (numbered["stem"] if numbered else shard.name).removesuffix(".safetensors")
    if main.suffix != ".json":
        return Packaging(stem, f"{stem}.safetensors.index.json", header)
    if ".safetensors.index" in main.name:  # Other tools look for the name that the index has.
        stem = main.name.removesuffix(".json").replace(".safetensors.index", "")
    metadata = _read_document(main).get("metadata")
    return Packaging(stem, main.name, header, metadata if isinstance(metadata, dict) else {})


def _main_file(folder: pathlib.Path) -> pathlib.Path:
    candidates = sorted(folder.glob("*.safetensors.index.json"))
    candidates = candidates or sorted(folder.glob("*.safetensors.index.*.json"))
    candidates = candidates or sorted(folder.glob("*.safetensors"))
    if len(candidates) == 1:
        _check_folder(candidates[0])
        return candidates[0]
    if not candidates:
        raise FormatError(f"{folder} has no .safetensors file, and no index of some.")
    raise FormatError(
        f"{folder} has {first_few([file.name for file in candidates])}. Name one checkpoint's "
        "file or "
        "index; shards need their .safetensors.index.json."
    )


def _check_folder(main: pathlib.Path) -> None:
    """Refuse a folder in which the one index, or the one file, may not be the checkpoint."""
    if main.suffix == ".json":
        check_regular(main)
        single = main.with_name(main.name.partition(".index.")[0])
        if single.exists() and single not in read_index(main).values():
            raise FormatError(
                f"{main.parent} has {single.name}, and {main.name}, which does not list it. They "
                "come from two saves. Pass the path of the one to load, or delete the other."
            )
    elif count_of_shards(main) > 1:
        raise FormatError(
            f"{main} is one of {count_of_shards(main)} shards, and the folder has no index of "
            "them. The download or the save is incomplete. To load this shard alone, pass its path."
        )


def count_of_shards(file: pathlib.Path) -> int:
    """Return how many shards a checkpoint has, by the name of one."""
    shard = NUMBERED_SHARD.fullmatch(file.name)
    return int(shard["count"]) if shard else 1


def check_regular(path: pathlib.Path) -> None:
    """Refuse anything but a plain file, if there is something."""
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise FormatError(f"{path} is a folder, a pipe or a device, not a checkpoint's file.")


def _read_document(path: pathlib.Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_INDEX_BYTES:
        raise FormatError(
            f"{path} is longer than {MAX_INDEX_BYTES:,} bytes, the limit of an index."
        )
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON that can be read: {error}.") from None
    return document if isinstance(document, dict) else {}


def read_index(path: pathlib.Path) -> dict[str, pathlib.Path]:
    """Return the shard of each tensor."""
    listed = _read_document(path).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(type(x) is str for x in listed.values())):
        raise FormatError(f'{path} is not a safetensors index, with "weight_map": {{name: file}}.')
    for shard in set(listed.values()):
        # By its spelling, not by where it resolves: a hub's cache links each file to a blob.
        spelling = pathlib.PureWindowsPath(shard)  # Which knows both kinds of slash.
        if spelling.anchor or ".." in spelling.parts:
            raise FormatError(f"{path} points outside its folder, at {brief(shard)}.")
    return {name: path.parent / shard for name, shard in listed.items()}


def import_safetensors(purpose: str) -> Any:
    """Import the optional package."""
    try:
        import safetensors.numpy
    except ImportError:
        raise VarpathError(f"{purpose} needs varpath's extra `safetensors`.") from None
    return safetensors


def _open_shard(path: pathlib.Path) -> Any:
    safetensors = import_safetensors(f"reading {path}")
    try:
        # Not mapped into memory, where every page that was read would count until the end.
        return safetensors.safe_open(path, framework="np", backend="pread")
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"{path} is truncated, or is not a safetensors file ({error}). A pickle, such as a "
            ".bin or .pt file, is never opened."
        ) from None


def names_in(file: pathlib.Path) -> list[str]:
    """Return the tensors of one file. One that is missing or broken has none to lose."""
    if not file.is_file():
        return []
    with contextlib.suppress(FormatError), _open_shard(file) as opened:
        return list(opened.keys())
    return []
