"""Selectors: every form of `where`, resolved to leaf positions."""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, get_args

import jax
import numpy as np

from varpath._errors import MAX_LISTED, NoMatchError, VarpathError, at, brief, listing
from varpath._index import Flat
from varpath._leaves import describe, is_abstract, is_array, is_traced, spec_of
from varpath._patterns import matches, path_hint, pattern_hint, text_of, whole_segments


class Selector:
    """A selector that can be combined with `&`, `|` and `~`.

    Args:
        x: Anything that a `where` takes: a pattern, a class, a `(path, leaf) -> bool`
            predicate, a list or tuple of these, another selector, or `None` for every leaf.

    Raises:
        VarpathError: If `x` is none of these, or an invalid regex; and from `bool()`,
            which is how `and`, `or` and `not` would silently drop an operand.

    Examples:
        >>> params = {"body": {"bias": 0, "kernel": 1}, "head": {"bias": 2, "kernel": 3}}
        >>> vp.flatten_with_paths(params, where=vp.Selector("kernel") & ~vp.Selector("head"))
        [('/body/kernel', 1)]
    """

    __slots__ = ("_rule",)

    def __init__(self, x: "SelectorLike", /) -> None:
        self._rule: _Rule = _parse(x)

    def __and__(self, other: "SelectorLike") -> "Selector":
        return _combined("and", self, other)

    def __rand__(self, other: "SelectorLike") -> "Selector":
        return _combined("and", other, self)

    def __or__(self, other: "SelectorLike") -> "Selector":
        return _combined("or", self, other)

    def __ror__(self, other: "SelectorLike") -> "Selector":
        return _combined("or", other, self)

    def __invert__(self) -> "Selector":
        return _combined("not", self)

    def __bool__(self) -> NoReturn:
        raise VarpathError(f"{self!r} has no truth value. Use &, | and ~ for and, or and not.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selector) and self._rule == other._rule

    def __hash__(self) -> int:
        return hash(self._rule)

    def __repr__(self) -> str:
        return self._rule.show(wrap=True)


SelectorLike: TypeAlias = (
    str
    | re.Pattern[str]
    | type
    | types.UnionType
    | Callable[[str, Any], object]
    | Selector
    | Sequence["SelectorLike"]
    | None
)


def exact(*paths: str) -> Selector:
    """Select these literal leaves or sub-trees.

    Args:
        *paths: Whole paths, each of which must exist.

    Raises:
        VarpathError: If one is not a string.

    Examples:
        >>> vp.select({"a": 1, "b": {"a": 2}}, vp.exact("/a"))
        {'a': 1, 'b': {'a': None}}
    """
    for path in paths:
        if not isinstance(path, str):
            raise VarpathError(f"exact() takes paths, not {brief(path)}. Try exact(*paths).")
    return _combined("exact", *(_Rule("path", path) for path in paths))


def optional(x: SelectorLike, /) -> Selector:
    """Allow a selector to match nothing.

    Args:
        x: Any selector.

    Examples:
        >>> vp.mask({"kernel": 1.0}, ["kernel", vp.optional("bias")])
        {'kernel': True}
    """
    return _combined("optional", x)


@dataclasses.dataclass(frozen=True, slots=True)
class _Rule:
    """A parsed selector: one test of a leaf, or an operator on other rules."""

    form: str
    test: Any = None
    parts: tuple["_Rule", ...] = ()

    def show(self, *, wrap: bool = False) -> str:
        """Print the rule as it was typed; with `wrap`, as an expression of type Selector."""
        if self.form in ("and", "or"):
            left, right = self.parts
            return f"({left.show(wrap=True)} {'&' if self.form == 'and' else '|'} {right.show()})"
        if self.form == "not":
            return f"~{self.parts[0].show(wrap=True)}"
        inner = ", ".join(part.show() for part in self.parts)
        if self.form in ("exact", "optional"):
            return f"{self.form}({inner})"
        text = f"[{inner}]" if self.form == "any" else getattr(self.test, "__name__", None)
        text = text or repr(self.test)
        return f"Selector({text})" if wrap else text


def _combined(form: str, *parts: "SelectorLike | _Rule") -> Selector:
    selector = Selector(None)
    selector._rule = _Rule(form, parts=tuple(map(_parse, parts)))
    return selector


def _parse(x: object) -> _Rule:
    if x is None:
        return _Rule("all")
    if isinstance(x, str | re.Pattern) and isinstance(text_of(x), str):
        whole_segments(x)  # An invalid regex fails here, where it was typed.
        return _Rule("pattern", x)
    if isinstance(x, _Rule | Selector):
        return x if isinstance(x, _Rule) else x._rule
    if isinstance(x, types.UnionType):
        return _parse(get_args(x))
    if isinstance(x, list | tuple):
        return _Rule("any", parts=tuple(map(_parse, x)))
    if callable(x):
        return _Rule("class" if isinstance(x, type) else "predicate", x)
    raise VarpathError(
        f"{brief(x)} is not a selector. Pass a regex, a class, a (path, leaf) -> bool function, "
        "or a list of these. If the arguments are swapped: the tree comes first, then `where`."
    )


def resolve(wheres: Iterable[SelectorLike], *flats: Flat[Any]) -> list[np.ndarray]:
    """Mark the leaves that each selector takes, over the leaves of `flats` end to end."""
    misses: list[_Rule] = []
    marks = [_mark(_parse(where), flats, misses) for where in wheres]
    if misses:
        raise NoMatchError(_explain(list(dict.fromkeys(misses)), flats))
    return marks


def positions(where: SelectorLike, flat: Flat[Any]) -> Sequence[int]:
    """Return the positions of the selected leaves, in order."""
    if where is None:
        return range(len(flat.leaves))
    return marked(resolve([where], flat)[0])


def marked(marks: np.ndarray) -> list[int]:
    """Return the positions of the true marks."""
    return marks.nonzero()[0].tolist()


def first_match(wheres: Iterable[SelectorLike], flat: Flat[Any]) -> list[int | None]:
    """Return, for each leaf, the number of the first selector that takes it."""
    winners: list[int | None] = [None] * len(flat.leaves)
    for number, marks in reversed(list(enumerate(resolve(wheres, flat)))):
        for i in marked(marks):
            winners[i] = number
    return winners


def _mark(rule: _Rule, flats: Sequence[Flat[Any]], misses: list[_Rule]) -> np.ndarray:
    if rule.form in ("pattern", "path", "class", "predicate"):
        marks = np.concatenate([_test(rule, flat) for flat in flats])
        if rule.form != "predicate" and not marks.any():
            misses.append(rule)
        return marks
    parts = [_mark(part, flats, [] if rule.form == "optional" else misses) for part in rule.parts]
    count = sum(len(flat.leaves) for flat in flats)
    if rule.form in ("all", "and"):
        return functools.reduce(np.logical_and, parts, np.ones(count, bool))
    marks = functools.reduce(np.logical_or, parts, np.zeros(count, bool))
    return ~marks if rule.form == "not" else marks


def _test(rule: _Rule, flat: Flat[Any]) -> np.ndarray:
    leaves, _, index = flat
    if rule.form == "pattern":
        return index.matching(rule.test, functools.partial(matches, whole_segments(rule.test)))
    if rule.form == "predicate":
        return np.array([_ask(rule.test, *pair) for pair in flat.by_path().items()], bool)
    marks = np.zeros(len(leaves), bool)
    if rule.form == "path":
        marks[index.spans.get(rule.test, slice(0))] = True
        return marks
    # An abstract leaf stands for a JAX array, so that `eval_shape` trees select alike.
    stands_in = rule.test is jax.Array
    marks[:] = [isinstance(x, rule.test) or (stands_in and is_abstract(x)) for x in leaves]
    for node in index.nodes:
        if issubclass(node.type, rule.test):
            marks[node.start : node.stop] = True
    return marks


def _ask(predicate: Callable[[str, Any], object], path: str, leaf: Any) -> bool:
    try:
        answer = predicate(path, leaf)
    except (TypeError, AttributeError) as error:
        error.add_note(f"The predicate was called as predicate({path!r}, leaf).")
        try:
            inspect.signature(predicate).bind(path, leaf)
        except TypeError:
            raise VarpathError(
                "a predicate takes two arguments, (path, leaf). For a test f of one of them, "
                "pass `lambda path, leaf: f(leaf)` or `lambda path, leaf: f(path)`."
            ) from None
        raise
    if isinstance(answer, bool):
        return answer
    if is_traced(answer):
        raise VarpathError(
            f"the predicate returned a tracer for {at(path)}. Under jit a selection can depend "
            "on paths, shapes and dtypes only; to choose by value, use jnp.where in tree_map."
        )
    if not (is_array(answer) and spec_of(answer) == ((), np.bool_)):
        raise VarpathError(
            f"the predicate returned {describe(answer)} for {at(path)}, not a bool. "
            "Wrap the result in bool(), or reduce an array with .any() or .all()."
        )
    return bool(answer)


def _explain(misses: list[_Rule], flats: Sequence[Flat[Any]]) -> str:
    paths = list(dict.fromkeys(path for flat in flats for path in flat.names.paths))
    lines = [f"{m.form} {m.show()} matches none of the {len(paths)} leaves." for m in misses]
    for i, miss in enumerate(misses[:MAX_LISTED]):
        if miss.form == "pattern":
            hint = pattern_hint(miss.test, paths)
        elif miss.form == "path":
            hint = path_hint(miss.test, [p for flat in flats for p in _subtrees(flat)])
        else:
            present = {node.type.__name__ for flat in flats for node in flat.names.nodes}
            hint = f"The tree's containers are: {', '.join(sorted(present)[:MAX_LISTED])}."
        lines[i] += f" {hint}"
    shown = f"exact({misses[0].show()})" if misses[0].form == "path" else misses[0].show()
    fix = f"If it may be absent, use optional({shown})."
    if len(lines) == 1:
        return f"{lines[0]}\n{fix}"
    return listing(f"{len(lines)} selectors match nothing", lines, fix)


def _subtrees(flat: Flat[Any]) -> list[str]:
    return [path for path, span in flat.names.spans.items() if span.start < span.stop]
