"""An object that hides arrays is filled and checked, or refused. It is never passed over."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp


@dataclasses.dataclass
class Data:
    w: object
    note: str = "text"


@dataclasses.dataclass(slots=True)
class Slotted:
    w: object


class Dict(dict):
    pass


class List(list):
    pass


class Opaque(nnx.Module, pytree=False):
    def __init__(self, w):
        self.w = nnx.Param(w)

    def __call__(self, x):
        return x * self.w


HIDERS = {
    "dataclass": Data,
    "slots": Slotted,
    "dict subclass": lambda w: Dict(w=w),
    "list subclass": lambda w: List([{"w": w}]),
    "namespace": lambda w: types.SimpleNamespace(inner=types.SimpleNamespace(w=w)),
    "nnx": Opaque,
    "ref": jax.new_ref,
}
hiders = pytest.mark.parametrize("hide", HIDERS.values(), ids=HIDERS)
MEASURES = [
    vp.size,
    vp.l2_norm,
    vp.summarize,
    vp.FlatView,
    lambda tree: vp.group_norms(tree, 1),
    lambda tree: vp.group_stats(tree, 1),
    lambda tree: vp.select(tree, vp.floating),
    lambda tree: vp.Conversion([("x", "/x")]).export(tree),
]


@hiders
@pytest.mark.parametrize("measure", MEASURES)
def test_what_would_skip_hidden_arrays_says_how_to_register_them(hide, measure):
    with pytest.raises(vp.FormatError, match=r"(?s)/m: a value of type.*register_dataclass"):
        measure({"m": hide(jnp.ones(3)), "x": jnp.ones(1)})


def test_what_holds_no_arrays_is_harmless():
    cycle = types.SimpleNamespace(rate=0.1, scale=np.float32(2), dtype=jnp.float32)
    cycle.me = cycle
    table = jnp.ones(2)
    others = [
        Data(0.5),
        Dict(a=1),
        cycle,
        jax.nn.relu,
        lambda: table,
        functools.partial(max, table),
    ]
    tree = {"others": [*others, jax.make_mesh((1,), ("x",)), b"bytes"], "x": jnp.full(1, 2.0)}
    assert (vp.size(tree), vp.l2_norm(tree), vp.FlatView(tree).size) == (1, 2, 1)
    assert vp.transfer(tree, {"x": jnp.ones(1)})["others"] == tree["others"]


@pytest.mark.parametrize("hide", list(HIDERS.values())[:-1], ids=list(HIDERS)[:-1])
def test_a_selector_that_would_reach_inside_is_refused(hide):
    tree = {"m": hide(jnp.ones(3)), "x": {"w": jnp.ones(1)}}
    for where in ("w", ~vp.Selector("w"), jax.Array):
        with pytest.raises(vp.FormatError, match="/m: "):
            vp.tree_map(abs, tree, where=where)
    assert vp.size(tree, where="/x/w") == vp.size(tree, where=vp.Selector("w") & "x") == 1


def test_an_nnx_filter_that_would_reach_inside_is_refused():
    with pytest.raises(vp.FormatError, match="pytree=False"):
        vp.mask([Opaque(jnp.ones(1)), nnx.Param(1.0)], nnx.All(nnx.Param))


@hiders
def test_loading_into_one_is_checked_or_refused(hide):
    tree = {"m": hide(jnp.ones(3)), "x": 1.0}
    for load in (vp.transfer, lambda tree, source: vp.reset(tree, None, source)):
        fresh = {"m": hide(jnp.zeros(3)), "x": 0.0}
        if isinstance(fresh["m"], jax.Ref):
            with pytest.raises(vp.MismatchError, match="(?s)/m: .*mutable reference"):
                load(tree, fresh)
            continue
        assert load(tree, fresh)["m"] is fresh["m"]
        for wrong in ({"m": hide(jnp.zeros(4))}, {"m": abs}, {"m": {"w": jnp.zeros(3)}}, {}):
            with pytest.raises(vp.MismatchError, match="/m: "):
                load(tree, wrong | {"x": 0.0})
    assert vp.transfer(tree, {"x": 0.0}, allow_missing=True) == tree | {"x": 0.0}
    with pytest.raises(vp.MismatchError, match="out of JAX's sight"):
        vp.transfer(tree, {"m": {"w": 1}, "x": 0.0}, allow_missing=True, allow_extra=True)


@pytest.mark.parametrize("hide", [Opaque, jax.new_ref])
@pytest.mark.parametrize("text", ["{}", '{"m": null}', '{"m": {"w": [0, 0, 0]}}'])
def test_json_does_not_take_one_for_a_function(hide, text):
    with pytest.raises(vp.MismatchError, match="/m: .*out of JAX's sight"):
        vp.from_json(text, {"m": hide(jnp.ones(3))})


def test_a_view_that_is_shown_one_refuses_it():
    with pytest.raises(vp.MismatchError, match="/m: extra"):
        vp.FlatView({"x": 1.0}).flatten({"m": Data(jnp.ones(1)), "x": 1.0})


@pytest.mark.parametrize("hide", [Data, Slotted, lambda w: Dict(w=w)])
def test_diff_compares_them_field_by_field(hide):
    ones = {"m": hide(jnp.ones(3))}
    assert not vp.diff(ones, {"m": hide(jnp.ones(3))})
    assert not vp.diff([hide(float("nan"))], [hide(float("nan"))])
    assert vp.diff(ones, {"m": hide(jnp.zeros(3))}, where="w") == vp.Diff(value=("/m/w",))
    assert vp.diff([hide(float("nan"))], [hide(1.0)]) == vp.Diff(value=("/0/w",))
    assert vp.diff([hide(0.5)], [hide(1.0)]) == vp.Diff(value=("/0",))


@pytest.mark.parametrize("hide", [Opaque, jax.new_ref])
def test_diff_refuses_what_json_cannot_open_either(hide):
    with pytest.raises(vp.FormatError, match="/0: "):
        vp.diff([hide(jnp.ones(2))], [hide(jnp.ones(2))])


MASKED = np.ma.array([3, 100], mask=[False, True], dtype="float32")


@pytest.mark.parametrize(
    "use",
    [
        vp.l2_norm,
        vp.destructure,
        lambda tree: vp.group_stats(tree, 0),
        lambda tree: vp.diff(tree, [np.zeros(2, "float32")]),
        lambda tree: vp.transfer([jnp.zeros(2)], tree),
        lambda tree: vp.FlatView([jnp.zeros(2)]).unflatten(tree[0]),
        lambda tree: vp.stack(tree, r"(\d)", "all"),
        lambda tree: vp.Conversion([("w", "/0")]).load([jnp.zeros(2)], {"w": tree[0]}),
    ],
)
def test_the_hidden_values_of_a_masked_array_are_never_used(use):
    with pytest.raises(vp.MismatchError, match="masked array"):
        use([MASKED])


def test_a_masked_array_with_nothing_masked_is_an_array():
    assert vp.l2_norm([np.ma.array([3.0, 4.0])]) == 5
    zoo.assert_same(vp.take([MASKED], [1], {None: 0})[0].mask, np.array([True]))


@pytest.mark.parametrize("fill", [lambda t, fresh: vp.reset(t, "kernel", fresh), vp.transfer])
def test_a_reference_is_not_shared_with_its_source(fill):
    with pytest.raises(vp.VarpathError, match=r"with_vars\(model, ref=False\)"):
        fill({"kernel": jax.new_ref(jnp.ones(2))}, {"kernel": jax.new_ref(jnp.zeros(2))})
    if not hasattr(nnx, "with_vars"):
        return
    model, fresh = (nnx.with_vars(nnx.Linear(2, 2, rngs=nnx.Rngs(i)), ref=True) for i in (0, 1))
    with pytest.raises(vp.VarpathError, match="with_vars"):
        fill(model, fresh)
    result = fill(*(nnx.with_vars(each, ref=False) for each in (model, fresh)))
    np.testing.assert_array_equal(result.kernel[...], fresh.kernel[...])


@pytest.mark.parametrize("fill", [lambda t, fresh: vp.reset(t, "kernel", fresh), vp.transfer])
def test_a_hijax_variable_is_not_shared_with_its_source(fill):
    if not hasattr(nnx, "with_vars"):
        pytest.skip("This Flax has no hijax variables.")
    model, fresh = (nnx.with_vars(nnx.Linear(2, 2, rngs=nnx.Rngs(i)), hijax=True) for i in (0, 1))
    with pytest.raises(vp.MismatchError, match="hijax=False"):
        fill(model, fresh)
    result = fill(*(nnx.with_vars(each, ref=False, hijax=False) for each in (model, fresh)))
    np.testing.assert_array_equal(result.kernel[...], fresh.kernel[...])


@dataclasses.dataclass
class Unregistered:
    kernel: jax.Array


@pytest.mark.parametrize("model", [zoo.MLP(), Unregistered(jnp.ones(2))])
@pytest.mark.parametrize(
    "measure",
    [vp.l2_norm, vp.size, vp.summarize, vp.destructure, lambda tree: vp.group_norms(tree, 1)],
)
def test_an_object_that_is_no_pytree_does_not_measure_zero(model, measure):
    with pytest.raises(vp.FormatError, match="is not a pytree"):
        measure(model)


@pytest.mark.parametrize("measure", [vp.l2_norm, vp.size, vp.summarize, vp.FlatView])
def test_a_leaf_that_only_looks_like_an_array_does_not_measure_zero(measure):
    tree = {"ref": jax.new_ref(jnp.ones(2)), "rest": [jnp.ones(2), np.float32, np.str_("text")]}
    with pytest.raises(vp.FormatError, match=r"arrays:\n  /ref: a value of type Ref\nConvert"):
        measure(tree)
    assert measure(tree, where="rest")
