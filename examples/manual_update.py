"""Updates written as linear algebra: a natural gradient, SciPy's L-BFGS and a Hessian block."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import scipy.optimize
from matplotlib.colors import CenteredNorm
from sklearn.datasets import load_digits
from tqdm import trange

import varpath as vp

x, y = load_digits(return_X_y=True)
x = x / 16


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10, name="head")(nn.tanh(nn.Dense(16, name="body")(x)))


def loss(params, x=x, y=y):
    return optax.softmax_cross_entropy_with_integer_labels(Classifier().apply(params, x), y).mean()


params = Classifier().init(jax.random.key(0), x)
view = vp.FlatView(params)  # One view, so gradients and parameters share one order.


@jax.jit
def natural_step(params, x, y, alpha=0.2, damping=0.1):
    per_example = jax.vmap(jax.grad(loss), (None, 0, 0))(params, x, y)
    grads = view.flatten(per_example)  # (batch, size)
    # w = -(F + damping)^-1 g, for the empirical Fisher matrix F, solved in the batch's dimension.
    gram = grads @ grads.T + len(x) * damping * jnp.eye(len(x))
    w = -grads.T @ jnp.linalg.solve(gram, jnp.ones(len(x)))
    return view.unflatten(view.flatten(params) + alpha * w, params)


rng = np.random.default_rng(0)
natural_losses = [float(loss(params))]
for _ in trange(40, desc="natural gradient"):
    batch = rng.choice(len(x), 256, replace=False)
    params = natural_step(params, x[batch], y[batch])
    natural_losses.append(float(loss(params)))
print(f"Natural gradient, {view.size} weights: {natural_losses[0]:.3f} -> {natural_losses[-1]:.3f}")

# L-BFGS on the head alone. SciPy needs the gradient: its finite differences vanish in float32.
theta, restructure = vp.destructure(params, "head")
value_and_grad = jax.jit(jax.value_and_grad(lambda theta: loss(restructure(theta))))
lbfgs_losses = [natural_losses[-1]]
result = scipy.optimize.minimize(
    lambda theta: [np.asarray(part, np.float64) for part in value_and_grad(theta)],
    theta,
    jac=True,
    method="L-BFGS-B",
    options={"maxiter": 40},
    callback=lambda intermediate_result: lbfgs_losses.append(float(intermediate_result.fun)),
)
tuned = restructure(result.x)
print(f"L-BFGS, {theta.size} weights: {lbfgs_losses[0]:.3f} -> {loss(tuned):.3f}")
print(vp.diff(params, tuned))

hessian = jax.jit(jax.hessian(lambda theta: loss(restructure(theta))))(result.x)
rows, columns = restructure.view.indices("bias"), restructure.view.indices("kernel")
block = hessian[np.ix_(rows, columns)]
steepest = restructure.view.locate(hessian.diagonal().argmax())
print(f"The Hessian's bias-kernel block is {block.shape}; the most curved weight is {steepest}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.semilogy(natural_losses, label="natural gradient, all weights")
left.semilogy(40 + np.arange(len(lbfgs_losses)), lbfgs_losses, label="L-BFGS, the head")
left.set(xlabel="step", ylabel="loss")
left.legend()
figure.colorbar(right.pcolormesh(block, cmap="RdBu_r", norm=CenteredNorm()))
right.set(xlabel="/params/head/kernel", ylabel="/params/head/bias", title="Hessian block")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/manual_update.png", dpi=90)
print("Saved output/manual_update.png")
