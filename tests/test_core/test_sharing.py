"""What an NNX model shares stays shared, or there is a warning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


@pytest.mark.parametrize(
    "part",
    [
        lambda m: vp.tree_map(jnp.zeros_like, m, where="/a"),
        lambda m: vp.update(m, {"/b/kernel": KERNEL}),
        lambda m: vp.reinit(m, "kernel", jax.random.normal, jax.random.key(0)),
        lambda m: vp.transfer(
            m, {"a": {"kernel": KERNEL}, "b": {"kernel": -KERNEL}}, where="kernel"
        ),
        lambda m: (lambda v, back: back(v))(*vp.destructure(m)),
    ],
)
def test_parting_a_shared_variable_warns(part):
    with pytest.warns(vp.VarpathWarning, match=r"/b/kernel.*nnx.state\(model\)"):
        result = part(Tied())
    assert result.a.kernel is not result.b.kernel


def test_a_conversion_refuses_to_part_one_and_exports_it_once():
    both = vp.Conversion([("{layer}", "/{layer}/kernel")])
    with pytest.raises(vp.MismatchError, match="/b/kernel: is one variable with /a/kernel"):
        both.load(Tied(), {"a": KERNEL, "b": -KERNEL}, where="kernel")
    assert list(vp.Conversion([("w", "/a/kernel")]).export(Tied(), where="kernel")) == ["w"]


def test_equal_values_alone_share_nothing():
    value = jnp.ones(2)
    first, second = vp.tree_map(abs, [nnx.Param(value), nnx.Param(value)])
    assert first is not second
