"""Names with placeholders, such as `h.{layer}.weight`."""

import re
import string
from collections.abc import Mapping
from typing import NamedTuple

from varpath._core.errors import VarpathError, brief


class Placeholder(NamedTuple):
    """`{name}`, `{name:a|b}` or `{name*}`."""

    name: str
    values: tuple[str, ...] = ()
    spans: bool = False


class Name:
    """Literal text and placeholders."""

    def __init__(self, text: object) -> None:
        if not (isinstance(text, str) and text):
            raise VarpathError(f"a name is text, not {brief(text)}")
        self.text = text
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

    def fill(self, values: Mapping[str, str]) -> str:
        """Put values in the placeholders."""
        return "".join(literal + (values[name] if name else "") for literal, name in self._pieces)


def _placeholder(text: str, field: str, values: str, conversion: str | None) -> Placeholder:
    name, spans = field.removesuffix("*"), field.endswith("*")
    listed = tuple(values.split("|")) if values else ()
    if not name.isidentifier() or conversion or (spans and listed):
        raise VarpathError(f"in {text!r}, a placeholder is {{name}}, {{name:a|b}} or {{name*}}")
    if "" in listed or len(set(listed)) < len(listed):
        raise VarpathError(f"in {text!r}, the values of {{{name}}} must differ and not be empty")
    return Placeholder(name, listed, spans)
