"""`init=`: computing the abstract leaves that a load leaves alone, and no others."""

from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

import jax

from varpath._core.arrays.leaves import is_abstract
from varpath._core.arrays.placement import place_like
from varpath._core.errors.exceptions import MismatchError, VarpathError
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.errors.messages import at, brief, listing
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.template import Options, fill, unfilled
from varpath._core.types import Leaf, T, Tree

Init: TypeAlias = Callable[[], Tree] | None

_PASS_INIT = "To compute such leaves, pass init=, the function that builds the tree."
_ALLOW_AND_INIT = (
    "An abstract leaf has no value to keep. To compute what the source lacks, pass "
    "allow_missing=True and init=, the function that builds the tree."
)


def check_init(init: object) -> None:
    """Refuse an `init` that is no function."""
    if not (init is None or callable(init)):
        raise VarpathError(
            f"init is a function that builds the tree, as in `lambda: model.init(key, x)`, not "
            f"{brief(init)}. If you have the tree itself, pass it as the template."
        )


def with_unfilled(
    faults: list[Fault], indexed: IndexedTree[Tree], settled: Iterable[str], init: Init
) -> list[Fault]:
    """Add the abstract leaves that nothing fills to the faults, or with `init` excuse them all."""
    done = {*settled, *(fault.path for fault in faults)}
    faults = list(faults)
    for path, leaf in indexed.by_path().items():
        if is_abstract(leaf) and path not in done:
            faults.append(unfilled(path))
    reviewed = []
    for fault in faults:
        if fault.kind is FaultKind.MISSING_ABSTRACT and init:
            reviewed.append(fault._replace(kind=FaultKind.MISSING, advice=None))
        elif fault.kind is FaultKind.MISSING_ABSTRACT:
            reviewed.append(fault._replace(advice=_ALLOW_AND_INIT))
        elif fault.kind is not FaultKind.UNFILLED:
            reviewed.append(fault)
        elif init is None:
            reviewed.append(fault._replace(advice=_PASS_INIT))
    return reviewed


def initialised(
    indexed: IndexedTree[T], filled: Container[str], grown: Container[int], init: Init
) -> IndexedTree[T]:
    """Give values to the abstract leaves that are not `filled`, or are longer than their source."""
    needed = {
        path: leaf
        for i, (path, leaf) in enumerate(indexed.by_path().items())
        if is_abstract(leaf) and (path not in filled or i in grown)
    }
    if not needed:
        return indexed
    if init is None:
        lines = [f"{at(path)} is abstract, and longer than its source" for path in needed]
        raise MismatchError(listing("nothing fills the new elements", lines, _PASS_INIT))
    aliases = indexed.path_aliases
    distinct = {path: needed[path] for path in aliases.distinct(needed)}

    @jax.jit  # XLA drops all the work for the leaves that are not returned.
    def compute() -> dict[str, Leaf]:
        built = index_tree(init()).by_path()
        values, faults = fill(distinct, built, Options(allow_extra=True))
        refuse("the tree that `init` builds does not match the template", faults, unused=built)
        return values

    values = {path: place_like(value, distinct[path]) for path, value in compute().items()}
    values = aliases.spread(values)
    return indexed.with_leaves(list(map(values.get, indexed.index.paths, indexed.leaves)))
