"""The flat view: a chosen part of a tree as one vector, and back."""

from __future__ import annotations

import bisect
import functools
import hashlib
import json
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike, DTypeLike

from varpath._core.arrays.leaves import FLOATING, describe, is_python_number, kind_of, spec_of
from varpath._core.arrays.shardings import put, sharding_of
from varpath._core.errors.exceptions import NoMatchError, VarpathError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.public_classes import PublicClass
from varpath._core.tree.aliases import Aliases, conflicts, share
from varpath._core.tree.cache import same_structure
from varpath._core.tree.comparison import compare_paths
from varpath._core.tree.contents import Content, check_measurable, content_of
from varpath._core.tree.index import IndexedLeaves, IndexedTree, index_tree, index_with_holes
from varpath._core.tree.paths import is_under
from varpath._core.types import Array, Leaf, Tree
from varpath._roles.roles import settings
from varpath._select.resolution import refuse_empty, resolve, whole_leaves
from varpath._select.selectors import SelectorLike, may_be_empty
from varpath._vector.flatten import join
from varpath._vector.packing import Ties, lay_out
from varpath._vector.pickled_state import ViewState, from_plain, to_plain
from varpath._vector.unflatten import checked_vector, split

Shardings = tuple[Sharding | None, ...] | None


@jax.tree_util.register_static
class FlatView(metaclass=PublicClass):
    """A map between a tree's selected floating and complex leaves and one vector.

    The leaves lie in JAX's order, row-major. A view holds no weights. It is hashable by
    value, picklable and a pytree, so it passes into and out of `jit`.

    Args:
        template: A tree, concrete or abstract, that gives the paths, shapes and dtypes.
        where: The leaves to cover; all by default.
        dtype: The vector's dtype; by default the narrowest that holds every leaf exactly.
        ties: Groups of leaf paths that share one slice. `flatten` reads the first of each. A
            variable that an NNX model shares needs no listing.

    Raises:
        NoMatchError: If part of `where` matches nothing, or it selects no floating leaf.
        MismatchError: If tied leaves differ in shape or dtype, or if JAX would narrow a
            float64 leaf and no `dtype` is given.

    Examples:
        >>> params = {"b": jnp.zeros(2), "w": jnp.ones((2, 2)), "step": 7}
        >>> view = vp.FlatView(params)
        >>> view.size, view.slices
        (6, {'/b': slice(0, 2, None), '/w': slice(2, 6, None)})
    """

    def __init__(
        self,
        template: Tree,
        /,
        where: SelectorLike = None,
        *,
        dtype: DTypeLike | None = None,
        ties: Ties = (),
    ) -> None:
        indexed = index_tree(template)
        floating = [kind_of(leaf) in FLOATING for leaf in indexed.leaves]
        is_setting = set(settings(indexed))
        for i in is_setting:
            floating[i] = False
        advice = (
            "Build the view from whole leaves, and find the part in it with view.indices(where)."
        )
        selected = whole_leaves(where, indexed, advice)
        check_measurable(indexed.by_path(selected))
        # These are positions among the template's leaves.
        self._chosen = [i for i in selected if floating[i]]
        if not self._chosen:
            _refuse_empty_vector(where, indexed, selected)
        self._skipped = [i for i in selected if not (floating[i] or i in is_setting)]
        self._packing = lay_out(indexed.by_path(self._chosen), dtype, ties, indexed.path_aliases)
        self._treedef = indexed.treedef
        self._index = indexed.index
        self._is_whole = len(self._chosen) == sum(floating)
        self._shardings = _shardings(indexed.at(self._chosen))
        self._shared_nodes = indexed.shared_nodes

    @functools.cached_property
    def _owners(self) -> list[int]:
        return [self._chosen[i] for i in self._packing.owners]

    @functools.cached_property
    def _path_aliases(self) -> Aliases[str]:
        """The leaves of the vector that are one variable in the template."""
        first_of = {}
        for later, first in self._shared_nodes.items():
            for path in self.slices:
                if is_under(path, later):
                    first_of[path] = first + path.removeprefix(later)
        return Aliases(first_of)

    @property
    def size(self) -> int:
        """The vector's length."""
        return self._packing.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The vector's dtype."""
        return np.dtype(self._packing.dtype)

    @property
    def slices(self) -> dict[str, slice]:
        """Each leaf's slice of the vector, by path."""
        return {
            leaf_slice.path: slice(leaf_slice.start, leaf_slice.stop)
            for leaf_slice in self._packing.leaf_slices
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the paths, shapes, dtypes and ties, the same in every process."""
        leaf_slices = [(s.path, s.shape, s.dtype.name, s.start) for s in self._packing.leaf_slices]
        return hashlib.sha256(json.dumps([self.dtype.name, leaf_slices]).encode()).hexdigest()[:32]

    def flatten(self, tree: Tree) -> jax.Array:
        """Gather a tree's leaves into a vector: `(size,)`, or `(*batch, size)`.

        Args:
            tree: Any tree with the view's paths, such as gradients. If the leaves have the
                same extra leading axes, so has the result.

        Raises:
            MismatchError: If a leaf is missing, has another shape, or would be rounded. Also if the
                view is of a whole tree, and this one has a floating leaf that would be dropped.

        Examples:
            >>> view = vp.FlatView({"w": jnp.ones((2, 3))})
            >>> view.flatten({"w": jnp.ones((64, 2, 3))}).shape
            (64, 6)
        """
        indexed = index_tree(tree)
        if self._shared_nodes:
            faults = conflicts(self._path_aliases, indexed.by_path())
            refuse("the view has one slice for a shared variable", faults)
        is_alike = indexed.index.paths == self._index.paths
        if is_alike and not any(_has_weights(indexed.leaves[i]) for i in self._skipped):
            return join(indexed.at(self._owners), self._packing)
        leaves = indexed.by_path()
        abstract = self._abstract.by_path()
        expected = {
            leaf_slice.path: abstract[leaf_slice.path] for leaf_slice in self._packing.owned
        }
        weights = {path for path, leaf in leaves.items() if _has_weights(leaf)}
        weights -= indexed.by_path(settings(indexed)).keys()
        faults = compare_paths(expected, leaves, lambda p: p in weights and self._is_unknown(p))
        for i in self._skipped:
            path = self._index.paths[i]
            if path in weights:
                detail = f"is {describe(leaves[path])}, but the template had no floats there"
                faults.append(Fault(FaultKind.DTYPE, path, detail))
        advice_for: Advice = {
            FaultKind.EXTRA: "To flatten part of a tree, build the view from all of it, with "
            "where=...",
            FaultKind.DTYPE: "Give the template a float there, or leave it out with "
            "where=floating.",
        }
        refuse("the tree does not match the view", faults, advice_for)
        return join([leaves[path] for path in expected], self._packing)

    def _is_unknown(self, path: str) -> bool:
        """Tell whether a view of a whole tree is shown a path that its template never had."""
        if not self._is_whole or path in self._index.position:
            return False
        holes = (node.path for node in self._index.nodes if node.type is type(None))
        return not any(is_under(path, hole) for hole in holes)

    def unflatten(self, vector: ArrayLike, base: Tree = None, *, cast: bool = True) -> Tree:
        """Cut a vector into leaves, in the structure of `base` or else of the template.

        Args:
            vector: `(size,)`, or `(*batch, size)` for leaves with those leading axes.
            base: Supplies everything that is not in the vector, which is otherwise `None`.
            cast: Restore each leaf's dtype, so a real leaf takes the real part of a complex
                vector. If false keep the vector's dtype, as for masks.

        Raises:
            MismatchError: If the vector has another length, or `base` has no place for a leaf.

        Examples:
            >>> params = {"w": jnp.zeros(2), "step": 7}
            >>> vp.FlatView(params).unflatten(np.array([1.0, 2.0]), params)
            {'step': 7, 'w': Array([1., 2.], dtype=float32)}
        """
        if base is None:
            return self._unflatten_around(vector, [None] * len(self._index.paths), cast)
        vector = checked_vector(vector, self._packing, cast)
        indexed = index_tree(base)
        places = self._chosen
        if indexed.index.paths != self._index.paths:
            indexed = index_with_holes(base)
            faults = compare_paths(self._abstract.by_path(), indexed.by_path(), None)
            refuse("`base` does not match the view", faults)
            places = [
                indexed.index.position[leaf_slice.path] for leaf_slice in self._packing.leaf_slices
            ]
        shardings = self._shardings or _shardings([indexed.leaves[i] for i in places])
        leaves = list(indexed.leaves)
        for i, leaf in zip(places, self._leaves(vector, shardings, cast), strict=True):
            leaves[i] = leaf
        if indexed.aliases:  # The vector may have only one of a shared variable's paths.
            return indexed.replace(indexed.with_leaves(leaves).by_path(places))
        return indexed.rebuild(leaves)

    def _unflatten_around(self, vector: ArrayLike, others: list[Leaf], cast: bool = True) -> Tree:
        """Build the template's structure from a vector, and a list of the other leaves."""
        vector = checked_vector(vector, self._packing, cast)
        if self._treedef is None:
            raise VarpathError("this view's containers could not be pickled, so it needs base=...")
        leaves = self._leaves(vector, self._shardings, cast)
        if len(leaves) < len(others):
            for i, leaf in zip(self._chosen, leaves, strict=True):
                others[i] = leaf
            leaves = others
        return share(self._treedef.unflatten(leaves), self._shared_nodes)

    def _leaves(self, vector: Array, shardings: Shardings, cast: bool) -> list[jax.Array]:
        leaves = split(vector, self._packing, cast=bool(cast))
        if shardings is None:
            return leaves
        return [put(x, _batched(s, vector)) for x, s in zip(leaves, shardings, strict=True)]

    @functools.cached_property
    def _abstract(self) -> IndexedLeaves:
        """The vector's leaves, without values."""
        leaves = [
            jax.ShapeDtypeStruct(leaf_slice.shape, leaf_slice.dtype)
            for leaf_slice in self._packing.leaf_slices
        ]
        return IndexedLeaves(leaves, self._index.restrict(self._chosen))

    def indices(self, where: SelectorLike) -> np.ndarray:
        """Return the ascending positions in the vector of some of its leaves.

        Args:
            where: Selects among the vector's leaves, or in them. A predicate sees abstract ones.

        Raises:
            NoMatchError: If part of `where` matches none of them.

        Examples:
            >>> vp.FlatView({"b": jnp.zeros(2), "w": jnp.ones(3)}).indices("w")
            array([2, 3, 4])
        """
        selection = resolve(where, self._abstract)
        pieces = [np.zeros(0, int)]
        for i in selection.positions:
            leaf_slice = self._packing.leaf_slices[i]
            positions = np.arange(*leaf_slice.ends)
            if i in selection.parts:
                mask = selection.parts[i].known(leaf_slice.path).mask(len(leaf_slice.shape))
                positions = positions[np.broadcast_to(mask, leaf_slice.shape).ravel()]
            pieces.append(positions)
        has_ties = len(self._packing.owners) < len(self._packing.leaf_slices)
        return np.unique(np.concatenate(pieces)) if has_ties else np.concatenate(pieces)

    def locate(self, i: int) -> tuple[str, tuple[int, ...]]:
        """Return the path, and the index within that leaf, of a position in the vector.

        Args:
            i: A position, from 0.

        Raises:
            NoMatchError: If the vector has no such position.

        Examples:
            >>> vp.FlatView({"b": jnp.zeros(2), "w": jnp.ones((2, 3))}).locate(6)
            ('/w', (1, 1))
        """
        i = operator.index(i)
        if not 0 <= i < self.size:
            raise NoMatchError(f"a vector of size {self.size} has no position {i}.")
        number = bisect.bisect_right(self._packing.owned, i, key=operator.attrgetter("stop"))
        leaf_slice = self._packing.owned[number]
        index = np.unravel_index(i - leaf_slice.start, leaf_slice.shape)
        return leaf_slice.path, tuple(map(int, index))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, FlatView)
            and (self._packing, self._shardings) == (other._packing, other._shardings)
            and (self._is_whole, self._chosen) == (other._is_whole, other._chosen)
            and same_structure(self._treedef, other._treedef)
        )

    def __hash__(self) -> int:
        return hash(self._packing)

    def __repr__(self) -> str:
        return f"FlatView(size={self.size}, dtype={self.dtype}, leaves={len(self._chosen)})"

    def __getstate__(self) -> ViewState:
        return to_plain(vars(self))

    def __setstate__(self, state: ViewState) -> None:
        vars(self).update(from_plain(state))

    def __deepcopy__(self, memo: object) -> FlatView:
        return self  # It never changes, and a copy by way of `__getstate__` would lose things.

    def __copy__(self) -> FlatView:
        return self


def _refuse_empty_vector(
    where: SelectorLike, indexed: IndexedTree[Tree], selected: Sequence[int]
) -> None:
    if not selected:
        refuse_empty(where, indexed)
    elif not (where is None or may_be_empty(where)):
        paths = first_few(list(indexed.by_path(selected)))
        raise NoMatchError(
            f"a vector holds floating and complex arrays, and none is among {paths}. Convert "
            "them with jnp.asarray(x, float). If the vector may be empty, use optional()."
        )


def _has_weights(leaf: Leaf) -> bool:
    return kind_of(leaf) in FLOATING or content_of(leaf) is Content.HIDDEN


def _shardings(leaves: list[Leaf]) -> Shardings:
    shardings = tuple(map(sharding_of, leaves))
    return shardings if any(shardings) else None


def _batched(sharding: Sharding | None, vector: Array) -> Sharding | None:
    """Extend a leaf's sharding over the vector's leading axes, which are left whole."""
    if isinstance(sharding, NamedSharding) and vector.ndim > 1:
        return sharding.update(spec=PartitionSpec(*[None] * (vector.ndim - 1), *sharding.spec))
    return sharding


class Restructure(metaclass=PublicClass):
    """The function from a vector back to a tree that `destructure` returns.

    It holds the leaves that are not in the vector, and not those that are. It is a pytree,
    so it passes into and out of `jit`, even when some of those leaves are functions. Pass it
    as an ordinary argument: it is equal only to itself, so as a static one each would be traced
    anew. Its `view` is equal by value.

    Attributes:
        view: The `FlatView` behind it.
    """

    def __init__(self, view: FlatView, data: list[Leaf], static: tuple[Leaf, ...]) -> None:
        self.view = view
        self._data = data  # Each has one item for each leaf of the tree, mostly `None`.
        self._static = static

    def __call__(self, vector: ArrayLike) -> Tree:
        """Return `view.unflatten(vector, tree)`."""
        pairs = zip(self._data, self._static, strict=True)
        others = [x if fixed is None else fixed for x, fixed in pairs]
        return self.view._unflatten_around(vector, others)

    def __repr__(self) -> str:
        return f"Restructure({self.view!r})"


jax.tree_util.register_pytree_node(
    Restructure,
    lambda self: (self._data, (self.view, self._static)),
    lambda fixed, data: Restructure(fixed[0], list(data), fixed[1]),
)


def destructure(
    tree: Tree, /, where: SelectorLike = None, *, dtype: DTypeLike | None = None, ties: Ties = ()
) -> tuple[jax.Array, Restructure]:
    """Return a tree's vector, and the function that turns such a vector back into the tree.

    The arguments and errors are those of `FlatView`.

    Examples:
        >>> vector, restructure = vp.destructure({"w": jnp.array([1.0, 2.0]), "step": 7})
        >>> restructure(2 * vector)
        {'step': 7, 'w': Array([2., 4.], dtype=float32)}
    """
    view = FlatView(tree, where, dtype=dtype, ties=ties)
    slices = view.slices
    data, static = [], []
    indexed = index_tree(tree)
    setting_paths = indexed.by_path(settings(indexed))
    for path, leaf in indexed.by_path().items():
        # `jit` cannot trace a function, and tracing a setting would break the `if` that reads it.
        is_setting = isinstance(leaf, bool) or (path in setting_paths and is_python_number(leaf))
        is_static = spec_of(leaf) is None or is_setting
        data.append(None if is_static or path in slices else leaf)
        static.append(leaf if is_static else None)
    return view.flatten(tree), Restructure(view, data, tuple(static))
