"""The private names that pickles from earlier releases refer to, mapped to today's classes."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import varpath
from varpath._core.errors import exceptions as errors
from varpath._select import selectors
from varpath._units import unit_table
from varpath._vector import view

_OLD_MODULES = (
    "diff files flat index layout norms paths restructure selectors spelling summary surgery take "
    "tree_ops"
)
# `_json` was a module, and is now a folder. No file in it may have one of these names.
_IN_JSON = ("from_json", "to_json")
_OPERATORS: dict[str, Callable[..., selectors.Selector]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "optional": selectors.optional,
}


def install() -> None:
    """Have this module answer for the old ones."""
    for name in _OLD_MODULES.split():
        sys.modules[f"varpath._{name}"] = sys.modules[__name__]
    vars(sys.modules["varpath._json"]).update({name: getattr(varpath, name) for name in _IN_JSON})
    sys.modules["varpath._bobbin"] = varpath.var_util
    sys.modules["varpath._convert.checks"] = errors  # For the error of a rule that wins nothing.
    sys.modules["varpath._select.unit_table"] = unit_table  # For the error of `table[name]`.


def __getattr__(name: str) -> object:
    """Find the public functions, `Diff` and `Restructure`, which have only moved."""
    if name not in varpath.__all__:
        raise AttributeError(name)
    return getattr(varpath, name)


class _Record(tuple[Any, ...]):
    """Takes whatever a pickle gives it: arguments as its items, and attributes."""

    def __new__(cls, *fields: object) -> "_Record":
        return super().__new__(cls, fields)


Index = Node = Layout = Slot = _Record


class FlatView(view.FlatView):
    """Becomes a `FlatView` as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        stretches, owners, dtype = state["_layout"]
        index, treedef, chosen = state["_index"], state["_treedef"], state["_chosen"]
        others = sorted(set(range(len(index.paths))) - set(chosen))
        plain = {
            "paths": index.paths,
            "containers": None if treedef is None else (treedef, index.nodes),
            "stretches": stretches,
            "owners": owners,
            "dtype": dtype,
            "chosen": chosen,
            "skipped": others if state["_is_whole"] else [],
            "is_whole": state["_is_whole"],
            "aliases": {},
        }
        super().__setstate__(plain)
        object.__setattr__(self, "__class__", view.FlatView)


class _Rule:
    """Holds the selector that an old rule stood for."""

    def __setstate__(self, state: list[Any]) -> None:
        form, self.test, parts = state
        if form == "exact":
            self.selector = selectors.exact(*(part.test for part in parts))
        elif form == "any":
            self.selector = selectors.Selector([part.selector for part in parts])
        elif form in _OPERATORS:
            self.selector = _OPERATORS[form](*(part.selector for part in parts))
        elif form != "path":  # Which was only ever a part of "exact".
            self.selector = selectors.Selector(self.test)


class Selector(selectors.Selector):
    """Becomes a `Selector` as it is loaded."""

    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, _Rule]]) -> None:
        super().__init__(state[1]["_rule"].selector)
        object.__setattr__(self, "__class__", selectors.Selector)
