"""Arrays that the model's function does not read, but that may count its units all the same."""

from collections.abc import Container, Mapping, Sequence

from varpath._core.faults import Fault, FaultKind, refuse
from varpath._core.index import IndexedTree
from varpath._core.leaves import shape_of
from varpath._core.prefixes import PrefixChange
from varpath._core.spelling import common_subtree, is_under, parent_of
from varpath._core.types import Shape, Tree
from varpath._roles.roles import weight_marks
from varpath._units.units import Units, paths_read

_ADVICE = (
    "If they follow the model, as a target network or a moving average does, have fn read them "
    "too: jax.vmap(apply, (0, None))(jax.tree.map(lambda *w: jnp.stack(w), online, target), x). "
    "If they are independent, cut a sub-tree without them: take(select(tree, ~exact(path)), ...)."
)


def refuse_mirrors(
    indexed: IndexedTree[Tree], sets: Sequence[Units], settled: Container[int]
) -> None:
    """Raise if an unread array looks like a copy of a leaf that is cut.

    `settled` has the positions of the leaves that are cut, and of the optimizers' state.
    """
    if not sets:
        return
    read = paths_read(sets[0])
    shapes = {path: shape_of(leaf) for path, leaf in indexed.by_path().items()}
    unread = {}
    for i, (path, shape) in enumerate(shapes.items()):
        if shape and path not in read and i not in settled:
            unread[path] = shape
    if not unread:
        return
    by_parent = {(parent_of(path), shape): path for path, shape in unread.items()}
    is_weight = weight_marks(indexed)
    weights = {path: shapes[path] for i, path in enumerate(shapes) if is_weight[i] and path in read}
    copies = _copies_of_model({path: shape for path, shape in weights.items() if shape}, unread)

    mirrors = {}
    for units in sets:
        for path in units.paths:
            candidates = [model.apply(path) for model in copies if is_under(path, model.old)]
            candidates.append(by_parent.get((parent_of(path), shapes[path]), ""))
            mirrors.update(
                {other: path for other in candidates if unread.get(other) == shapes[path]}
            )
    faults = [
        Fault(FaultKind.VALUE, other, f"is laid out like {path}") for other, path in mirrors.items()
    ]
    refuse(
        "fn does not read these arrays, so they would not be cut",
        faults,
        {FaultKind.VALUE: _ADVICE},
    )


def _copies_of_model(
    weights: Mapping[str, Shape], unread: Mapping[str, Shape]
) -> list[PrefixChange]:
    """Find the sub-trees that have an unread array for each weight of the model.

    The model is all the weights that are read, or those under one key named `params`.
    """
    if not weights:
        return []
    models = {common_subtree(weights)}
    for path in weights:
        holder, separator, _ = path.partition("/params/")
        if separator:
            models.add(f"{holder}/params")
    copies = []
    for model in sorted(models):
        paths = [path for path in weights if is_under(path, model)]
        ending = paths[0].removeprefix(model)
        for path in unread:
            change = PrefixChange(model, path.removesuffix(ending))
            if path.endswith(ending) and all(
                unread.get(change.apply(p)) == weights[p] for p in paths
            ):
                copies.append(change)
    return copies
