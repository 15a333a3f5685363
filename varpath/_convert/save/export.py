"""Writing a tree's leaves back as a checkpoint's tensors."""

import collections
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from varpath._convert.rules.assembly import Assembly
from varpath._convert.rules.dtypes import cast, converted
from varpath._convert.rules.pairs import BlockPair, Pairing, coverage, numeric_shapes
from varpath._convert.rules.rule import ParsedRule
from varpath._convert.rules.rule_list import Rules, refuse_all, unused_rules
from varpath._core.arrays.casts import LossyError
from varpath._core.arrays.host import is_spread, to_host, why_unreadable
from varpath._core.arrays.leaves import Spec, describe, dtype_kind, dtype_of, is_array, spec_of
from varpath._core.errors.exceptions import MismatchError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import first_few
from varpath._core.tree.contents import refuse_hidden
from varpath._core.tree.index import IndexedTree
from varpath._core.tree.paths import natural_order
from varpath._core.types import DType, Leaves, Tree, flattened

Makers = dict[ParsedRule, list[BlockPair]]  # Each rule of a tie makes the tensor once.
Tensors = dict[str, Makers]

_ADVICE: Advice = {FaultKind.EXTRA: "Add rules for these leaves, or leave them out with where=..."}


def check_export(
    rules: Rules, indexed: IndexedTree[Tree], chosen: Leaves, *, may_gather: bool = False
) -> Tensors:
    """Return the pairs that make up each tensor, or raise for every fault at once."""
    refuse_hidden(chosen)
    pairing = Pairing(rules, numeric_shapes(indexed))
    aliases = indexed.path_aliases
    exported = {aliases.first(path) for path in chosen if pairing.claims.get(path)}
    tensors: Tensors = {}
    faults = []
    for path, leaf in chosen.items():
        if path in pairing.faults:
            faults.append(pairing.faults[path])
        elif pairing.claims.get(path):
            is_gathered = may_gather and is_spread(leaf)
            if is_array(leaf) and not is_gathered and (reason := why_unreadable(leaf)):
                faults.append(Fault(FaultKind.VALUE, path, reason))
            for pair in pairing.pairs.get(path, []):
                tensors.setdefault(pair.tensor.name, {}).setdefault(pair.rule, []).append(pair)
        elif spec_of(leaf) and aliases.first(path) not in exported:
            faults.append(
                Fault(FaultKind.EXTRA, path, f"{describe(leaf)}, but no rule has it as a target")
            )
    for name, by_rule in tensors.items():
        if problem := _why_not(name, by_rule, rules, chosen):
            faults.append(Fault(FaultKind.VALUE, name, problem))
    won = {claim.rule for claim in flattened(pairing.claims.values())}
    rule_faults = unused_rules(rules.rules, won, indexed.index.paths, on_load=False)
    refuse_all("the tree does not match the rules", rule_faults, faults, _ADVICE)
    if not tensors:
        raise MismatchError("nothing would be exported: `where` selects no array.")
    return {name: tensors[name] for name in sorted(tensors, key=natural_order)}


def _why_not(name: str, by_rule: Makers, rules: Rules, leaves: Leaves) -> str | None:
    """Say why a tensor cannot be made, or would not load back into the same leaves."""
    pairs = all_pairs(by_rule)
    paths = first_few(list(dict.fromkeys(pair.leaf.name for pair in pairs)))
    winners = rules.for_tensor(name)
    for rule, rule_pairs in by_rule.items():
        if rule not in winners:
            instead = f"the earlier {winners[0].text} takes" if winners else "it does not match"
            return f"would not load back into {paths} by {rule.text}, since {instead} that name"
        least, most = coverage(rule_pairs)
        if most > 1:
            return f"would be the name of each of {paths}, by {rule.text}"
        if least < 1:
            return f"needs more leaves than {paths} by {rule.text}, which are absent or unselected"
    if len({(pair.tensor.shape, dtype_of(leaves[pair.leaf.name])) for pair in pairs}) > 1:
        return f"is made of {paths}, which disagree in its shape or dtype"
    return None


def all_pairs(by_rule: Makers) -> list[BlockPair]:
    """Return the pairs of every rule that makes a tensor."""
    return list(flattened(by_rule.values()))


def first_pair(by_rule: Makers) -> BlockPair:
    """Return a pair that has a tensor's name and shape."""
    return next(iter(by_rule.values()))[0]


def export_spec(by_rule: Makers, leaves: Leaves, floating: DType) -> Spec:
    """Return a tensor's shape and dtype, given the dtype for floating ones, if there is one."""
    pair = first_pair(by_rule)
    dtype = dtype_of(leaves[pair.leaf.name])
    is_own = floating is None or dtype_kind(dtype) != "float"
    return Spec(pair.tensor.shape, dtype if is_own else floating)


def export_values(
    tensors: Tensors, leaves: Leaves, dtypes: Mapping[str, DType], names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Make each tensor. `names` goes through them, and may show progress as it does."""
    # A leaf is fetched from its device once, however many layers are cut from it.
    uses: collections.Counter[str] = collections.Counter()
    for by_rule in tensors.values():
        uses.update(pair.leaf.name for pair in all_pairs(by_rule))
    fetched: dict[str, np.ndarray] = {}

    def fetch(path: str) -> np.ndarray:
        if path not in fetched:
            fetched[path] = cast(to_host(path, leaves[path]), dtype_of(leaves[path]))
        uses[path] -= 1
        return fetched[path] if uses[path] else fetched.pop(path)

    exported, faults = {}, []
    for name in names:
        try:
            exported[name] = _make_tensor(tensors[name], fetch, dtypes[name])
        except LossyError as error:
            faults.append(Fault(FaultKind.VALUE, name, str(error)))
    refuse("the tree's values cannot be exported", faults)
    return exported


def _make_tensor(by_rule: Makers, fetch: Callable[[str], np.ndarray], dtype: DType) -> np.ndarray:
    first, *tied = by_rule.values()
    tensor = _assemble(first, fetch, dtype)
    for pairs in tied:
        if tensor.tobytes() != _assemble(pairs, fetch, dtype).tobytes():
            raise LossyError(
                f"{first[0].leaf.name} and {pairs[0].leaf.name} disagree, but {first[0].rule.text} "
                f"and {pairs[0].rule.text} tie them"
            )
    return np.require(tensor, requirements=["C", "W"])


def _assemble(
    pairs: list[BlockPair], fetch: Callable[[str], np.ndarray], dtype: DType
) -> np.ndarray:
    arrays = [fetch(pair.leaf.name) for pair in pairs]
    assembly = Assembly(pairs[0].tensor.shape, arrays[0].dtype)
    for array, pair in zip(arrays, pairs, strict=True):
        assembly.write(array, pair.leaf, pair.tensor, pair.lengths)
    tensor: np.ndarray = assembly.finish()
    functions = pairs[0].rule.functions
    return converted(tensor, dtype, functions[1] if functions else None)
