import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo

import varpath as vp


def test_reset_takes_the_selected_leaves_from_fresh(name):
    tree, fresh = zoo.make(name), zoo.make(name, 1)
    result = vp.reset(tree, "head", fresh)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    for path, leaf in vp.flatten_with_paths(result):
        zoo.assert_same_leaf(leaf, vp.get(fresh if "head" in path.split("/") else tree, path))


def test_reset_matches_train_states_from_separate_optimizers():
    state, fresh = zoo.train_state(), zoo.train_state(1, steps=0)
    assert jax.tree.structure(state) != jax.tree.structure(fresh)
    result = jax.jit(lambda s: vp.reset(vp.reset(s, "head", fresh), "step", fresh))(state)
    assert vp.diff(state, result).value == (
        "/step",
        *(f"/{root}/head/{leaf}" for root in ROOTS for leaf in ("bias", "kernel")),
    )
    assert jax.typeof(result.step) == jax.typeof(state.step)
    zoo.assert_same(vp.reset(fresh, "step", state).step, state.step)


ROOTS = ("params", "opt_state/0/mu", "opt_state/0/nu")


def test_adagrads_accumulator_returns_to_its_start():
    state, fresh = (zoo.train_state(tx=optax.adagrad(0.1), steps=steps) for steps in (1, 0))
    result = vp.reset(state, "head", fresh)
    np.testing.assert_array_equal(
        result.opt_state[0].sum_of_squares["head"]["bias"], np.float32(0.1)
    )


@pytest.mark.parametrize(("own_count", "low", "high"), [(False, 3, 7), (True, 0.99, 1.01)])
def test_steps_after_a_reset_are_oversized_unless_the_layer_has_its_own_count(own_count, low, high):
    params = {"body": jnp.ones(1), "head": jnp.ones(1)}
    tx = optax.adam(1.0)
    if own_count:
        labels = vp.labels(params, {"head": "head"}, default="rest")
        tx = optax.multi_transform({"head": tx, "rest": tx}, labels)

    def run(state, steps):
        return jax.lax.scan(lambda s, _: tx.update(params, s)[::-1], state, length=steps)

    state = vp.reset(run(tx.init(params), 5000)[0], "head", tx.init(params))
    sizes = -run(state, 12)[1]["head"]
    assert low < sizes.min() <= sizes.max() < high


def test_reset_works_under_grad_and_vmap():
    def total(tree, fresh):
        return sum(jax.tree.leaves(vp.reset(tree, "a", fresh)))

    ones = {"a": jnp.ones(2), "b": jnp.ones(2)}
    slopes = jax.vmap(jax.grad(total, (0, 1)))(ones, ones)
    assert [x.tolist() for x in jax.tree.leaves(slopes)] == [[0, 0], [1, 1], [1, 1], [0, 0]]


def test_reset_lists_every_fault():
    fresh = zoo.params(width=12)
    fresh["head"] = {"kernel": jnp.ones((13, 5), jnp.bfloat16), "biases": jnp.ones(5)}
    with pytest.raises(vp.MismatchError) as caught:
        vp.reset(zoo.params(), None, fresh)
    assert str(caught.value).splitlines()[1:5] == [
        "  /head/bias: missing, expected float32 (5,); the nearest unused path is /head/biases",
        "  /body/bias: expected float32 (13,), found float32 (12,)",
        "  /body/kernel: expected float32 (7, 13), found float32 (7, 12)",
        "  /head/kernel: expected float32 (13, 5), found bfloat16 (13, 5)",
    ]


def test_reset_needs_values():
    with pytest.raises(vp.MismatchError, match="/head/bias: the source's leaf is abstract"):
        vp.reset(zoo.params(), "head", jax.eval_shape(zoo.params))


@pytest.mark.parametrize("like", [np.zeros(4096, "float32"), jnp.zeros(4096)], ids=["numpy", "jax"])
def test_a_result_shares_no_memory_with_a_numpy_source(like):
    source = np.ones(4096, "float32")
    result = vp.reset([like], None, [source])[0]
    source[:] = 7
    assert type(result) is type(like)
    assert result.max() == 1


def test_when_resets_every_few_steps_of_a_scan():
    state, fresh = zoo.train_state(), zoo.train_state(1, steps=0)

    def step(state, _):
        state = state.apply_gradients(grads=state.params)
        state = vp.reset(state, "head", fresh, when=state.step % 3 == 0)
        return state, vp.l2_norm(state.opt_state, where="head") == 0

    assert jax.lax.scan(step, state, length=5)[1].tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("when", [True, False])
@pytest.mark.parametrize("form", [bool, np.bool_, jnp.asarray])
def test_when_may_be_known_or_traced(name, when, form):
    tree, fresh = zoo.make(name), zoo.make(name, 1)
    result = eqx.filter_jit(lambda tree, when: vp.reset(tree, None, fresh, when=when))(
        tree, form(when)
    )
    assert not vp.diff(result, fresh if when else tree)


def test_when_chooses_the_members_of_a_population():
    def population(seed):
        return jax.tree.map(lambda x: jnp.stack([x, x]), zoo.train_state(seed, steps=1 - seed))

    old, fresh = population(0), population(1)
    result = jax.jit(lambda when: vp.reset(old, None, fresh, when=when))(jnp.array([False, True]))
    assert not vp.diff(result, vp.tree_map(lambda a, b: jnp.stack([a[0], b[1]]), old, fresh))
    with pytest.raises(vp.MismatchError, match=r"(?s)shape \(3,\).*/params/head/bias"):
        vp.reset(old, "head", fresh, when=[True, False, True])
    with pytest.raises(vp.VarpathError, match="Compare it"):
        vp.reset(old, "head", fresh, when=old.step % 3)


@pytest.mark.parametrize("under", [lambda f: f, jax.jit])
def test_a_function_as_fresh_runs_only_in_the_steps_that_reset(under):
    state, calls = zoo.train_state(), []

    def fresh():
        jax.debug.callback(lambda: calls.append("run"))
        return zoo.train_state(1, steps=0)

    step = under(lambda state, number: vp.reset(state, "head", fresh, when=number % 3 == 0))
    results = [step(state, number) for number in range(1, 5)]
    jax.effects_barrier()
    assert calls == ["run"]
    zoo.assert_same(results[1], state)
    zoo.assert_same(results[2], vp.reset(state, "head", zoo.train_state(1, steps=0)))


def test_a_function_as_fresh_serves_every_kind_of_tree(name, tree):
    tree, fresh = zoo.arrays_only(tree), zoo.arrays_only(zoo.make(name, 1))
    reset = jax.jit(lambda tree, when: vp.reset(tree, "head", lambda: fresh, when=when))
    assert not vp.diff(reset(tree, True), vp.reset(tree, "head", fresh))
    assert not vp.diff(reset(tree, False), tree)


def test_a_function_as_fresh_serves_members_and_parts():
    def reset(when):
        tree = {"w": jnp.ones((2, 2))}
        return vp.reset(tree, vp.along([0], {"w": 1}), lambda: {"w": jnp.zeros((2, 2))}, when=when)

    flags = jnp.array([False, True])
    assert jax.jit(reset)(flags)["w"].tolist() == [[1, 1], [0, 1]]
    assert jax.vmap(reset)(flags)["w"].tolist() == [[[1, 1], [1, 1]], [[0, 1], [0, 1]]]


def test_a_module_is_a_tree_and_a_function_takes_no_arguments():
    assert not vp.diff(vp.reset(zoo.Net(0), None, zoo.Net(1)), zoo.Net(1))
    with pytest.raises(vp.VarpathError, match=r"lambda: new_state\(key\)"):
        vp.reset(zoo.params(), "head", lambda seed: zoo.params(seed))


def test_a_traced_when_does_not_pass_over_hidden_arrays():
    def reset(when):
        vp.reset(
            [types.SimpleNamespace(w=jnp.ones(1))],
            "0",
            [types.SimpleNamespace(w=jnp.zeros(1))],
            when=when,
        )

    with pytest.raises(vp.MismatchError, match="traced mask cannot choose"):
        jax.jit(reset)(True)
