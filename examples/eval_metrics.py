"""Log per-class metrics and a confusion matrix while training, read them back, and plot them."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from flax import struct
from sklearn import datasets, model_selection
from tqdm import trange

import varpath as vp

images, labels = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(images / 16, labels, random_state=0)
model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
tx = optax.adam(0.01)


@struct.dataclass
class Metrics:
    step: jax.Array
    accuracy: jax.Array
    precision: jax.Array  # NaN for a digit that is never predicted, which JSON must keep.
    recall: jax.Array
    confusion: jax.Array


@jax.jit
def evaluate(params, step):
    guesses = model.apply(params, x_test).argmax(-1)
    confusion = jnp.zeros((10, 10), jnp.int32).at[y_test, guesses].add(1)
    hits = confusion.diagonal()
    accuracy = hits.sum() / confusion.sum()
    return Metrics(step, accuracy, hits / confusion.sum(0), hits / confusion.sum(1), confusion)


@jax.jit
def train_step(params, opt_state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    updates, opt_state = tx.update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state


log = Path("output/metrics.jsonl")
log.parent.mkdir(exist_ok=True)
log.unlink(missing_ok=True)

params = model.init(jax.random.key(0), x)
opt_state = tx.init(params)
logged = []
for step in trange(80, desc="training"):
    logged.append(evaluate(params, step))
    vp.append_jsonl(log, logged[-1])
    params, opt_state = train_step(params, opt_state)

# The template needs no values: it says which class, shapes and dtypes come back.
records = vp.read_jsonl(log, jax.eval_shape(evaluate, params, 0))
history = jax.tree.map(lambda *leaves: jnp.stack(leaves), *records)
print(vp.summarize(history))
print(f"Final accuracy {history.accuracy[-1]:.1%}; the log is exact:", not vp.diff(logged, records))

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
for axes, name in ((left, "precision"), (middle, "recall")):
    axes.plot(history.step, getattr(history, name), linewidth=1, label=list("0123456789"))
    axes.set(xlabel="step", title=f"{name} of each digit")
middle.legend(ncols=2, fontsize="small")
figure.colorbar(right.imshow(history.confusion[-1], cmap="Blues"))
right.set(xlabel="predicted", ylabel="true", title="final confusion", xticks=range(10))
right.set_yticks(range(10))
figure.savefig("output/eval_metrics.png", dpi=90)
print("Saved output/eval_metrics.png")
