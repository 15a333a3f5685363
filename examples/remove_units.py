"""Train a wide network, keep its strongest units, and train on with the cut optimizer state."""

import statistics
import timeit

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import varpath as vp

WIDE, NARROW = 1024, 64
data = load_digits()
x, x_test, y, y_test = train_test_split(jnp.asarray(data.data / 16), data.target, random_state=0)


class Classifier(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(10, name="out")(nn.relu(nn.Dense(self.width, name="hidden")(x)))


@jax.jit
def train_step(state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn(params, x), y).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


@jax.jit
def accuracy(state):
    return jnp.mean(state.apply_fn(state.params, x_test).argmax(-1) == y_test)


def train(state):
    for _ in trange(300, desc="training"):
        state = jax.block_until_ready(train_step(state))
    return state


def milliseconds(function, state):
    jax.block_until_ready(function(state))  # Compile first.
    times = timeit.repeat(lambda: jax.block_until_ready(function(state)), number=1, repeat=50)
    return 1000 * statistics.median(times)


model = Classifier(WIDE)
params = model.init(jax.random.key(0), x)
large = train(
    train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))
)

norms = vp.l2_norm(large.params, keep={"out/kernel": 0})  # One for each hidden unit.
keep = jnp.argsort(norms, descending=True)[:NARROW]
cut = vp.take(large, keep, {"hidden": -1, "out/kernel": 0})  # Adam's moments too.
cut = cut.replace(apply_fn=Classifier(NARROW).apply)  # The module must be told its new width.
small = train(cut)

print(f"\n{'network':18}{'weights':>8}{'accuracy':>10}{'train step':>13}{'inference':>13}")
for name, state in {"large": large, "small, just cut": cut, "small, trained on": small}.items():
    times = (f"{milliseconds(function, state):10.2f} ms" for function in (train_step, accuracy))
    print(f"{name:18}{vp.size(state.params):8,}{accuracy(state):10.1%}", *times, sep="")
