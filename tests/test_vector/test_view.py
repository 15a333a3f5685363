import copy
import pickle

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import zoo
from flax import nnx
from hypothesis import given, settings
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import varpath as vp


def test_every_tree_round_trips_and_agrees_with_ravel_pytree(tree, strict):
    vector, restructure = vp.destructure(tree)
    zoo.assert_same(vector, ravel_pytree(zoo.floats(tree))[0])
    zoo.assert_same(restructure(vector), tree)
    zoo.assert_same(restructure.view.unflatten(vector, tree), tree)
    zoo.assert_same(jax.tree.leaves(restructure.view.unflatten(vector)), zoo.floats(tree))


def test_a_restructure_passes_into_and_out_of_jit(tree):
    vector, restructure = vp.destructure(tree, "head")

    @jax.jit
    def double(vector, restructure):
        return zoo.arrays_only(restructure(2 * vector)), restructure

    doubled, returned = double(vector, restructure)
    floating = vp.Selector("head") & (lambda _, leaf: bool(zoo.floats(leaf)))
    zoo.assert_same(doubled, zoo.arrays_only(vp.tree_map(lambda x: 2 * x, tree, where=floating)))
    zoo.assert_same(returned(vector), tree)
    assert repr(returned).startswith("Restructure(FlatView(size=")


def test_flags_stay_static_under_jit():
    model = eqx.nn.Sequential(
        [eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)]
    )
    vector, restructure = vp.destructure(model, jax.Array)
    output = jax.jit(lambda v, r: r(v)(jnp.ones(2)))(vector, restructure)
    np.testing.assert_allclose(output, model(jnp.ones(2)), rtol=1e-6)


DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int32", "bool"]


@settings(max_examples=40)
@given(zoo.trees(zoo.bit_patterns(DTYPES).map(jnp.asarray), max_leaves=5))
def test_random_trees_round_trip_bit_for_bit(tree):
    view = vp.FlatView(tree)
    zoo.assert_same(view.unflatten(view.flatten(tree), tree), tree)


@settings(max_examples=25)
@given(zoo.trees(zoo.bit_patterns(["float32"]).map(jnp.asarray), max_leaves=5))
def test_random_float_trees_agree_with_ravel_pytree(tree):
    zoo.assert_same(vp.destructure(tree)[0], ravel_pytree(tree)[0])


@pytest.mark.parametrize("other", [None, "float32"])
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_small_float_survives(name, other):
    dtype = np.dtype(getattr(jnp, name))
    values = jnp.asarray(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype))
    tree = [values, jnp.ones(1, other or dtype)]
    vector, restructure = vp.destructure(tree)
    zoo.assert_same(restructure(vector), tree)


def test_counters_keys_and_functions_are_left_out_and_returned_untouched():
    others = [jnp.int32(2**24 + 1), jax.random.PRNGKey(7), jax.random.key(7), abs, np.int64(2**40)]
    view = vp.FlatView([jnp.ones(2), others])
    assert view.slices == {"/0": slice(0, 2)}
    assert all(map(lambda a, b: a is b, view.unflatten(np.zeros(2), [0, others])[1], others))
    assert view.unflatten(np.zeros(2))[1] == [None] * 5


@pytest.mark.parametrize(
    ("leaves", "expected"),
    [
        (["bfloat16"], "bfloat16"),
        (["float8_e4m3fn"], "float8_e4m3fn"),
        (["float8_e4m3fn", "float32"], "float32"),
        (["float8_e4m3fn", "float8_e5m2"], "float16"),
        (["float8_e5m2", "bfloat16"], "bfloat16"),
        (["float16", "bfloat16"], "float32"),
        (["complex64", "bfloat16"], "complex64"),
        ([], "float32"),
    ],
)
def test_the_default_dtype_is_the_narrowest_that_is_exact(leaves, expected):
    assert vp.FlatView([np.ones(1, getattr(jnp, name)) for name in leaves]).dtype.name == expected


def test_leaves_get_their_own_dtype_back_unless_cast_is_off():
    view = vp.FlatView([jnp.ones(2, jnp.bfloat16), jnp.full(1, 0.5), 0.25], dtype=jnp.float32)
    zoo.assert_same(
        view.unflatten(jnp.ones(4)), [jnp.ones(2, jnp.bfloat16), jnp.full(1, 1.0), jnp.asarray(1.0)]
    )
    mask = view.unflatten(jnp.arange(4) > 0, cast=False)
    zoo.assert_same(mask, [jnp.array([False, True]), jnp.array([True]), jnp.array(True)])
    assert view.flatten(mask).tolist() == view.flatten(view.unflatten([0, 1, 1, 1])).tolist()


def test_float64_leaves_are_never_narrowed_silently():
    tree = {"w": np.array([0.1])}
    with pytest.raises(vp.MismatchError, match=r"(?s)/w: float64.*x64.*dtype="):
        vp.FlatView(tree)
    with pytest.raises(vp.MismatchError, match="/w: expected float32 .*, found float64"):
        vp.FlatView({"w": jnp.ones(1)}).flatten(tree)
    with pytest.raises(vp.MismatchError, match="wider dtype="):
        vp.FlatView({"w": jnp.ones(1, jnp.bfloat16)}).flatten({"w": jnp.ones(1)})
    zoo.assert_same(vp.destructure(tree, dtype="float32")[0], jnp.array([0.1]))


def test_with_x64_float64_leaves_stay_exact(x64):
    vector, restructure = vp.destructure({"w": np.array([0.1])})
    assert restructure(vector)["w"].tolist() == [0.1]


def test_dtypes_that_would_lose_more_than_rounding_are_refused():
    for dtype in ("int32", "float64"):
        with pytest.raises(vp.VarpathError, match=f"cannot be {dtype}"):
            vp.FlatView([1.0], dtype=dtype)
    with pytest.raises(vp.MismatchError, match="/0: complex64"):
        vp.FlatView([1j], dtype="float32")
    with pytest.raises(vp.MismatchError, match="vector.real"):
        vp.FlatView([1.0]).unflatten(jnp.array([1j]))
    with pytest.raises(vp.MismatchError, match="found complex64"):
        vp.FlatView([1.0]).flatten([jnp.complex64(1j)])
    assert vp.destructure([1.0], dtype="complex64")[0].dtype == jnp.complex64


@pytest.mark.parametrize("batch", [(64,), (2, 3), (0,)])
def test_batches_go_both_ways(batch):
    view = vp.FlatView(zoo.params() | {"scale": 1.0})
    vectors = zoo.normal(0, *batch, view.size)
    models = view.unflatten(vectors)
    assert (models["head"]["kernel"].shape, models["scale"].shape) == ((*batch, 13, 5), batch)
    zoo.assert_same(view.flatten(models), vectors)
    if len(batch) == 1:
        zoo.assert_same(jax.vmap(view.unflatten)(vectors), models)
        zoo.assert_same(jax.vmap(view.flatten)(models), vectors)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((7,), r"has 6 elements.*found 7, in shape \(7,\)\.$"),
        ((6, 1), "transposed batch"),
        ((6, 64), "transposed batch"),
        ((384,), r"flattened batch of 64: reshape to \(64, 6\)"),
        ((), "a scalar"),
    ],
)
def test_any_other_length_is_refused(shape, message):
    with pytest.raises(vp.MismatchError, match=message):
        vp.FlatView(jnp.ones((2, 3))).unflatten(jnp.ones(shape))


def test_empty_trees_and_bare_arrays():
    vector, restructure = vp.destructure({"step": 1})
    assert (vector.shape, restructure(vector)) == ((0,), {"step": 1})
    with pytest.raises(vp.MismatchError, match="has 0 elements"):
        restructure(jnp.ones(3))
    vector, restructure = vp.destructure(jnp.eye(2))
    zoo.assert_same(restructure(vector), jnp.eye(2))
    assert restructure.view.locate(3) == ("", (1, 1))
    with pytest.raises(vp.MismatchError, match="vector of numbers first"):
        restructure.view.unflatten({"w": 1}, vector)


def test_trees_are_matched_by_path():
    model = zoo.make("nnx_module")
    view = vp.FlatView(model, nnx.Param)
    pure = vp.to_dict(model)
    for tree in (nnx.state(model, nnx.Param), vp.select(model, nnx.Param), flax.core.freeze(pure)):
        zoo.assert_same(view.flatten(tree), view.flatten(model))
        zoo.assert_same(view.unflatten(view.flatten(model), tree), tree)
    pair = zoo.Pair(head=jnp.zeros(1), body=jnp.ones(1))  # Its order is not a dict's.
    assert vp.FlatView(pair).flatten(pair._asdict()).tolist() == [0, 1]


def test_holes_in_the_template_and_in_the_base():
    params = zoo.params()
    head, rest = vp.partition(params, "head")
    view = vp.FlatView(head)
    zoo.assert_same(view.unflatten(view.flatten(params), rest), params)
    with pytest.raises(vp.MismatchError, match=r"(?s)`base`.*/head/bias: missing"):
        view.unflatten(view.flatten(params), {"body": 0})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": None}, r"(?s)/head/bias: missing.*/head/kernel: missing"),
        ({"more": jnp.ones(1)}, "/more: extra"),
        ({"head": {"bias": jnp.ones(5), "kernel": jnp.ones((5, 13))}}, r"found float32 \(5, 13\)"),
        ({"head": {"bias": jnp.ones((2, 5)), "kernel": jnp.ones((13, 5))}}, "/head/bias: expected"),
        ({"head": {"bias": "text", "kernel": jnp.ones((13, 5), int)}}, r"(?s)'text'.*int32"),
        (jax.eval_shape(zoo.params), "is abstract"),
    ],
)
def test_a_tree_that_does_not_fit_is_refused(change, message):
    with pytest.raises(vp.MismatchError, match=message):
        vp.FlatView(zoo.params()).flatten(zoo.params() | change)


def test_slices_indices_and_locate_agree():
    model = zoo.make("nnx_module")
    view = vp.FlatView([jnp.ones(0), model])
    vector = np.asarray(view.flatten([jnp.ones(0), model]))
    for i in range(view.size):
        path, place = view.locate(np.int64(i))
        assert np.asarray(vp.get([0, model], path))[place] == vector[i]
        assert view.slices[path].start <= i < view.slices[path].stop
    for where in ("head", nnx.BatchStat, lambda _, leaf: np.ndim(leaf) == 2, []):
        np.testing.assert_array_equal(vector[view.indices(where)], vp.destructure(model, where)[0])
    for outside in (-1, view.size):
        with pytest.raises(vp.NoMatchError, match="no position"):
            view.locate(outside)
    with pytest.raises(vp.NoMatchError):
        view.indices("count")  # A leaf of the template, but not of the vector.


TIED = {"dec": jnp.array([1.0, 2.0]), "enc": jnp.array([1.0, 2.0]), "x": jnp.array([5.0])}


def test_tied_leaves_share_a_slice_and_their_gradients_add_up():
    vector, restructure = vp.destructure(TIED, ties=[("/enc", "/dec")])
    view = restructure.view
    assert view.slices == {"/dec": slice(0, 2), "/enc": slice(0, 2), "/x": slice(2, 3)}
    assert (view.indices("dec|enc").tolist(), view.locate(1)) == ([0, 1], ("/dec", (1,)))
    zoo.assert_same(restructure(vector), TIED)
    slope = jax.grad(lambda v: (3 * restructure(v)["dec"] + 4 * restructure(v)["enc"]).sum())
    assert slope(vector).tolist() == [7, 7, 0]


def test_bad_ties_are_all_listed():
    with pytest.raises(
        vp.MismatchError, match=r"(?s)/ecn: .*/enc.*/x: is float32 \(1,\).*/dec: .*twice"
    ):
        vp.FlatView(TIED, ties=[("/dec", "/ecn", "/x"), ("/dec", "/enc")])
    with pytest.raises(vp.VarpathError, match="groups of paths"):
        vp.FlatView(TIED, ties=("/dec", "/enc"))


def test_derivatives_are_right_to_order_two_in_both_modes(x64):
    tree = {"a": zoo.normal(0, 2, 2, dtype=float), "b": zoo.normal(1, 2, 2, dtype=float), "s": 0.5}
    tree |= {"z": zoo.normal(2, 2, dtype=float) * (1 + 2j), "unused": jnp.ones(2)}
    for template in (tree, vp.select(tree, ~vp.Selector("z"))):
        vector, restructure = vp.destructure(template, ties=[("/a", "/b")])

        def through_tree(vector, restructure=restructure):
            t = restructure(vector)
            return jnp.sin(t["a"] @ t["b"] * t["s"]).sum() + vp.l2_norm(t, where=vp.optional("z"))

        def through_vector(tree, view=restructure.view):
            return jnp.abs(jnp.cumsum(view.flatten(tree)) ** 2).sum()

        check_grads(jax.jit(through_tree), (vector,), order=2, modes=("fwd", "rev"))
        check_grads(jax.jit(through_vector), (template,), order=2, modes=("fwd", "rev"))
        assert jax.grad(through_tree)(vector)[restructure.view.slices["/unused"]].tolist() == [0, 0]
        assert jax.grad(through_vector)(template)["a"].dtype == jnp.float64


def test_scipy_needs_jac_on_a_float32_model():
    vector, restructure = vp.destructure({"w": jnp.array([3.0, -2.0])})
    loss = jax.jit(jax.value_and_grad(lambda v: ((restructure(v)["w"] - 1) ** 2).sum()))
    blind = scipy.optimize.minimize(
        lambda v: float(loss(v)[0]), np.float64(vector), method="L-BFGS-B"
    )
    assert (blind.success, blind.nit) == (True, 0)
    found = scipy.optimize.minimize(loss, np.float64(vector), jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(restructure(found.x)["w"], 1, atol=1e-5)


def test_equal_views_compile_once():
    traces = []

    @jax.jit
    def use(view, vector):
        traces.append(view)
        return view.unflatten(vector), view

    views = [
        vp.FlatView(zoo.params(0)),
        vp.FlatView(zoo.params(1)),
        vp.FlatView(jax.eval_shape(zoo.params)),
    ]
    for view in [
        *views,
        pickle.loads(pickle.dumps(views[0])),
        copy.deepcopy(views[0]),
        copy.copy(views[0]),
    ]:
        assert use(view, jnp.ones(view.size))[1] == view
    assert (len(traces), len(set(views)), jax.tree.leaves(views)) == (1, 1, [])
    frozen = vp.FlatView(flax.core.freeze(zoo.params()))
    assert isinstance(use(frozen, jnp.ones(frozen.size))[0], flax.core.FrozenDict)


def test_views_of_trees_with_arrays_in_static_data_can_be_compared():
    a, b = (vp.FlatView(zoo.Keyless(1.0, meta=np.ones(2))) for _ in range(2))
    assert (a == a, a == b, a == "view") == (True, False, False)


def test_every_view_can_be_pickled(tree):
    view = vp.FlatView(tree, "head")
    view.indices("head")
    loaded = pickle.loads(pickle.dumps(view))
    assert loaded.fingerprint == view.fingerprint
    zoo.assert_same(loaded.unflatten(loaded.flatten(tree), tree), tree)


def test_a_view_whose_containers_hold_closures_needs_a_base_after_pickling():
    view = pickle.loads(pickle.dumps(vp.FlatView(zoo.make("train_state"))))
    with pytest.raises(vp.VarpathError, match="needs base="):
        view.unflatten(jnp.ones(view.size))


def test_the_fingerprint_follows_the_layout_alone():
    params = zoo.params()
    same = [params, zoo.params(1), flax.core.freeze(params), params | {"step": 0}]
    assert len({vp.FlatView(tree).fingerprint for tree in same}) == 1
    different = [
        vp.FlatView(TIED),
        vp.FlatView(TIED, "dec|x"),
        vp.FlatView(TIED, "enc|x"),
        vp.FlatView(TIED, ties=[("/dec", "/enc")]),
        vp.FlatView(TIED | {"x": jnp.ones((1, 1))}),
        vp.FlatView(TIED | {"x": jnp.ones(1, jnp.bfloat16)}),
    ]
    assert len({view.fingerprint for view in different}) == len(different)


def test_a_float_where_the_template_had_none_is_refused():
    template, shown = {"t": 1, "w": jnp.ones(2)}, {"t": 0.5, "w": jnp.ones(2)}
    for tree in (shown, shown | {"other": None, "more": 1}):
        with pytest.raises(vp.MismatchError, match=r"(?s)/t: is 0.5.*where=floating"):
            vp.FlatView(template).flatten(tree)
    for where in ("w", vp.floating):
        assert vp.FlatView(template, where).flatten(shown).tolist() == [1, 1]


def test_large_ints_in_a_vector_do_not_wrap():
    view = vp.FlatView(jnp.ones(2))
    for vector in ([3_000_000_000, 1], np.array([3_000_000_000, 1])):
        assert view.unflatten(vector).tolist() == [3e9, 1]
        with pytest.raises(vp.MismatchError, match="does not fit int32"):
            view.unflatten(vector, cast=False)


def test_a_real_leaf_takes_the_real_part_of_a_complex_vector():
    view = vp.FlatView([jnp.ones(1), jnp.ones(1, "complex64")])
    assert [x.item() for x in view.unflatten([1 + 5j, 1j])] == [1, 1j]
    assert view.unflatten([1 + 5j, 1j], cast=False)[0].item() == 1 + 5j


def test_as_a_static_argument_a_view_is_traced_once_and_a_restructure_each_time():
    traces = []
    f = jax.jit(lambda static: traces.append(static), static_argnums=0)
    pair = [vp.destructure({"w": jnp.ones(2)})[1] for _ in range(2)]
    for static in (*pair, *(restructure.view for restructure in pair)):
        f(static)
    assert len(traces) == 3
