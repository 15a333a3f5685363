"""`save(like=)`: which tensors of the original checkpoint are copied into the new one."""

import functools
import hashlib
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from varpath._convert.files.source import Source
from varpath._convert.rules.pairs import Pairing, numeric_shapes
from varpath._convert.rules.rule_list import Rules
from varpath._core.arrays.leaves import Spec
from varpath._core.errors.faults import Fault, FaultKind, refuse
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import natural_order
from varpath._core.types import Tree


class Layer(NamedTuple):
    """A number in a tensor's name, with what precedes it: `h.` and 5 in `h.5.mlp.weight`."""

    stack: str
    number: int


def layers_in(name: str) -> dict[Layer, str]:
    """Return the layers that a tensor may lie in, each with the rest of its name."""
    layers = {}
    for match in re.finditer(r"\d+", name):
        layers[Layer(name[: match.start()], int(match[0]))] = name[match.end() :]
    return layers


def _layers_of(names: Iterable[str]) -> set[Layer]:
    return set().union(*map(layers_in, names))


def _numbered_by(rules: Rules, name: str) -> set[Layer]:
    """Return the layers of a tensor whose numbers a placeholder stands for, as in `h.{i}.w`."""
    starts = rules.numbers_in(name)
    return {layer for layer in layers_in(name) if len(layer.stack) in starts}


def tensors_to_copy(
    like: Source, rules: Rules, indexed: IndexedTree[Tree], exported: Container[str]
) -> list[str]:
    """Return the tensors that are not exported, but for those of removed layers."""
    present = _layers_of(_names_in_tree(rules, indexed))
    removed = _removed_layers(like, rules, present)
    copied = []
    for name in like.specs:
        is_named = any(not rule.targets and not rule.carried for rule in rules.for_tensor(name))
        # A removed layer's other tensors, such as its attention mask, go with its weights.
        if name not in exported and (is_named or removed.isdisjoint(layers_in(name))):
            copied.append(name)
    _refuse_layers_that_differ(like, copied, _renumbered_stacks(present, removed))
    return copied


def _removed_layers(like: Source, rules: Rules, present: set[Layer]) -> set[Layer]:
    """Return the layers that a rule numbers and the tree lacks, in stacks that it still has."""
    stacks = {layer.stack for layer in present}
    absent = {}
    for name in filter(rules.loads, like.specs):
        absent[name] = {
            layer for layer in layers_in(name).keys() - present if layer.stack in stacks
        }
    removed = set().union(*(absent[name] & _numbered_by(rules, name) for name in absent))
    faults = []
    for name, layers in absent.items():
        if layers and layers.isdisjoint(removed):
            layer = min(layers)
            numbered = f"{layer.stack}{{i}}{layers_in(name)[layer]}"
            detail = f"a rule for {numbered!r} leaves it out, and ({name!r}, None) copies it"
            faults.append(Fault(FaultKind.VALUE, like.spelled(name), detail))
    title = "the tree lacks these tensors of `like`, whose layer was either removed or never loaded"
    advice = "Say which, with one of those rules in front of the others."
    refuse(title, faults, {FaultKind.VALUE: advice})
    return removed


def _renumbered_stacks(present: set[Layer], removed: set[Layer]) -> set[str]:
    """Return the stacks that lost layers and have no gap, which would show which ones went."""
    stacks = set()
    for stack in {layer.stack for layer in removed}:
        highest = max(layer.number for layer in present if layer.stack == stack)
        if all(layer.number > highest for layer in removed if layer.stack == stack):
            stacks.add(stack)
    return stacks


def _refuse_layers_that_differ(like: Source, copied: Iterable[str], stacks: set[str]) -> None:
    """Raise if it would matter from which layer of these stacks a tensor is copied."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for name in like.specs:
        for layer, rest in layers_in(name).items():
            if layer.stack in stacks:
                kinds.setdefault((layer.stack, rest), []).append(name)
    wanted, faults = set(copied), []
    for (stack, rest), same_kind in kinds.items():
        is_copied = not wanted.isdisjoint(same_kind)
        if is_copied and len({_digest(like, name) for name in same_kind}) > 1:
            faults.append(
                Fault(FaultKind.VALUE, f"{stack}{{layer}}{rest}", "differs from layer to layer")
            )
    advice = (
        "Give each a leaf and a rule, and select it, so that it is cut with its layer. Or pass as "
        "`like` a dict of the tensors, in which you have renumbered these or left them out."
    )
    title = "layers were removed, so it is unclear which of these to copy from `like`"
    refuse(title, faults, {FaultKind.VALUE: advice})


def _digest(source: Source, name: str) -> object:
    """Return what is equal for two tensors if they are. Only one is in memory at a time."""
    return source.specs[name], hashlib.sha256(source.read(name).tobytes()).digest()


def _names_in_tree(rules: Rules, indexed: IndexedTree[Tree]) -> set[str]:
    """Return the tensors that the tree would give if all of it were selected."""
    names: set[str] = set()
    for pairs in Pairing(rules, numeric_shapes(indexed)).pairs.values():
        names.update(pair.tensor.name for pair in pairs)
    return names


def twins(like: Source, copied: Iterable[str], exported: Iterable[str]) -> dict[str, str]:
    """Map each copied matrix that equals an exported one in `like` to that one, as in a tie."""
    by_spec: dict[Spec | None, list[str]] = {}
    for name in exported:
        by_spec.setdefault(like.specs.get(name), []).append(name)
    digest = functools.cache(functools.partial(_digest, like))
    twin_of = {}
    for name in copied:
        spec = like.specs[name]
        if spec is None or len(spec.shape) < 2:
            continue
        equal = [other for other in by_spec.get(spec, ()) if digest(other) == digest(name)]
        if equal and _varies(like.read(name)):  # Two arrays of zeros are equal by chance.
            twin_of[name] = equal[0]
    return twin_of


def _varies(tensor: np.ndarray) -> bool:
    return bool((tensor != tensor.flat[:1]).any())


def with_new_layers(like: Source, rules: Rules, exported: Iterable[str]) -> Source:
    """Add the numbered layers that `like` lacks, spelled and typed as its last layer is."""
    known = _layers_of(like.specs)
    examples: dict[tuple[str, str], str] = {}  # By the stack, and the rest of the name.
    for name in sorted(like.specs, key=natural_order):
        for layer, rest in layers_in(name).items():
            examples[layer.stack, rest] = name
    specs, spellings = dict(like.specs), dict(like.spellings)
    for name in exported:
        for layer in sorted(_numbered_by(rules, name) - known):
            if example := examples.get((layer.stack, layers_in(name)[layer])):
                specs[name] = like.specs[example]
                spellings[name] = like.spelled(example).removesuffix(example) + name
    return like._replace(specs=specs, spellings=spellings)
