"""Filling a template's leaves with values from elsewhere: checked first, then fitted."""

from collections.abc import Container, Iterable
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from varpath._core.arrays.casts import LossyError, convert, only_rounds
from varpath._core.arrays.host import to_host, why_masked
from varpath._core.arrays.leaves import (
    NUMERIC,
    NUMPY,
    describe,
    is_abstract,
    is_array,
    is_python_number,
    is_traced,
    jax_dtype,
    kind_of,
    spec_of,
)
from varpath._core.arrays.placement import (
    allow_non_finite,
    copies_on_device,
    needs_only_a_copy,
    own_buffer,
    place_like,
)
from varpath._core.arrays.shardings import current_mesh, missing_mesh, sharding_of, why_unplaceable
from varpath._core.errors.faults import Fault, FaultKind
from varpath._core.errors.messages import at, brief, first_few, nearest
from varpath._core.tree.aliases import Aliases, conflicts
from varpath._core.tree.comparison import compare, compare_paths, differences
from varpath._core.tree.contents import (
    HOW_TO_REGISTER,
    Content,
    content_of,
    hidden_arrays,
    holds_references,
)
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.nodes import is_box, is_flax
from varpath._core.tree.paths import is_under
from varpath._core.types import Array, DType, Leaf, Leaves, T, Tree

OPTION_ADVICE: dict[FaultKind, str] = {
    FaultKind.MISSING: "To keep the template's value where there is none, pass allow_missing=True.",
    FaultKind.EXTRA: "To ignore what the template has no place for, pass allow_extra=True.",
    FaultKind.DTYPE: "To convert to the template's dtypes, pass cast=True.",
}
_NO_VALUE_TO_KEEP = "An abstract leaf has no value to keep, so the source must have one for it."


class Options(NamedTuple):
    """The differences that a caller accepts."""

    cast: bool = False
    allow_missing: bool = False
    allow_extra: bool = False


STRICT = Options()
NO_ALIASES: Aliases[str] = Aliases({})


def index_template(template: T) -> IndexedTree[T]:
    """Index a tree that will be filled. Its abstract NNX variables get their declared shardings."""
    indexed = index_tree(template)
    if not (indexed.index.boxes and jax.ShapeDtypeStruct in set(map(type, indexed.leaves))):
        return indexed
    leaves = []
    for item in jax.tree.leaves(template, is_box):
        leaves += [with_declared_sharding(item, leaf) for leaf in jax.tree.leaves(item)]
    return indexed.with_leaves(leaves)


def with_declared_sharding(box: Tree, leaf: Leaf) -> Leaf:
    """Give an abstract leaf the sharding that NNX would give its variable on an automatic mesh.

    `nnx.eval_shape` leaves that sharding out, or names the mesh's axes without its devices.
    """
    if not (is_abstract(leaf) and is_flax(type(box), "nnx", "Variable")) or sharding_of(leaf):
        return leaf
    from flax import nnx  # The program has imported it already.

    metadata = box.get_metadata()
    specs = jax.tree.leaves(nnx.get_partition_spec(box))
    if not (len(specs) == 1 and any(specs[0]) and metadata.get("eager_sharding", True)):
        return leaf
    mesh = metadata.get("mesh") or current_mesh()
    if mesh is None:
        if leaf.sharding is not None:
            raise missing_mesh(specs[0])
        return leaf
    return leaf.update(sharding=NamedSharding(mesh, specs[0]))


def fill(
    expected: Leaves, found: Leaves, options: Options = STRICT, aliases: Aliases[str] = NO_ALIASES
) -> tuple[dict[str, Leaf], list[Fault]]:
    """Fit the found values to the expected leaves; return them by path, and the faults.

    A value at one path of a shared variable fills all its paths.
    """
    found = aliases.spread(found)
    distinct = aliases.distinct(expected)
    alike = {
        path: found[path] for path in distinct if needs_only_a_copy(found.get(path), expected[path])
    }
    faults = check(expected, found, options, alike) or conflicts(aliases, found)
    at_fault = {fault.path for fault in faults}
    with allow_non_finite():
        values: dict[str, Leaf] = copies_on_device(alike)
        for path in distinct:
            if path in alike or path not in found or path in at_fault:
                continue
            try:
                values[path] = own_buffer(fit(path, found[path], expected[path]), found[path])
            except LossyError as error:
                faults.append(Fault(FaultKind.VALUE, path, str(error)))
    return aliases.spread(values), faults


def check(
    expected: Leaves, found: Leaves, options: Options, alike: Container[str] = ()
) -> list[Fault]:
    """List the faults that the options do not excuse. The paths in `alike` are known to fit."""
    faults = []
    for fault in compare_paths(expected, found, None if options.allow_extra else lambda _: True):
        if fault.kind is FaultKind.MISSING:
            faults += _check_absent(fault, expected[fault.path], found, options)
        else:
            faults.append(fault)
    for path, leaf in expected.items():
        if path in found and path not in alike:
            faults += _check_present(path, leaf, found[path], options)
    return faults


def _check_absent(missing: Fault, leaf: Leaf, found: Leaves, options: Options) -> list[Fault]:
    path, content = missing.path, content_of(leaf)
    # A function is part of the model, not something that a source would hold.
    if content is Content.CODE:
        return []
    if content is Content.HIDDEN:
        is_wanted = not options.allow_missing or any(is_under(other, path) for other in found)
        return [hidden_fault(path, leaf)] if is_wanted else []
    if not is_abstract(leaf):
        return [] if options.allow_missing else [missing]
    if options.allow_missing:
        return [unfilled(path)]
    return [missing._replace(kind=FaultKind.MISSING_ABSTRACT, advice=_NO_VALUE_TO_KEEP)]


def _check_present(path: str, leaf: Leaf, value: Leaf, options: Options) -> list[Fault]:
    if content_of(leaf) is Content.HIDDEN:
        # A reference that was handed over would be shared with its source.
        if type(value) is not type(leaf) or holds_references(leaf):
            return [hidden_fault(path, leaf)]
        inside = compare(hidden_arrays(leaf, path), hidden_arrays(value, path))
        return [
            Fault(FaultKind.VALUE, path, f"{at(f.path)} differs ({f.kind.value}): {f.detail}")
            for f in inside
        ]
    if is_sharding(leaf) and spec_of(value):
        return [sharding_fault(path)]
    faults = []
    for kind in differences(leaf, value):
        if kind is FaultKind.DTYPE and not (kind_of(leaf) in NUMERIC and kind_of(value) in NUMERIC):
            kind = FaultKind.VALUE  # No cast would help.
        if not (kind is FaultKind.DTYPE and options.cast):
            faults.append(Fault(kind, path, f"expected {describe(leaf)}, found {describe(value)}"))
    if not faults and (reason := _why_unfillable(leaf)):
        faults.append(Fault(FaultKind.VALUE, path, reason))
    return faults


def _why_unfillable(leaf: Leaf) -> str | None:
    if not is_array(leaf) or isinstance(leaf, NUMPY):
        return None
    if jax_dtype(leaf.dtype) != leaf.dtype:
        return f"JAX would narrow {leaf.dtype}; enable x64, or use a NumPy template"
    if is_abstract(leaf) and isinstance(leaf.sharding, NamedSharding):
        return why_unplaceable(leaf.shape, leaf.sharding.spec, leaf.sharding.mesh.shape)
    return None


def hidden_fault(path: str, leaf: Leaf) -> Fault:
    """Report a leaf whose arrays cannot be filled."""
    problem = f"{brief(leaf)} is not a pytree, so the arrays in it are out of JAX's sight."
    return Fault(FaultKind.VALUE, path, problem, HOW_TO_REGISTER)


def is_sharding(leaf: Leaf) -> bool:
    """Tell whether a leaf only says where an array would lie."""
    return isinstance(leaf, Sharding | PartitionSpec)


def sharding_fault(path: str) -> Fault:
    """Report a sharding that stands in a template in place of its array."""
    advice = "Use jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)"
    return Fault(FaultKind.VALUE, path, f"the template has a sharding, not an array. {advice}")


def unfilled(path: str) -> Fault:
    """Report an abstract leaf that would be returned as it is."""
    return Fault(
        FaultKind.UNFILLED, path, "nothing fills it, and an abstract leaf has no value to keep"
    )


def fit(path: str, value: Leaf, like: Leaf) -> Leaf:
    """Give a checked value the dtype and place of `like`, or raise `LossyError`."""
    wanted, given = spec_of(like), spec_of(value)
    if wanted is None or given is None:
        return value
    if is_abstract(value):
        raise LossyError("the source's leaf is abstract, so it has no value")
    if reason := why_masked(value):
        raise LossyError(f"the source's leaf {reason}")
    if is_python_number(like):
        if kind_of(value) != kind_of(like):
            value = _cast(
                path, value, jax_dtype(wanted.dtype) if is_traced(value) else wanted.dtype
            )
        return value.item() if isinstance(value, NUMPY) else value
    if wanted.dtype != given.dtype:
        value = _cast(path, value, wanted.dtype)
    return place_like(value, like)


def _cast(path: str, value: Leaf, dtype: DType) -> Array:
    if not is_traced(value):
        array = to_host(path, value)
        if array.dtype == object:
            raise LossyError(f"{describe(value)} does not fit in 64 bits")
        return convert(array, dtype)
    if only_rounds(value.dtype, dtype):
        return value.astype(dtype)
    raise LossyError(
        f"it is traced, so its cast from {value.dtype} to {dtype} cannot be checked, and may "
        "change values. Make this call outside jit, or convert it yourself with astype()"
    )


def nothing_used(source: str, wanted: Iterable[str], offered: Iterable[str]) -> str:
    """Return the message that no path of a source is one of the template's."""
    wanted, offered = list(wanted), list(offered)
    close = nearest(wanted[0], offered, 3, floor=0) if wanted else offered
    return (
        f"none of {source} was used: the template has {first_few(wanted) or 'no leaves'}, and "
        f"the nearest there are {first_few(close)}."
    )
