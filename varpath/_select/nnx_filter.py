"""A selector, as a filter for NNX's own functions."""

from collections.abc import Callable

from varpath._core.compare import Fault, refuse
from varpath._core.index import index_tree
from varpath._core.types import Key, Tree
from varpath._select.nnx_rule import variables_of
from varpath._select.resolve import whole_leaves
from varpath._select.selectors import SelectorLike


def nnx_filter(model: Tree, /, where: SelectorLike) -> Callable[[tuple[Key, ...], Tree], bool]:
    """Make a filter for `nnx.state`, `nnx.split`, `nnx.DiffState` and `wrt=`.

    The selector is evaluated now, so a typo raises here. The filter is hashable, and holds
    paths only: it serves this model, its copies and its gradients.

    Args:
        model: An NNX module or state.
        where: The variables that pass. A shared one passes if any of its paths is selected.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If only some of the leaves in one variable are selected.

    Examples:
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> list(nnx.state(model, vp.nnx_filter(model, "kernel")))
        ['kernel']
    """
    from flax.nnx import filterlib  # Slow to import, and needed only here.

    indexed = index_tree(model)
    fix = "A filter passes whole variables. To freeze units, zero their updates with tree_map()."
    chosen = set(whole_leaves(where, indexed, fix, strict=True))
    aliases = indexed.aliases()
    firsts = {aliases.get(i, i) for i in chosen}
    passing, faults = [], []
    for path, (keys, _) in variables_of(indexed).items():
        answers = {aliases.get(i, i) in firsts for i in indexed.index.below(path)}
        if len(answers) > 1:
            faults.append(Fault("value", path, "only some of its leaves are selected"))
        elif True in answers:
            passing.append(keys)
    refuse("a filter passes whole variables", faults)
    return filterlib.PathIn(*passing)
