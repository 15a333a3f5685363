"""Prune each layer of a residual network to its own width, and train on with the same code."""

import statistics
import timeit
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import varpath as vp

WIDTH, NEW_WIDTHS, STEPS = 48, (16, 12, 8), 150
data = load_digits()
images = jnp.asarray(data.images[..., None] / 16)
x, x_test, y, y_test = map(jnp.asarray, train_test_split(images, data.target, random_state=0))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        def layer(x, strides=1):
            x = nn.Conv(WIDTH, (3, 3), strides, use_bias=False)(x)
            return nn.BatchNorm(not training, momentum=0.9)(x)

        x = nn.relu(layer(x, strides=2))
        for _ in range(2):
            x = nn.relu(x + layer(nn.relu(layer(x))))
        return nn.Dense(10)(x.reshape(len(x), -1))


class TrainState(train_state.TrainState):
    batch_stats: Any


def predict(state, x, **options):
    return state.apply_fn({"params": state.params, "batch_stats": state.batch_stats}, x, **options)


@jax.jit
def train_step(state):
    batch = jax.random.randint(jax.random.key(state.step), (64,), 0, len(x))

    def loss(params):
        model = state.replace(params=params)
        logits, changed = predict(model, x[batch], training=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[batch]).mean(), changed

    grads, changed = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **changed)


@jax.jit
def accuracy(state):
    return jnp.mean(predict(state, x_test).argmax(-1) == y_test)


def train(step, state):
    for _ in trange(STEPS, desc="training"):
        state = jax.block_until_ready(step(state))
    return state


def milliseconds(function, state):
    jax.block_until_ready(function(state))  # Compile first.
    times = timeit.repeat(lambda: jax.block_until_ready(function(state)), number=1, repeat=20)
    return 1000 * statistics.median(times)


model = ResNet()
variables = jax.jit(model.init)(jax.random.key(0), x[:1])
large = train(train_step, TrainState.create(apply_fn=model.apply, tx=optax.adam(3e-3), **variables))

# There are three sets: the residual stream, and the inner channels of each block.
table = vp.find_units(predict, large, x[:1])
print(table)
kept = {}
for (name, units), width in zip(table.items(), NEW_WIDTHS, strict=True):
    scores = vp.l2_norm(large, keep=units.outgoing)  # How much the next layers read each channel.
    kept[name] = jnp.argsort(scores, descending=True)[:width]
cut = vp.take(large, kept, table)  # The batch statistics and Adam's moments too.
small_step = jax.jit(vp.take_fn(train_step, large, kept, table))
small_accuracy = jax.jit(vp.take_fn(accuracy, large, kept, table))
small = train(small_step, cut)

print(f"\n{'network':18}{'weights':>8}{'accuracy':>10}{'train step':>13}{'inference':>13}")
for name, state, step, evaluate in [
    ("large", large, train_step, accuracy),
    ("small, just cut", cut, small_step, small_accuracy),
    ("small, trained on", small, small_step, small_accuracy),
]:
    times = (f"{milliseconds(function, state):10.2f} ms" for function in (step, evaluate))
    print(f"{name:18}{vp.size(state.params):8,}{evaluate(state):10.1%}", *times, sep="")
