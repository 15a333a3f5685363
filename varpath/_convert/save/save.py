"""`Conversion.save`: which tensors a checkpoint gets, and making them one shard at a time."""

import contextlib
import math
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from varpath._convert.files.reader import DTYPES
from varpath._convert.files.source import Packaging, Source
from varpath._convert.files.writer import CheckpointWriter, is_one_file
from varpath._convert.progress import with_progress
from varpath._convert.rules.rule import ParsedRule
from varpath._convert.rules.rule_list import Rules
from varpath._convert.save.copied_tensors import tensors_to_copy, twins, with_new_layers
from varpath._convert.save.export import (
    all_pairs,
    check_export,
    export_spec,
    export_values,
    first_pair,
)
from varpath._core.arrays.host import is_spread
from varpath._core.arrays.leaves import Spec, dtype_kind
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.aliases import Aliases
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import natural_order
from varpath._core.types import DType, Leaf, Leaves, Tree

_NOT_IN_LIKE = (
    "Leave new leaves out with where=..., or save without like=, which uses the rules' names. If "
    "they are new layers, give them a rule that numbers the layers, as 'fc{i}.weight' does."
)
_TIE = (
    "If the two are tied, give both a rule with the same target, in place of a rule that drops "
    "one. If they are not, leave it out of `like`, or give it a leaf and a rule of its own."
)


class Entry(NamedTuple):
    """A tensor to be saved."""

    name: str  # Without any optional prefix.
    spelling: str
    spec: Spec

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return math.prod(self.spec.shape) * int(self.spec.dtype.itemsize)


class Contents:
    """The tensors of a checkpoint that is to be saved. Building this checks all their names."""

    def __init__(
        self,
        rules: Rules,
        indexed: IndexedTree[Tree],
        chosen: Leaves,
        dtype: DType,
        like: Source | None,
    ) -> None:
        self.leaves, self.like = chosen, like
        self.packaging = like.packaging if like else Packaging()
        self.tensors = check_export(rules, indexed, chosen, may_gather=True)
        self.entries = [
            Entry(name, first_pair(by_rule).spelling, export_spec(by_rule, chosen, dtype))
            for name, by_rule in self.tensors.items()
        ]
        self.twins: dict[str, str] = {}  # Copied tensors that equal an exported one in `like`.
        faults = []
        if like is not None:
            grown = with_new_layers(like, rules, self.tensors)
            faults += self._leave_out_ties(grown, indexed.path_aliases)
            faults += self._spell_like(grown, keeps_floats=dtype is not None)
            faults += self._copy_others(like, rules, indexed)
        for entry in self.entries:
            if entry.spec.dtype.name not in DTYPES.values():
                faults.append(
                    Fault(FaultKind.VALUE, entry.spelling, f"safetensors has no {entry.spec.dtype}")
                )
        refuse("cannot save these tensors", faults)
        self.entries.sort(key=lambda entry: natural_order(entry.spelling))

    def _leave_out_ties(self, like: Source, aliases: Aliases[str]) -> list[Fault]:
        """Drop the tensors that `like` lacks. Another rule of a tie must save their values."""

        def variables(name: str) -> set[tuple[str, str, ParsedRule]]:
            pairs = all_pairs(self.tensors[name])
            return {(aliases.first(p.leaf.name), p.leaf.name, p.rule) for p in pairs}

        absent = [name for name in self.tensors if name not in like.specs]
        present = set().union(*(variables(name) for name in self.tensors if name in like.specs))
        incomplete = set().union(*map(variables, absent))
        saved = {variable for variable, _, _ in present - incomplete}
        faults = []
        for name in absent:
            if not saved.issuperset(variable for variable, _, _ in variables(name)):
                pair = first_pair(self.tensors[name])
                detail = f"is not in `like`, but {pair.leaf.name} gives it, by {pair.rule.text}"
                faults.append(Fault(FaultKind.VALUE, pair.spelling, detail, _NOT_IN_LIKE))
        self.entries = [entry for entry in self.entries if entry.name in like.specs]
        return faults

    def _spell_like(self, like: Source, *, keeps_floats: bool) -> list[Fault]:
        faults = []
        for number, (name, _, spec) in enumerate(self.entries):
            stored = like.specs[name]
            if stored is None:
                faults.append(_no_dtype(like, name))
            elif not (keeps_floats and dtype_kind(spec.dtype) == "float"):
                spec = Spec(spec.shape, stored.dtype)
            self.entries[number] = Entry(name, like.spelled(name), spec)
        return faults

    def _copy_others(self, like: Source, rules: Rules, indexed: IndexedTree[Tree]) -> list[Fault]:
        """Add the tensors that the selected leaves do not give, but for those of removed layers."""
        faults = []
        copied = tensors_to_copy(like, rules, indexed, self.tensors)
        unloaded = [name for name in copied if not rules.loads(name)]
        self.twins = twins(like, unloaded, self.tensors)
        for name in copied:
            spec = like.specs[name]
            if spec is None:
                faults.append(_no_dtype(like, name))
            else:
                self.entries.append(Entry(name, like.spelled(name), spec))
        return faults

    def lacking(self, spellings: Iterable[str]) -> list[str]:
        """Return those of some names that the checkpoint will not have."""
        saved = {entry.spelling for entry in self.entries}
        return [name for name in spellings if name not in saved]

    def shards(self, max_bytes: float) -> list[list[Entry]]:
        """Divide the tensors among shards, in order. One that is too large has its own."""
        shards: list[list[Entry]] = [[]]
        size = 0
        for entry in self.entries:
            if shards[-1] and size + entry.nbytes > max_bytes:
                shards.append([])
                size = 0
            shards[-1].append(entry)
            size += entry.nbytes
        return shards

    def gathered_leaves(self, shard: Sequence[Entry]) -> Leaves:
        """Return the leaves that a shard is made of. Every process must call this."""
        paths: set[str] = set()
        for entry in shard:
            paths.update(pair.leaf.name for pair in all_pairs(self.tensors.get(entry.name, {})))
        return {path: gathered(self.leaves[path]) for path in sorted(paths)}

    def values(self, shard: Sequence[Entry], leaves: Leaves) -> dict[str, np.ndarray]:
        """Make a shard's tensors, by the names that they have in the file."""
        exported = {
            entry.name: self.tensors[entry.name] for entry in shard if entry.name in self.tensors
        }
        values = export_values(
            exported, leaves, {entry.name: entry.spec.dtype for entry in shard}, exported
        )
        for name, _, spec in shard:
            if self.like is not None and name not in exported:
                values[name] = np.require(self.like.read(name), spec.dtype, "C")
        self._refuse_stale_twins(values)
        return {entry.spelling: values[entry.name] for entry in shard}

    def _refuse_stale_twins(self, values: Mapping[str, np.ndarray]) -> None:
        faults = []
        for copied, exported in self.twins.items():
            if self.like is None or exported not in values:
                continue
            old, new = self.like.read(exported), values[exported]
            if not np.array_equal(old.astype(new.dtype), new):
                detail = f"equals {self.like.spelled(exported)} in `like`, which has changed"
                faults.append(Fault(FaultKind.VALUE, self.like.spelled(copied), detail, _TIE))
        refuse("these tensors would be copied, and be out of date", faults)


def _no_dtype(like: Source, name: str) -> Fault:
    return Fault(
        FaultKind.VALUE, like.spelled(name), "is not an array of numbers that JAX has, in `like`"
    )


# Opens a `like`, and gives the contents for as long as it is open.
ContentsLike: TypeAlias = Callable[[Tree], contextlib.AbstractContextManager[Contents]]


def save_contents(
    path: pathlib.Path,
    contents_like: ContentsLike,
    like: Tree,
    max_shard_bytes: int,
    progress: bool,
) -> None:
    """Write a checkpoint. With several processes the first writes, and all return together."""
    is_writer = jax.process_index() == 0
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as reading:
        with in_every_process():
            contents = reading.enter_context(contents_like(like))
            shards = contents.shards(math.inf if is_one_file(path) else max_shard_bytes)
            if is_writer:
                writer = CheckpointWriter(path, len(shards), contents.packaging)
                if lost := contents.lacking(writer.stored_names()):
                    raise _would_delete(lost, path, contents_like)
                cleanup.enter_context(writer)
        for shard in with_progress(shards, "saving", progress and is_writer, "shard"):
            leaves = contents.gathered_leaves(shard)
            with in_every_process():
                if is_writer:
                    writer.write_shard(contents.values(shard, leaves))
            del leaves  # Before the next ones are gathered.
        with in_every_process():
            reading.close()  # Windows does not replace a file that is open.
        with in_every_process():
            if is_writer:
                writer.commit()


def _would_delete(
    lost: list[str], path: pathlib.Path, contents_like: ContentsLike
) -> MismatchError:
    advice = "Save somewhere else, or delete the old checkpoint first."
    # After an error, `like` would be no way on.
    with contextlib.suppress(VarpathError), contents_like(path) as contents:
        if not contents.lacking(lost):
            advice += f" To keep those tensors, pass like={str(path)!r}."
    return MismatchError(
        f"this save would delete {first_few(lost)} from {path}, since the new checkpoint has no "
        f"such names. {advice}"
    )


def gathered(leaf: Leaf) -> Leaf:
    """Return a leaf that this process can read whole. Every process must call this."""
    return _from_all(leaf, tiled=True) if is_spread(leaf) else leaf


@contextlib.contextmanager
def in_every_process() -> Iterator[None]:
    """Wait for the other processes after a step. If it failed in one, it raises in all."""
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        failed = _from_all(np.int32(has_failed), tiled=False) if jax.process_count() > 1 else [0]
    if np.any(failed):
        raise VarpathError(f"the save failed in process {np.argmax(failed)}, whose error says why.")


def _from_all(value: Leaf, *, tiled: bool) -> Leaf:
    from jax.experimental import multihost_utils  # Seldom needed.

    return multihost_utils.process_allgather(value, tiled=tiled)
