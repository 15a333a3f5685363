"""The selectors that test each leaf: by its path, class or dtype, or with a function."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, SupportsIndex

import jax
import numpy as np

from varpath._core.arrays.leaves import (
    FLOATING,
    describe,
    is_abstract,
    is_array,
    is_traced,
    kind_of,
    spec_of,
)
from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.messages import MAX_LISTED, at, first_few
from varpath._core.tree.contents import contents
from varpath._core.tree.index import Index, IndexedLeaves, IndexedTree
from varpath._core.tree.keys import Keys, KeyWalk
from varpath._core.tree.nodes import Level, is_flax
from varpath._core.types import Key, Leaf, Tree, flattened
from varpath._select.hints import function_hint, path_hint, pattern_hint, some_paths
from varpath._select.patterns import as_glob, matches, required_keys, whole_segments
from varpath._select.selection import Selection

_NOT_A_TUPLE = (
    "a predicate gets each path as text, such as '/head/bias', and not as a tuple of keys. Test "
    "the last key with path.endswith('/bias'), or get the tuple with split_path(path)."
)
_LOOK_UP_AFTER = 8
_FILTERS = ("All", "Any", "Not", "Everything", "Nothing", "OfType", "PathContains", "PathIn")


@dataclasses.dataclass(frozen=True)
class Scope:
    """A tree that selectors are evaluated on, and a record of which ones matched."""

    indexed: IndexedLeaves
    found: dict["Matcher", bool] = dataclasses.field(default_factory=dict)
    look_inside: tuple[int, ...] = ()  # Hidden leaves that count as matching if a part would.
    keeps_unchosen_layers: bool = False  # Whether `along` treats a known mask as a traced one.
    undecided: np.ndarray | None = None  # The leaves that earlier operands of & or | leave open.

    def for_all_leaves(self) -> "Scope":
        """Return the scope for an inner selector whose answer for one leaf affects others."""
        return dataclasses.replace(self, undecided=None)

    def nothing(self) -> np.ndarray:
        """Return a mask that selects no leaf."""
        return np.zeros(len(self.indexed.leaves), bool)

    def note(self, matcher: "Matcher", matched: bool) -> None:
        """Record whether a matcher, which must match something, did so on this tree."""
        self.found[matcher] = matched or self.found.get(matcher, False)


@dataclasses.dataclass(frozen=True)
class Matcher:
    """A test of each leaf. Each subclass reads one kind of value that a user may pass."""

    value: Any = None

    noun: ClassVar[str] = ""  # What to call it when it matches nothing; empty if that is fine.

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        """Mark the leaves that pass."""
        raise NotImplementedError

    def passes_inside(self, path: str, part: object) -> bool:
        """Tell whether something that a leaf hides would pass."""
        return False

    def hint(self, indexes: list[Index]) -> str:
        """Suggest what may have been meant, when nothing matched."""
        return ""

    def select(self, scope: Scope) -> Selection:
        """Mark the leaves, and note whether there were any."""
        indexed = scope.indexed
        mask = self.mask_of(indexed)
        for i in scope.look_inside:
            inside = contents(indexed.leaves[i])
            if any(self.passes_inside(indexed.index.paths[i] + p, x) for p, x in inside):
                mask = mask | (np.arange(len(mask)) == i)
        if self.noun:
            scope.note(self, bool(mask.any()))
        return Selection(mask)


def all_paths(indexes: Iterable[Index]) -> list[str]:
    """Return the leaf paths of several trees, each once."""
    return list(dict.fromkeys(flattened(index.paths for index in indexes)))


class Everything(Matcher):
    """`None`."""

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        return np.ones(len(indexed.leaves), bool)


class Regex(Matcher):
    """A pattern that covers whole segments."""

    noun = "pattern"

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        index = indexed.index
        # Positions take less memory than a mask, and there may be a pattern for each leaf.
        key = ("pattern", self.value)
        positions = index.cached(key, lambda: np.flatnonzero(self._search_unless_a_glob(index)))
        mask = np.zeros(len(index.paths), bool)
        mask[positions] = True
        return mask

    def _search_unless_a_glob(self, index: Index) -> np.ndarray:
        """Search, unless a `*` was probably meant as a glob's. A compiled regex is trusted."""
        mask = self._search(index)
        if not isinstance(self.value, str) or as_glob(self.value) == self.value:
            return mask
        if not (mask.any() or self.value.endswith("*")):
            return mask  # This is reported as any other pattern that matches nothing.
        glob = as_glob(self.value)
        only_as_glob = Regex(glob)._search(index) & ~mask
        missed = [index.paths[i] for i in np.flatnonzero(only_as_glob)]
        if missed:
            raise NoMatchError(
                f"pattern {self.value!r} looks like a glob, but patterns are regexes, in which "
                f"`*` repeats the character before it. So it misses {first_few(missed)}. For "
                f"those too, pass {glob!r}. For the regex, pass re.compile({self.value!r})."
            )
        return mask

    def _search(self, index: Index) -> np.ndarray:
        candidates: Sequence[int] = range(len(index.paths))
        index.searches += 1
        # With a pattern for each leaf, trying every path would take quadratic time. The table
        # of keys costs as much as several searches, so it is not built for the first few.
        if index.searches > _LOOK_UP_AFTER:
            for keys in required_keys(self.value):
                lists = [index.by_key.get(key, []) for key in keys]
                if sum(map(len, lists)) < len(candidates):
                    candidates = list(itertools.chain.from_iterable(lists))
        regex, mask = whole_segments(self.value), np.zeros(len(index.paths), bool)
        matching = [i for i in candidates if matches(regex, index.paths[i])]
        mask[matching] = True
        return mask

    def passes_inside(self, path: str, part: object) -> bool:
        return matches(whole_segments(self.value), path)

    def hint(self, indexes: list[Index]) -> str:
        return pattern_hint(self.value, all_paths(indexes))


class ExactPath(Matcher):
    """One path of `exact`."""

    noun = "path"

    def hint(self, indexes: list[Index]) -> str:
        subtrees: list[str] = []
        for index in indexes:
            subtrees += filter(index.below, index.slices)
        return path_hint(self.value, subtrees)


class Instance(Matcher):
    """A class: its instances among the leaves, and the leaves below those among the nodes."""

    noun = "class"

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        mask = np.array([self.passes_inside("", leaf) for leaf in indexed.leaves], bool)
        for node in indexed.index.nodes:
            if issubclass(node.type, self.value):
                mask[node.start : node.stop] = True
        return mask

    def passes_inside(self, path: str, part: object) -> bool:
        # An abstract leaf stands for a JAX array, so that `eval_shape` trees select alike.
        return isinstance(part, self.value) or (self.value is jax.Array and is_abstract(part))

    def hint(self, indexes: list[Index]) -> str:
        present = {node.type.__name__ for node in flattened(index.nodes for index in indexes)}
        return f"The tree's containers are: {', '.join(sorted(present)[:MAX_LISTED])}."


class Floating(Matcher):
    """The floating and complex leaves."""

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        return np.array([kind_of(leaf) in FLOATING for leaf in indexed.leaves], bool)

    def passes_inside(self, path: str, part: object) -> bool:
        return kind_of(part) in FLOATING or isinstance(part, jax.Ref)


class _PathText(str):
    """The path that a predicate gets. It refuses to be used as Flax's tuple of keys."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __getitem__(self, index: SupportsIndex | slice) -> str:
        if not isinstance(index, slice):
            raise VarpathError(_NOT_A_TUPLE)
        return _PathText(str(self)[index])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple | list):
            raise VarpathError(_NOT_A_TUPLE)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal


class Predicate(Matcher):
    """A `(path, leaf) -> bool` function. It is asked only where its answer matters."""

    def select(self, scope: Scope) -> Selection:
        mask = scope.nothing()
        for i, (path, leaf) in enumerate(scope.indexed.by_path().items()):
            if scope.undecided is None or scope.undecided[i]:
                mask[i] = self._ask(path, leaf, scope.indexed)
        return Selection(mask)

    def _ask(self, path: str, leaf: Leaf, indexed: IndexedLeaves) -> bool:
        try:
            answer = self.value(_PathText(path), leaf)
        except (TypeError, AttributeError) as error:
            error.add_note(f"The predicate was called as predicate({path!r}, leaf).")
            try:
                inspect.signature(self.value).bind(path, leaf)
            except TypeError:
                raise VarpathError(
                    "a function as a selector takes two arguments, (path, leaf). "
                    + function_hint(self.value, indexed)
                ) from None
            raise
        if isinstance(answer, bool):
            return answer
        if is_traced(answer):
            raise VarpathError(
                f"the predicate returned a tracer for {at(path)}. Under jit a predicate can read "
                "paths, shapes and dtypes only; to choose by value, use along() or jnp.where."
            )
        if not (is_array(answer) and spec_of(answer) == ((), np.bool_)):
            raise VarpathError(
                f"the predicate returned {describe(answer)} for {at(path)}, not a bool. "
                "Wrap the result in bool(), or reduce an array with .any() or .all()."
            )
        return bool(answer)


def is_nnx_filter(x: object) -> bool:
    """Tell whether something is one of NNX's filter objects."""
    return is_flax(type(x), "nnx.filterlib", *_FILTERS, "WithTag")


class NnxFilter(Matcher):
    """A filter, which takes a tuple of keys and a whole variable."""

    noun = "filter"

    def mask_of(self, indexed: IndexedLeaves) -> np.ndarray:
        mask = np.zeros(len(indexed.leaves), bool)
        for path, (keys, variable) in variables_of(indexed).items():
            mask[indexed.index.slices[path]] = bool(self.value(keys, variable))
        # NNX asks about the first path of a shared variable only.
        first_positions = list(map(indexed.aliases.first, range(len(mask))))
        return mask[first_positions]

    def select(self, scope: Scope) -> Selection:
        selection = super().select(scope)
        if is_flax(type(self.value), "nnx.filterlib", "Nothing", "Not", "Everything"):
            scope.note(self, True)  # These name nothing that could be misspelt.
        return selection

    def passes_inside(self, path: str, part: object) -> bool:
        is_variable = is_flax(type(part), "nnx", "Variable")
        return is_variable and bool(self.value(tuple(path.split("/")[1:]), part))

    def hint(self, indexes: list[Index]) -> str:
        return some_paths(all_paths(indexes))


def variables_of(indexed: IndexedLeaves) -> dict[str, tuple[Keys, Tree]]:
    """Return each variable, or leaf outside any, with its keys as NNX gives them; by path."""
    if not isinstance(indexed, IndexedTree):
        raise VarpathError(
            "an NNX filter needs the variables themselves. Use a class or a pattern."
        )
    walk = _Variables(indexed.index)
    walk.visit(indexed.tree)
    return walk.found


class _Variables(KeyWalk):
    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.found: dict[str, tuple[Keys, Tree]] = {}

    def open(self, node: Tree, path: str, depth: int) -> Level | None:
        return None if is_flax(type(node), "nnx", "Variable") else super().open(node, path, depth)

    def keys_of(self, node: Tree, level: Level) -> Sequence[Key]:
        if not is_flax(type(node), "nnx", "List"):
            return level.keys
        # As a pytree, a list of modules may name its items '0', '1'. To NNX they are ints.
        return [int(key) if str(key).isdecimal() else key for key in level.keys]

    def leaf(self, node: Tree, path: str) -> None:
        self.found[path] = (self.keys[path], node)
