"""What `find_units` returns, and how the other functions take it."""

import dataclasses
import functools
import gc
import operator
import pickle
import pickletools
import re
import sys
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from jax import lax
from networks import ROWS, check_guarantee, two_layers, weights

import varpath as vp


def found(name):
    fn, tree, *args = networks.NETWORKS[name][0]()
    return vp.find_units(fn, tree, *args), fn, tree, *args


def test_a_block_of_a_resnet():
    table, _, variables, _ = found("resnet")
    assert list(table) == [f"/params/Conv_{i}/kernel:3" for i in (0, 1, 3, 4)]
    inner = table.find("Conv_1/kernel", -1)
    assert inner == table.find("Conv_2/kernel", 2) == table.find("BatchNorm_1", 0)
    assert (inner.name, inner.size, inner.batch_dims) == ("/params/Conv_1/kernel:3", 5, 0)
    assert inner.outgoing.paths == ("/params/Conv_2/kernel",)
    statistics = {f"/batch_stats/BatchNorm_1/{name}" for name in ("mean", "var")}
    assert statistics < set(inner.incoming.paths) == set(inner.paths) - set(inner.outgoing.paths)

    scores = vp.l2_norm(variables, where="kernel", keep=inner)
    first, second = (np.float64(variables["params"][f"Conv_{i}"]["kernel"]) for i in (1, 2))
    np.testing.assert_allclose(
        scores**2, (first**2).sum((0, 1, 2)) + (second**2).sum((0, 1, 3)), rtol=1e-5
    )
    smaller = vp.take(variables, scores > jnp.median(scores), inner)
    assert smaller["batch_stats"]["BatchNorm_1"]["var"].shape == (2,)


def test_removing_units_equals_zeroing_their_outgoing_weights():
    table, fn, params, x = found("ensemble")
    (hidden,) = table.values()
    keep = np.random.default_rng(0).permuted(np.tile(np.arange(6) < 4, (3, 1)), axis=1)
    masked = vp.tree_map(
        jnp.zeros_like, params, where=vp.along(~keep, hidden.outgoing, batch_dims=1)
    )
    vp.assert_close(fn(vp.take(params, keep, hidden, batch_dims=1), x), fn(masked, x), atol=1e-2)
    zoo.assert_same(masked["up"], params["up"])


def test_many_sets_in_one_call_refer_to_the_tree_before_it():
    params = networks.members(3)
    keep = np.array([[0, 1], [2, 3], [5, 4]])
    state = {"params": params, "opt_state": jax.vmap(optax.adam(0.1).init)(params)}
    table = vp.find_units(
        lambda s: jax.vmap(two_layers, (0, None))(s["params"], ROWS).sum(0), state
    )
    members, hidden = table.find("bias", 0), table.find("bias", 1)
    choice = {members.name: [2, 0], hidden.name: keep}
    cut = vp.take(state, choice, table)
    np.testing.assert_array_equal(
        cut["params"]["bias"], np.take_along_axis(params["bias"], keep, 1)[[2, 0],]
    )
    assert (cut["opt_state"][0].mu["down"].shape, cut["opt_state"][0].count.shape) == (
        (2, 2, 4),
        (2,),
    )
    assert vp.size(state, where=vp.along(choice, table) & "bias") == 14
    assert vp.size(state, where=vp.with_slots(vp.along(choice, table)) & "bias") == 3 * 14
    zoo.assert_same(vp.take(state, {}, table), state)


def test_sets_that_share_an_axis_are_cut_together_and_not_one_after_another():
    table, _, variables, _ = found("densenet")
    first, second, last = (table.find(f"Conv_{i}/kernel", -1) for i in (1, 2, 4))
    both = vp.take(variables, {first.name: [2], second.name: [0, 1]}, table)
    kernel = variables["params"]["Conv_4"]["kernel"]
    zoo.assert_same(
        both["params"]["Conv_4"]["kernel"],
        kernel[:, :, np.array([0, 1, 2, 3, 6, 7, 8, 10, 11, 12])],
    )
    cut = vp.take(variables, [2], first)
    assert vp.size(vp.take(cut, [0], last), where="Conv_4/bias") == 1
    for call in (lambda: vp.take(cut, [0], second), lambda: vp.l2_norm(cut, keep=second)):
        with pytest.raises(
            vp.MismatchError, match="(?s)Conv_4/kernel: expected.* 13 .*find_units again"
        ):
            call()


def test_nested_sets_keep_each_unit_in_its_group():
    table, _, params, _ = found("grouped_queries_by_hand")
    with pytest.raises(vp.MismatchError, match="(?s)3 sets on axis 0.*qkv:1#0.*size="):
        table.find("out", 0)
    heads, queries, positions = (table.find("out", 0, size=size).name for size in (2, 3, 4))
    cut = vp.take(params, {heads: [1], queries: [2, 0], positions: [1, 3]}, table)
    out = np.asarray(params["blocks"]["out"]).reshape(2, 3, 4, 7)[[1]][:, [2, 0]][:, :, [1, 3]]
    np.testing.assert_array_equal(cut["blocks"]["out"], out.reshape(4, 7))
    assert cut["blocks"]["qkv"].shape == (7, 2 * 4 + 4 + 2)
    with pytest.raises(vp.NoMatchError, match="no set of 5 units, only of 2, 3, 4"):
        table.find("out", 0, size=5)


def test_incoming_and_outgoing():
    stream = found("transformer")[0].find("Embed_0", 1)
    assert "/params/Embed_0/embedding" in set(stream.incoming.paths) & set(stream.outgoing.paths)
    table, _, params, _ = found("through_every_wrapper")
    hidden = table.find("loop", 0)
    shapes = [
        vp.mask(params, vp.along([0], each))["loop"].shape
        for each in (hidden.incoming, hidden.outgoing)
    ]
    assert shapes == [(1, 6), (6, 1)]
    with pytest.raises(vp.VarpathError, match="Pass the set itself"):
        vp.take(params, [0], hidden.outgoing)
    assert (
        "/params/OptimizedLSTMCell_0/hi/kernel"
        in found("lstm")[0].find(".*Cell_0/hi/bias", 0).outgoing.paths
    )


def test_a_view_of_a_leaf_is_still_outgoing_and_an_empty_direction_selects_nothing():
    def fn(p, x):
        return (x @ p["up"]) @ p["down"].astype("float32").reshape(4, 6)[:2].T

    params = weights(up=(4, 6), down=(2, 2, 6))
    assert vp.find_units(fn, params, ROWS).find("up", 1).outgoing.paths == ("/down",)
    nothing = vp.find_units(lambda p: p["up"].sum(), params).find("up", 1).outgoing
    assert vp.size(params, where=vp.along([0], nothing)) == 0
    with pytest.raises(vp.MismatchError, match="nothing to measure"):
        vp.l2_norm(params, keep=nothing)


def test_a_larger_batch_dims_is_refused():
    table, _, params, _ = found("members_mixed_by_mean")
    hidden, order = table.find("bias", 1), np.tile(np.arange(6), (3, 1))
    for call in (
        lambda: vp.take(params, order, hidden, batch_dims=1),
        lambda: vp.along(order, hidden, batch_dims=1),
        lambda: vp.take(params, {hidden.name: order}, table),
        lambda: vp.along({hidden.name: order}, table),
    ):
        with pytest.raises(vp.MismatchError, match="has batch_dims=0"):
            call()


def test_units_that_a_scan_carries_are_shared_by_its_layers():
    def fn(p, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), jnp.ones(5), p["w"])[0].sum() * x

    assert check_guarantee(fn, weights(w=(3, 5, 5)), ROWS).find("w", 1).batch_dims == 0


def ordered(p, x):
    h = x @ p["up"]
    h = jnp.cumsum(h, -1)
    return h @ p["down"]


def test_a_fixed_axis_names_the_operation_and_the_line():
    jnp.cumsum(np.ones((2, 6), "float32"), -1)  # JAX now has a trace of it, from another line.
    table, line = vp.find_units(ordered, networks.members(), ROWS), ordered.__code__.co_firstlineno
    for where, axis, reason, offset in [
        ("up", 1, "its order matters to `cumsum`", 2),
        ("up", 0, "it meets an input of fn, in `dot_general`", 1),
        ("down", 1, "it reaches an output of fn, through `dot_general`", 3),
    ]:
        with pytest.raises(vp.NoMatchError) as caught:
            table.find(where, axis)
        place = f"{__file__}:{line + offset} (ordered)"
        assert str(caught.value) == f"axis {axis} of /{where} is fixed: {reason}, at {place}."


def test_statistics_that_are_closed_over_or_returned_fix_their_axes():
    apply, variables, x = networks.resnet()
    fresh = jax.tree.map(jnp.ones_like, variables["batch_stats"])
    table = vp.find_units(
        lambda p, x: apply({"params": p, "batch_stats": fresh}, x), variables["params"], x
    )
    with pytest.raises(vp.NoMatchError, match="closes over.*networks.py.*put it in `tree`"):
        table.find("Conv_1/kernel", -1)
    training = networks.linen(
        lambda x: nn.Dense(2)(nn.BatchNorm(False)(nn.Dense(3)(x))), ROWS, mutable=True
    )
    with pytest.raises(vp.NoMatchError, match="reaches an output"):
        vp.find_units(*training).find("Dense_0/kernel", 1)


def test_dropout_fixes_nothing_and_running_statistics_follow():
    net = zoo.Net()
    net.train()
    before = jax.tree.leaves(net)
    (hidden,) = vp.find_units(lambda net, x: net(x), net, np.ones((2, 3), "float32")).values()
    assert {"/norm/mean", "/norm/var", "/head/kernel"} < set(hidden.paths)
    assert all(map(operator.is_, jax.tree.leaves(net), before))


def test_a_shared_variable_is_one_array():
    class Tied(nnx.Module):
        def __init__(self):
            self.first, self.again = (nnx.Linear(4, 6, rngs=nnx.Rngs(i)) for i in range(2))
            self.again.kernel = self.first.kernel
            self.heads = nnx.List([nnx.Linear(6, 2, rngs=nnx.Rngs(i)) for i in range(2)])

    def fn(m, x):
        return m.heads[0](jnp.tanh(m.first(x))) + m.heads[1](jnp.sin(m.again(x)))

    model = Tied()
    (hidden,) = (table := vp.find_units(fn, model, ROWS)).values()
    assert len(hidden.paths) == 6
    assert str(table).split()[-2] == str(4 + 1 + 1 + 2 + 2)
    cut = vp.take(model, [3, 1, 0, 5, 4, 2], hidden)
    assert cut.first.kernel is cut.again.kernel
    vp.assert_close(fn(cut, ROWS), fn(model, ROWS), atol=1e-2)


def apply_state(state, x):
    return state.apply_fn({"params": state.params}, x)


X = networks.inputs(2, 7)


def test_a_train_state_has_its_slots_cut_and_no_warning():
    state = zoo.train_state()
    table = vp.find_units(jax.jit(apply_state), state, X)
    hidden = table.find("body/kernel", -1)  # Which matches Adam's moments too.
    assert hidden.paths == ("/params/body/kernel", "/params/body/bias", "/params/head/kernel")
    assert table.unused == ()
    zoo.assert_same(
        vp.take(state, [4, 2], hidden), vp.take(state, [4, 2], {"body": -1, "head/kernel": 0})
    )
    assert vp.size(state, where=vp.with_slots(vp.along([0], hidden))) == 3 * 13


def test_weights_that_fn_reads_from_the_optimizer_move_with_the_parameters():
    state = zoo.train_state(tx=optax.chain(optax.sgd(0.1), optax.ema(0.5)))
    table = check_guarantee(lambda s, x: s.apply_fn({"params": s.opt_state[1].ema}, x), state, X)
    assert table.find("/params/body/bias", 0).outgoing.paths == ("/params/head/kernel",)


def test_an_unread_copy_is_refused_and_the_advice_cuts_both():
    tree = {
        "online": networks.members(),
        "target": networks.members(),
        "step": 0,
        "rate": jnp.ones(()),
    }
    table = vp.find_units(lambda t, x: two_layers(t["online"], x), tree, ROWS)
    assert table.unused == ("/target/bias", "/target/down", "/target/up")
    assert "unused: /target/bias" in str(table)
    with pytest.raises(vp.MismatchError, match=r"(?s)/target/up: .* axis of 6.*vmap"):
        vp.take(tree, [0], table.find("bias", 0))
    alone = vp.take(tree, [0], table.find("bias", 0), leave=vp.exact(*table.unused))
    zoo.assert_same(alone["target"], tree["target"])
    assert alone["online"]["bias"].shape == (1,)
    with pytest.raises(vp.NoMatchError, match="fn reads none of /target/bias"):
        table.find("target/bias", 0)

    def both(t, x):
        return jax.vmap(two_layers, (0, None))(
            jax.tree.map(lambda *w: jnp.stack(w), t["online"], t["target"]), x
        )

    (hidden,) = check_guarantee(both, tree, ROWS).values()
    assert hidden.outgoing.paths == ("/online/down", "/target/down")


def test_paths_that_miss_by_a_prefix_give_the_call():
    table, _, variables, _ = found("resnet")
    inner, grads = table.find("Conv_1/kernel", -1), variables["params"]
    with pytest.raises(vp.MismatchError, match=r"rebase\('/params', ''\)"):
        vp.l2_norm(grads, keep=inner)
    rebased = inner.rebase("/params", "")
    zoo.assert_same(
        vp.unit_matrix(grads, rebased), vp.unit_matrix(variables, inner, where="/params")
    )
    assert vp.group_stats(grads, {"a": "Conv_1"}, keep=rebased)["a"]["rms"].shape == (5,)
    with pytest.raises(
        vp.MismatchError, match="(?s)lacks.*/batch_stats/BatchNorm_1/mean.*Pass the tree"
    ):
        vp.take(grads, [0], rebased)
    with pytest.raises(vp.MismatchError, match=r"rebase\('', '/model'\)"):
        vp.take({"model": variables}, [0], inner)
    assert (
        vp.size(vp.take({"model": variables}, [0], inner.rebase("", "/model")), where="Conv_1/bias")
        == 1
    )
    with pytest.raises(vp.NoMatchError, match="no path starts with '/param'"):
        inner.rebase("/param", "")
    with pytest.raises(vp.MismatchError, match="one path"):
        inner.rebase("/params/Conv_1", "/params/Conv_2")


def test_nothing_is_computed_compiled_or_kept():
    def fn(p, x, options):
        return options["activation"](two_layers(p, x)) * options["scale"]

    params, options = networks.members(), {"activation": jnp.tanh, "scale": 2, "name": "a"}
    abstract = jax.eval_shape(lambda *given: given, params, ROWS)
    with zoo.compilations() as compiled:
        table = vp.find_units(fn, params, ROWS, options)
        assert table == vp.find_units(fn, *abstract, options)
    assert not compiled
    alive = weakref.ref(params["up"])
    del params
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_an_error_in_fn_arrives_unchanged():
    error = KeyError("mine")

    def fn(params):
        raise error

    with pytest.raises(KeyError) as caught:
        vp.find_units(fn, networks.members())
    assert caught.value is error


def test_a_deep_model_needs_no_recursion():
    def fn(layers, x):
        for w in layers:
            x = lax.concatenate([x, lax.slice_in_dim(w, 0, 2)], 0)
        return x.sum()

    layers = [jax.ShapeDtypeStruct((3,), "float32")] * (sys.getrecursionlimit() + 100)
    assert len(vp.find_units(fn, layers, np.ones(2, "float32"))) == len(layers)


def test_rows_that_the_input_does_not_reach_are_no_set():
    with pytest.raises(vp.NoMatchError, match="fixed: it meets an input"):
        vp.find_units(lambda p, x: (x + p["rows"][:2]).sum(), weights(rows=(9, 4)), ROWS).find(
            "rows", 0
        )


def test_printing():
    table = found("concatenate_then_flatten_channels_last")[0]
    assert str(table).splitlines()[1].split() == [
        "/params/Conv_0/kernel:3",
        "4",
        "3",
        str(27 + 1 + 64 * 3),
        "0",
    ]
    assert repr(table) == str(table)
    assert "/params/Conv_1/kernel:3" in table._repr_html_()
    units = table.find("Conv_1/bias", 0)
    assert repr(units) == str(units)
    assert re.search(r"/params/Dense_0/kernel +outgoing +0 +4:9 of 9, 64 times", str(units))
    assert repr(vp.along([1], units)) == "along([1], <units /params/Conv_1/kernel:3>)"


def test_pickles_and_static_arguments():
    table, _, net, _ = found("nnx_with_batch_norm_and_dropout")
    data = pickle.dumps(table)
    assert not [
        x
        for _, x, _ in pickletools.genops(data)
        if isinstance(x, str) and x.startswith("varpath._")
    ]
    copy = pickle.loads(data)
    assert (copy, str(copy), copy.unused) == (table, str(table), table.unused)
    hidden = copy.find(nnx.BatchNorm, 0)
    assert hidden == table.find(nnx.Any(nnx.BatchStat), 0)
    with pytest.raises(vp.NoMatchError, match="an input of fn"):
        copy.find("layers/0/kernel", 0)

    @functools.partial(jax.jit, static_argnums=2)
    def clear(net, mask, units):
        return vp.tree_map(jnp.zeros_like, net, where=vp.along(mask, units.outgoing))

    assert not clear(net, np.arange(4) == 1, hidden).head.kernel[1].any()
    with zoo.compilations() as compiled:
        clear(net, np.arange(4) == 2, table[hidden.name])
    assert not compiled


def test_names_are_the_same_in_another_process():
    code = (
        "import networks as n, varpath as vp; print(*vp.find_units(*n.grouped_queries_by_hand()))"
    )
    assert zoo.python("-c", code, PYTHONHASHSEED="7").split() == list(
        found("grouped_queries_by_hand")[0]
    )


@dataclasses.dataclass
class Unregistered:
    logits: jax.Array


PARAMS = networks.members()
TABLE = vp.find_units(two_layers, PARAMS, ROWS)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: vp.find_units(PARAMS, two_layers), "the function first"),
        (lambda: vp.find_units(lambda p: None, PARAMS), "returns no array"),
        (
            lambda: vp.find_units(lambda p: [p["bias"], Unregistered(p["up"])], PARAMS),
            "neither pytrees",
        ),
        (lambda: vp.find_units(lambda p: p.logits, Unregistered(ROWS)), "not a pytree"),
        (lambda: TABLE["/up:2"], "no set '/up:2'. The nearest are '/up:1'"),
        (lambda: TABLE.find("bias", 1), "/bias has 1 axes"),
        (lambda: TABLE.find("bias", "0"), "an int as the axis"),
        (lambda: TABLE.find("bias|up", 0), "axis 0 of /up is fixed"),
        (lambda: TABLE.find(lambda *_: False, 0), "selects no leaf"),
        (lambda: vp.take(PARAMS, [0], TABLE), "{name: indices}"),
        (lambda: vp.take(PARAMS, {"/up:1": [0]}, TABLE, batch_dims=1), "leave batch_dims out"),
        (lambda: vp.take(PARAMS, [0, 1, 1, 0, 0, 1], TABLE["/up:1"]), "For a mask, pass bools"),
        (lambda: vp.take(PARAMS, {TABLE["/up:1"]: [0]}, TABLE), "units.name"),
        (lambda: vp.l2_norm(PARAMS, keep=TABLE), "one set of the table"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(vp.VarpathError, match=message):
        mistake()


def test_the_table_is_a_mapping():
    assert (TABLE.get("nothing"), "nothing" in TABLE, len(TABLE)) == (None, False, 1)


def test_a_size_is_an_int():
    assert {type(units.size) for units in found("shortcut_that_pads_channels")[0].values()} == {int}


def test_two_sets_of_the_same_size_are_told_apart():
    table = vp.find_units(lambda p: (p["q"].reshape(3, 3) @ p["k"]).sum(), weights(q=(9,), k=(3,)))
    with pytest.raises(vp.MismatchError, match=r"(?s)#0.*3 for each unit.*#1.*/k:0") as caught:
        table.find("q", 0)
    assert "size=" not in str(caught.value)


def test_the_rank_of_the_indices_gives_batch_dims():
    table, _, params, _ = found("ensemble")
    (hidden,), keep = table.values(), np.array([[0, 1], [2, 3], [5, 4]])
    zoo.assert_same(vp.take(params, keep, hidden), vp.take(params, keep, hidden, batch_dims=1))
    assert vp.along(keep, hidden) == vp.along(keep, hidden, batch_dims=1)
    with pytest.raises(vp.VarpathError, match="batch_dims=1"):
        vp.take(params, keep, {"bias": 1})


def test_keyword_arguments_reach_fn():
    def apply(p, *, x, fn):
        return fn(x @ p["up"]) @ p["down"]

    params = weights(up=(4, 6), down=(6, 2))
    assert list(vp.find_units(apply, params, x=ROWS, fn=jnp.tanh)) == ["/up:1"]
    assert not vp.find_units(apply, params, x=ROWS, fn=jnp.sort)


def test_find_all_gives_one_kind_of_unit_in_every_layer():
    table, fn, variables, x = found("resnet")
    inner = table.find_all("Conv_[41]/kernel", -1)
    assert type(inner) is vp.UnitTable
    assert dict(inner) == {name: table[name] for name in table if table[name].size in (5, 7)}
    assert list(pickle.loads(pickle.dumps(inner))) == list(inner) != list(table)
    assert inner.find("Conv_2/kernel", 2) == table.find("Conv_1/kernel", -1)
    choice = {name: [0, 1] for name in inner}
    smaller = vp.take(variables, choice, inner)
    assert vp.take_fn(fn, variables, choice, inner)(smaller, x).shape == (2, 3)
    for mistake, message in [
        (lambda: table.find_all("Conv_0/kernel", 2), "is fixed"),
        (lambda: table.find_all("Conv_9", 0), "matches none"),
        (lambda: table.find_all("Conv_1/kernel", -1, size=3), "no set of 3"),
        (lambda: inner.find("Conv_0/kernel", -1), "no set in this table"),
    ]:
        with pytest.raises(vp.NoMatchError, match=message):
            mistake()


def test_a_reason_points_at_a_keras_layer_and_not_into_its_backend(tmp_path, monkeypatch):
    def defined_in(file, source):
        return eval(compile(source, str(tmp_path / "keras" / file), "eval"), {"jnp": jnp})

    stand_in = types.SimpleNamespace(__file__=str(tmp_path / "keras" / "__init__.py"))
    monkeypatch.setitem(sys.modules, "keras", stand_in)
    matmul = defined_in("src/backend/jax/numpy.py", "lambda a, b: jnp.matmul(a, b)")
    dense = defined_in("src/layers/core/dense.py", "lambda matmul, w, x: matmul(x, w)")
    for fn, file in [
        (lambda p, x: dense(matmul, p["w"], x), "dense.py"),
        (lambda p, x: matmul(x, p["w"]), "test_find_units.py"),
    ]:
        with pytest.raises(vp.NoMatchError, match=f"{file}:"):
            vp.find_units(fn, weights(w=(4, 3)), ROWS).find("w", 0)


def test_a_model_in_place_of_fn_is_shown_the_function_to_pass():
    def advised(*arguments):
        with pytest.raises(vp.VarpathError) as caught:
            vp.find_units(*arguments)
        return eval(re.search("Pass `(.*)`", str(caught.value))[1], {"model": arguments[0]})

    variables, x = {"params": zoo.params()}, jnp.ones((2, 7))
    table = vp.find_units(advised(zoo.MLP(), variables, x), variables, x)
    assert [units.size for units in table.values()] == [13]
    for model, x in [(zoo.Net(), jnp.ones((2, 3))), (zoo.make("equinox")["head"], jnp.ones(3))]:
        for fn in (advised(model, x), advised(model, model, x)):
            assert [units.size for units in vp.find_units(fn, model, x).values()] == [4]
