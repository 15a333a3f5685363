"""Teach an Equinox classifier of five digits the other five: a longer head, on a frozen body."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import varpath as vp

pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels / 16, digits, random_state=0)


def train(model, where, x, y):
    """Train the arrays that `where` selects."""
    weights, rest = vp.partition(model, vp.floating & where)
    tx = optax.adam(0.01)

    @jax.jit
    def step(weights, opt_state):
        def loss(weights):
            logits = jax.vmap(vp.combine(weights, rest))(x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, opt_state = tx.update(jax.grad(loss)(weights), opt_state)
        return optax.apply_updates(weights, updates), opt_state

    opt_state = tx.init(weights)
    for _ in trange(400, desc="training"):
        weights, opt_state = step(weights, opt_state)
    return vp.combine(weights, rest)


def accuracy(model):
    return float((jax.vmap(model)(x_test).argmax(-1) == y_test).mean())


five = train(eqx.nn.MLP(64, 5, 128, 1, key=jax.random.key(0)), None, x[y < 5], y[y < 5])

# The five trained rows of the head are copied, and the five new ones keep their fresh values.
grown = vp.transfer(eqx.nn.MLP(64, 10, 128, 1, key=jax.random.key(1)), five, resize="layers/1")
ten = train(grown, "layers/1", x, y)

print(vp.summarize(ten, where=vp.floating, stats=True))
print("Training changed:", *vp.diff(grown, ten).value)
print(f"Accuracy on all ten digits: {accuracy(five):.1%} before, {accuracy(ten):.1%} after.")
