"""Four jobs on a digit classifier: a norm for each layer, a reset, pruning, and JSON."""

import textwrap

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
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(64, name="body_0")(x))
        x = nn.relu(nn.Dense(32, name="body_1")(x))
        return nn.Dense(10, name="head")(x)


model = Classifier()


def new_state(seed):
    params = model.init(jax.random.key(seed), x)["params"]
    tx = optax.adamw(3e-3, weight_decay=0.05, mask=vp.mask(params, "kernel"))  # Not the biases.
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


def predict(params, x):
    return model.apply({"params": params}, x)


def loss(params):
    logits = predict(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def report(step, norms):
    if step % 100 == 0:
        print(f"step {step:3d}, gradient norms:", *(f"{k} {v:.3f}" for k, v in norms.items()))


@jax.jit
def train_step(state):
    grads = jax.grad(loss)(state.params)
    jax.debug.callback(report, state.step, vp.group_norms(grads, 1))
    return state.apply_gradients(grads=grads)


def train(state, steps):
    for _ in range(steps):
        state = train_step(state)
    jax.effects_barrier()
    return state


def evaluate(params, predict=predict):
    hits = predict(params, x_test).argmax(-1) == y_test
    return {"accuracy": hits.mean(), "misses": jnp.bincount(y_test[~hits], length=10)}


def show(caption, *calls):
    print("", *(f"# {line}" for line in textwrap.wrap(caption, 88)), sep="\n")
    print(*(f">>> {call}" for call in calls), sep="\n")


state = new_state(0)
show(
    "The model has three layers: body_0, body_1 and head. Each has a kernel, which is its matrix, "
    "and a bias. Every array is a leaf with a path, and count is its number of weights.",
    "vp.summarize(state.params)",
)
print(vp.summarize(state.params))

show(
    "Inside the training step, we measure the gradient. The 1 makes one group of leaves for each "
    "first key of a path, so one for each layer.",
    "vp.group_norms(grads, 1)",
)
trained = train(state, 300)

show(
    "A reset takes the head from a new state. These leaves change, and no others: params holds "
    "the weights, and opt_state holds Adam's two moments of each, mu and nu.",
    'reset = vp.reset(trained, "head", new_state(1))',
    "vp.diff(trained, reset).value",
)
reset = vp.reset(trained, "head", new_state(1))
print(*vp.diff(trained, reset).value, sep="\n")

show("Training then goes on.", "vp.group_norms(grads, 1)")
recovered = train(reset, 200)
accuracies = [evaluate(each.params)["accuracy"] for each in (trained, reset, recovered)]
print("Accuracy: {:.1%} trained, {:.1%} after the reset, {:.1%} retrained".format(*accuracies))

whole = recovered.params
show(
    "Each row is a set of units that can be pruned, here the neurons of one layer. It is named "
    "for a leaf and an axis. size counts its units, and leaves counts the arrays that hold them. "
    "Removing one unit saves its weights per unit. batch_dims would count axes of stacked layers.",
    "table = vp.find_units(predict, whole, x)",
)
table = vp.find_units(predict, whole, x)
print(table)

show(
    "We keep the 48 most active neurons of the first layer. take cuts the arrays, and take_fn "
    "runs them with the same code.",
    'neurons = table.find("body_0/kernel", -1)',
    "scores = vp.unit_activations(predict, whole, neurons, x).mean(-1)",
    "kept = jnp.argsort(-scores)[:48]",
    "params = vp.take(whole, kept, neurons)",
    "small_predict = vp.take_fn(predict, whole, kept, neurons)",
)
neurons = table.find("body_0/kernel", -1)
scores = vp.unit_activations(predict, whole, neurons, x).mean(-1)
kept = jnp.argsort(-scores)[:48]
params = vp.take(whole, kept, neurons)
small_predict = vp.take_fn(predict, whole, kept, neurons)
metrics = evaluate(params, small_predict)
print(f"Whole model:  {vp.size(whole):,} weights, accuracy {accuracies[-1]:.1%}")
print(f"Pruned model: {vp.size(params):,} weights, accuracy {metrics['accuracy']:.1%}")

show(
    "The pruned model's metrics come back from JSON with their dtypes. accuracy is the share of "
    "test images that it gets right, and misses counts those that it gets wrong, for each digit.",
    'vp.write_json("output/metrics.json", metrics, indent=True)',
    'vp.read_json("output/metrics.json", metrics)',
)
vp.write_json("output/metrics.json", metrics, indent=True)
restored = vp.read_json("output/metrics.json", metrics)
with jnp.printoptions(precision=3):
    for path, leaf in vp.flatten_with_paths(restored):
        print(f"{path}: {leaf!r}")
