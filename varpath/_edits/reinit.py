"""`reinit`: drawing new values for the selected leaves."""

from __future__ import annotations

import functools
import hashlib

import jax
import numpy as np

from varpath._core.arrays.batches import check_batch_dims, shared_batch
from varpath._core.arrays.leaves import (
    NUMERIC,
    NUMPY,
    describe,
    dtype_of,
    is_traced,
    jax_dtype,
    kind_of,
    shape_of,
    spec_of,
)
from varpath._core.arrays.shardings import sharding_of
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.template import fill, index_template
from varpath._core.types import Array, DType, Leaf, Leaves, PRNGKey, Shape, T, Tree
from varpath._edits.initializers import Initializer
from varpath._edits.kernel_layouts import LayoutCheck
from varpath._roles.copies import parameter_copies, refuse_stale_copies
from varpath._roles.roles import model_state, optimizer_leaves, settings, weight_mask
from varpath._roles.states import find_states
from varpath._select.resolution import resolve
from varpath._select.selection import Selection
from varpath._select.selectors import SelectorLike

_ADVICE: Advice = {
    FaultKind.VALUE: "Pass an initializer, such as normal(0.02), and select only the leaves that "
    "suit it.",
}


def reinit(
    tree: T,
    /,
    where: SelectorLike,
    initializer: Initializer,
    key: PRNGKey,
    *,
    batch_dims: int | None = None,
) -> T:
    """Draw new values for the selected leaves.

    A leaf's key depends on `key` and its path alone: not on the process, nor on what else
    is selected. Only weights are drawn, if any are selected: their slots, the model's statistics
    and its settings stay as they are.

    Args:
        tree: Any pytree, concrete or abstract.
        where: The leaves, or parts of leaves, to replace.
        initializer: `initializer(key, shape, dtype)`, as in JAX and Flax.
        key: A PRNG key.
        batch_dims: How many leading axes count layers or members. Each index gets its own
            draw, with the fan-in of one layer, as `nn.scan` would make. With 0, the initializer
            gets each leaf's shape as it is, and is not checked against the leaf's layout. It must
            be given for a kernel of more than two axes whose layout no class or bias shows.

    Raises:
        NoMatchError: If `where`, or part of it, matches nothing.
        MismatchError: If the initializer fails on a leaf, gives another shape or dtype, or may
            take its scale from the wrong axes.

    Examples:
        >>> zeros = jax.nn.initializers.zeros
        >>> vp.reinit({"b": jnp.ones(2)}, "b", zeros, jax.random.key(0))
        {'b': Array([0., 0.], dtype=float32)}
    """
    if not callable(initializer) or spec_of(key) is None or np.isscalar(key):
        raise VarpathError(
            "reinit(tree, where, initializer, key) takes a function and then a key such as "
            f"jax.random.key(0), but found {describe(initializer)} and {describe(key)}."
        )
    check_batch_dims(batch_dims or 0)
    indexed = index_template(tree)
    selection = resolve(where, indexed, required=True)
    expected = indexed.by_path(indexed.aliases.distinct(_to_draw(indexed, selection)))
    faults = _check_leaves(indexed, expected, initializer, batch_dims)
    for fault in faults:
        del expected[fault.path]
    values, mismatches = {}, []
    for path, leaf in expected.items():
        try:
            placed, problems = _draw_in_place(path, leaf, initializer, batch_dims or 0, key)
        except (TypeError, ValueError, IndexError) as error:
            detail = f"the initializer fails on {spec_of(leaf)}: {error}"
            faults.append(Fault(FaultKind.VALUE, path, detail))
        else:
            values.update(placed)
            mismatches += problems
    refuse("cannot re-initialise", sorted(faults, key=lambda f: f.path) + mismatches, _ADVICE)
    # A copy that is drawn too gets other values, so it is no better than one that stays.
    refuse_stale_copies(indexed, values.keys() - parameter_copies(indexed).keys())
    return selection.replace(indexed, values)


def _check_leaves(
    indexed: IndexedTree[Tree], leaves: Leaves, initializer: Initializer, batch_dims: int | None
) -> list[Fault]:
    """Report the leaves that cannot be drawn, each once."""
    layouts = LayoutCheck(indexed, initializer, batch_dims)
    faults = []
    for path, leaf in leaves.items():
        if kind_of(leaf) not in NUMERIC:
            faults.append(Fault(FaultKind.VALUE, path, f"{describe(leaf)} holds no numbers"))
        elif batch_dims and len(shape_of(leaf)) < batch_dims:
            faults += shared_batch({path: leaf}, {path: batch_dims})[1]
        else:
            faults += layouts.faults(path, shape_of(leaf))
    return faults


def _draw_in_place(
    path: str, leaf: Leaf, initializer: Initializer, batch_dims: int, key: PRNGKey
) -> tuple[dict[str, Leaf], list[Fault]]:
    """Draw a leaf and give it its sharding, so that only one is ever whole on a device."""
    drawn = _draw_like(leaf, initializer, batch_dims, _key_for(key, path))
    values, faults = fill({path: leaf}, {path: drawn})
    if sharding_of(leaf) and not is_traced(values.get(path)):
        jax.block_until_ready(values)  # Or the next draws would be queued while this one moves.
    return values, faults


def _draw_like(leaf: Leaf, initializer: Initializer, batch_dims: int, key: PRNGKey) -> Array:
    dtype = dtype_of(leaf)
    value = _draw(initializer, shape_of(leaf), jax_dtype(dtype), batch_dims, key)
    # Without x64, JAX draws 32 bits for a 64-bit NumPy leaf.
    if isinstance(leaf, NUMPY) and jax_dtype(dtype) != dtype and not is_traced(value):
        return np.asarray(value, dtype)
    return value


def _draw(
    initializer: Initializer, shape: Shape, dtype: DType, batch_dims: int, key: PRNGKey
) -> Array:
    if not batch_dims:
        return initializer(key, shape, dtype)
    one = functools.partial(_draw, initializer, shape[1:], dtype, batch_dims - 1)
    return jax.vmap(one)(jax.random.split(key, shape[0]))


def _key_for(key: PRNGKey, path: str) -> PRNGKey:
    # Not hash(), which differs between processes; and 64 bits, as 32 collide in large models.
    digest = hashlib.sha256(path.encode(errors="surrogatepass")).digest()
    for word in np.frombuffer(digest[:8], "<u4"):
        key = jax.random.fold_in(key, word)
    return key


def _to_draw(indexed: IndexedTree[Tree], selection: Selection) -> list[int]:
    """Return the selected leaves, but for those that the name of a weight matches by the way."""
    index = indexed.index
    selected = sorted(set(selection.positions) - set(settings(indexed))) or selection.positions
    named = set(selected) - optimizer_leaves(index).keys()
    has_weights = weight_mask(indexed)[selected].any()
    drawn = named - model_state(index) if has_weights else set(named)
    if not drawn or len(drawn) == len(selected):
        return selected
    possible_parameters = find_states(indexed).possible_parameters
    for i in selected:
        if i in possible_parameters and named.isdisjoint(possible_parameters[i]):
            drawn.add(i)
    return sorted(drawn)
