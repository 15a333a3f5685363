import json
from collections.abc import Iterator

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp
from varpath import var_util


@flax.struct.dataclass
class Info:
    average_entropy: jax.Array
    input_norms: jax.Array


class Mixture(nn.Module):
    """Three Gaussians' responsibilities for inputs with four features."""

    @nn.compact
    def __call__(self, x):
        means = self.param("means", nn.initializers.normal(1.0), (3, 4))
        logprecs = self.param("logprecs", nn.initializers.normal(1.0), (3, 4))
        logp = nn.log_softmax(
            (logprecs - jnp.exp(logprecs) * (x[:, None] - means) ** 2).sum(-1) / 2
        )
        entropy = -(jnp.exp(logp) * logp).sum(-1).mean()
        self.sow("diagnosis", "info", Info(entropy, jnp.linalg.norm(x, axis=-1)))
        return logp


def variables(seed):
    return jax.jit(Mixture().init)(jax.random.key(seed), zoo.normal(seed, 4, 4))


PATHS = [
    "/diagnosis/info/0/average_entropy",
    "/diagnosis/info/0/input_norms",
    "/params/logprecs",
    "/params/means",
]


def test_the_tutorial_through_the_main_api():
    tree, template = variables(0), variables(1)
    assert [path for path, _ in vp.flatten_with_paths(tree)] == PATHS
    tree = vp.tree_map(jnp.ones_like, tree, where="logprecs")
    assert float(vp.l2_norm(tree, where="logprecs", squared=True)) == 12.0
    assert vp.size(tree) == 29
    zoo.assert_same(vp.from_json(vp.to_json(tree), template), tree)
    zoo.assert_same(template, variables(1))


def test_the_tutorial_through_var_util(tmp_path):
    tree, template = variables(0), variables(1)
    assert isinstance(var_util.flatten_with_paths(tree), Iterator)
    assert [path for path, _ in var_util.flatten_with_paths(tree)] == PATHS
    reset = lambda path, x: jnp.ones_like(x) if path.endswith("/logprecs") else x  # noqa: E731
    tree = jax.tree.map(reset, var_util.nested_vars_to_paths(tree), tree)
    assert (dict(var_util.flatten_with_paths(tree))["/params/logprecs"] ** 2).sum() == 12.0
    assert var_util.total_dimensionality(tree) == 29
    var_util.write_pytree_json_file(tmp_path / "v.json", tree)
    for loaded in (
        var_util.parse_pytree_json(var_util.dump_pytree_json(tree), template),
        var_util.parse_pytree_json(vp.to_json(tree), template),
        var_util.read_pytree_json_file(tmp_path / "v.json", template),
    ):
        zoo.assert_same(loaded, jax.device_get(tree))
    zoo.assert_same(template, variables(1))


def test_every_container_round_trips_and_the_main_reader_takes_it_too(name):
    tree, template = zoo.make(name), zoo.make(name, 1)
    text = var_util.dump_pytree_json(zoo.arrays_only(tree))
    for read in (var_util.parse_pytree_json, vp.from_json):
        assert not vp.diff(read(text, template), tree)


@pytest.mark.parametrize("name", ["train_state", "partitioned", "frozen", "namedtuple"])
def test_the_layout_is_flaxs_state_dict(tree):
    def as_array(stored):
        return np.array(stored["data"], stored["dtype"]) if "__array__" in stored else stored

    document = json.loads(var_util.dump_pytree_json(tree), object_hook=as_array)
    np.testing.assert_equal(document, jax.device_get(flax.serialization.to_state_dict(tree)))


def test_the_template_gives_structure_only():
    tree = {
        "w": jnp.ones((2, 2), jnp.bfloat16),
        "n": 3,
        "x": np.nan,
        "s": "NaN",
        "t": [1],
        "more": 1,
    }
    template = {"w": jnp.zeros(7), "n": jnp.zeros(2, "int8"), "x": 0, "s": "", "t": None}
    expected = {"w": np.ones((2, 2), jnp.bfloat16), "n": np.array(3, "int8"), "x": np.nan}
    result = var_util.parse_pytree_json(var_util.dump_pytree_json(tree), template)
    zoo.assert_same(result, expected | {"s": "NaN", "t": {"0": 1}})


@pytest.mark.parametrize(
    ("text", "template", "message"),
    [
        ('{"a": 1}', {"a": 0, "b": 0}, "/b: missing"),
        ('{"0": 1, "1": 2}', [0], "size of the list"),
        ('{"n": 0.5}', {"n": np.int32(0)}, "/n: 0.5 does not fit int32"),
    ],
)
def test_what_does_not_fit_is_refused(text, template, message):
    with pytest.raises(vp.MismatchError, match=message):
        var_util.parse_pytree_json(text, template)


def test_what_flax_cannot_lay_out_is_refused():
    loop = []
    loop.append(loop)
    for tree in (loop, {1: 0, "1": 0}):
        with pytest.raises(vp.FormatError):
            var_util.dump_pytree_json(tree)


def test_pathsep_and_is_leaf():
    tree = {"a/b": (1, 2), "c": [3]}
    is_tuple = lambda node: isinstance(node, tuple)  # noqa: E731
    paths = var_util.nested_vars_to_paths(tree, pathsep=".", is_leaf=is_tuple)
    assert paths == {"a/b": ".a/b", "c": [".c.0"]}
    assert next(var_util.flatten_with_paths(node=tree, is_leaf=is_tuple)) == ("/a~1b", (1, 2))


def test_summarize_shape():
    tree = {"params": {"means": jnp.ones((3, 4))}, "unused": None, "steps": [1], "name": "x"}
    assert var_util.summarize_shape(tree).splitlines() == [
        "params:",
        "  means: (3, 4) dtype=float32",
        "unused: None",
        "steps:",
        "  0: () dtype=int64",
        "name: 'x'",
    ]
    assert var_util.summarize_shape(jnp.ones(2)) == "(2,) dtype=float32"
    assert var_util.summarize_shape(zoo.make("nnx_module").head).splitlines() == [
        "bias: (2,) dtype=float32",
        "kernel: (4, 2) dtype=float32",
    ]
