"""An encoder generates the Dense weights of 64 small networks, each of which redraws a digit."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import trange

import varpath as vp

images = load_digits().data.astype("float32") / 16
unseen, training = images[:64], images[64:]
grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(-2, 2, 8)] * 2), -1).reshape(64, 2)


class Painter(nn.Module):
    """From a pixel's coordinates to its brightness. It knows nothing of the encoder."""

    @nn.compact
    def __call__(self, point):
        for _ in range(2):
            point = nn.relu(nn.LayerNorm()(nn.Dense(24)(point)))
        return nn.Dense(1)(point)[..., 0]


painter = Painter()
initial = painter.init(jax.random.key(0), grid)
view = vp.FlatView(initial, r"Dense_\d")

# The last layer is linear, since weights take any sign and size. It starts at the initial painter.
generate = nn.Dense(
    view.size, kernel_init=nn.initializers.zeros, bias_init=lambda *_: view.flatten(initial)
)
encoder = nn.Sequential([nn.Dense(64), nn.gelu, generate])
params = {
    "encoder": encoder.init(jax.random.key(1), unseen),
    "shared": vp.select(initial, r"LayerNorm_\d"),
}


def redraw(params, batch):
    weights = view.unflatten(encoder.apply(params["encoder"], batch), params["shared"])
    in_axes = vp.labels(weights, {0: r"Dense_\d", None: r"LayerNorm_\d"})
    return jax.vmap(painter.apply, (in_axes, None))(weights, grid)


def loss(params, batch):
    return jnp.mean((redraw(params, batch) - batch) ** 2)


STEPS = 2000
tx = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))


@jax.jit
def train_step(params, opt_state, batch):
    updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state)
    return optax.apply_updates(params, updates), opt_state


opt_state, rng = tx.init(params), np.random.default_rng(0)
for _ in trange(STEPS, desc="training"):
    params, opt_state = train_step(params, opt_state, rng.choice(training, 64))

redrawn = jax.jit(redraw)(params, unseen)
error, baseline = jnp.mean((redrawn - unseen) ** 2), np.mean((training.mean(0) - unseen) ** 2)
print(f"Generated 64 x {view.size} weights; {vp.size(params['shared'])} more are shared.")
print(f"Squared error on unseen digits: {error:.4f} (the mean digit gives {baseline:.4f})")

figure, panels = plt.subplots(1, 2, figsize=(8, 4.3), layout="constrained")
for axes, digits, title in zip(panels, (unseen, redrawn), ("unseen", "redrawn"), strict=True):
    tiles = np.pad(digits.reshape(8, 8, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    axes.imshow(tiles.swapaxes(1, 2).reshape(80, 80), "gray_r", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
Path("output").mkdir(exist_ok=True)
figure.savefig("output/hypernetwork.png", dpi=90)
print("Saved output/hypernetwork.png")
