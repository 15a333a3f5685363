"""What an NNX model shares stays shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp


class Tied(nnx.Module):
    def __init__(self, seed=0, whole=False):
        self.a = nnx.Linear(3, 3, rngs=nnx.Rngs(seed))
        self.b = self.a if whole else nnx.Linear(3, 3, rngs=nnx.Rngs(seed + 10))
        self.b.kernel = self.a.kernel


TIES = [("/a/kernel", "/b/kernel")]
KERNEL = np.arange(9, dtype="float32").reshape(3, 3)


def through_a_vector(model, base):
    view = vp.FlatView(model, "kernel", ties=TIES)
    return view.unflatten(2 * view.flatten(model), base)


REBUILDS = {
    "tree_map": lambda m: vp.tree_map(lambda x: x + 1, m),
    "tree_map of two": lambda m: vp.tree_map(jnp.add, m, Tied(1)),
    "tree_map in part": lambda m: vp.tree_map(
        jnp.zeros_like, m, where=vp.along([0], {"kernel": 0})
    ),
    "with path": lambda m: vp.tree_map_with_path(lambda _, x: x + 1, m, where="kernel"),
    "select": lambda m: vp.select(m, "kernel"),
    "combine": lambda m: vp.combine(*vp.partition(m, "bias")),
    "update": lambda m: vp.update(m, {"/a/bias": jnp.ones(3)}),
    "reset": lambda m: vp.reset(m, "kernel", Tied(1)),
    "reset from a state": lambda m: vp.reset(m, "kernel", nnx.state(Tied(1))),
    "take": lambda m: vp.take(m, [0, 2], {None: -1}),
    "from_json": lambda m: vp.from_json(vp.to_json(Tied(1)), m),
    "from a state's json": lambda m: vp.from_json(vp.to_json(nnx.state(Tied(1))), m),
    "unflatten": lambda m: through_a_vector(m, None),
    "unflatten on a base": lambda m: through_a_vector(m, m),
    "destructure": lambda m: (lambda v, back: back(v))(*vp.destructure(m, ties=TIES)),
    "destructure untied": lambda m: (lambda v, back: back(v))(*vp.destructure(m, "/b")),
    "map of one path": lambda m: vp.tree_map(jnp.zeros_like, m, where="/a"),
    "update of one path": lambda m: vp.update(m, {"/b/kernel": KERNEL}),
    "reset of one path": lambda m: vp.reset(m, "/b", Tied(1)),
    "reset when": nnx.jit(lambda m: vp.reset(m, "/b", Tied(1), when=m.a.bias[0] == 0)),
    "reinit": lambda m: vp.reinit(m, "kernel", jax.random.normal, jax.random.key(0)),
    "inside nnx.jit": nnx.jit(lambda m: vp.tree_map(jnp.sin, m, where="kernel")),
    "load": lambda m: vp.Conversion([("w", "/a/kernel")]).load(m, {"w": KERNEL}, where="kernel"),
}


@pytest.mark.parametrize("rebuild", REBUILDS.values(), ids=REBUILDS)
def test_a_shared_variable_stays_one(rebuild):
    model = Tied()
    result = rebuild(model)
    assert result.a.kernel is result.b.kernel
    assert result.a.kernel is not model.a.kernel
    assert not vp.diff(model, Tied())


@pytest.mark.parametrize("layer", "ab")
def test_a_source_for_one_path_fills_both(layer):
    model = vp.transfer(Tied(), {layer: {"kernel": KERNEL}}, where="kernel")
    assert model.a.kernel is model.b.kernel
    np.testing.assert_array_equal(model.b.kernel[...], KERNEL)


def test_a_shared_module_stays_one():
    model = vp.transfer(Tied(whole=True), nnx.state(Tied(1, whole=True)))
    assert model.a is model.b
    assert not vp.diff(model, Tied(1, whole=True))


def test_a_selector_acts_on_the_variable():
    model = Tied()
    assert list(vp.to_dict(model, where="/b", sep="/")) == ["a/kernel", "b/bias", "b/kernel"]
    assert list(vp.to_dict(model, where=~vp.Selector("/b"), sep="/")) == ["a/bias"]
    assert vp.size(model, where=vp.Selector("/a") & "/b") == 9
    row_and_column = vp.along([0], {"/a/kernel": 0}) | vp.along([0], {"/b/kernel": 1})
    assert vp.size(model, where=row_and_column) == 5
    drawn = [vp.reinit(model, x, jax.random.normal, jax.random.key(0)) for x in ("/a", "/b")]
    assert not vp.diff(*drawn, where="kernel")


def test_the_vector_has_it_once():
    assert vp.FlatView(Tied()).fingerprint == vp.FlatView(Tied(), ties=TIES).fingerprint
    zoo.assert_same(vp.FlatView(Tied()).flatten(nnx.state(Tied())), vp.destructure(Tied())[0])
    assert vp.FlatView(Tied()).size == 15


def kernels(a, b):
    return {"a": {"kernel": a}, "b": {"kernel": b}}


@pytest.mark.parametrize(
    "call",
    [
        lambda m, source: vp.transfer(m, source, where="kernel").b.kernel[...],
        lambda m, source: vp.reset(m, "kernel", source).b.kernel[...],
        lambda m, source: vp.tree_map(lambda _, x: x, m, source, where="kernel").b.kernel[...],
        lambda m, source: vp.FlatView(m, "kernel").flatten(source).reshape(3, 3),
    ],
)
def test_two_values_are_refused_unless_they_are_equal_or_traced(call):
    with pytest.raises(vp.MismatchError, match=r"(?s)/b/kernel: is one variable.*to_dict"):
        call(Tied(), kernels(KERNEL, -KERNEL))
    np.testing.assert_array_equal(call(Tied(), kernels(KERNEL, KERNEL.copy())), KERNEL)
    traced = jax.jit(lambda source: call(Tied(), source))(kernels(KERNEL, -KERNEL))
    np.testing.assert_array_equal(traced, KERNEL)


def test_a_conversion_refuses_to_part_one_and_exports_it_once():
    both = vp.Conversion([("{layer}", "/{layer}/kernel")])
    with pytest.raises(vp.MismatchError, match="/b/kernel: is one variable with /a/kernel"):
        both.load(Tied(), {"a": KERNEL, "b": -KERNEL}, where="kernel")
    assert list(vp.Conversion([("w", "/a/kernel")]).export(Tied(), where="kernel")) == ["w"]


def test_equal_values_alone_share_nothing():
    value = jnp.ones(2)
    first, second = vp.tree_map(abs, [nnx.Param(value), nnx.Param(value)])
    assert first is not second


class TiedLinears(nnx.Module):
    def __init__(self):
        self.a = nnx.Param(jnp.arange(6.0).reshape(2, 3))
        self.b = self.a


def test_a_shared_variable_counts_once():
    model, squares = TiedLinears(), np.arange(6.0).reshape(2, 3) ** 2
    assert vp.size(model) == vp.size(nnx.state(model)) == vp.size(model, where="b") == 6
    assert vp.summarize(model) == vp.summarize(nnx.state(model))
    assert vp.l2_norm(model, squared=True) == 55
    assert vp.group_norms(model, 1, squared=True) == {"/a": 55, "/b": 55}
    assert vp.group_stats(model, 0, "zeros")[""]["zeros"] == 1
    assert vp.l2_norm(model, squared=True, keep={...: 0}).tolist() == squares.sum(1).tolist()
    assert vp.size(model, where=vp.along([0], {"a": 0}) | vp.along([0], {"b": 1})) == 4
    assert vp.size(model, where=vp.along([0], {"a": 0}) | "b") == 6
