"""Loading and exporting checkpoints with one reversible list of rules."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from varpath._convert.files.source import Source
from varpath._convert.load.causes import likely_cause
from varpath._convert.load.checks import ADVICE, TITLE, check_load
from varpath._convert.load.init import Init, check_init
from varpath._convert.load.load import Request, load_checkpoint
from varpath._convert.load.overlap import resizable
from varpath._convert.load.plan import Plan, make_plan
from varpath._convert.load.sources import open_source, without_optional_prefixes
from varpath._convert.progress import with_progress
from varpath._convert.rules.rule import Rule
from varpath._convert.rules.rule_list import Rules, refuse_all
from varpath._convert.save.export import check_export, export_spec, export_values, first_pair
from varpath._convert.save.save import Contents, save_contents
from varpath._convert.transfer import LOAD_THEN_RESET
from varpath._core.arrays.leaves import dtype_kind
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import FaultKind
from varpath._core.errors.messages import brief
from varpath._core.files import local_path
from varpath._core.public_classes import PublicClass
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.template import Options, index_template
from varpath._core.types import DType, Leaves, T, Tree, flattened
from varpath._select.resolution import whole_leaves
from varpath._select.selectors import SelectorLike


class Conversion(metaclass=PublicClass):
    """One list of rules that both loads a checkpoint into a tree and exports the tree again.

    For each name the first rule that matches wins. Rules with the same source or the same
    target are a tie: every name is filled, and values that disagree are an error.

    Args:
        rules: `Rule`s. A tuple stands for `Rule(*tuple)`.
        optional_prefix: A start that only some files give their names, such as `"transformer."`,
            or several. Names in the file and in the rules are compared without it.

    Raises:
        VarpathError: If a rule is malformed, or could not be reversed.

    Examples:
        >>> vp.Conversion([("h.{layer}.weight", "/blocks/kernel", "o i -> layer i o")])
        Conversion([Rule('h.{layer}.weight', '/blocks/kernel', 'o i -> layer i o')])
    """

    def __init__(
        self, rules: Iterable[Rule | Sequence[Any]], *, optional_prefix: str | Sequence[str] = ()
    ) -> None:
        listed = list(rules) if isinstance(rules, Iterable) else [rules]
        if not listed:
            raise VarpathError("a Conversion needs at least one rule.")
        self._given = [_as_rule(rule) for rule in listed]
        prefixes = _checked_prefixes(optional_prefix)
        parsed = [rule._parsed for rule in self._given]
        if prefixes:
            parsed = [rule._parse(prefixes) for rule in self._given]
        self._rules = Rules(parsed, prefixes)
        # A flat dict is both a mapping of names and a tree. The rules show which is meant.
        sources = flattened(rule.sources for rule in parsed)
        self._takes_paths = all((name.prefix + name.text).startswith("/") for name in sources)

    def load(
        self,
        template: T,
        source: Tree,
        /,
        *,
        where: SelectorLike = None,
        cast: bool = False,
        allow_missing: bool = False,
        allow_extra: bool = False,
        progress: bool = False,
        init: Init = None,
        resize: SelectorLike = None,
    ) -> T:
        """Fill a template from a checkpoint. Names and shapes are checked before any value is read.

        Args:
            template: The tree to fill. An abstract one takes no memory of its own, and a sharded
                one is filled shard by shard.
            source: The path of a safetensors file, or of the folder or index of a sharded one;
                a mapping of names to arrays; or any tree, whose paths are then the names.
            where: The template's leaves to fill; all by default.
            cast: Convert dtypes. Numbers may round to a float; any other change is an error.
            allow_missing: Keep the template's value where the source has none of a leaf.
            allow_extra: Ignore tensors that the template has no place for.
            progress: Show a progress bar.
            init: As in `transfer`: a function that builds the tree, for the abstract leaves that
                the load leaves alone.
            resize: In these leaves the checkpoint may be longer or shorter along any axis. The
                overlap is copied, and the rest keeps the template's values, or those of `init`.

        Raises:
            NoMatchError: If a rule that is not optional, or part of `where`, matches nothing.
            MismatchError: If names, shapes, dtypes or tied values disagree, or nothing is loaded.
            FormatError: If a file is truncated, missing from its index, or not safetensors.

        Examples:
            >>> conversion = vp.Conversion([("h.{layer}.bias", "/blocks/bias")])
            >>> source = {"h.0.bias": np.float32([1, 2]), "h.1.bias": np.float32([3, 4])}
            >>> conversion.load({"blocks": {"bias": jnp.zeros((2, 2))}}, source)["blocks"]["bias"]
            Array([[1., 2.],
                   [3., 4.]], dtype=float32)
        """
        check_init(init)
        indexed = index_template(template)
        chosen = whole_leaves(where, indexed, LOAD_THEN_RESET)
        resized = sorted(set(resizable(resize, indexed)).intersection(chosen))
        options = Options(cast, allow_missing, allow_extra)
        with self._open(source) as opened:
            request = Request(indexed, chosen, resized, options, init)
            loaded: T = load_checkpoint(self._rules, opened, request, progress)
        return loaded

    def export(
        self,
        tree: Tree,
        /,
        *,
        where: SelectorLike = None,
        dtype: DTypeLike | None = None,
        progress: bool = False,
    ) -> dict[str, np.ndarray]:
        """Return a tree's leaves as the checkpoint's tensors, in C-contiguous NumPy arrays.

        Args:
            tree: Any pytree.
            where: The leaves to export; all by default.
            dtype: The dtype of the floating tensors; by default each leaf's own.
            progress: Show a progress bar.

        Raises:
            NoMatchError: If a rule that is not optional, or part of `where`, matches nothing.
            MismatchError: If a selected array has no rule or does not fit it, only some of a
                tensor's leaves are selected, or tied leaves disagree.

        Examples:
            >>> conversion = vp.Conversion([("h.{layer}.bias", "/blocks/bias")])
            >>> conversion.export({"blocks": {"bias": np.array([[1, 2], [3, 4]])}})
            {'h.0.bias': array([1, 2]), 'h.1.bias': array([3, 4])}
        """
        wanted = _floating_dtype(dtype)
        indexed, chosen = _leaves_to_export(tree, where)
        tensors = check_export(self._rules, indexed, chosen)
        dtypes = {
            name: export_spec(by_rule, chosen, wanted).dtype for name, by_rule in tensors.items()
        }
        names = with_progress(list(tensors), "exporting", progress)
        values = export_values(tensors, chosen, dtypes, names)
        return {first_pair(tensors[name]).spelling: value for name, value in values.items()}

    def save(
        self,
        tree: Tree,
        path: str | os.PathLike[str],
        /,
        *,
        where: SelectorLike = None,
        dtype: DTypeLike | None = None,
        like: Tree = None,
        max_shard_bytes: int = 5 * 10**9,
        progress: bool = False,
    ) -> None:
        """Export a tree to safetensors files, with one shard in memory at a time.

        All names and shapes are checked before anything is written. If the program is killed,
        `load` later gives the old weights, the new ones or an error, and never a mixture.

        Args:
            tree: Any pytree. With several processes, each must call this; the first one writes.
            path: One file, if it ends in `.safetensors`. Otherwise a folder as Transformers writes
                it, with one file or with shards and their index. The shards of an earlier save are
                removed, and other files are left alone.
            where: The leaves to export; all by default.
            dtype: The dtype of the exported floating tensors.
            like: The checkpoint that was loaded, which may be the one being replaced. It gives
                the files their names and metadata, and each tensor the spelling of its name and,
                by default, its dtype. Its other tensors are copied over, except those of layers
                that a rule numbers, as `h.{i}.w` does, and the tree lacks. New layers of such a
                rule are saved as the old ones are.
            max_shard_bytes: The most that a shard holds, unless one tensor is larger.
            progress: Show a progress bar.

        Raises:
            NoMatchError: As in `export`.
            MismatchError: As in `export`, if `like` lacks a tensor that is not part of a tie, if
                a copied tensor would be out of date, or if `path` holds a tensor that the new
                checkpoint would lack.
            FormatError: If the folder has the index of another checkpoint.

        Examples:
            >>> conversion = vp.Conversion([("h.{layer}.bias", "/bias")])
            >>> conversion.save({"bias": jnp.ones((2, 3))}, "model", max_shard_bytes=12)
            >>> conversion.load({"bias": jnp.zeros((2, 3))}, "model")["bias"].tolist()
            [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]]
        """
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
            raise VarpathError(f"save(tree, path) takes a local path second, not {brief(path)}.")
        if not (isinstance(max_shard_bytes, numbers.Real) and max_shard_bytes >= 1):
            raise VarpathError(
                f"max_shard_bytes counts bytes; it cannot be {brief(max_shard_bytes)}."
            )
        wanted = _floating_dtype(dtype)
        indexed, chosen = _leaves_to_export(tree, where)

        @contextlib.contextmanager
        def contents_like(like: Tree) -> Iterator[Contents]:
            with contextlib.nullcontext() if like is None else self._open(like) as opened:
                yield Contents(self._rules, indexed, chosen, wanted, opened)

        target = pathlib.Path(local_path(path))
        save_contents(target, contents_like, like, max_shard_bytes, progress)

    def plan(self, template: Tree, source: Tree, /) -> Plan:
        """Say what `load` would do, reading no values.

        The result shows as a table. Its `loaded` and `kept` are the paths of the template's
        arrays that would and would not be filled. Its `unused` are the names that would go
        nowhere, but for those that a rule drops.

        Args:
            template: As in `load`.
            source: As in `load`.

        Raises:
            NoMatchError: If a rule that is not optional matches nothing.
            MismatchError: For the faults that no option of `load` excuses, such as a shape.
            FormatError: As in `load`.

        Examples:
            >>> conversion = vp.Conversion([("fc.weight", "/kernel", "o i -> i o")])
            >>> template = {"bias": jnp.zeros(3), "kernel": jnp.zeros((2, 3))}
            >>> conversion.plan(template, {"fc.weight": jnp.ones((3, 2)), "step": 7})
            path     leaf            action  tensors
            /bias    float32 (3,)    keep
            /kernel  float32 (2, 3)  load    fc.weight: float32 (3, 2)
            -                        unused  step: int64 ()
        """
        indexed = index_template(template)
        leaves = indexed.by_path()
        with self._open(source) as opened:
            checked = check_load(self._rules, indexed, leaves, opened, Options(cast=True))
        fatal = [
            fault
            for fault in checked.faults
            if not (fault.kind.is_missing or fault.kind is FaultKind.EXTRA)
        ]
        refuse_all(TITLE, checked.rule_faults, fatal, ADVICE, likely_cause(checked))
        return make_plan(checked)

    @contextlib.contextmanager
    def _open(self, source: Tree) -> Iterator[Source]:
        with open_source(source, prefer_paths=self._takes_paths) as opened:
            yield without_optional_prefixes(opened, self._rules.optional_prefixes)

    def __repr__(self) -> str:
        prefixes = self._rules.optional_prefixes
        option = f", optional_prefix={prefixes}" if prefixes else ""
        return f"Conversion({self._given}{option})"

    def __reduce__(self) -> tuple[object, ...]:
        prefixes = self._rules.optional_prefixes
        return functools.partial(Conversion, optional_prefix=prefixes), (self._given,)


def _checked_prefixes(given: object) -> tuple[str, ...]:
    prefixes = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(prefix, str) and prefix and "{" not in prefix for prefix in prefixes):
        raise VarpathError(
            f"optional_prefix is literal text such as 'module.', or several, not {brief(given)}."
        )
    return prefixes


def _floating_dtype(dtype: DTypeLike | None) -> DType:
    wanted = None if dtype is None else np.dtype(dtype)
    if wanted is not None and dtype_kind(wanted) != "float":
        raise VarpathError(f"dtype is that of the floating tensors, so it cannot be {wanted}.")
    return wanted


def _leaves_to_export(tree: Tree, where: SelectorLike) -> tuple[IndexedTree[Tree], Leaves]:
    indexed = index_tree(tree)
    advice = "Export whole leaves, and pick tensors from the result by name."
    return indexed, indexed.by_path(whole_leaves(where, indexed, advice))


def _as_rule(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, tuple | list) and len(rule) in (2, 3):
        return Rule(*rule)
    raise VarpathError(
        f"a rule is a Rule, (source, target) or (source, target, layout), not {brief(rule)}."
    )
