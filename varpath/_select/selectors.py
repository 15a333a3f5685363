"""`Selector`, the record of how one was built, and the selectors made of other selectors."""

from __future__ import annotations

import dataclasses
import functools
import operator
import pkgutil
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeGuard, get_args

from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import at, brief
from varpath._core.public_classes import PublicClass
from varpath._core.tree.paths import join_path
from varpath._core.types import Leaf
from varpath._select.matchers import (
    Everything,
    ExactPath,
    Floating,
    Instance,
    NnxFilter,
    Predicate,
    Regex,
    Scope,
    is_nnx_filter,
)
from varpath._select.patterns import Pattern, check_pattern, text_of
from varpath._select.selection import Selection

Evaluate: TypeAlias = Callable[[Scope], Selection]

_SYMBOLS = {operator.and_: "&", operator.or_: "|"}


class Call(NamedTuple):
    """How a selector was built. It prints, compares, hashes and pickles as this call.

    The arguments of `&` and `|` are all the operands of a chain such as `a | b | c`, since a
    loop can make a chain too long for recursion.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()


class _NotAFilter:
    """NNX accepts any callable as a filter. A selector is callable only to explain that mistake."""

    __slots__ = ()

    def __call__(self, *arguments: object) -> NoReturn:
        raise VarpathError(
            f"{self!r} cannot be called, and is not an NNX filter. For nnx.state, nnx.split "
            "or wrt=, make one with nnx_filter(model, where)."
        )


class Selector(_NotAFilter, metaclass=PublicClass):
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

    __slots__ = ("_call", "_evaluate")

    def __init__(self, x: SelectorLike, /) -> None:
        parsed = as_selector(x)
        self._call: Call = parsed._call
        self._evaluate: Evaluate = parsed._evaluate

    def __and__(self, other: SelectorLike) -> Selector:
        return _chain(operator.and_, self, other)

    def __rand__(self, other: SelectorLike) -> Selector:
        return _chain(operator.and_, other, self)

    def __or__(self, other: SelectorLike) -> Selector:
        return _chain(operator.or_, self, other)

    def __ror__(self, other: SelectorLike) -> Selector:
        return _chain(operator.or_, other, self)

    def __invert__(self) -> Selector:
        return build(lambda scope: ~evaluate(self, scope), operator.invert, self)

    def __bool__(self) -> NoReturn:
        raise VarpathError(f"{self!r} has no truth value. Use &, | and ~ for and, or and not.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selector) and _frozen(self._call) == _frozen(other._call)

    def __hash__(self) -> int:
        return hash(_frozen(self._call))

    def __repr__(self) -> str:
        text = as_typed(self)
        return f"Selector({text})" if self._call.function is Selector else text

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        function, args, keywords = self._call
        if function in _SYMBOLS:
            return functools.reduce, (function, args)
        if keywords:
            return functools.partial(function, **dict(keywords)), args
        return function, args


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


def build(
    how: Evaluate, function: Callable[..., Any], *args: object, **keywords: object
) -> Selector:
    """Make the selector that `function(*args, **keywords)` stands for."""
    selector = object.__new__(Selector)
    selector._call = Call(function, args, tuple(keywords.items()))
    selector._evaluate = how
    return selector


def evaluate(selector: Selector, scope: Scope) -> Selection:
    """Evaluate a selector, and note in the scope which of its parts matched.

    What is selected at one path of a shared variable is selected at all of them.
    """
    return selector._evaluate(scope).spread(scope.indexed.aliases)


def as_selector(x: object) -> Selector:
    """Turn any form of `where` into a `Selector`."""
    if x is None or x is ...:
        return build(Everything().select, Selector, None)
    if isinstance(x, str | re.Pattern) and isinstance(text_of(x), str):
        check_pattern(x)  # An invalid regex fails here, where it was typed.
        return build(Regex(x).select, Selector, x)
    if isinstance(x, Selector):
        return x
    if isinstance(x, types.UnionType):
        return as_selector(get_args(x))
    if _may_be_keys(x):
        return build(functools.partial(_select_unless_a_path, x), Selector, x)
    if isinstance(x, list | tuple):
        items = list(map(as_selector, x))
        return build(functools.partial(_combine, operator.or_, items), Selector, items)
    if isinstance(x, type):
        return build(Instance(x).select, Selector, x)
    if callable(x):
        matcher = NnxFilter(x) if is_nnx_filter(x) else Predicate(x)
        return build(matcher.select, Selector, x)
    raise VarpathError(
        f"{brief(x)} is not a selector. Pass a regex, a class, a (path, leaf) -> bool function, "
        "or a list of these. If the arguments are swapped: the tree comes first, then `where`."
    )


def _may_be_keys(x: object) -> TypeGuard[tuple[str | int, ...]]:
    return isinstance(x, tuple) and len(x) > 1 and all(isinstance(key, str | int) for key in x)


def _select_unless_a_path(keys: tuple[str | int, ...], scope: Scope) -> Selection:
    """Select what any item of a tuple does, unless the items spell a path, as they do in Flax."""
    spelling = join_path(*keys)
    for path in scope.indexed.index.paths:
        if f"{spelling}/" in f"{path}/":
            raise VarpathError(
                f"{keys!r} spells part of the path {at(path)}, but a tuple selects what any of its "
                f"items does. For that path, pass {spelling[1:]!r}. For any of the items, pass "
                f"the list {list(keys)!r}, or Selector() of it as the key of a dict."
            )
    return evaluate(as_selector(list(keys)), scope)


def _chain(join: Callable[..., Any], left: object, right: object) -> Selector:
    operands: list[Selector] = []
    for side in (as_selector(left), as_selector(right)):
        operands += side._call.args if side._call.function is join else [side]
    return build(functools.partial(_combine, join, operands), join, *operands)


def _combine(join: Callable[..., Selection], operands: list[Selector], scope: Scope) -> Selection:
    if not operands:
        return Selection(scope.nothing())
    result = evaluate(operands[0], scope)
    for operand in operands[1:]:
        undecided = result.mask if join is operator.and_ else ~result.whole_mask()
        if scope.undecided is not None:
            undecided = undecided & scope.undecided
        narrowed = dataclasses.replace(scope, undecided=undecided)
        result = join(result, evaluate(operand, narrowed))
    return result


def as_typed(value: object) -> str:
    """Print a selector, or an argument of one, as a user would type it."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_typed, value))}]"
    if isinstance(value, dict):
        items = [f"{as_typed(key)}: {as_typed(item)}" for key, item in value.items()]
        return f"{{{', '.join(items)}}}"
    if hasattr(value, "_as_argument"):  # A set of units, whose repr is a whole table.
        return str(value._as_argument())
    if not isinstance(value, Selector):
        return getattr(value, "__name__", None) or repr(value)
    function, args, keywords = value._call
    if function is pkgutil.resolve_name:
        return str(args[0]).removeprefix("varpath:")
    if function is Selector:
        return as_typed(args[0])
    if function is operator.invert:
        return f"~{args[0]!r}"
    if function in _SYMBOLS:
        operands = [repr(args[0]), *map(as_typed, args[1:])]
        return f"({f' {_SYMBOLS[function]} '.join(operands)})"
    arguments = [*map(as_typed, args), *(f"{name}={as_typed(x)}" for name, x in keywords)]
    return f"{function.__name__}({', '.join(arguments)})"


def _frozen(value: object) -> object:
    """Replace the lists and dicts in a call by tuples, which can be hashed."""
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value


class _Constant(Selector):
    """A selector that `varpath` exports. Each has a docstring of its own, which `help` shows."""


def constant(name: str, how: Evaluate, doc: str) -> Selector:
    """Make the selector `varpath.<name>`, which prints and pickles by that name."""
    selector = _Constant(build(how, pkgutil.resolve_name, f"varpath:{name}"))
    selector.__doc__ = doc
    return selector


floating = constant(
    "floating",
    Floating().select,
    """Select the floating and complex leaves, as in `l2_norm(state, where=floating)`.

    That includes running statistics and an optimizer's moments. To leave those out, use `weights`.
    """,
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

    def select(scope: Scope) -> Selection:
        mask = scope.nothing()
        for path in paths:
            below = scope.indexed.index.below(path)
            mask[below.start : below.stop] = True
            scope.note(ExactPath(path), bool(below))
        return Selection(mask)

    return build(select, exact, *paths)


def optional(x: SelectorLike, /) -> Selector:
    """Allow a selector to match nothing, or as one of several rules to win nothing.

    Args:
        x: Any selector.

    Examples:
        >>> vp.mask({"kernel": 1.0}, ["kernel", vp.optional("bias")])
        {'kernel': True}
    """
    inner = as_selector(x)
    return build(
        lambda scope: evaluate(inner, dataclasses.replace(scope, found={})), optional, inner
    )


def may_be_empty(where: SelectorLike) -> bool:
    """Tell whether the way a selector is written allows it to select nothing.

    `optional("a") & "b"` does, and `[optional("a"), "b"]` does not. Nor is an empty list a typo.
    """
    function, args, _ = as_selector(where)._call
    if function is optional:
        return True
    if function is exact:
        return not args
    if function is operator.and_:
        return any(map(may_be_empty, args))
    if function is operator.or_:
        return all(map(may_be_empty, args))
    if function is operator.invert:
        return False
    if isinstance(args[0], Selector):  # A wrapper, such as `with_slots`.
        return may_be_empty(args[0])
    is_list = function is Selector and isinstance(args[0], list | tuple)
    return is_list and all(map(may_be_empty, args[0]))


def calls_in(where: SelectorLike) -> Iterator[Call]:
    """Yield the call that built a selector, and those of all the selectors inside it."""
    pending: list[object] = [as_selector(where)]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, Selector):
            yield item._call
            pending += item._call.args


def pattern_of(where: SelectorLike) -> Pattern | None:
    """Return a selector's pattern, if it is just one."""
    function, args, _ = as_selector(where)._call
    return args[0] if function is Selector and isinstance(args[0], str | re.Pattern) else None
