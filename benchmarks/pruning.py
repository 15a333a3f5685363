"""`take_fn` beside a rebuilt module, and `unit_activations` beside a model that sows its own."""

import flax.linen as nn
import jax
import numpy as np

import varpath as vp
from benchmarks import trees
from benchmarks.contests import Contest

WIDTH, HEADS, HEAD, HIDDEN = 256, 8, 32, 1024
KEPT = {HEADS: 6, HIDDEN: 768}


class Transformer(nn.Module):
    layers: int
    heads: int = HEADS
    hidden: int = HIDDEN

    @nn.compact
    def __call__(self, x):
        def sown(name, activations):
            self.sow("intermediates", name, abs(activations).mean((0, 1)))
            return activations

        x = nn.Dense(WIDTH)(x)
        for _ in range(self.layers):
            h = sown("stream", nn.LayerNorm()(x))
            q, k, v = (nn.DenseGeneral((self.heads, HEAD))(h) for _ in range(3))
            x += nn.DenseGeneral(WIDTH, (-2, -1))(sown("heads", nn.dot_product_attention(q, k, v)))
            h = sown("stream", nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(sown("neurons", nn.gelu(nn.Dense(self.hidden)(h))))
        return nn.Dense(10)(sown("stream", x))


class Pruning:
    """A transformer, its sets, and its cut to three quarters of each layer's heads and neurons."""

    def __init__(self, layers=6):
        self.module = Transformer(layers)
        self.rebuilt = Transformer(layers, KEPT[HEADS], KEPT[HIDDEN])
        self.x = trees.filled((8, 128, 16))
        abstract = jax.eval_shape(self.module.init, jax.random.key(0), self.x)["params"]
        self.variables = {"params": trees.filled(jax.tree.map(np.shape, abstract))}
        self.table = vp.find_units(self.module.apply, self.variables, self.x)
        self.kept = {
            name: range(KEPT[units.size])
            for name, units in self.table.items()
            if units.size in KEPT
        }
        self.cut = vp.take(self.variables, self.kept, self.table)

    def cut_apply(self, fn=None):
        return vp.take_fn(fn or self.module.apply, self.variables, self.kept, self.table)

    def mean_activations(self, variables, x):
        activations = vp.unit_activations(self.module.apply, variables, self.table, x)
        return {name: abs(rows).mean(-1) for name, rows in activations.items()}

    def sown_means(self, variables, x):
        return self.module.apply(variables, x, mutable="intermediates")[1]


def _gradient(apply):
    return jax.grad(lambda variables, x: apply(variables, x).mean())


def _beside_rebuilt(model, wrap):
    ours, peer = jax.jit(wrap(model.cut_apply())), jax.jit(wrap(model.rebuilt.apply))
    return Contest(lambda: ours(model.cut, model.x), lambda: peer(model.cut, model.x))


def forward(model):
    return _beside_rebuilt(model, lambda apply: apply)


def gradient(model):
    return _beside_rebuilt(model, _gradient)


def outside_jit(model):
    ours, peer = model.cut_apply(), model.rebuilt.apply
    return Contest(lambda: ours(model.cut, model.x), lambda: peer(model.cut, model.x))


def mean_activations(model):
    """The two results are laid out differently, so one set is checked here."""
    ours, peer = jax.jit(model.mean_activations), jax.jit(model.sown_means)
    args = model.variables, model.x
    last = model.table.find(f"Dense_{2 * model.module.layers}/bias", 0).name
    sown = peer(*args)["intermediates"]["neurons"][-1]
    np.testing.assert_allclose(ours(*args)[last], sown, rtol=1e-4)
    return Contest(lambda: ours(*args), lambda: peer(*args), lambda _: ())


def trace(layers):
    model = Pruning(layers)
    return lambda: jax.jit(model.cut_apply()).lower(model.cut, model.x)


def working_memory():
    """Yield each work, and the bytes that XLA sets aside for the peer and for varpath."""
    model = Pruning()

    def temporary(fn, variables):
        return jax.jit(fn).lower(variables, model.x).compile().memory_analysis().temp_size_in_bytes

    ours, peer = model.cut_apply(), model.rebuilt.apply
    for work, functions, variables in [
        ("`take_fn`, beside the rebuilt module", (peer, ours), model.cut),
        ("its gradient, beside the same", (_gradient(peer), _gradient(ours)), model.cut),
        (
            "`unit_activations`, beside `sow`",
            (model.sown_means, model.mean_activations),
            model.variables,
        ),
    ]:
        yield work, *(temporary(fn, variables) for fn in functions)
