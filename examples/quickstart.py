"""Four jobs on a digit classifier: a norm for each layer, a reset, pruning, and JSON."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import varpath as vp

pixels, digits = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels / 16, digits, random_state=0)


class Classifier(nn.Module):
    width: int = 64

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(self.width, name="body_0")(x))
        x = nn.relu(nn.Dense(32, name="body_1")(x))
        return nn.Dense(10, name="head")(x)


model = Classifier()


def new_state(seed):
    params = model.init(jax.random.key(seed), x)["params"]
    tx = optax.adamw(3e-3, weight_decay=0.05, mask=vp.mask(params, "kernel"))  # Not the biases.
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


def loss(params):
    logits = model.apply({"params": params}, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def report(step, norms):
    if step % 100 == 0:
        print(f"step {step:3d}, gradient norms:", *(f"{k} {v:.4f}" for k, v in norms.items()))


@jax.jit
def train_step(state):
    grads = jax.grad(loss)(state.params)
    jax.debug.callback(report, state.step, vp.group_norms(grads, 1))  # One norm for each layer.
    return state.apply_gradients(grads=grads)


def train(state, steps):
    for _ in range(steps):
        state = train_step(state)
    jax.effects_barrier()
    return state


def evaluate(params, model=model):
    hits = model.apply({"params": params}, x_test).argmax(-1) == y_test
    return {"accuracy": hits.mean(), "misses": jnp.bincount(y_test[~hits], length=10)}


state = new_state(0)
print(vp.summarize(state.params), end="\n\n")
trained = train(state, 300)

# A pattern matches anywhere in a path, so this takes the head's Adam moments too.
reset = vp.reset(trained, "head", new_state(1))
print("\nThe reset changed:", *vp.diff(trained, reset).value, sep="\n  ")
print("The body is unchanged:", not vp.diff(trained, reset, where=r"body_\d"), end="\n\n")
recovered = train(reset, 200)
accuracies = [evaluate(each.params)["accuracy"] for each in (trained, reset, recovered)]
print("\nAccuracy: {:.1%} trained, {:.1%} after the reset, {:.1%} retrained".format(*accuracies))

# find_units reads from the model's function which arrays count the neurons of a layer.
table = vp.find_units(lambda params: model.apply({"params": params}, x), recovered.params)
print(f"\n{table}")
neurons = table.find("body_0/kernel", -1)
scores = vp.l2_norm(recovered.params, keep=neurons)
params = vp.take(recovered.params, jnp.argsort(-scores)[:48], neurons)
print(f"\nKeeping 48 of 64 neurons leaves {vp.size(params):,} weights.")

metrics = evaluate(params, Classifier(width=48))
vp.write_json("output/metrics.json", metrics, indent=True)
restored = vp.read_json("output/metrics.json", metrics)
print("\nThe pruned model's metrics, read back from output/metrics.json:")
for path, leaf in vp.flatten_with_paths(restored):
    print(f"  {path}: {leaf.dtype} {leaf}")
