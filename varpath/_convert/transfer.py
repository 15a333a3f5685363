"""Filling a template from another tree, leaf for leaf."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from varpath._convert.load.init import Init, check_init, initialised, with_unfilled
from varpath._convert.load.overlap import resizable, resize_all
from varpath._core.arrays.leaves import describe
from varpath._core.errors.exceptions import MismatchError, NoMatchError, VarpathError
from varpath._core.errors.faults import Advice, Fault, FaultKind, refuse
from varpath._core.errors.messages import MAX_LISTED, brief, first_few, listing, nearest
from varpath._core.tree.index import IndexedTree, index_tree
from varpath._core.tree.paths import join_path, joined_name, joined_names
from varpath._core.tree.prefixes import missed_prefix, moved_in_python
from varpath._core.tree.template import OPTION_ADVICE, Options, fill, index_template, nothing_used
from varpath._core.types import Leaf, Leaves, T, Tree
from varpath._roles.copies import refuse_stale_copies
from varpath._select.first_match import first_match
from varpath._select.patterns import Pattern, compile_regex
from varpath._select.resolution import resolve_each, whole_leaves
from varpath._select.selectors import SelectorLike

Rename = tuple[Pattern, str | Callable[[re.Match[str]], str] | None]
Transforms = Mapping[Any, Callable[[Leaf], Leaf]]  # The keys are selectors.

LOAD_THEN_RESET = "Load whole leaves, then take the part with reset(template, where, loaded)."

_TITLE = "the source does not match the template"
_ADVICE: Advice = OPTION_ADVICE | {
    FaultKind.MISSING: f"To map other names, pass rename=... {OPTION_ADVICE[FaultKind.MISSING]}",
    FaultKind.SHAPE: "To transpose or reshape, pass transform={where: function}. To copy the "
    "overlap of "
    "a longer or shorter leaf, pass resize=where.",
}


def transfer(
    template: T,
    source: Tree,
    /,
    *,
    where: SelectorLike = None,
    rename: Iterable[Rename] = (),
    transform: Transforms | None = None,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
    resize: SelectorLike = None,
    sep: str | None = None,
    init: Init = None,
) -> T:
    r"""Fill the template's selected leaves from a source tree, by path.

    Args:
        template: The tree to fill, concrete or abstract. Unselected leaves keep their values.
        source: Any pytree, such as the flat `{name: array}` of a safetensors file.
        where: The template's leaves to fill; all by default.
        rename: `(regex, replacement)` pairs, applied in order with `re.sub` to the source's
            paths. A replacement of `None` drops the leaves that match.
        transform: `{where: function}` on the template's paths. The first that matches is
            applied to the source's value.
        cast: Convert dtypes. Numbers may round to a float; any other change is an error.
        allow_missing: Keep the template's value where the source has none.
        allow_extra: Ignore source paths that the template lacks.
        resize: In these leaves the source may be longer or shorter along any axis. The overlap
            is copied, and the rest keeps the template's values.
        sep: Read the source's keys as names joined by this, as `to_dict(sep=)` writes them.
            `rename` sees them split into paths.
        init: A function without arguments that builds the tree. It gives values to the abstract
            leaves that are not filled, and to the new elements under `resize`. Only those are
            computed. A selected leaf that the source lacks still needs `allow_missing`.

    Raises:
        NoMatchError: If a rule, or part of `where`, matches nothing.
        MismatchError: If paths, shapes or dtypes disagree, two sources end at one path,
            an abstract leaf is left unfilled, or none of the source is used.

    Examples:
        >>> template = {"fc": {"kernel": jnp.zeros((2, 1))}}
        >>> source = {"fc.weight": np.array([[1, 2]], "float32")}
        >>> rename = [(r"\.", "/"), ("weight$", "kernel")]
        >>> model = vp.transfer(template, source, rename=rename, transform={"kernel": np.transpose})
        >>> model["fc"]["kernel"].tolist()
        [[1.0], [2.0]]
    """
    check_init(init)
    indexed = index_template(template)
    expected = indexed.by_path(whole_leaves(where, indexed, LOAD_THEN_RESET, required=True))
    source_leaves = index_tree(source).by_path()
    offered, faults, dropped_by = _by_template_path(source_leaves, indexed, rename, sep)
    is_unselected = indexed.index.position.keys() - expected.keys()
    aliases = indexed.path_aliases
    found = {path: leaf for path, leaf in offered.items() if path not in is_unselected}

    for fault in _transform(found, indexed, {} if transform is None else transform):
        faults.append(fault)
        del found[fault.path], expected[fault.path]
    found = aliases.spread(found)
    overlap = resize_all(found, indexed, resizable(resize, indexed))
    values, mismatches = fill(expected, found, Options(cast, allow_missing, allow_extra), aliases)
    faults = with_unfilled(faults + mismatches, indexed, values, init)
    faults = [_blame_rule(fault, dropped_by) for fault in faults]
    unused = [path for path in found if path not in expected]
    if faults:
        refuse(_TITLE, faults, _ADVICE, unused, hint=_hint_on_prefix(expected, unused))
    if expected and source_leaves and not values:
        advice = "Map its names with rename=..., or pass the sub-tree that has the weights."
        complaint = nothing_used("the source", expected, offered or source_leaves)
        raise MismatchError(f"{complaint} {advice}")
    refuse_stale_copies(indexed, values)
    return overlap.replace(initialised(indexed, values, overlap.parts, init), values)


def _blame_rule(fault: Fault, dropped_by: Mapping[str, str]) -> Fault:
    """Say so if a leaf is missing because a rule has dropped it."""
    if not fault.kind.is_missing or fault.path not in dropped_by:
        return fault
    detail = f"{fault.detail}, which the rule ({dropped_by[fault.path]!r}, None) drops"
    advice = (
        "A regex also matches inside a key. If a rule drops too much, end it with a slash, as in "
        f"'Dense_1/'. {fault.advice or OPTION_ADVICE[FaultKind.MISSING]}"
    )
    return fault._replace(detail=detail, advice=advice)


def _hint_on_prefix(wanted: Collection[str], unused: Iterable[str]) -> str:
    change = missed_prefix(wanted, unused)
    if change is None or len(wanted) < 2:
        return ""
    rule = (f"^{re.escape(change.new)}/", f"{change.old}/")
    return (
        f"The paths miss by one prefix. Pass {moved_in_python('source', change)} as the source, or "
        f"add {rule} to rename=[...]."
    )


def _by_template_path(
    leaves: Leaves, indexed: IndexedTree[Tree], rename: Iterable[Rename], sep: str | None
) -> tuple[dict[str, Leaf], list[Fault], dict[str, str]]:
    """Give the source's leaves the paths that they have in the template.

    Also return the regex that has dropped each of the others, by the path that it would have.
    """
    paths = {path: path for path in leaves}
    if sep is not None:
        template_paths = joined_names(indexed.index.paths, sep)
        paths = {path: join_path(*joined_name(path, sep).split(sep)) for path in leaves}
    origins: dict[str, str] = {}
    faults = []
    renamed, dropped = _renamed(paths, rename)
    dropped_by = {}
    for old, new in renamed.items():
        if sep is not None:  # The template's own keys may have the separator in them.
            new = template_paths.get(joined_name(new, sep), new)
        new = indexed.index.unboxed(new)
        if old in dropped:
            dropped_by[new] = dropped[old]
        elif origins.setdefault(new, old) != old:
            faults.append(Fault(FaultKind.VALUE, new, f"has two sources, {origins[new]} and {old}"))
    return {new: leaves[old] for new, old in origins.items()}, faults, dropped_by


def _transform(
    found: dict[str, Leaf], indexed: IndexedTree[Tree], transforms: Transforms
) -> list[Fault]:
    """Apply the transforms to the found values, in place; return where they failed."""
    if not (isinstance(transforms, Mapping) and all(map(callable, transforms.values()))):
        raise VarpathError("transform is {where: function}, as in {'kernel': np.transpose}.")
    functions = list(transforms.values())
    wheres = list(transforms)
    winners = first_match(
        wheres, resolve_each(wheres, indexed, required=True), indexed, LOAD_THEN_RESET
    )
    faults = []
    for path, winner in zip(indexed.index.paths, winners, strict=True):
        if winner is None or path not in found:
            continue
        try:
            found[path] = functions[winner](found[path])
        except (TypeError, ValueError, IndexError) as error:
            detail = f"the transform fails on {describe(found[path])}: {error}"
            faults.append(Fault(FaultKind.VALUE, path, detail))
    return faults


def _renamed(
    paths: dict[str, str], rules: Iterable[Rename]
) -> tuple[dict[str, str], dict[str, str]]:
    """Map each source path to its new path, and each that is dropped to the regex that does so."""
    dropped: dict[str, str] = {}
    current = dict(paths)
    unmatched: list[str] = []
    if isinstance(rules, Mapping):
        rules = list(rules.items())
    for rule in rules:
        if not (isinstance(rule, tuple | list) and len(rule) == 2):
            raise VarpathError(f"rename is a list of (regex, replacement), but has {brief(rule)}.")
        if not isinstance(rule[0], str | re.Pattern):
            raise VarpathError(f"a rename rule starts with a regex, not {brief(rule[0])}.")
        regex, replacement = compile_regex(rule[0]), rule[1]
        if not (replacement is None or isinstance(replacement, str) or callable(replacement)):
            raise VarpathError(
                f"a replacement is text, a function or None, not {brief(replacement)}. "
                "To fill several leaves from one, use a Conversion."
            )
        hits = [old for old, new in current.items() if regex.search(new)]
        if all(old in dropped for old in hits):
            now = [new for old, new in current.items() if old not in dropped]
            close = nearest(regex.pattern, now, 3) if len(unmatched) < MAX_LISTED else []
            unmatched.append(
                f"{regex.pattern!r}; the paths by then include {first_few(close or now)}"
            )
        for old in hits:
            if replacement is None:
                dropped.setdefault(old, regex.pattern)
                continue
            try:
                current[old] = regex.sub(replacement, current[old])
            except (re.error, IndexError) as error:
                raise VarpathError(f"replacement {replacement!r} is invalid: {error}.") from None
    if unmatched:
        advice = "Each rule sees the paths as the rules before it left them."
        raise NoMatchError(
            listing("these rename rules match no path of the source", unmatched, advice)
        )
    return current, dropped
