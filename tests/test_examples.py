"""Each example runs as a user would run it, and what it claims holds."""

import json
import runpy
import types

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.io
import zoo
from jax.flatten_util import ravel_pytree


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield lambda name: types.SimpleNamespace(**runpy.run_path(f"{zoo.ROOT}/examples/{name}.py"))
    plt.close("all")


def has_picture(name):
    return plt.imread(f"output/{name}.png").std() > 0.05


def test_every_example_has_a_test():
    assert all(f"test_{file.stem}" in globals() for file in zoo.ROOT.glob("examples/*.py"))


def test_quickstart(run, capsys):
    it = run("quickstart")
    trained, just_reset, retrained = it.accuracies
    assert just_reset < 0.3
    assert min(trained, retrained) > 0.95
    for layer in ("body_0", "body_1"):
        zoo.assert_same(it.reset.params[layer], it.trained.params[layer])
        zoo.assert_same(it.reset.opt_state[0].nu[layer], it.trained.opt_state[0].nu[layer])
    adam = it.reset.opt_state[0]
    assert zoo.norm64([adam.mu["head"], adam.nu["head"]]) == 0
    assert it.losses[1] < it.losses[0]
    zoo.assert_same(it.restored, it.metrics)
    assert capsys.readouterr().out.count("gradient norms: /body_0") == 5


def test_eval_metrics(run):
    it = run("eval_metrics")
    zoo.assert_same(it.records, it.logged)
    assert np.isnan(it.history.precision).any()
    assert it.history.accuracy[-1] > 0.9
    lines = it.log.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(80))
    assert has_picture("eval_metrics")


def test_hypernetwork(run):
    it = run("hypernetwork")
    assert it.error < it.baseline / 5
    assert all("/Dense_" in path for path in it.view.slices)
    for batched, looped in zip(*map(jax.tree.leaves, (it.batched, it.looped)), strict=True):
        np.testing.assert_allclose(batched, looped, atol=1e-5)
    assert zoo.norm64(it.batched["grads"]) > 1e-3
    shared = it.params["shared"]["params"]["LayerNorm_0"]["scale"]
    assert not np.array_equal(shared, np.ones(24))
    vectors = it.encoder.apply(it.params["encoder"], it.unseen)
    assert vectors.shape == (64, it.view.size)
    assert vectors.min() < -1 < 1 < vectors.max()  # Nothing squashes them.
    assert has_picture("hypernetwork")


def test_manual_update(run):
    it = run("manual_update")
    assert it.natural_losses[-1] < it.natural_losses[0] / 5
    assert it.loss(it.tuned) < it.natural_losses[-1] / 2
    zoo.assert_same(it.tuned["params"]["body"], it.params["params"]["body"])

    x, y, (theta, unravel) = it.x[:8], it.y[:8], ravel_pytree(it.params)
    slope = jax.jit(jax.grad(lambda theta, x, y: it.loss(unravel(theta), x, y)))
    grads = np.array([slope(theta, *example) for example in zip(x, y, strict=True)], np.float64)
    w = -np.linalg.solve(grads.T @ grads / 8 + 0.1 * np.eye(theta.size), grads.mean(0))
    stepped = ravel_pytree(it.natural_step(it.params, x, y))[0]
    np.testing.assert_allclose(stepped, theta + 0.2 * w, atol=1e-5)

    def head_loss(head):
        return it.loss({"params": it.tuned["params"] | {"head": head}})

    block = jax.jit(jax.hessian(head_loss))(it.tuned["params"]["head"])["bias"]["kernel"]
    np.testing.assert_allclose(it.block, block.reshape(10, -1), atol=1e-6)
    assert has_picture("manual_update")


def test_mode_connectivity(run):
    it = run("mode_connectivity")
    for t, original in ((0.0, it.first), (1.0, it.second)):
        zoo.assert_same(it.predict(it.on_curve(it.bend, t)), it.predict(original))
    assert max(it.curve) < max(it.line) / 5
    assert not jnp.allclose(it.predict(it.params_only), it.predict(it.first), atol=1)
    assert it.left_behind.value == ("/batch_stats/norm/mean", "/batch_stats/norm/var")
    scipy.io.savemat("other.mat", {"vector": it.a, "fingerprint": "of another model"})
    with pytest.raises(ValueError, match="other paths"):
        it.load("other.mat")
    assert has_picture("mode_connectivity")


def test_remove_units(run, capsys):
    it = run("remove_units")
    large, cut = (state.opt_state[0].nu["params"] for state in (it.large, it.cut))
    zoo.assert_same(cut["hidden"]["kernel"], large["hidden"]["kernel"][:, it.keep])
    norms = np.linalg.norm(it.large.params["params"]["out"]["kernel"], axis=1)
    assert set(it.keep.tolist()) == set(np.argsort(norms)[-64:].tolist())
    assert it.small.step == 600
    assert it.accuracy(it.small) > 0.95
    assert capsys.readouterr().out.count(" ms") == 6


@pytest.mark.download
@pytest.mark.filterwarnings("default")  # The hub's client has warnings of its own.
def test_load_pretrained(run):
    it = run("load_pretrained")
    assert it.difference < 1e-4
    assert not it.mask.all()
    for name, layer in it.params.items():
        if name != "layer_5":
            zoo.assert_same(it.redrawn[name], layer)
    assert len(it.changes.value) == len(jax.tree.leaves(it.params["layer_5"]))
