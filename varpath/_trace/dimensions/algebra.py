"""Symbolic dimensions: which positions of an array's axis can be reordered together.

A dimension is an atom, a sum or a product. The positions of a free atom can be put in any order.
A sum lays its parts side by side, as a concatenation does, and a product nests its two parts, as a
reshape does. So an order for each atom gives an order for every dimension.

Dimensions that must have the same order are joined by union-find. An atom becomes a sum or a
product when an operation needs it to. Every operation here succeeds: where two structures cannot
be reconciled, their atoms are fixed, which means that they keep their order.

Take a fused kernel whose 24 columns are one atom. Splitting them into a query, a key and a value
makes the atom the sum `q + k + v`, of three new atoms of 8. Reshaping `q` into 2 heads makes it
the product `heads × dim`, and likewise `k`. The scores then join the two `heads`, and the two
`dim`.
"""

import bisect
import enum
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

from jax.export import is_symbolic_dim

from varpath._core.types import Length
from varpath._trace.dimensions.reasons import REGROUPED, SINGLE_POSITIONS, Reason
from varpath._trace.dimensions.sites import Site
from varpath._units.spans import Frame, Span


def is_symbolic(*lengths: Length) -> bool:
    """Tell whether some of these lengths are symbolic, so that they cannot be put in order."""
    return any(map(is_symbolic_dim, lengths))


class Form(enum.IntEnum):
    """How a dimension is made up. Of two that are joined, the later form is kept."""

    ATOM = enum.auto()
    SUM = enum.auto()
    PRODUCT = enum.auto()


class Dim:
    """A symbolic dimension. Only the root of those that are joined has the current structure."""

    __slots__ = ("form", "parent", "parts", "reason", "site", "size")

    def __init__(self, size: Length, reason: Reason | None = None) -> None:
        # Some parameters of primitives are NumPy integers.
        self.size: Length = size if is_symbolic(size) else int(size)
        self.reason = reason  # Why it is fixed. All its parts are then fixed too.
        self.site: Site | None = None  # Where an atom was given parts.
        self.form = Form.ATOM
        self.parts: Sequence[Dim] = ()
        self.parent: Dim | None = None

    def root(self) -> "Dim":
        """Return the dimension that stands for all those joined to this one."""
        root = self
        while root.parent is not None:
            root = root.parent
        dim = self
        while dim.parent is not None:
            dim.parent, dim = root, dim.parent
        return root

    def flattened(self, form: Form) -> list["Dim"]:
        """Return the terms of nested sums, or the factors of nested products, in order."""
        parts, pending = [], [self]
        while pending:
            dim = pending.pop().root()
            if dim.form is form:
                pending += reversed(dim.parts)
            else:
                parts.append(dim)
        return parts

    def walk(self) -> Iterator["Dim"]:
        """Yield this dimension and all that it is made of."""
        pending = [self]
        while pending:
            dim = pending.pop().root()
            yield dim
            pending += reversed(dim.parts)

    def spans(self, axis: int) -> Iterator[tuple["Dim", Span]]:
        """Yield each atom with its positions, from left to right.

        In `5 × (2 + 3)`, the 5 has a span with `inner=5`. The 3 has a frame that puts 2 positions
        before it, and a second frame that repeats this 5 times.
        """
        pending: list[tuple[Dim, int, tuple[Frame, ...]]] = [(self, 1, (Frame(),))]
        while pending:
            dim, inner, frames = pending.pop()
            dim = dim.root()
            if dim.form is Form.ATOM:
                yield dim, Span(axis, dim.size, inner, frames)
            elif dim.form is Form.PRODUCT:
                first, second = dim.parts
                repeated = frames[0]._replace(outer=frames[0].outer * first.size)
                pending.append((second, inner, (repeated, *frames[1:])))
                pending.append((first, inner * second.size, frames))
            else:
                after = 0
                for term in reversed(dim.flattened(Form.SUM)):
                    before = dim.size - after - term.size
                    pending.append((term, inner, _placed(frames, before * inner, after * inner)))
                    after += term.size


def _placed(frames: tuple[Frame, ...], before: int, after: int) -> tuple[Frame, ...]:
    """Return the frames of a piece of a block, given what lies before and after it there."""
    innermost = frames[0]
    if innermost.outer > 1:
        return (Frame(1, before, after), *frames)
    return (Frame(1, innermost.before + before, innermost.after + after), *frames[1:])


def concatenation(terms: Sequence[Dim]) -> Dim:
    """Lay dimensions side by side."""
    if len(terms) == 1:
        return terms[0]
    dim = Dim(sum(term.size for term in terms))
    dim.form, dim.parts = Form.SUM, terms
    return dim


def product(outer: Dim, inner: Dim) -> Dim:
    """Nest two dimensions."""
    if 1 in (outer.size, inner.size):
        return inner if outer.size == 1 else outer
    dim = Dim(outer.size * inner.size)
    dim.form, dim.parts = Form.PRODUCT, (outer, inner)
    return dim


def fix(dim: Dim, reason: Reason) -> None:
    """Keep the order of a dimension. Parts that are fixed already keep their reason."""
    pending = [dim]
    while pending:
        dim = pending.pop().root()
        if dim.reason is None:
            dim.reason = reason
            pending += dim.parts


class Algebra:
    """The operations that may refine or fix a dimension. They give `site` in their reasons."""

    def __init__(self) -> None:
        self.site: Site | None = None
        self.scrambled: list[Dim] = []  # Those whose positions a reshape has mixed up.

    def atom(self, size: int, reason: Reason | None = None) -> Dim:
        """Make a new dimension."""
        if size == 1 and reason is None:
            reason = Reason(SINGLE_POSITIONS, self.site)
        return Dim(size, reason)

    def unify(self, a: Dim, b: Dim) -> None:
        """Give two dimensions of one size the same order.

        An atom takes on the other's structure. Two structures are cut until their parts match: to
        join `2 + 6` with `5 + 3`, both become `2 + 3 + 3`, and the terms are joined in pairs.
        """
        pending = [(a, b)]
        while pending:
            a, b = pending.pop()
            a, b = a.root(), b.root()
            if a is b:
                continue
            if a.form > b.form:
                a, b = b, a
            if a.form is not Form.ATOM:
                pending += self._matching_parts(a, b)
            if reason := b.reason or a.reason:
                if reason.site is None:
                    reason = reason._replace(site=self.site)
                fix(a, reason)
                fix(b, reason)
                b.reason = reason
            a.parent = b

    def _matching_parts(self, a: Dim, b: Dim) -> Iterable[tuple[Dim, Dim]]:
        """Cut two structures into pieces that correspond."""
        if a.form is Form.SUM and (a.reason or b.reason):
            return []
        if a.form is Form.SUM and is_symbolic(a.size):
            return self._matching_terms(a, b)
        if b.form is Form.PRODUCT:
            outer, inner = b.parts
            if a.form is Form.PRODUCT or _rows(a, inner.size):
                return zip(self.factor(a, outer.size), b.parts, strict=True)
        a_terms, b_terms = a.flattened(Form.SUM), b.flattened(Form.SUM)
        ends = sorted({*_ends(a_terms), *_ends(b_terms)})
        # As in `h[1:] - h[:-1]`. Refining would go on until each position stood alone.
        if _cut_terms(a_terms, ends) & set(b_terms) or _cut_terms(b_terms, ends) & set(a_terms):
            fix(a, Reason(REGROUPED, self.site))
            return []
        sizes = [stop - start for start, stop in itertools.pairwise([0, *ends])]
        return zip(self.split(a, sizes), self.split(b, sizes), strict=True)

    def _matching_terms(self, a: Dim, b: Dim) -> Iterable[tuple[Dim, Dim]]:
        """Pair the terms of two sums that cannot be cut, or else fix them."""
        a_terms, b_terms = a.flattened(Form.SUM), b.flattened(Form.SUM)
        if [term.size for term in a_terms] == [term.size for term in b_terms]:
            return zip(a_terms, b_terms, strict=True)
        fix(a, Reason(REGROUPED, self.site))
        return []

    def split(self, dim: Dim, sizes: Sequence[int]) -> Sequence[Dim]:
        """Return consecutive pieces of a dimension. No size may be 0.

        Cutting `4 × 3` into 3 and 9 makes its first factor `1 + 3`, and gives `1 × 3` and `3 × 3`.
        Cutting it into 2 and 10 goes through a row, so it is fixed. Cutting `2 × 6` into 4 and 8
        does too, but not through its runs of 2, so the positions within a run stay free.
        """
        dim = dim.root()
        if len(sizes) == 1:
            return [dim]
        if dim.form is not Form.ATOM and is_symbolic(dim.size, *sizes):
            fix(dim, Reason(REGROUPED, self.site))
        if dim.reason:
            return [Dim(size, dim.reason) for size in sizes]
        if dim.form is Form.ATOM:
            return self._refine(dim, Form.SUM, sizes)
        if dim.form is Form.SUM:
            return self._split_sum(dim, sizes)
        step = math.gcd(*sizes)
        count = next(n for n in _outer_sizes(dim) if step % (dim.size // n) == 0)
        outer, inner = self.factor(dim, count)
        if outer.root().form is Form.PRODUCT:  # A cut goes through the middle of a block.
            run = math.gcd(step // inner.size, _run_length(outer))
            outer, inner = self.factor(dim, count // run)
        if outer.root().form is Form.PRODUCT:
            fix(outer, Reason(REGROUPED, self.site))
        pieces = self.split(outer, [size // inner.size for size in sizes])
        return [product(piece, inner) for piece in pieces]

    def _split_sum(self, dim: Dim, sizes: Sequence[int]) -> list[Dim]:
        dim.parts = dim.flattened(Form.SUM)
        ends = list(itertools.accumulate(sizes))
        groups: list[list[Dim]] = [[] for _ in sizes]
        start = 0
        for term in dim.parts:
            stop = start + term.size
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop)
            edges = [start, *ends[first:last], stop]
            pieces = self.split(term, [b - a for a, b in itertools.pairwise(edges)])
            for number, piece in enumerate(pieces, first):
                groups[number].append(piece)
            start = stop
        return list(map(concatenation, groups))

    def factor(self, dim: Dim, count: int) -> Sequence[Dim]:
        """Return the outer and the inner dimension of a reshape into `count` rows.

        `6 × 4` in 2 rows makes its first factor `2 × 3`, and gives `2` and `3 × 4`. The sum `8 +
        12` in 5 rows makes its terms `2 × 4` and `3 × 4`, joins the two 4s, and gives `2 + 3` and
        `4`.
        """
        dim = dim.root()
        width = dim.size // count
        if 1 in (count, width):
            return (Dim(1), dim) if count == 1 else (dim, Dim(1))
        if dim.form is Form.ATOM:
            return self._refine(dim, Form.PRODUCT, (count, width))
        if dim.form is Form.SUM:
            return self._factor_sum(dim, count)
        outer, inner = dim.parts
        if outer.size % count == 0:
            first, second = self.factor(outer, count)
            return first, product(second, inner)
        if count % outer.size == 0:
            first, second = self.factor(inner, count // outer.size)
            return product(outer, first), second
        fewest_rows = next(n for n in _outer_sizes(dim) if n % count == 0)
        outer, inner = self.factor(dim, fewest_rows)
        first, second = self._regroup(outer, count)
        return first, product(second, inner)

    def _factor_sum(self, dim: Dim, count: int) -> Sequence[Dim]:
        width = dim.size // count
        blocks = [] if is_symbolic(dim.size) else _rows(dim, width)
        if not blocks:
            return self._regroup(dim, count)
        factors = [self.factor(block, block.size // width) for block in blocks]
        for _, inner in factors:
            self.unify(factors[0][1], inner)
        return concatenation([outer for outer, _ in factors]), factors[0][1]

    def _refine(self, atom: Dim, form: Form, sizes: Sequence[int]) -> Sequence[Dim]:
        atom.site = self.site
        atom.form, atom.parts = form, [self.atom(size, atom.reason) for size in sizes]
        return atom.parts

    def _regroup(self, dim: Dim, count: int) -> Sequence[Dim]:
        """Reshape a dimension against its structure. Only runs that no row cuts stay free.

        `2 × 4 + 2 × 8` in rows of 12 has runs of 4 positions, which all get one order.
        """
        run = 1 if is_symbolic(dim.size) else math.gcd(dim.size // count, _run_length(dim))
        if run == 1:
            return self._scramble(dim, count)
        runs, positions = self.factor(dim, dim.size // run)
        rows, runs_in_a_row = self._scramble(runs, count)
        return rows, product(runs_in_a_row, positions)

    def _scramble(self, dim: Dim, count: int) -> Sequence[Dim]:
        """Reshape a dimension against its structure, which fixes it and the results."""
        reason = dim.root().reason or Reason(REGROUPED, self.site)
        fix(dim, reason)
        factors = [Dim(count, reason), Dim(dim.size // count, reason)]
        self.scrambled += [dim, *factors]
        return factors


def _run_length(dim: Dim) -> int:
    """Return the longest length of runs into which every innermost part can be divided."""
    dim = dim.root()
    if dim.form is Form.SUM:
        return math.gcd(*map(_run_length, dim.flattened(Form.SUM)))
    return dim.size if dim.form is Form.ATOM else _run_length(dim.parts[1])


def _ends(terms: Sequence[Dim]) -> Iterator[int]:
    return itertools.accumulate(term.size for term in terms)


def _cut_terms(terms: Sequence[Dim], ends: list[int]) -> set[Dim]:
    """Return the terms of a sum that have one of these ends inside them."""
    return {
        term
        for term, stop in zip(terms, _ends(terms), strict=True)
        if ends[bisect.bisect_right(ends, stop - term.size)] < stop
    }


def _outer_sizes(dim: Dim) -> Iterator[int]:
    """Yield the sizes of a product's first factor, of its first two, and so on."""
    return itertools.accumulate((part.size for part in dim.flattened(Form.PRODUCT)), operator.mul)


def _rows(dim: Dim, width: int) -> list[Dim]:
    """Group a sum's terms into blocks of whole rows. Return none if a term straddles two rows."""
    blocks: list[Dim] = []
    row: list[Dim] = []
    filled = 0
    for term in dim.flattened(Form.SUM):
        if not row and term.size % width == 0:
            blocks.append(term)
            continue
        row.append(term)
        filled += term.size
        if filled > width:
            return []
        if filled == width:
            blocks.append(concatenation(row))
            row, filled = [], 0
    return blocks
