"""`save(like=)`: which tensors of the original checkpoint are copied into the new one."""

import re
from collections.abc import Container, Iterable

from varpath._convert.checks import numeric_shapes
from varpath._convert.pairing import Pairing, Rules
from varpath._convert.sources import Source
from varpath._core.index import IndexedTree
from varpath._core.types import Tree


def tensors_to_copy(
    like: Source, rules: Rules, indexed: IndexedTree[Tree], exported: Container[str]
) -> list[str]:
    """Return the tensors that are not exported, but for those of removed layers."""
    in_tree = _names_in_tree(rules, indexed)
    loadable = {name for name in like.specs if any(r.targets for r in rules.for_tensor(name))}
    # A removed layer's other tensors, such as its attention mask, go with its weights.
    removed = _layers_of(loadable - in_tree) - _layers_of(in_tree)
    copied = []
    for name in like.specs:
        is_removed = name not in in_tree and (name in loadable or removed & _layers_of([name]))
        if name not in exported and not is_removed:
            copied.append(name)
    return copied


def _names_in_tree(rules: Rules, indexed: IndexedTree[Tree]) -> set[str]:
    """Return the tensors that the tree would give if all of it were selected."""
    names = set()
    for pairs in Pairing(rules, numeric_shapes(indexed)).pairs.values():
        names.update(pair.tensor.name for pair in pairs)
    return names


def _layers_of(names: Iterable[str]) -> set[str]:
    """Return the starts of some names that end in a number, such as `h.5.`."""
    return {name[: match.end()] for name in names for match in re.finditer(r"\d[./]", name)}
