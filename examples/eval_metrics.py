"""A run that is interrupted and resumes, and the curves and gradient norms read from its log."""

from pathlib import Path

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import optax
from matplotlib.colors import LogNorm
from sklearn import datasets, model_selection
from tqdm import trange

import varpath as vp

images, labels = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(images / 16, labels, random_state=0)
DEPTH, STEPS = 8, 120
log, checkpoint = Path("output/run.jsonl"), Path("output/checkpoint.json")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(24)(nn.relu(nn.LayerNorm()(x))), None


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=DEPTH)
        x, _ = stack(name="blocks")(nn.Dense(24, name="embed")(x), None)
        return nn.Dense(10, name="head")(x)


model, tx = Classifier(), optax.adam(3e-3)


@jax.jit
def train_step(params, opt_state):
    def objective(params):
        logits = model.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, grads = jax.value_and_grad(objective)(params)
    updates, opt_state = tx.update(grads, opt_state)
    norms = vp.group_norms(grads, 1, keep={"blocks": 0})  # One for each of the stacked layers.
    return optax.apply_updates(params, updates), opt_state, {"loss": loss, "grad": norms}


@jax.jit
def accuracy(params):
    return (model.apply({"params": params}, x_test).argmax(-1) == y_test).mean()


def train(until):
    """Train from the last checkpoint, if there is one."""
    params = model.init(jax.random.key(0), x)["params"]
    state = (0, params, tx.init(params))
    start, params, opt_state = vp.read_json(checkpoint, state) if checkpoint.exists() else state
    for step in trange(start, until, desc=f"from step {start}"):
        params, opt_state, metrics = train_step(params, opt_state)
        vp.append_jsonl(log, {"step": step, **metrics})
        if step % 10 == 9:
            vp.append_jsonl(log, {"step": step, "accuracy": accuracy(params)})
        if step % 50 == 49:
            vp.write_json(checkpoint, (step + 1, params, opt_state))


log.parent.mkdir(exist_ok=True)
log.unlink(missing_ok=True)
checkpoint.unlink(missing_ok=True)

train(until=75)
log.write_bytes(log.read_bytes()[:-40])  # The job is killed, in the middle of a record.
train(until=STEPS)  # This repeats steps 50 to 74.

# One row for each step. `rewind` says that a step which comes again is from a resumed run.
run = vp.read_columns(log, by="step", rewind=True)
print(vp.summarize(run))
print(f"Final accuracy: {run['accuracy'][-1]:.1%}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
left.semilogy(run["step"], run["loss"])
left.axvspan(50, 74, color="gray", alpha=0.2, label="run twice")
left.set(xlabel="step", title="training loss")
left.legend()
middle.plot(run["step"], run["accuracy"], "o")
middle.set(xlabel="step", title="test accuracy")
heat = right.pcolormesh(run["step"], range(DEPTH), run["grad/blocks"].T, norm=LogNorm())
figure.colorbar(heat)
right.set(xlabel="step", ylabel="layer", title="gradient norm")
figure.savefig("output/eval_metrics.png", dpi=90)
print("Saved output/eval_metrics.png")
