"""Real weights. `make test-pretrained` downloads them."""

import json

import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
import pretrained
import pytest
import zoo
from flax import nnx
from jax import export
from safetensors.numpy import load_file, save_file

import varpath as vp

# The hub's client has warnings of its own.
pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("default")]


def test_resnet_loads_and_exports_every_bit():
    file = pretrained.download("timm/resnet18.a1_in1k")
    model, original = pretrained.RESNET.load(pretrained.resnet_template(), file), load_file(file)
    kernel = original["conv1.weight"][:, :, 1, 2].T
    np.testing.assert_array_equal(model["conv1"]["kernel"][1, 2], kernel)
    zoo.assert_same(pretrained.RESNET.export(model), original)


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "One, two, three, four, five,"


def load_resnet():
    file = pretrained.download("timm/resnet18.a1_in1k")
    model = pretrained.RESNET.load(pretrained.resnet_template(), file)
    return pretrained.resnet, model, networks.inputs(2, 96, 96, 3)


def load_smollm():
    model = pretrained.SMOLLM.load(
        pretrained.smollm_template(), pretrained.download(SMOLLM), cast=True
    )
    ids, decode = pretrained.tokens(SMOLLM, TEXT)
    assert decode([pretrained.smollm(model, ids)[-1].argmax()]) == " six"
    return pretrained.smollm, model, ids


def load_gpt():
    name = "distilbert/distilgpt2"
    model = vp.Conversion(pretrained.GPT_RULES).load(
        nnx.eval_shape(pretrained.Gpt), pretrained.download(name)
    )
    ids, decode = pretrained.tokens(name, TEXT)
    assert decode([model(ids)[-1].argmax()]) == " six"
    return pretrained.Gpt.__call__, model, ids


def assert_same_logits(label, actual, expected):
    gap, scale = abs(actual - expected).max(), abs(expected).max()
    print(f"\n{label}: logits of up to {scale:.3g} differ by at most {gap:.2g}")
    assert gap < 1e-4 * scale


@pytest.mark.parametrize(
    ("load", "sizes", "inner"),
    [
        (load_resnet, sorted([64, 128, 256, 512] * 3), "layer././conv1/kernel"),
        (load_smollm, [3, 3, 64, 576, 1536], "gate"),
        (load_gpt, [12, 64, 64, 768, 3072], "up/kernel"),
    ],
)
def test_units_of_a_real_model(load, sizes, inner):
    with jax.default_matmul_precision("highest"):
        fn, model, x = load()
        table, run = vp.find_units(fn, model, x), jax.jit(fn)
        assert sorted(units.size for units in table.values()) == sizes
        orders = networks.shuffles(table, model, np.random.default_rng(0))
        assert_same_logits("permuted", run(vp.take(model, orders, table), x), run(model, x))

        strong, masked = {}, model
        for path, _ in vp.flatten_with_paths(model, where=inner):
            units = table.find(vp.exact(path), -1)
            scores = vp.l2_norm(model, keep=units.outgoing, batch_dims=units.batch_dims)
            strong[units.name] = scores.argsort(-1).argsort(-1) >= units.size // 4
            weak = vp.along(~strong[units.name], units.outgoing, batch_dims=units.batch_dims)
            masked = vp.tree_map(jnp.zeros_like, masked, where=weak)
        cut = vp.take(model, strong, table)
        assert vp.size(cut, where=inner) == vp.size(model, where=inner) * 3 // 4
        assert_same_logits("cut beside masked", run(cut, x), run(masked, x))


def strongest(model, units, count):
    scores = vp.l2_norm(model, keep=units, batch_dims=units.batch_dims)
    return jnp.argsort(-scores)[..., :count]


def test_a_pruned_resnet_is_the_rebuilt_one():
    fn, model, x = load_resnet()
    module = pretrained.Resnet(pretrained.resnet_widths(model))
    variables = pretrained.resnet_variables(model)
    assert_same_logits("as a module", jax.jit(module.apply)(variables, x), jax.jit(fn)(model, x))
    table = vp.find_units(module.apply, variables, x)
    keep = {
        name: strongest(variables, units, units.size * 7 // 8 - i)
        for i, (name, units) in enumerate(table.items())
    }
    cut = vp.take(variables, keep, table)
    widths = {
        path: cut["params"][path.replace("/", ".")]["kernel"].shape[-1] for path in module.widths
    }
    assert len(set(widths.values())) == 12
    actual = jax.jit(vp.take_fn(module.apply, variables, keep, table))(cut, x)
    assert_same_logits("beside rebuilt", actual, jax.jit(pretrained.Resnet(widths).apply)(cut, x))


def test_a_pruned_smollm_is_the_rebuilt_one():
    """Its function reads the widths from its arrays, so it is rebuilt for any that it is given."""
    fn, model, ids = load_smollm()
    table = vp.find_units(fn, model, ids)
    counts = {576: 512, 1536: 1152, 3: 2}  # The residual stream, the neurons, and the heads.
    keep = {
        name: strongest(model, units, counts[units.size])
        for name, units in table.items()
        if units.size in counts
    }
    cut = vp.take(model, keep, table)
    assert cut["blocks"]["q"].shape == (30, 512, 2 * 2 * 64)
    actual = jax.jit(vp.take_fn(fn, model, keep, table))(cut, ids)
    assert_same_logits("beside rebuilt", actual, jax.jit(fn)(cut, ids))


def test_each_layer_of_smollm_drops_its_own_units_and_the_result_loads_again(tmp_path):
    fn, model, ids = load_smollm()
    hidden = vp.find_units(fn, model, ids).find("down", 1)
    keep = jnp.argsort(-vp.l2_norm(model, keep=hidden, batch_dims=1))[:, :1152]
    assert len({frozenset(row) for row in keep.tolist()}) == 30
    cut = vp.take(model, keep, hidden, batch_dims=1)
    tensors = pretrained.SMOLLM.export(cut, dtype=jnp.bfloat16)
    original = load_file(pretrained.download(SMOLLM))
    name = "model.layers.17.mlp.up_proj.weight"
    zoo.assert_same(tensors[name], original[name][np.asarray(keep[17])])
    save_file(tensors, tmp_path / "model.safetensors")
    zoo.assert_same(
        pretrained.SMOLLM.load(pretrained.smollm_template(1152), tmp_path, cast=True), cut
    )


def test_smollm_is_pruned_fine_tuned_decoded_and_exported(tmp_path):
    _, params, prompt = load_smollm()
    decode, prompt = pretrained.smollm_with_cache, np.int32(prompt)[None]
    tree = {"params": params, "cache": pretrained.smollm_cache(1, 16)}
    table = vp.find_units(lambda *args: decode(*args)[0], tree, prompt, 0)
    chosen = {**table.find_all("gate", -1), **table.find_all("blocks/k", -1, size=3)}
    kept = {name: strongest(tree, u, {1536: 1152, 3: 2}[u.size]) for name, u in chosen.items()}

    ids, to_text = pretrained.tokens(SMOLLM, TEXT + " six, seven, eight")
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-4))

    def loss(params, cache, ids):
        logits, _ = decode({"params": params, "cache": cache}, ids[:, :-1], 0)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    def step(state, ids):
        value, grads = jax.value_and_grad(loss)(state["params"], state["cache"], ids)
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return state | {"params": params, "opt_state": opt_state}, value

    shapes = tree | {"opt_state": jax.eval_shape(tx.init, params)}
    small_step = jax.jit(vp.take_fn(step, shapes, kept, table), donate_argnums=0)
    small_decode = vp.take_fn(decode, tree, kept, table)
    state = jax.tree.map(jnp.copy, vp.take(tree, kept, table))
    del tree, params
    state["opt_state"], losses = tx.init(state["params"]), []
    for _ in range(25):
        state, value = small_step(state, ids[None])
        losses.append(float(value))
    params, count = state.pop("params"), 5
    del state

    cache = dict.fromkeys("kv", jnp.zeros((30, 1, prompt.size + count, 2, 64)))
    tokens, start, run = prompt[0].tolist(), 0, jax.jit(small_decode)
    for _ in range(count):
        logits, cache = run({"params": params, "cache": cache}, np.int32([tokens[start:]]), start)
        tokens, start = [*tokens, int(logits[0, -1].argmax())], len(tokens)
    generated = tokens[-count:]
    print(f"\nloss {losses[0]:.3g}, then {losses[-1]:.3g}; it goes on with {to_text(generated)!r}")
    assert to_text(generated) == " six, seven, eight"

    weights, structure = jax.tree.flatten(params)

    def served(weights, cache, ids, start):
        return small_decode({"params": structure.unflatten(weights), "cache": cache}, ids, start)

    arguments = weights, cache, prompt, np.int32(0)
    symbols = None, "_, batch, room, _, _", "batch, length", None
    specs = export.symbolic_args_specs(arguments, symbols, constraints=["room >= length"])
    (tmp_path / "model.jax").write_bytes(export.export(jax.jit(served))(*specs).serialize())
    np.savez(tmp_path / "weights.npz", *weights)
    script, prompts = zoo.ROOT / "tests/processes/generate_from_export.py", prompt.tolist() * 2
    assert json.loads(zoo.python(script, prompts, count, cwd=tmp_path)) == [generated] * 2


GPT = vp.Conversion(pretrained.GPT_RULES, optional_prefix="transformer.")


def test_gpt_loads_into_a_classifier_with_or_without_the_prefix():
    original = load_file(pretrained.download("distilbert/distilgpt2"))
    bare = {name.removeprefix("transformer."): tensor for name, tensor in original.items()}
    assert not bare.keys() & original.keys()
    build, new = pretrained.GptClassifier, vp.Selector("head|drop")
    first, second = (
        GPT.load(nnx.eval_shape(build), x, where=~new, init=build) for x in (original, bare)
    )
    zoo.assert_same(first, second)
    _, language_model, ids = load_gpt()
    vp.assert_close(first, language_model, where=~new, rtol=0, atol=0)
    vp.assert_close(first, build(), where=new)
    assert not np.array_equal(first(ids), first(ids))  # Dropout has its keys.


@pytest.mark.parametrize(("max_shard_bytes", "files"), [(10**9, 1), (160 * 10**6, 3)])
def test_gpt_is_saved_as_it_came(tmp_path, max_shard_bytes, files):
    file = pretrained.download("distilbert/distilgpt2")
    GPT.save(load_gpt()[1], tmp_path, like=file, max_shard_bytes=max_shard_bytes)
    shards = list(map(load_file, tmp_path.glob("*.safetensors")))
    assert len(shards) == files
    original = load_file(file)
    assert "transformer.h.5.attn.bias" in original
    zoo.assert_same({name: shard[name] for shard in shards for name in shard}, original)
