"""One rule of a conversion: its names, placeholders and pieces, checked where it is written."""

from __future__ import annotations

import functools
import itertools
import numbers
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from varpath._convert.rules.layouts import parse_layout
from varpath._core.errors.exceptions import VarpathError
from varpath._core.errors.messages import brief
from varpath._core.public_classes import PublicClass
from varpath._core.tree.paths import unescape
from varpath._core.types import Array

Function = Callable[[np.ndarray], Array]
Values = dict[str, str]  # Of placeholders, by name.


class Placeholder(NamedTuple):
    """`{name}`, `{name:a|b}` or `{name*}`."""

    name: str
    values: tuple[str, ...] = ()
    has_star: bool = False


def without_prefixes(name: str, prefixes: Sequence[str]) -> str:
    """Remove optional prefixes from the start of a name, in whatever order they come."""
    while True:
        present = [prefix for prefix in prefixes if name.startswith(prefix) and name != prefix]
        if not present:
            return name
        name = name.removeprefix(max(present, key=len))


class Name:
    """Literal text and placeholders, after any optional prefix."""

    def __init__(self, text: object, optional_prefixes: Sequence[str] = ()) -> None:
        if not (isinstance(text, str) and text):
            raise VarpathError(f"a name is text, not {brief(text)}")
        whole, text = text, without_prefixes(text, optional_prefixes)
        self.prefix, self.text = whole.removesuffix(text), text
        self.placeholders: dict[str, Placeholder] = {}
        self._pieces: list[tuple[str, str | None]] = []  # Literal text, then a placeholder's name.
        try:
            fields = list(string.Formatter().parse(text))
        except ValueError as error:
            raise VarpathError(f"{text!r} has unbalanced braces ({error})") from None
        for literal, field, values, conversion in fields:
            if field is None:
                self._pieces.append((literal, None))
                continue
            placeholder = _placeholder(text, field, values or "", conversion)
            if self._pieces and self._pieces[-1][1] and not literal:
                raise VarpathError(f"{text!r} has two placeholders with no text between them")
            if self.placeholders.setdefault(placeholder.name, placeholder) != placeholder:
                raise VarpathError(f"{text!r} spells {{{placeholder.name}}} in two ways")
            self._pieces.append((literal, placeholder.name))

    def regex(self, allowed: Mapping[str, str]) -> re.Pattern[str]:
        """Compile the name, given a regex for what each placeholder may be."""
        parts, seen = [], set()
        for literal, name in self._pieces:
            parts.append(re.escape(literal))
            if name is not None:
                parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>{allowed[name]})")
                seen.add(name)
        return re.compile("".join(parts), re.DOTALL)

    @property
    def lookup_key(self) -> str:
        """The name if it is literal, and otherwise its whole segments before any placeholder."""
        if not self.placeholders:
            return self.fill({})
        literal = ""
        for text, name in self._pieces:
            literal += text
            if name is not None:
                break
        return literal[: max(literal.rfind("."), literal.rfind("/")) + 1]

    def fill(self, values: Mapping[str, str]) -> str:
        """Put values in the placeholders."""
        text = ""
        for literal, name in self._pieces:
            text += literal
            if name is not None:
                text += values[name]
        return text


def _placeholder(text: str, field: str, values: str, conversion: str | None) -> Placeholder:
    name, has_star = field.removesuffix("*"), field.endswith("*")
    listed = tuple(values.split("|")) if values else ()
    if not name.isidentifier() or conversion or (has_star and listed):
        raise VarpathError(f"in {text!r}, a placeholder is {{name}}, {{name:a|b}} or {{name*}}")
    if "" in listed or len(set(listed)) < len(listed):
        raise VarpathError(f"in {text!r}, the values of {{{name}}} must differ and not be empty")
    return Placeholder(name, listed, has_star)


class Rule(metaclass=PublicClass):
    """How some of a checkpoint's tensors correspond to some leaves, in both directions.

    In a name, `{name}` stands for text with no `.` or `/`, `{name:a|b}` for one of those values,
    and `{name*}` for several segments. A placeholder on both sides is carried over. One on a
    single side becomes the axis of that name, and counts from 0 unless it lists its values.

    Args:
        source: The tensor's name, or a list of names that make up one leaf.
        target: The leaf's path, a list of paths that make up one tensor, or `None` to drop it.
        layout: An einops pattern from tensor to leaf. Without one, new axes lead.
        sizes: The lengths of axes that the leaf's shape does not give.
        split: With a list: `(axis, lengths)` of its pieces in the one array on the other side.
            `layout` applies to each piece.
        functions: `(on_load, on_export)`, which change the values of a whole tensor in the
            checkpoint's layout. They get the wider of the tensor's and the leaf's dtype.
        optional: Allow the rule to match nothing.

    Raises:
        VarpathError: If the rule is malformed, or could not be reversed.

    Examples:
        >>> vp.Rule("h.{layer}.fc.weight", "/blocks/fc/kernel", "o i -> layer i o")
        Rule('h.{layer}.fc.weight', '/blocks/fc/kernel', 'o i -> layer i o')
    """

    def __init__(
        self,
        source: str | Sequence[str],
        target: str | Sequence[str] | None,
        layout: str | None = None,
        *,
        sizes: Mapping[str, int] | None = None,
        split: tuple[int, Sequence[int]] | None = None,
        functions: tuple[Function, Function] | None = None,
        optional: bool = False,
    ) -> None:
        self._arguments = (source, target) if layout is None else (source, target, layout)
        options = {
            "sizes": sizes,
            "split": split,
            "functions": functions,
            "optional": optional or None,
        }
        self._options: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        # A Conversion calls this again, with its optional prefixes.
        self._parse = functools.partial(
            ParsedRule, repr(self), source, target, layout, sizes, split, functions, optional
        )
        try:
            self._parsed = self._parse(())
        except VarpathError as error:
            raise VarpathError(f"{self!r}: {error}.") from None

    def __repr__(self) -> str:
        options = [
            f"{name}={value!r}" for name, value in self._options.items() if name != "functions"
        ]
        return f"Rule({', '.join([*map(repr, self._arguments), *options])})"

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(Rule, **self._options), self._arguments


class Cut(NamedTuple):
    """A piece of an array, along one axis."""

    axis: int
    start: int
    length: int
    total: int


class Link(NamedTuple):
    """One source name and one target path of a rule. Either may be only a piece of its array."""

    source: Name
    target: Name
    source_cut: Cut | None = None
    target_cut: Cut | None = None


class ParsedRule:
    """A rule's names, axes and pieces.

    In `("h.{layer}.{kind}.w", "/{kind}/{head}")`, `layer` is *stacked*: several tensors fill one
    leaf. `head` is *split*: one tensor fills several leaves. `kind` is *carried* from name to path.
    """

    def __init__(
        self,
        text: str,
        source: object,
        target: object,
        layout: str | None,
        sizes: Mapping[str, int] | None,
        split: object,
        functions: tuple[Function, Function] | None,
        optional: bool,
        optional_prefixes: Sequence[str],
    ) -> None:
        self.text = text
        self.optional = bool(optional)
        self.functions = functions
        self.sources = _names(source, optional_prefixes)
        self.targets = [] if target is None else _names(target)
        in_source = self.sources[0].placeholders
        in_target = self.targets[0].placeholders if self.targets else in_source
        self.stacked = [name for name in in_source if name not in in_target]
        self.split = [name for name in in_target if name not in in_source]
        self.carried = [name for name in in_source if name in in_target]
        self._in_source, self._in_target = in_source, in_target
        self._separator = "/" if "/" in self.sources[0].prefix + self.sources[0].text else "."
        self._check_placeholders()
        self.source_regexes = [
            name.regex(self._allowed(in_source, in_target)) for name in self.sources
        ]
        self.target_regexes = [
            name.regex(self._allowed(in_target, in_source)) for name in self.targets
        ]
        if target is None:
            if any(option is not None for option in (layout, sizes, split, functions)):
                raise VarpathError("a rule that drops its source takes no other options")
            return
        for path in self.targets:
            if not path.text.startswith("/"):
                raise VarpathError(f"a target is a path, so it starts with '/': '/{path.text}'")
        if not (functions is None or (_is_pair(functions) and all(map(callable, functions)))):
            raise VarpathError(
                "functions is a pair, (on_load, on_export), so that it can be reversed"
            )
        self.sizes = self._with_listed(sizes or {})
        self.layout = parse_layout(layout, self.stacked, self.split, set(self.sizes))
        self.links = _links(self.sources, self.targets, split)

    def _check_placeholders(self) -> None:
        for name in self.carried:
            source, target = self._in_source[name], self._in_target[name]
            if source.has_star != target.has_star:
                raise VarpathError(f"{{{name}*}} needs its star on both sides")
            if source.values and target.values and len(source.values) != len(target.values):
                raise VarpathError(f"{{{name}}} lists more values on one side than on the other")
        for name in (*self.stacked, *self.split):
            if {**self._in_source, **self._in_target}[name].has_star:
                raise VarpathError(f"{{{name}*}} cannot be an axis, so it must be on both sides")

    def _with_listed(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Add the lengths of the placeholders that list their values."""
        if not (isinstance(sizes, Mapping) and all(map(_is_length, sizes.values()))):
            raise VarpathError("sizes is {axis: length}, with lengths of 1 or more")
        known = {axis: int(length) for axis, length in sizes.items()}
        for name in (*self.stacked, *self.split):
            count = len(self.listed(name))
            if count and known.setdefault(name, count) != count:
                raise VarpathError(f"{{{name}}} lists {count} values, but sizes says {known[name]}")
        return known

    @staticmethod
    def _allowed(side: Mapping[str, Placeholder], other_side: Mapping[str, Placeholder]) -> Values:
        """Return a regex for each placeholder of one side."""
        allowed = {}
        for name, placeholder in side.items():
            values = placeholder.values or (other_side[name].values if name in other_side else ())
            if values:
                allowed[name] = "|".join(map(re.escape, values))
            elif name not in other_side:
                allowed[name] = "0|[1-9][0-9]*"
            else:
                allowed[name] = ".+" if placeholder.has_star else "[^./]+"
        return allowed

    def listed(self, axis: str) -> tuple[str, ...]:
        """Return the values that a one-sided placeholder lists, if any."""
        return {**self._in_source, **self._in_target}[axis].values

    def spelling(self, name: Name, values: Values) -> str:
        """Fill in the placeholders of a name that list their values, and leave the others open."""
        listed = set()
        for placeholder in (*self._in_source.values(), *self._in_target.values()):
            if placeholder.values:
                listed.add(placeholder.name)
        filled = {key: f"{{{key}}}" for key in values}
        filled.update({key: values[key] for key in listed & values.keys()})
        return name.fill(filled)

    def number_of(self, axis: str, value: str) -> int:
        """Return the index along its axis that a one-sided placeholder's value stands for."""
        listed = self.listed(axis)
        return listed.index(value) if listed else int(value)

    def spell(self, indices: Mapping[str, int]) -> Values:
        """Turn indices along axes into the values of their placeholders: 1 is `b` in `{x:a|b}`."""
        values = {}
        for axis, index in indices.items():
            listed = self.listed(axis)
            values[axis] = listed[index] if listed else str(index)
        return values

    def in_source(self, values: Values) -> Values:
        """Respell the carried placeholders of a target path for a source name."""
        respelled = {}
        for name in self.carried:
            source, target, value = self._in_source[name], self._in_target[name], values[name]
            if source.values and target.values:
                value = source.values[target.values.index(value)]
            elif self._separator == ".":
                value = unescape(value.replace("/", "."))
            respelled[name] = value
        return respelled


def combinations(axes: Sequence[str], lengths: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yield every choice of an index along each axis."""
    for indices in itertools.product(*(range(lengths[axis]) for axis in axes)):
        yield dict(zip(axes, indices, strict=True))


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_length(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0


def _names(side: object, optional_prefixes: Sequence[str] = ()) -> list[Name]:
    texts = side if isinstance(side, list | tuple) else [side]
    names = [Name(text, optional_prefixes) for text in texts]
    if not names or len({name.text for name in names}) < len(names):
        raise VarpathError("a list of names must not be empty, or have one twice")
    if any(name.placeholders != names[0].placeholders for name in names):
        raise VarpathError("the names in a list must have the same placeholders")
    return names


def _links(sources: list[Name], targets: list[Name], split: Any) -> list[Link]:
    count = max(len(sources), len(targets))
    if len(sources) > 1 and len(targets) > 1:
        raise VarpathError("only one side may be a list")
    if count == 1:
        if split is not None:
            raise VarpathError("split is for a list of names")
        return [Link(sources[0], targets[0])]
    wanted = f"a list of {count} names needs split=(axis, {count} lengths)"
    if not _is_pair(split):
        raise VarpathError(wanted)
    axis, lengths = split
    is_valid = isinstance(axis, numbers.Integral) and isinstance(lengths, list | tuple)
    if not (is_valid and len(lengths) == count and all(map(_is_length, lengths))):
        raise VarpathError(wanted)
    starts = itertools.accumulate(lengths, initial=0)
    cuts = [Cut(axis, start, n, sum(lengths)) for start, n in zip(starts, lengths, strict=False)]
    if len(sources) > 1:
        return [Link(s, targets[0], target_cut=cut) for s, cut in zip(sources, cuts, strict=True)]
    return [Link(sources[0], t, source_cut=cut) for t, cut in zip(targets, cuts, strict=True)]
