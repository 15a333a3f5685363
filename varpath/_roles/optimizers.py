"""What is known of particular optimizers. No other file names one."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator

from varpath._core.tree.index import Index, IndexedTree, Node
from varpath._core.tree.nodes import node_at
from varpath._core.tree.paths import is_under, parent_of, spell, split_path
from varpath._core.types import Tree

# Fields of optax's states that do not follow the parameters. A scalar needs listing only if its
# state has no slots, since it then looks like the slot of one scalar parameter.
SHARED_FIELDS = frozenset(
    {"count", "key", "rng_key", "ns_coeffs", "weights_memory", "hyperparams", "hyperparams_states"}
)


SHARED_FIELDS_OF = {
    "MechanicState": frozenset("rmvs"),
    "ReduceLROnPlateauState": frozenset({"scale", "best_value", "avg_value"}),
    "ScaleByBacktrackingLinesearchState": frozenset({"learning_rate", "value", "info"}),
}


COUNTERS = frozenset(
    {"count", "step", "step_count", "mini_step", "notfinite_count", "steps_since_sync", "t"}
)


def is_optax_state(cls: type) -> bool:
    """Tell whether a class is that of one of optax's states."""
    return cls.__module__.startswith("optax.") and not is_lookahead(cls)


def is_lookahead(cls: type) -> bool:
    """Tell whether a class is Lookahead's pair of fast and slow parameters."""
    return cls.__module__.startswith("optax.") and cls.__name__ == "LookaheadParams"


# These compute their next step from a copy of the parameters, in this field of their state.
PARAMETER_COPIES = {
    "COCOBState": "init_particles",
    "DoGState": "init_params",
    "DoWGState": "init_params",
    "MadgradState": "x0",
    "MechanicState": "x0",
    "ProdigyState": "params0",
    "SAMState": "cache",
    "ScaleByDistanceOverGradientsState": "init_params",
    "ScheduleFreeState": "z",
}


# In these states, this field only corrects for moments that start at zero. Any other counter may
# drive a schedule, as Prodigy's does.
_BIAS_CORRECTION = {
    "EmaState": "count",
    "FactoredState": "count",
    "GaLoreState": "count",
    "MuonState": "count",
    "ScaleByAdamState": "count",
    "ScaleByAdanState": "t",
    "ScaleByAdemamixState": "count",
    "ScaleByAmsgradState": "count",
    "ScaleByBeliefState": "count",
    "ScaleByLionState": "count",
    "ScaleByNovogradState": "count",
    "ScaleByOptimisticGradientState": "is_initial_step",
    "ScaleByRmsWithCountState": "count",
    "ScaleByRStdDevWithCountState": "count",
    "SophiaState": "count",
}


def bias_correction_counts(index: Index) -> list[tuple[str, int]]:
    """List the states whose count goes with their moments, each with that count's position."""
    counts = []
    for node in index.nodes:
        if is_optax_state(node.type) and node.type.__name__ in _BIAS_CORRECTION:
            count = index.below(f"{node.path}/{_BIAS_CORRECTION[node.type.__name__]}")
            counts += [(node.path, i) for i in count]
    return counts


def opt_state_fields(index: Index) -> list[str]:
    """Return the paths of the fields in which train states keep their optimizer's state."""

    def find() -> list[str]:
        return [path for path in index.slices if path.endswith("/opt_state")]

    return index.cached(opt_state_fields, find)


def is_branch(cls: type | None) -> bool:
    """Tell whether a state is for only some parameters, as in a branch of `multi_transform`."""
    return cls is not None and is_optax_state(cls) and cls.__name__ == "MaskedState"


# These set their slots up in the step whose count is 0, so zeroed slots are not enough. Two of them
# share their state's class with Adam and AdaBelief, so they are known by their update function.
_STATES_THAT_START_AT_ZERO = {"GaLoreState"}
_UPDATES_THAT_START_AT_ZERO = {
    "acprop": "ScaleByBeliefState",
    "adopt": "ScaleByAdamState",
}


def states_that_start_at_zero(indexed: IndexedTree[Tree]) -> list[str]:
    """Return the paths of the states whose slots can only be reset together with their count."""
    index = indexed.index
    states = [node for node in index.nodes if is_optax_state(node.type)]
    paths = [node.path for node in states if node.type.__name__ in _STATES_THAT_START_AT_ZERO]
    roots = opt_state_fields(index) if states else []
    for root in roots:
        tx = getattr(node_at(indexed.tree, parent_of(root)), "tx", None)
        for name, labels in _transformations_in(tx):
            for node in states:
                is_in_branch = is_under(node.path, root) and labels <= set(split_path(node.path))
                state_class = _UPDATES_THAT_START_AT_ZERO.get(name.removeprefix("scale_by_"))
                if is_in_branch and node.type.__name__ == state_class:
                    paths.append(node.path)
    return paths


def _transformations_in(tx: object) -> Iterator[tuple[str, frozenset[str]]]:
    """Yield the name of each optax function that built `tx`, and the labels of its branch.

    A transformation is a pair of closures, which hold the transformations that it is made of.
    """
    pending: list[tuple[object, frozenset[str]]] = [(tx, frozenset())]
    seen = set()
    while pending:
        part, labels = pending.pop()
        if (id(part), labels) in seen:
            continue
        seen.add((id(part), labels))
        if isinstance(part, dict):
            pending += [(inner, labels | {spell(label)}) for label, inner in part.items()]
        elif isinstance(part, list | tuple):
            pending += [(inner, labels) for inner in part]
        elif isinstance(part, types.FunctionType) and _is_from_optax(part):
            yield part.__qualname__.partition(".")[0], labels
            pending += [(inner, labels) for inner in _closed_over(part)]
        else:
            pending += [(inner, labels) for inner in _wrapped_by(part)]


def _is_from_optax(thing: object) -> bool:
    return _module_of(thing).startswith("optax.")


def _module_of(thing: object) -> str:
    return str(getattr(thing, "__module__", ""))


def _closed_over(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that was never assigned.
            values.append(cell.cell_contents)
    return values


def _wrapped_by(part: object) -> list[object]:
    """Open `MultiSteps`, and the factory that a user gives to `inject_hyperparams`."""
    if isinstance(part, types.MethodType):
        return [part.__self__]
    if isinstance(part, functools.partial):
        return [part.func, *part.args, *part.keywords.values()]
    if not isinstance(part, types.FunctionType):
        return list(getattr(part, "__dict__", {}).values()) if _is_from_optax(part) else []
    # The factory has not run yet, so we take the functions that its code refers to.
    referred = _closed_over(part)
    for namespace in (part.__globals__, vars(sys.modules["optax.contrib"])):
        referred += [namespace[name] for name in part.__code__.co_names if name in namespace]
    return [x for x in referred if _is_from_optax(x) or _module_of(x) == part.__module__]


def projects_matrices(cls: type) -> bool:
    """Tell whether a state keeps a matrix's slots in a basis of its own, whatever their shape."""
    return is_optax_state(cls) and cls.__name__ == "GaLoreState"


def states_that_read_shapes(index: Index) -> list[Node]:
    """List the states whose step depends on a weight's shape, as Muon's scale does."""
    states = (node for node in index.nodes if is_optax_state(node.type))
    return [node for node in states if node.type.__name__ in ("GaLoreState", "MuonState")]
