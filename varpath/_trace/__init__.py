"""Finding the units of a model from its own function, and why the sets that are found are sound.

Each axis of each array in the jaxpr gets a dimension. That is an atom, whose positions may take any
order, or a sum of dimensions that lie side by side, or a product of two that are nested. An atom is
free or fixed. Choose an order for each free atom, and leave the fixed ones as they are. That gives
an order to every dimension, and so a way to shuffle every array.

The invariant is that an operation whose operands are shuffled in that way gives its results
shuffled in that way. Each rule joins and fixes dimensions until this holds for its primitive. A
product of matrices joins the two axes that it sums over, because a sum does not depend on the order
of its terms if both factors have the same order. `cumsum` fixes its axis. A primitive with no rule,
or with a parameter that is not known, fixes all its axes, and then the invariant says nothing more
than that the operation is a function. An axis along which an array is constant has no dimension,
since every order leaves it as it is.

The invariant carries from one operation to the next, and so holds for the whole jaxpr. In a loop,
the carry that comes out is joined with the carry that goes in, so it holds for any number of steps.
A variable that the function writes is joined with its new value for the same reason. The inputs,
the outputs and the arrays that the function closes over are fixed. So shuffling the tree alone
leaves the outputs as they were, which is the guarantee. Independent random draws have the same
distribution in any order, so with them it holds for the distribution.

Joining or fixing more is always safe. The invariant must hold for every choice of orders. Fixing an
atom leaves only one of its orders. Joining two leaves only the choices in which both have the same
order. Turning an atom into a sum or a product leaves only the orders that keep those parts. Each
step removes choices and adds none, so whatever an earlier rule established still holds. That is why
one pass is enough, and why a rule that is in doubt may always fix. The price is a set that is not
found, and never a set that is wrong.

The search always ends. Joining two dimensions either merges them at once, or cuts both into parts
and joins those. Every part is shorter than its whole, and a dimension of length 1 has no parts, so
the cutting cannot go on for ever. Each pair that is taken up is merged, so none is taken up twice.
One case would end only after many steps: joining a dimension with a shifted copy of itself, as in
`h[1:] - h[:-1]`, cuts until each position stands alone. It is recognised, and the dimension is
fixed at once.

`top_k` and `argmax` return positions along an axis, and shuffling that axis renumbers them. Such a
result remembers the dimension that it counts. Using it to pick along another axis joins that axis
with this dimension, so the same element is picked in any order. Every other use fixes the
dimension.

A set may take another order at each index of an axis if no value with those units ever leaves its
index. That is so if every array and every operation that has the units has that axis exactly once,
which `_trace/analysis/batch_axes.py` checks.

`tests/test_trace/test_dimensions/test_algebra.py` checks the algebra on plain arrays of positions,
and `test_generated.py` checks the guarantee on random programs.
"""

from varpath._trace import rules  # noqa: F401 (Importing the rules registers them.)
