"""Continual learning on permuted digits, with and without recycling dormant units (ReDo)."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import varpath as vp

SEEDS, TASKS, STEPS, WIDTH = 5, 100, 200, 32
pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = map(jnp.asarray, train_test_split(pixels / 16, digits, random_state=0))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(64, WIDTH, rngs=rngs)
        self.second = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.first(x))
        x = nnx.relu(self.second(x))
        return self.head(x)


tx = optax.adam(0.01)


def new_state(model):
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def predict(state, x):
    model, _ = state
    return model(x)


table = vp.find_units(predict, new_state(Net(nnx.Rngs(0))), x)
first, second = table.find("first", -1), table.find("second", -1)


def dormant_units(state, x):
    """Mark, in each hidden layer, the units with under a tenth of the layer's mean activity."""
    activations = vp.unit_activations(predict, state, table, x)
    activities = [activations[units.name].mean(-1) for units in (first, second)]
    return [activity <= 0.1 * activity.mean() for activity in activities]


def recycle(state, dormant, key):
    """Give dormant units fresh incoming weights, zero outgoing ones, and no Adam moments."""
    incoming = vp.along(dormant[0], first.incoming) | vp.along(dormant[1], second.incoming)
    outgoing = vp.along(dormant[0], first.outgoing) | vp.along(dormant[1], second.outgoing)
    (model,) = vp.tree_map(jnp.zeros_like, (Net(nnx.Rngs(key)),), where=outgoing)
    fresh = new_state(model)
    return vp.reset(state, incoming | outgoing, fresh)


@jax.jit
@jax.vmap
def learn_task(state, key, recycles):
    """Train on one shuffle of the pixels. Return the state, the dormant share and the accuracy."""
    shuffle_key, batch_key, fresh_key = jax.random.split(key, 3)
    order = jax.random.permutation(shuffle_key, 64)

    def step(state, batch):
        def loss(model):
            logits = model(x[batch][:, order])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y[batch]).mean()

        model, optimizer = state
        optimizer.update(model, nnx.grad(loss)(model))
        return state, None

    state, _ = jax.lax.scan(step, state, jax.random.randint(batch_key, (STEPS, 32), 0, len(x)))
    dormant = dormant_units(state, x[:, order])
    accuracy = jnp.mean(predict(state, x_test[:, order]).argmax(-1) == y_test)
    state = recycle(state, [units & recycles for units in dormant], fresh_key)
    return state, jnp.stack([jnp.stack(dormant).mean(), accuracy])


# Each seed runs twice, on the same tasks and batches: first without recycling, then with it.
keys = jax.vmap(jax.random.key)(np.tile(np.arange(SEEDS), 2))
recycles = np.repeat([False, True], SEEDS)
state, history = jax.vmap(lambda key: new_state(Net(nnx.Rngs(key))))(keys), []
for task in trange(TASKS, desc="tasks"):
    task_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, task)
    state, measures = learn_task(state, task_keys, recycles)
    history.append(np.asarray(measures))
history = np.reshape(history, (TASKS, 2, SEEDS, 2))


def spread(of_seeds):
    return f"{of_seeds.mean():.0%} ({of_seeds.min():.0%} to {of_seeds.max():.0%})"


figure, panels = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
for arm, name in enumerate(("plain", "recycled")):
    for when, tasks in (("first", history[:10, arm]), ("last", history[-10:, arm])):
        dormant, accuracy = (spread(of_seeds) for of_seeds in tasks.mean(0).T)
        print(f"{name}, {when} ten tasks: dormant {dormant}, accuracy {accuracy}")
    for axes, curves in zip(panels, np.moveaxis(history[:, arm], -1, 0), strict=True):
        axes.plot(curves.mean(1), label=name)
        axes.fill_between(range(TASKS), curves.min(1), curves.max(1), alpha=0.2)
for axes, title in zip(panels, ("dormant share of hidden units", "test accuracy"), strict=True):
    axes.set(xlabel="task", title=title)
panels[0].legend(title=f"mean and range of {SEEDS} seeds")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/recycle_units.png", dpi=90)
print("Saved output/recycle_units.png")
