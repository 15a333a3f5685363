"""`destructure`: a flat view, its vector and its base, in one call."""

import jax
from jax.typing import ArrayLike, DTypeLike

from varpath._core.index import index_tree
from varpath._core.leaves import spec_of
from varpath._core.types import Leaf, Tree
from varpath._select.selectors import SelectorLike
from varpath._vector.layout import Ties
from varpath._vector.view import FlatView


class Restructure:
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
    for path, leaf in index_tree(tree).by_path().items():
        # `jit` cannot trace a function, and tracing a flag would break the `if` that reads it.
        is_static = spec_of(leaf) is None or isinstance(leaf, bool)
        data.append(None if is_static or path in slices else leaf)
        static.append(leaf if is_static else None)
    return view.flatten(tree), Restructure(view, data, tuple(static))
