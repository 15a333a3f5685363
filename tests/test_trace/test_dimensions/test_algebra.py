"""The algebra of dimensions, checked against the orders of positions that they stand for."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from varpath._trace.dimensions.algebra import Algebra, Dim, Form, concatenation, fix, product
from varpath._trace.dimensions.reasons import INPUT


class Orders:
    """Gives each free atom a random order, and each dimension the order that follows."""

    def __init__(self, seed):
        self.rng, self.of_atom = np.random.default_rng(seed), {}

    def __call__(self, dim):
        dim = dim.root()
        if dim.reason:
            return np.arange(dim.size)
        if dim.form is Form.ATOM:
            return self.of_atom.setdefault(dim, self.rng.permutation(dim.size))
        orders = list(map(self, dim.parts))
        return side_by_side(orders) if dim.form is Form.SUM else nested(*orders)


def side_by_side(orders):
    starts = itertools.accumulate(map(len, orders), initial=0)
    return np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])


def nested(outer, inner):
    return (outer[:, None] * len(inner) + inner).ravel()


def free_sizes(dim):
    atoms = {part for part in dim.walk() if part.form is Form.ATOM and not part.reason}
    return sorted(atom.size for atom in atoms)


@given(st.integers(0, 10**6))
def test_each_step_keeps_all_that_the_earlier_ones_promised(seed):
    rng, algebra = np.random.default_rng(seed), Algebra()
    pool, promises = [Dim(size) for size in (4, 6, 12, 12, 24, 24)], []
    for _ in range(8):
        dim = pool[rng.integers(len(pool))]
        step = rng.choice(["split", "factor", "unify", "unify", "sum", "product", "fix"])
        if step == "split" and dim.size > 1:
            first = int(rng.choice([dim.size // 2, rng.integers(1, dim.size)]))
            parts = algebra.split(dim, [first, dim.size - first])
            promises.append((dim, side_by_side, parts))
            pool += parts
        elif step == "factor":
            rows = rng.choice([n for n in range(1, dim.size + 1) if dim.size % n == 0])
            parts = algebra.factor(dim, int(rows))
            promises.append((dim, lambda orders: nested(*orders), parts))
            pool += parts
        elif step == "unify":
            other = rng.choice([other for other in pool if other.size == dim.size])
            algebra.unify(dim, other)
            promises.append((dim, side_by_side, [other]))
        elif step == "sum":
            pool.append(concatenation([dim, pool[-1]]))
        elif step == "product":
            pool.append(product(Dim(2), dim))
        elif step == "fix":
            fix(dim, INPUT)
            promises.append((dim, side_by_side, [Dim(dim.size, INPUT)]))
    order = Orders(seed)
    for whole, combine, parts in promises:
        np.testing.assert_array_equal(order(whole), combine(list(map(order, parts))))


def test_sums_are_cut_until_their_terms_match():
    a, b = concatenation([Dim(2), Dim(6)]), concatenation([Dim(5), Dim(3)])
    Algebra().unify(a, b)
    assert free_sizes(a) == free_sizes(b) == [2, 3, 3]


def test_a_product_is_split_between_its_rows_or_else_fixed():
    between, through = product(Dim(4), Dim(3)), product(Dim(4), Dim(3))
    Algebra().split(between, [3, 9])
    Algebra().split(through, [2, 10])
    assert (free_sizes(between), free_sizes(through)) == ([3, 3], [])


def test_the_terms_of_a_sum_share_the_width_of_its_rows():
    rows, width = Algebra().factor(concatenation([Dim(8), Dim(12)]), 5)
    assert (free_sizes(rows), free_sizes(width)) == ([2, 3], [4])


def test_a_shifted_copy_is_fixed_at_once():
    algebra, dim = Algebra(), Dim(10**9)
    _, later = algebra.split(dim, [1, dim.size - 1])
    earlier, _ = algebra.split(dim, [dim.size - 1, 1])
    algebra.unify(earlier, later)
    assert free_sizes(dim) == []


def test_the_spans_of_a_dimension_are_where_its_atoms_lie():
    three = Dim(3)
    spans = dict(product(Dim(2), concatenation([Dim(2), three])).spans(0))
    assert spans[three].positions()[..., 0].tolist() == [[2, 3, 4], [7, 8, 9]]


def test_runs_that_no_row_cuts_stay_free():
    joined = concatenation([product(Dim(2), Dim(4)), product(Dim(2), Dim(8))])
    Algebra().factor(joined, 2)
    cut = product(Dim(2), Dim(6))
    Algebra().split(cut, [4, 8])
    assert (free_sizes(joined), free_sizes(cut)) == ([4], [2])
