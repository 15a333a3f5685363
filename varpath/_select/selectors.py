"""`Selector`, and the forms of it that are built from other selectors."""

import dataclasses
import functools
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias, get_args

from varpath._core.errors import VarpathError, brief
from varpath._core.types import Leaf
from varpath._select.matchers import (
    Everything,
    ExactPath,
    Expression,
    Floating,
    Instance,
    NnxFilter,
    Predicate,
    Recipe,
    Regex,
    Scope,
    is_nnx_filter,
)
from varpath._select.patterns import text_of, whole_segments
from varpath._select.selection import Selection


class _NotAFilter:
    """NNX takes any callable for a filter, so being one is how we get to explain."""

    __slots__ = ()

    def __call__(self, *arguments: object) -> NoReturn:
        raise VarpathError(
            f"{self!r} cannot be called, and is not an NNX filter. For nnx.state, nnx.split "
            "or wrt=, make one with nnx_filter(model, where)."
        )


class Selector(_NotAFilter):
    """A selector that can be combined with `&`, `|` and `~`.

    Args:
        x: Anything that a `where` takes: a pattern, a class, a `(path, leaf) -> bool`
            predicate, an NNX filter, a list or tuple of these, another selector, or `None`
            for every leaf.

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
        self._rule: Expression = parse(x)

    def __and__(self, other: "SelectorLike") -> "Selector":
        return selector_of(_And(self._rule, parse(other)))

    def __rand__(self, other: "SelectorLike") -> "Selector":
        return selector_of(_And(parse(other), self._rule))

    def __or__(self, other: "SelectorLike") -> "Selector":
        return selector_of(_Or(self._rule, parse(other)))

    def __ror__(self, other: "SelectorLike") -> "Selector":
        return selector_of(_Or(parse(other), self._rule))

    def __invert__(self) -> "Selector":
        return selector_of(_Not(self._rule))

    def __bool__(self) -> NoReturn:
        raise VarpathError(f"{self!r} has no truth value. Use &, | and ~ for and, or and not.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selector) and self._rule == other._rule

    def __hash__(self) -> int:
        return hash(self._rule)

    def __repr__(self) -> str:
        text = self._rule.show()
        return text if self._rule.recipe() else f"Selector({text})"

    def __reduce__(self) -> Recipe:
        return self._rule.recipe() or (Selector, (self._rule.typed(),))


SelectorLike: TypeAlias = (
    str
    | re.Pattern[str]
    | type
    | types.UnionType
    | Callable[[str, Leaf], object]
    | Callable[[tuple[Leaf, ...], Leaf], object]
    | Selector
    | Sequence["SelectorLike"]
    | types.EllipsisType
    | None
)


def parse(x: object) -> Expression:
    """Turn any form of `where` into a rule."""
    if x is None or x is ...:
        return Everything()
    if isinstance(x, str | re.Pattern) and isinstance(text_of(x), str):
        whole_segments(x)  # An invalid regex fails here, where it was typed.
        return Regex(x)
    if isinstance(x, Selector):
        return x._rule
    if isinstance(x, types.UnionType):
        return parse(get_args(x))
    if isinstance(x, list | tuple):
        return _AnyOf(tuple(map(parse, x)))
    if isinstance(x, type):
        return Instance(x)
    if callable(x):
        return NnxFilter(x) if is_nnx_filter(x) else Predicate(x)
    raise VarpathError(
        f"{brief(x)} is not a selector. Pass a regex, a class, a (path, leaf) -> bool function, "
        "or a list of these. If the arguments are swapped: the tree comes first, then `where`."
    )


def selector_of(rule: Expression) -> Selector:
    """Wrap a rule for a user."""
    selector = object.__new__(Selector)
    selector._rule = rule
    return selector


floating = selector_of(Floating())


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
    return selector_of(_Exact(paths))


def optional(x: SelectorLike, /) -> Selector:
    """Allow a selector to match nothing, or as one of several rules to win nothing.

    Args:
        x: Any selector.

    Examples:
        >>> vp.mask({"kernel": 1.0}, ["kernel", vp.optional("bias")])
        {'kernel': True}
    """
    return selector_of(_Optional(parse(x)))


def is_optional(where: SelectorLike) -> bool:
    """Tell whether a selector as a whole is marked `optional`."""
    return isinstance(parse(where), _Optional)


@dataclasses.dataclass(frozen=True)
class _Exact(Expression):
    paths: tuple[str, ...]

    def select(self, scope: Scope) -> Selection:
        marks = scope.nothing()
        for path in self.paths:
            below = scope.indexed.index.below(path)
            marks[below.start : below.stop] = True
            scope.note(ExactPath(path), bool(below))
        return Selection(marks)

    def show(self) -> str:
        return f"exact({', '.join(map(repr, self.paths))})"

    def recipe(self) -> Recipe:
        return exact, self.paths


@dataclasses.dataclass(frozen=True)
class _Optional(Expression):
    inner: Expression

    def select(self, scope: Scope) -> Selection:
        return self.inner.select(dataclasses.replace(scope, found={}))

    def show(self) -> str:
        return f"optional({self.inner.show()})"

    def recipe(self) -> Recipe:
        return optional, (selector_of(self.inner),)


@dataclasses.dataclass(frozen=True)
class _Not(Expression):
    inner: Expression

    def select(self, scope: Scope) -> Selection:
        return ~self.inner.select(scope)

    def show(self) -> str:
        return f"~{selector_of(self.inner)!r}"

    def recipe(self) -> Recipe:
        return operator.invert, (selector_of(self.inner),)


@dataclasses.dataclass(frozen=True)
class _AnyOf(Expression):
    """A list or tuple."""

    rules: tuple[Expression, ...]

    def select(self, scope: Scope) -> Selection:
        selections = (rule.select(scope) for rule in self.rules)
        return functools.reduce(operator.or_, selections, Selection(scope.nothing()))

    def show(self) -> str:
        return f"[{', '.join(rule.show() for rule in self.rules)}]"

    def typed(self) -> list[Selector]:
        return list(map(selector_of, self.rules))


class _Chain(Expression):
    """`a | b | c`, or the same with `&`. A loop may make it too long for recursion."""

    symbol: str
    combine: Callable[[Leaf, Leaf], Leaf]

    def __init__(self, left: Expression, right: Expression) -> None:
        self._ends = (left, right)

    @functools.cached_property
    def operands(self) -> tuple[Expression, ...]:
        """The rules between the symbols, from left to right."""
        operands: list[Expression] = []
        pending: list[Expression] = [self]
        while pending:
            rule = pending.pop()
            if isinstance(rule, type(self)):
                pending += reversed(rule._ends)
            else:
                operands.append(rule)
        return tuple(operands)

    def select(self, scope: Scope) -> Selection:
        return functools.reduce(self.combine, (rule.select(scope) for rule in self.operands))

    def show(self) -> str:
        first, *others = self.operands
        texts = [repr(selector_of(first)), *(rule.show() for rule in others)]
        return f"({f' {self.symbol} '.join(texts)})"

    def recipe(self) -> Recipe:
        return functools.reduce, (self.combine, list(map(selector_of, self.operands)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.operands == other.operands

    def __hash__(self) -> int:
        return hash((self.symbol, self.operands))


class _And(_Chain):
    symbol, combine = "&", staticmethod(operator.and_)


class _Or(_Chain):
    symbol, combine = "|", staticmethod(operator.or_)
