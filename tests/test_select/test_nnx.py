"""NNX's filters as selectors, and selectors as NNX's filters."""

import jax.numpy as jnp
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

FILTERS = [
    nnx.Not(nnx.Param),
    nnx.All(nnx.Param, nnx.PathContains("head")),
    nnx.Any(nnx.BatchStat, nnx.PathContains("bias")),
    nnx.PathContains(0),
    nnx.filterlib.PathIn(("layers", 0, "kernel")),
    nnx.WithTag("default"),
    nnx.Not("default"),
    nnx.OfType(nnx.RngCount),
    nnx.All(lambda path, variable: path[-1] == "scale"),
    nnx.Everything(),
    nnx.Nothing(),
    ...,
    (nnx.BatchStat, nnx.PathContains("head")),
]


def paths(tree, where=None):
    return sorted(path for path, _ in vp.flatten_with_paths(tree, where=where))


@pytest.mark.parametrize("name", ["nnx_module", "nnx_state"])
@pytest.mark.parametrize("where", FILTERS, ids=range(len(FILTERS)))
def test_a_filter_selects_what_nnx_would(tree, where):
    assert paths(tree, where) == paths(nnx.state(zoo.make("nnx_module"), where))


def test_resetting_all_but_the_parameters_keeps_them():
    model, fresh = zoo.Net(0), zoo.Net(1)
    result = vp.reset(model, nnx.Not(nnx.Param), fresh)
    assert not vp.diff(result, model, where=nnx.Param)
    assert not vp.diff(result, fresh, where=~vp.Selector(nnx.Param))


def test_a_filter_that_matches_nothing_is_an_error():
    typo = nnx.All(nnx.Param, nnx.PathContains("haed"))
    with pytest.raises(vp.NoMatchError, match=r"(?s)haed.*optional\("):
        paths(zoo.make("nnx_module"), typo)
    assert paths(zoo.make("nnx_module"), vp.optional(typo)) == []


def test_a_selector_given_to_nnx_leads_to_nnx_filter():
    with pytest.raises(vp.VarpathError, match=r"nnx_filter\(model, where\)"):
        nnx.state(zoo.make("nnx_module"), vp.Selector("kernel"))


def test_nnx_filter_serves_state_split_and_wrt():
    model = zoo.Net()
    trained = vp.nnx_filter(model, "layers/0")
    assert {trained: 1}[vp.nnx_filter(zoo.Net(1), "layers/0")] == 1
    expected = ["/layers/0/bias", "/layers/0/kernel"]
    assert paths(nnx.state(model, trained)) == paths(nnx.split(model, trained, ...)[1]) == expected
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=trained)

    @nnx.jit
    def step(model, optimizer):
        loss = lambda model: jnp.sum(model(zoo.normal(0, 5, 3)) ** 2)  # noqa: E731
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, trained))(model))

    step(model, optimizer)
    changed = vp.diff(model, zoo.Net(), where=nnx.Param).value
    assert "/layers/0/kernel" in changed
    assert set(changed) <= set(expected)


@pytest.mark.parametrize("typo", ["kernle", nnx.PathContains("kernle")])
def test_a_typo_in_nnx_filter_raises_at_once(typo):
    with pytest.raises(vp.NoMatchError, match="kernle"):
        vp.nnx_filter(zoo.make("nnx_module"), typo)


def test_a_shared_variable_passes_by_either_path():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    assert paths(nnx.state(model, vp.nnx_filter(model, "1/kernel"))) == ["/layers/0/kernel"]
    assert paths(model, nnx.PathContains(1)) == ["/layers/1/bias"]


def test_part_of_a_variable_makes_no_filter():
    with pytest.raises(vp.MismatchError, match="/v: only some"):
        vp.nnx_filter({"v": nnx.Param({"a": 1.0, "b": 1.0})}, "a")
