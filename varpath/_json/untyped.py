"""Parsed JSON with no template: only tagged arrays and the names of non-finite floats change."""

from varpath._core.casting import LossyError
from varpath._core.errors import FormatError, at, listing
from varpath._core.nodes import Level, open_container
from varpath._core.types import Leaf, Tree
from varpath._core.walk import Walk
from varpath._json.decode import decode_array, is_tagged
from varpath._json.format import NON_FINITE, Json

_FINAL = frozenset({bool, int, float, type(None)})


def members_of(stored: Json) -> dict[str, Json] | None:
    """Return a stored container's children by key. A list and `{"0": ...}` come out alike."""
    if type(stored) is list:
        return {str(i): item for i, item in enumerate(stored)}
    return stored if type(stored) is dict and not is_tagged(stored) else None


class AsStored(Walk):
    """Reads stored values, and collects the malformed arrays among them."""

    def __init__(self) -> None:
        self.malformed: list[str] = []

    def is_done(self, child: Json) -> bool:
        """Skip numbers, which are most leaves."""
        return type(child) in _FINAL

    def open(self, node: Json, path: str, depth: int) -> Level | None:
        """Open lists, and objects that are not arrays."""
        if type(node) is list:
            return Level(range(len(node)), node, list)
        if type(node) is not dict or is_tagged(node):
            return None
        return open_container(node, path)

    def leaf(self, node: Json, path: str) -> Leaf:
        """Read one value."""
        if type(node) is str:
            return NON_FINITE.get(node, node)
        return self.array(node, path) if is_tagged(node) else node

    def array(self, stored: Json, path: str, like: Leaf = None) -> Tree:
        """Read a tagged array; `None` if it is malformed."""
        try:
            return decode_array(stored, like)
        except LossyError as error:
            self.malformed.append(f"{at(path)}: {error}")
            return None

    def check(self) -> None:
        """Raise if any array was malformed."""
        if self.malformed:
            raise FormatError(listing("the document has malformed arrays", self.malformed))
