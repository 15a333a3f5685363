"""Each example runs as a user would run it, and what it claims holds."""

import json
import runpy
import sys
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.io
import zoo
from jax.flatten_util import ravel_pytree
from safetensors.numpy import load_file, save_file

import varpath as vp


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return types.SimpleNamespace(**runpy.run_path(f"{zoo.ROOT}/examples/{name}.py"))

    yield run
    plt.close("all")


def has_picture(name):
    """Tell whether the saved figure is not blank, and has data on each of its axes."""
    drawn = [axes.has_data() for axes in plt.gcf().axes]
    return bool(drawn) and all(drawn) and plt.imread(f"output/{name}.png").std() > 0.05


def test_empty_axes_are_no_picture(run):
    figure, (left, right) = plt.subplots(1, 2)
    Path("output").mkdir()
    for axes, expected in ((left, False), (right, True)):
        axes.plot([0, 1])
        figure.savefig("output/test.png")
        assert has_picture("test") == expected


def test_every_example_has_a_test():
    files, index = [*zoo.ROOT.glob("examples/*.py")], (zoo.ROOT / "examples/README.md").read_text()
    assert all(f"test_{file.stem}" in globals() and file.name in index for file in files)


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
    assert it.params["body_1"]["kernel"].shape == (48, 32)
    assert it.metrics["accuracy"] > 0.9
    zoo.assert_same(it.restored, it.metrics)
    output = capsys.readouterr().out
    assert output.count("gradient norms: /body_0") == 5
    assert f"6,570 weights, accuracy {retrained:.1%}" in output
    assert f"5,018 weights, accuracy {it.metrics['accuracy']:.1%}" in output


def test_eval_metrics(run):
    with pytest.warns(vp.VarpathWarning, match="cut short"):
        it = run("eval_metrics")
    assert it.run["step"].tolist() == list(range(120))
    assert len(it.log.read_text().splitlines()) == 145 + 13
    assert it.run["grad/blocks"].shape == (120, 8)
    assert np.isfinite(it.run["accuracy"]).sum() == 12
    assert it.run["accuracy"][-1] > 0.9
    it.log.unlink()
    it.checkpoint.unlink()
    it.train(until=120)
    assert not vp.diff(vp.read_columns(it.log, by="step"), it.run)  # As if never interrupted.
    assert has_picture("eval_metrics")


def test_recycle_units(run):
    it = run("recycle_units")
    np.testing.assert_allclose(it.history[0, 0], it.history[0, 1], atol=0.02)  # The same start.
    (plain, _), (recycled, accuracy) = it.history[-10:].mean((0, 2))
    assert recycled < plain
    assert accuracy > 0.9
    assert has_picture("recycle_units")


def test_equinox_finetune(run):
    it = run("equinox_finetune")
    zoo.assert_same(it.ten.layers[0], it.five.layers[0])
    zoo.assert_same(it.grown.layers[1].weight[:5], it.five.layers[1].weight)
    assert it.accuracy(it.five) < 0.5 < 0.9 < it.accuracy(it.ten)


def check_lora(it, layers):
    assert it.losses[-1] < it.losses[0]
    names = [f"/model.layers.{i}.self_attn.{p}_proj.weight" for i in range(layers) for p in "qv"]
    assert it.changes == vp.Diff(value=tuple(sorted(names)))
    assert len(load_file("output/adapter.safetensors")) == 4
    zoo.assert_same(it.exported, it.conversion.export(it.tuned, dtype=jnp.bfloat16))
    original = load_file(it.folder / "model.safetensors")
    zoo.assert_same(it.conversion.export(it.model, dtype=jnp.bfloat16), original)


@pytest.fixture
def tiny_llama(tmp_path):
    config = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 3, "vocab_size": 16}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 0}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ["<|im_end|>", "?", "Paris", "of", "course", "my", "friend", "!", ","]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    shapes = {"input_layernorm": (8,), "post_attention_layernorm": (8,), "mlp.down_proj": (8, 12)}
    shapes |= {f"mlp.{p}_proj": (12, 8) for p in ("gate", "up")}
    shapes |= {f"self_attn.{p}_proj": (4 if p in "kv" else 8, 8) for p in "qkvo"}
    shapes = {f"layers.{i}.{name}": shape for i in range(3) for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (16, 8), "norm": (8,)}
    tensors = {
        f"model.{name}.weight": np.asarray(0.3 * zoo.normal(seed, *shape), jnp.bfloat16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_lora(run, tiny_llama):
    check_lora(run("lora", tiny_llama), layers=3)


def check_pruned_checkpoint(it):
    """The saved folder has the chosen neurons, and a config that counts them."""
    original = load_file(it.folder / "model.safetensors")
    saved = load_file(it.pruned / "model.safetensors")
    name, kept = "model.layers.2.mlp.down_proj.weight", np.asarray(it.choices["by activation"][2])
    assert saved.keys() == original.keys()
    zoo.assert_same(saved[name], original[name][:, kept])
    config = json.loads((it.pruned / "config.json").read_text())
    assert config["intermediate_size"] == len(kept) == it.HIDDEN * 3 // 4


def test_prune_language_model(run, tiny_llama):
    it = run("prune_language_model", tiny_llama)
    check_pruned_checkpoint(it)
    rebuilt = run("prune_language_model", it.pruned.rename("first"))
    expected = pytest.approx(it.perplexities["by activation"], rel=1e-5)
    assert rebuilt.perplexities["whole model"] == expected != it.perplexities["whole model"]


def test_hypernetwork(run):
    it = run("hypernetwork")
    assert it.error < it.baseline / 5
    assert all("/Dense_" in path for path in it.view.slices)

    @jax.jit
    def one(params, image):
        vector = it.encoder.apply(params["encoder"], image)
        output = it.painter.apply(it.view.unflatten(vector, params["shared"]), it.grid)
        return jnp.mean((output - image) ** 2), output

    slope = jax.jit(jax.grad(one, has_aux=True))
    grads, outputs = zip(*(slope(it.params, image) for image in it.unseen), strict=True)
    np.testing.assert_allclose(it.redrawn, np.stack(outputs), atol=1e-5)
    batched = jax.jit(jax.grad(it.loss))(it.params, it.unseen)
    chex.assert_trees_all_close(batched, jax.tree.map(lambda *g: sum(g) / 64, *grads), atol=1e-5)
    assert zoo.norm64(batched) > 1e-3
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
    params_only = vp.transfer(it.model.init(jax.random.key(2), it.x), it.first, where="/params")
    assert not jnp.allclose(it.predict(params_only), it.predict(it.first), atol=1)
    assert vp.diff(it.first, params_only).value == (
        "/batch_stats/norm/mean",
        "/batch_stats/norm/var",
    )
    scipy.io.savemat("other.mat", {"vector": it.a, "fingerprint": "of another model"})
    with pytest.raises(ValueError, match="other paths"):
        it.load("other.mat")
    assert has_picture("mode_connectivity")


def test_remove_units(run, capsys):
    it = run("remove_units")
    stream, inner, _ = map(np.asarray, it.kept.values())
    large, cut = (state.opt_state[0].nu["Conv_1"]["kernel"] for state in (it.large, it.cut))
    zoo.assert_same(cut, large[:, :, stream][..., inner])
    norms = (np.float64(it.large.params["Conv_2"]["kernel"]) ** 2).sum((0, 1, 3))
    assert set(inner.tolist()) == set(np.argsort(norms)[-12:].tolist())
    assert it.small.step == 300
    assert it.small_accuracy(it.small) > 0.95
    shapes = [it.small.params[f"Conv_{i}"]["kernel"].shape[2:] for i in range(5)]
    assert shapes == [(1, 16), (16, 12), (12, 16), (16, 8), (8, 16)]
    assert capsys.readouterr().out.count(" ms") == 6


def test_align_units(run):
    it = run("align_units")
    before, after = it.curves.values()
    assert after[-1] == pytest.approx(before[-1], rel=1e-2)  # It is still the same function.
    assert max(after) < max(before) / 3
    assert has_picture("align_units")


@pytest.mark.download
@pytest.mark.filterwarnings("default")  # The hub's client has warnings of its own.
def test_load_pretrained(run):
    it = run("load_pretrained")
    assert it.difference < 1e-4
    assert not it.mask.all()
    assert not vp.diff(it.params, it.redrawn, where=~(it.top & "kernel"))
    assert len(vp.diff(it.params, it.redrawn).value) == 6


@pytest.mark.download
@pytest.mark.filterwarnings("default")
def test_lora_on_real_weights(run):
    it = run("lora")
    assert it.before.startswith("The capital of France is Paris.")
    assert it.after == "Paris, of course, my friend!"
    check_lora(it, layers=30)


@pytest.mark.download
@pytest.mark.filterwarnings("default")
def test_prune_language_model_on_real_weights(run):
    it = run("prune_language_model")
    whole, by_activation, by_weight_norm, at_random = it.perplexities.values()
    assert whole < by_activation < 1.3 * whole
    assert min(by_weight_norm, at_random) > 2 * by_activation
    check_pruned_checkpoint(it)
