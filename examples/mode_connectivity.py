"""Save two BatchNorm models as vectors, reload them, and join them by a curve of low loss."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import scipy.io
from sklearn.datasets import load_digits
from tqdm import trange

import varpath as vp

x, y = load_digits(return_X_y=True)
output = Path("output")
output.mkdir(exist_ok=True)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training, momentum=0.9, name="norm")(nn.Dense(32)(x))
        return nn.Dense(10)(nn.relu(x))


model, tx = Classifier(), optax.adam(0.01)
predict = jax.jit(lambda variables: model.apply(variables, x))


def loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


@jax.jit
def train_step(variables, opt_state):
    def objective(params):
        logits, stats = model.apply(variables | {"params": params}, x, True, mutable="batch_stats")
        return loss(logits), stats

    grads, stats = jax.grad(objective, has_aux=True)(variables["params"])
    updates, opt_state = tx.update(grads, opt_state)
    return {"params": optax.apply_updates(variables["params"], updates), **stats}, opt_state


def train(seed):
    variables = model.init(jax.random.key(seed), x)
    opt_state = tx.init(variables["params"])
    for _ in trange(200, desc=f"model {seed}"):
        variables, opt_state = train_step(variables, opt_state)
    return variables


# A view of all the variables, so the running statistics travel with the weights.
view = vp.FlatView(jax.eval_shape(model.init, jax.random.key(0), x))


def save(file, variables):
    scipy.io.savemat(file, {"vector": view.flatten(variables), "fingerprint": view.fingerprint})


def load(file):
    stored = scipy.io.loadmat(file, squeeze_me=True)
    if stored["fingerprint"] != view.fingerprint:
        raise ValueError(f"{file} was saved from a model with other paths, shapes or dtypes")
    return jnp.asarray(stored["vector"])


first, second = train(0), train(1)
save(output / "first.mat", first)
save(output / "second.mat", second)
a, b = load(output / "first.mat"), load(output / "second.mat")
learned = view.indices("/params")  # The statistics stay on the line, so variances stay positive.


@jax.jit
def on_curve(bend, t):
    control = ((a + b) / 2).at[learned].add(bend)
    return view.unflatten((1 - t) ** 2 * a + 2 * t * (1 - t) * control + t**2 * b)


@jax.jit
def bend_step(bend, opt_state, key):
    grads = jax.grad(lambda bend: loss(predict(on_curve(bend, jax.random.uniform(key)))))(bend)
    updates, opt_state = tx.update(grads, opt_state)
    return bend + updates, opt_state


straight = bend = jnp.zeros(len(learned))
opt_state = tx.init(bend)
for step in trange(600, desc="curve"):
    bend, opt_state = bend_step(bend, opt_state, jax.random.key(step))

ts = jnp.linspace(0, 1, 41)
line, curve = ([float(loss(predict(on_curve(each, t)))) for t in ts] for each in (straight, bend))
print(f"The highest loss is {max(line):.3f} on the line and {max(curve):.3f} on the curve.")
plt.figure(figsize=(6, 3.4), layout="constrained")
plt.plot(ts, line, label="straight line")
plt.plot(ts, curve, label="quadratic Bézier curve")
plt.gca().set(xlabel="t", ylabel="training loss")
plt.legend()
plt.savefig(output / "mode_connectivity.png", dpi=90)
print("Saved output/mode_connectivity.png")
