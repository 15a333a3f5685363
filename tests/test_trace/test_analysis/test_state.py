"""Functions whose results are not all that they do."""

import jax
import jax.numpy as jnp
import networks
import pytest
import zoo
from flax import nnx
from jax import lax
from networks import ROWS

import varpath as vp


class Cell(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.inp, self.rec, self.out = (nnx.Linear(*s, rngs=rngs) for s in [(4, 6), (6, 6), (6, 2)])
        self.h = nnx.Variable(zoo.normal(0, 2, 6))
        self.last = nnx.Variable(jnp.zeros(6))

    def __call__(self, x):
        self.h[...] = h = jnp.tanh(self.inp(x) + self.rec(self.h[...]))
        self.last[...] = h[0]
        return self.out(h)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_state_that_is_written_is_read_again(wrap):
    cell = Cell()
    (hidden,) = vp.find_units(wrap(lambda cell, x: cell(x)), cell, ROWS).values()
    assert hidden.outgoing.paths == ("/rec/kernel", "/out/kernel")
    assert {"/h", "/last"} < set(hidden.incoming.paths)
    reordered = vp.take(cell, [3, 1, 0, 5, 4, 2], hidden)
    for _ in range(3):
        networks.assert_close(reordered(ROWS), cell(ROWS))


def test_state_in_an_input_fixes_what_is_written_to_it():
    def fn(p, x, record):
        record[...] = h = jnp.tanh(x @ p["up"])
        return h @ p["down"]

    assert not vp.find_units(fn, networks.members(), ROWS, nnx.Variable(jnp.zeros((2, 6))))


def test_a_variable_that_changes_its_shape_fixes_its_axes():
    def fn(cell, x):
        y = cell(x)
        cell.last = nnx.Variable(cell.inp(x))
        return y

    with pytest.raises(vp.NoMatchError, match="another shape"):
        vp.find_units(fn, Cell(), ROWS).find("inp/bias", 0)


def by_layer(effect):
    def fn(p, x):
        last = jax.new_ref(jnp.zeros(()))

        def layer(own):
            y = networks.two_layers(own, x).sum()
            effect(last, y)
            return y

        return lax.map(layer, p).sum() + last[...]

    return sorted(units.size for units in vp.find_units(fn, networks.members(3), ROWS).values())


def test_the_steps_of_a_loop_with_effects_are_no_set():
    assert by_layer(lambda last, y: None) == [3, 4, 6]
    assert by_layer(lambda last, y: last.__setitem__(..., y)) == [4, 6]
    assert by_layer(lambda last, y: jax.debug.callback(print, y, ordered=True)) == [4, 6]
