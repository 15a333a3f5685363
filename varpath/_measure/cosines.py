"""The angle between two trees, group by group."""

import jax
import jax.numpy as jnp

from varpath._core.compare import Fault, compare_paths, refuse
from varpath._core.index import IndexedTree, index_tree
from varpath._core.leaves import FLOATING, describe, kind_of, shape_of
from varpath._core.types import Leaf, Tree
from varpath._measure.pieces import Operand, Reduction, product, reduce_group
from varpath._measure.run import (
    Measure,
    by_name,
    kept_axes,
    measure_groups,
    refuse_non_floating,
)
from varpath._select.axes import AxesLike
from varpath._select.groups import Groups, GroupsLike, find_groups


def group_cosines(
    a: Tree, b: Tree, /, groups: GroupsLike, *, keep: AxesLike | None = None
) -> dict[str, jax.Array]:
    """Return the cosine between two trees' floating and complex leaves, for each group.

    It is 0 where either is all zeros. A complex number counts as two real ones.

    Args:
        a: Any pytree, such as one task's gradients. The groups are found in it.
        b: Another, in containers of any type. Leaves are matched by path.
        groups: As in `group_norms`.
        keep: As in `group_norms`.

    Raises:
        NoMatchError: If part of a selector matches nothing.
        MismatchError: If `b` lacks a grouped leaf or has another shape there, or has floats at
            a path that `a` lacks.

    Examples:
        >>> a, b = {"w": jnp.array([1.0, 0.0])}, {"w": jnp.array([-2.0, 0.0])}
        >>> float(vp.group_cosines(a, b, 1)["/w"])
        -1.0
    """
    indexed = index_tree(a)
    found = find_groups(groups, indexed, strict=True)
    other = _counterparts(indexed, found, index_tree(b))
    kept = kept_axes(indexed, keep)
    results = measure_groups(Measure(_cosine), indexed, found, kept, other=other)

    def empty(number: int) -> jax.Array:
        refuse_non_floating(indexed, found, number)
        return jnp.zeros((), jnp.float32)

    return by_name(found, groups, results, empty)


def _counterparts(a: IndexedTree[Tree], groups: Groups, b: IndexedTree[Tree]) -> list[Leaf]:
    """Return `b`'s leaves in `a`'s order, after checking those that will be measured."""
    grouped, theirs = a.by_path(groups.positions), b.by_path()
    ours = {path: leaf for path, leaf in grouped.items() if kind_of(leaf) in FLOATING}
    floats = {path: leaf for path, leaf in theirs.items() if kind_of(leaf) in FLOATING}
    faults = [
        fault
        for fault in compare_paths(ours, floats)
        if fault.kind == "missing" or fault.path in grouped or fault.path not in a.index.spans
    ]
    for path, leaf in ours.items():
        if path in floats and shape_of(leaf) != shape_of(floats[path]):
            detail = f"expected {describe(leaf)}, found {describe(floats[path])}"
            faults.append(Fault("shape", path, detail))
    refuse("the second tree's floating leaves do not match the first's", faults)
    return [theirs.get(path) for path in a.index.paths]


def _cosine(operands: list[Operand], _: None) -> jax.Array:
    # Each side is scaled by its largest element, so that no square overflows or vanishes.
    scales = [_scale(operands, tree) for tree in (0, 1)]

    def scaled(operand: Operand, tree: int) -> jax.Array:
        values = operand.values(tree)
        return values * operand.broadcast(scales[tree], values).astype(values.dtype)

    def dot(left: int, right: int) -> jax.Array:
        return reduce_group(
            operands, lambda p: product(scaled(p, left), scaled(p, right)), Reduction.SUM
        )

    lengths = dot(0, 0) * dot(1, 1)
    cosine = dot(0, 1) / jnp.sqrt(jnp.where(lengths == 0, 1, lengths))
    # Rounding may pass 1 by a hair, where arccos is NaN. The slope at such an extreme is 0 anyway.
    return jnp.where(lengths == 0, 0, jnp.clip(cosine, -1, 1))


def _scale(operands: list[Operand], tree: int) -> jax.Array:
    largest = reduce_group(
        operands, lambda p: abs(jax.lax.stop_gradient(p.values(tree))), Reduction.MAX
    )
    tiny = float(jnp.finfo(largest.dtype).tiny)
    return jnp.where(largest > 0, 1 / jnp.clip(largest, tiny, 1 / tiny), 1)
