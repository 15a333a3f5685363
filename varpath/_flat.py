"""The flat view: a chosen part of a tree as one vector, and back."""

import bisect
import functools
import hashlib
import json
import operator
import pickle
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike, DTypeLike

from varpath._errors import MismatchError, NoMatchError, VarpathError
from varpath._index import Flat, Index, flatten, flatten_with_holes, same_structure
from varpath._kernels import join, split
from varpath._layout import Ties, lay_out
from varpath._leaves import (
    FLOATING,
    NUMERIC,
    describe,
    dtype_kind,
    is_array,
    jax_dtype,
    kind_of,
    measurable,
)
from varpath._match import compare_paths, refuse
from varpath._placement import put, sharding_of
from varpath._routes import flatten_to_read
from varpath._selectors import SelectorLike, positions

Shardings = tuple[Sharding | None, ...] | None


@jax.tree_util.register_static
class FlatView:
    """A map between a tree's selected floating and complex leaves and one vector.

    The leaves lie in JAX's order, row-major. A view holds no weights. It is hashable by
    value, picklable and a pytree, so it passes into and out of `jit`.

    Args:
        template: A tree, concrete or abstract, that gives the paths, shapes and dtypes.
        where: The leaves to cover; all by default.
        dtype: The vector's dtype; by default the narrowest that holds every leaf exactly.
        ties: Groups of leaf paths that share one slice. `flatten` reads the first of each.

    Raises:
        NoMatchError: If part of `where` matches nothing.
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
        template: Any,
        /,
        where: SelectorLike = None,
        *,
        dtype: DTypeLike | None = None,
        ties: Ties = (),
    ) -> None:
        flat = flatten(template)
        floating = [kind_of(leaf) in FLOATING for leaf in flat.leaves]
        selected = positions(where, flat)
        measurable(flat.by_path(selected))
        chosen = [i for i in selected if floating[i]]
        self._layout = lay_out(flat.by_path(chosen), dtype, ties)
        self._treedef = flat.treedef
        self._index = flat.names
        self._chosen = chosen
        self._owners = [chosen[i] for i in self._layout.owners]
        self._is_whole = len(chosen) == sum(floating)
        self._shardings = _shardings([flat.leaves[i] for i in chosen])

    @property
    def size(self) -> int:
        """The vector's length."""
        return self._layout.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The vector's dtype."""
        return self._layout.dtype  # type: ignore[no-any-return]

    @property
    def slices(self) -> dict[str, slice]:
        """Each leaf's stretch of the vector, by path."""
        return {slot.path: slice(slot.start, slot.stop) for slot in self._layout.slots}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the paths, shapes, dtypes and ties, the same in every process."""
        slots = [(s.path, s.shape, s.dtype.name, s.start) for s in self._layout.slots]
        return hashlib.sha256(json.dumps([self.dtype.name, slots]).encode()).hexdigest()[:32]

    def flatten(self, tree: Any) -> jax.Array:
        """Gather a tree's leaves into a vector: `(size,)`, or `(*batch, size)`.

        Args:
            tree: Any tree with the view's paths, such as gradients. If the leaves have the
                same extra leading axes, so has the result.

        Raises:
            MismatchError: If a leaf is missing, has another shape, or would be rounded.

        Examples:
            >>> view = vp.FlatView({"w": jnp.ones((2, 3))})
            >>> view.flatten({"w": jnp.ones((64, 2, 3))}).shape
            (64, 6)
        """
        flat = flatten_to_read(tree)
        if flat.names.paths == self._index.paths:
            return join(flat.at(self._owners), self._layout)
        found = flat.by_path()
        abstract = self._abstract.by_path()
        expected = {slot.path: abstract[slot.path] for slot in self._layout.owned}
        faults = [
            fault
            for fault in compare_paths(expected, found)
            if fault.kind == "missing" or self._would_drop(fault.path, found[fault.path])
        ]
        fix = "To flatten only part of a tree, build the view from all of it, with where=..."
        refuse("the tree does not match the view", faults, {"extra": fix})
        return join([found[path] for path in expected], self._layout)

    def _would_drop(self, path: str, leaf: Any) -> bool:
        """Tell whether a view of a whole tree is shown weights that its template never had."""
        if not (self._is_whole and kind_of(leaf) in FLOATING) or path in self._index.position:
            return False
        holes = (node.path for node in self._index.nodes if node.type is type(None))
        return not any(f"{path}/".startswith(f"{hole}/") for hole in holes)

    def unflatten(self, vector: ArrayLike, base: Any = None, *, cast: bool = True) -> Any:
        """Cut a vector into leaves, in the structure of `base` or else of the template.

        Args:
            vector: `(size,)`, or `(*batch, size)` for leaves with those leading axes.
            base: Supplies everything that is not in the vector, which is otherwise `None`.
            cast: Restore each leaf's dtype. If false keep the vector's, as for masks.

        Raises:
            MismatchError: If the vector has another length, or `base` has no place for a leaf.

        Examples:
            >>> params = {"w": jnp.zeros(2), "step": 7}
            >>> vp.FlatView(params).unflatten(np.array([1.0, 2.0]), params)
            {'step': 7, 'w': Array([1., 2.], dtype=float32)}
        """
        vector = self._checked(vector, cast)
        if base is None:
            return self._around(vector, [None] * len(self._index.paths), cast)
        flat = flatten(base)
        places = self._chosen
        if flat.names.paths != self._index.paths:
            flat = flatten_with_holes(base)
            faults = compare_paths(self._abstract.by_path(), flat.by_path())
            refuse("`base` does not match the view", [f for f in faults if f.kind == "missing"])
            places = [flat.names.position[slot.path] for slot in self._layout.slots]
        shardings = self._shardings or _shardings([flat.leaves[i] for i in places])
        for i, leaf in zip(places, self._leaves(vector, shardings, cast), strict=True):
            flat.leaves[i] = leaf
        return flat.rebuild(flat.leaves)

    def _around(self, vector: Any, others: list[Any], cast: bool = True) -> Any:
        """Build the template's structure from a checked vector, and a list of the other leaves."""
        if self._treedef is None:
            raise VarpathError("this view's containers could not be pickled, so it needs base=...")
        leaves = self._leaves(vector, self._shardings, cast)
        if len(leaves) == len(others):
            return self._treedef.unflatten(leaves)
        for i, leaf in zip(self._chosen, leaves, strict=True):
            others[i] = leaf
        return self._treedef.unflatten(others)

    def _leaves(self, vector: Any, shardings: Shardings, cast: bool) -> list[jax.Array]:
        leaves = split(vector, self._layout, cast=bool(cast))
        if shardings is None:
            return leaves
        return [put(x, _batched(s, vector)) for x, s in zip(leaves, shardings, strict=True)]

    def _checked(self, vector: Any, cast: bool = True) -> Any:
        vector = np.asarray(vector) if isinstance(vector, list | tuple) else vector
        if not is_array(vector) or kind_of(vector) not in NUMERIC:
            raise MismatchError(f"expected a vector of numbers first, found {describe(vector)}.")
        if vector.shape[-1:] != (self.size,):
            raise MismatchError(_wrong_length(self.size, vector.shape))
        if cast and kind_of(vector) == "complex" and dtype_kind(self.dtype) != "complex":
            raise MismatchError(f"the vector is complex, the view {self.dtype}. Pass vector.real.")
        if isinstance(vector, np.ndarray):  # A copy: SciPy, for one, reuses its arrays.
            return np.array(vector, jax_dtype(vector.dtype.newbyteorder("=")))
        return vector

    @functools.cached_property
    def _abstract(self) -> Flat[Any]:
        """The vector's leaves, without values."""
        leaves = [jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in self._layout.slots]
        return Flat(leaves, None, self._index.restrict(self._chosen))

    def indices(self, where: SelectorLike) -> np.ndarray:
        """Return the ascending positions in the vector of some of its leaves.

        Args:
            where: Selects among the vector's leaves. A predicate sees abstract ones.

        Raises:
            NoMatchError: If part of `where` matches none of them.

        Examples:
            >>> vp.FlatView({"b": jnp.zeros(2), "w": jnp.ones(3)}).indices("w")
            array([2, 3, 4])
        """
        stretches = {self._layout.slots[i][-2:] for i in positions(where, self._abstract)}
        return np.concatenate([np.arange(*stretch) for stretch in [(0, 0), *sorted(stretches)]])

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
        slots = self._layout.owned
        slot = slots[bisect.bisect_right(slots, i, key=lambda slot: slot.stop)]
        return slot.path, tuple(map(int, np.unravel_index(i - slot.start, slot.shape)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, FlatView)
            and (self._layout, self._shardings) == (other._layout, other._shardings)
            and (self._is_whole, self._chosen) == (other._is_whole, other._chosen)
            and same_structure(self._treedef, other._treedef)
        )

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"FlatView(size={self.size}, dtype={self.dtype}, leaves={len(self._chosen)})"

    def __getstate__(self) -> dict[str, Any]:
        # Devices belong to one process, and a treedef may hold closures, as a TrainState's does.
        state = vars(self) | {
            "_shardings": None,
            "_index": Index(self._index.paths, self._index.nodes),
        }
        state.pop("_abstract", None)
        try:
            pickle.dumps((self._treedef, self._index.nodes))
        except (pickle.PicklingError, AttributeError, TypeError):
            state |= {"_treedef": None, "_index": Index(self._index.paths, ())}
        return state

    def __deepcopy__(self, memo: object) -> "FlatView":
        return self  # It never changes, and a copy by way of `__getstate__` would lose things.

    def __copy__(self) -> "FlatView":
        return self


def _shardings(leaves: list[Any]) -> Shardings:
    shardings = tuple(map(sharding_of, leaves))
    return shardings if any(shardings) else None


def _batched(sharding: Sharding | None, vector: Any) -> Sharding | None:
    """Extend a leaf's sharding over the vector's leading axes, which are left whole."""
    if isinstance(sharding, NamedSharding) and vector.ndim > 1:
        return sharding.update(spec=PartitionSpec(*[None] * (vector.ndim - 1), *sharding.spec))
    return sharding


def _wrong_length(size: int, shape: tuple[int, ...]) -> str:
    found = f"{shape[-1]}, in shape {shape}" if shape else "a scalar"
    message = f"the view has {size} elements, so the vector's last axis must too; found {found}."
    if size in shape:
        return f"{message} It looks like a transposed batch: move axis {shape.index(size)} last."
    if size and shape and shape[-1] and shape[-1] % size == 0:
        count = shape[-1] // size
        return (
            f"{message} It looks like a flattened batch of {count}: reshape to ({count}, {size})."
        )
    return message
