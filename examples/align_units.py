"""Align two separately trained networks by matching their units, as in Git Re-Basin."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import varpath as vp

pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = map(jnp.asarray, train_test_split(pixels / 16, digits, random_state=0))
model = nn.Sequential(
    [*[layer for _ in range(3) for layer in (nn.Dense(128), nn.relu)], nn.Dense(10)]
)
tx = optax.adam(3e-3)


@jax.jit
def loss(params, x=x, y=y):
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()


@jax.jit
def train(key):
    def step(state, batch):
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(params, x[batch], y[batch]), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = model.init(key, x)
    batches = jax.random.randint(key, (1000, 64), 0, len(x))
    return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]


def align(reference, other):
    """Reorder one set of units at a time to match the reference best, until none changes."""
    table = vp.find_units(model.apply, reference, x)
    for _ in range(50):
        has_changed = False
        for units in table.values():
            likeness = vp.unit_matrix(reference, units) @ vp.unit_matrix(other, units).T
            _, order = linear_sum_assignment(likeness, maximize=True)
            has_changed |= (order != np.arange(units.size)).any()
            other = vp.take(other, order, units)
        if not has_changed:
            break
    return other


def losses_between(a, b):
    blends = (optax.incremental_update(b, a, share) for share in shares)
    return [float(loss(params, x_test, y_test)) for params in blends]


first, second = train(jax.random.key(0)), train(jax.random.key(1))
aligned = align(first, second)
shares = np.linspace(0, 1, 21).tolist()
curves = {"as trained": losses_between(first, second), "aligned": losses_between(first, aligned)}

figure, axes = plt.subplots(figsize=(6, 3.3), layout="constrained")
for name, curve in curves.items():
    print(f"{name}: test loss {curve[0]:.3f} and {curve[-1]:.3f}, up to {max(curve):.3f} between")
    axes.plot(shares, curve, label=name)
axes.set(xlabel="share of the second network", ylabel="test loss")
axes.legend()
Path("output").mkdir(exist_ok=True)
figure.savefig("output/align_units.png", dpi=90)
print("Saved output/align_units.png")
