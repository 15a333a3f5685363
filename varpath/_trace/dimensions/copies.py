"""Copies of dimensions, for trying out a join."""

from varpath._trace.dimensions.algebra import Dim, Form
from varpath._trace.dimensions.values import Dims


class Copies:
    """Copies of dimensions, which may be joined or fixed without harm to the originals."""

    def __init__(self) -> None:
        self.copies: dict[Dim, Dim] = {}

    def of(self, dim: Dim) -> Dim:
        """Return a dimension's copy, which shares its parts as the original does."""
        dim = dim.root()
        if dim not in self.copies:
            copy = self.copies[dim] = Dim(dim.size, dim.reason)
            parts = dim.flattened(Form.SUM) if dim.form is Form.SUM else dim.parts
            copy.form, copy.parts = dim.form, list(map(self.of, parts))
        return self.copies[dim]

    def of_all(self, dims: Dims) -> Dims:
        """Return the copies of an array's dimensions."""
        return tuple(dim and self.of(dim) for dim in dims)
