"""Replacing a checkpoint's files, so that a kill never leaves a mixture of old and new weights.

The new files are written in a hidden folder first. Then the old index goes, the new shards come,
the old shards go, and the new index comes last. `load` refuses shards that have no index.
"""

import json
import os
import pathlib
import shutil
import stat
from collections.abc import Mapping

import numpy as np

from varpath._convert.files.reader import (
    NUMBERED_SHARD,
    STAGING_SUFFIX,
    check_regular,
    count_of_shards,
    import_safetensors,
    names_in,
    read_index,
)
from varpath._convert.files.source import Packaging
from varpath._core.errors.exceptions import FormatError, VarpathError
from varpath._core.errors.messages import first_few
from varpath._core.files import if_supported, sync
from varpath._core.types import flattened


def is_one_file(path: pathlib.Path) -> bool:
    """Tell whether a path names a file to write, and not a folder."""
    return path.name.endswith(".safetensors")


class CheckpointWriter:
    """Writes the shards of one checkpoint, and then puts them in place."""

    def __init__(self, path: pathlib.Path, count: int, packaging: Packaging) -> None:
        self.packaging = packaging
        self.is_folder = not is_one_file(path)
        self.folder = path if self.is_folder else path.parent
        single = f"{packaging.stem}.safetensors" if self.is_folder else path.name
        self.names = [single]
        if count > 1:
            self.names = [
                f"{packaging.stem}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)
            ]
        self.old = _old_shards(path, packaging) if self.is_folder else {path}
        for name in self.names:
            check_regular(self.folder / name)
        self.staging = self.folder / f".{single}{STAGING_SUFFIX}"
        self.shard_of: dict[str, str] = {}
        self.total_size = self.total_parameters = self.written = 0
        self.is_replacing = False

    def stored_names(self) -> list[str]:
        """Return the tensors in the files that will be replaced, if they can still be loaded."""
        files = self.old
        if self.is_folder and not (self.folder / self.packaging.index_name).exists():
            # Only an interrupted save leaves shards with no index, or a whole file beside them.
            shards = {file for file in files if count_of_shards(file) > 1}
            files = set() if shards and self.staging.exists() else files - shards
        return list(flattened(map(names_in, sorted(files))))

    def __enter__(self) -> "CheckpointWriter":
        if self.staging.exists():  # From a save that was killed.
            shutil.rmtree(self.staging)
        self.staging.mkdir(parents=True)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self.is_replacing:
            error.add_note(
                f"The old checkpoint may be incomplete. The new files that are not yet in "
                f"{self.folder} are in {self.staging}; move them there, or save again."
            )
        else:
            shutil.rmtree(self.staging, ignore_errors=True)

    def write_shard(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Write the next shard."""
        safetensors = import_safetensors(f"writing {self.folder}")
        name = self.names[self.written]
        file = self.staging / name
        file.touch()
        replaced = self.folder / name
        mode = stat.S_IMODE((replaced if replaced.exists() else file).stat().st_mode)
        try:
            safetensors.numpy.save_file(dict(tensors), file, dict(self.packaging.header))
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {replaced}: {error}") from None
        sync(file)
        with if_supported():  # safetensors lets only the owner read its file.
            file.chmod(mode)
        self.shard_of |= dict.fromkeys(tensors, name)
        self.total_size += sum(tensor.nbytes for tensor in tensors.values())
        self.total_parameters += sum(tensor.size for tensor in tensors.values())
        self.written += 1

    def commit(self) -> None:
        """Put the new files in place of the old."""
        has_index = len(self.names) > 1
        index_name = self.packaging.index_name
        if has_index:
            metadata = {**self.packaging.index_metadata, "total_size": self.total_size}
            if "total_parameters" in metadata:
                metadata["total_parameters"] = self.total_parameters
            index = {"metadata": metadata, "weight_map": self.shard_of}
            (self.staging / index_name).write_text(json.dumps(index, indent=2) + "\n")
            sync(self.staging / index_name)
        self.is_replacing = True
        if self.is_folder:
            (self.folder / index_name).unlink(missing_ok=True)
            sync(self.folder)
        for name in self.names:
            os.replace(self.staging / name, self.folder / name)
        for shard in sorted(self.old - {self.folder / name for name in self.names}):
            shard.unlink(missing_ok=True)
        if has_index:
            sync(self.folder)
            os.replace(self.staging / index_name, self.folder / index_name)
        sync(self.folder)


def _old_shards(folder: pathlib.Path, packaging: Packaging) -> set[pathlib.Path]:
    """Return the shards of an earlier save, also of one that was killed."""
    if folder.exists() and not folder.is_dir():
        raise VarpathError(
            f"{folder} is a file. Name a folder, or a file that ends in .safetensors."
        )
    stem, index_name = packaging.stem, packaging.index_name
    others = [
        file.name for file in folder.glob("*.safetensors.index.json") if file.name != index_name
    ]
    if others:
        raise FormatError(
            f"{folder} has the index of another checkpoint, {first_few(others)}. Save elsewhere."
        )
    shards = {folder / f"{stem}.safetensors"}
    for file in folder.glob("*.safetensors"):
        if (match := NUMBERED_SHARD.fullmatch(file.name)) and match["stem"] == stem:
            shards.add(file)
    if (folder / index_name).exists():
        check_regular(folder / index_name)
        shards.update(x for x in read_index(folder / index_name).values() if is_one_file(x))
    return shards
