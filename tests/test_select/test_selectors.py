import functools
import operator
import pickle
import re
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import without_nnx
import zoo
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp
from varpath import Selector, exact, optional

TREE = {
    "params": {
        "conv1": {"bias": 0, "kernel": 0},
        "conv10": {"kernel": 0, "rel_bias": 0},
        "q_proj": {"kernel": {"lora": 0}},
    },
    "ema": {"params": {"conv1": 0}},
}


def chosen(where, tree=TREE):
    return [path for path, _ in vp.flatten_with_paths(tree, where=where)]


CONV1 = ["/params/conv1/bias", "/params/conv1/kernel"]
CONV10 = ["/params/conv10/kernel", "/params/conv10/rel_bias"]
LORA, EMA = "/params/q_proj/kernel/lora", "/ema/params/conv1"
EVERYTHING = [EMA, *CONV1, *CONV10, LORA]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, EVERYTHING),
        (".*", EVERYTHING),
        ("conv1", [EMA, *CONV1]),
        ("bias", CONV1[:1]),
        ("params", EVERYTHING),
        ("/params", EVERYTHING[1:]),
        ("^/ema", [EMA]),
        ("/ema|bias", [EMA, CONV1[0]]),
        ("conv1|conv10", [EMA, *CONV1, *CONV10]),
        ("(bias)?", CONV1[:1]),
        (".*_proj/kernel", [LORA]),
        ("kernel$", [CONV1[1], CONV10[0]]),
        ("(?i)LORA", [LORA]),
        (re.compile("LORA  # an adapter", re.I | re.X), [LORA]),
        (["lora", ("bias",)], [CONV1[0], LORA]),
        ([], []),
        (exact("/params/conv1", LORA), [*CONV1, LORA]),
        (exact(""), EVERYTHING),
        (Selector("conv1") & "kernel", CONV1[1:]),
        ("conv1" & ~Selector("/params"), [EMA]),
        (Selector("ema") | "lora", [EMA, LORA]),
        ("lora" | exact(EMA), [EMA, LORA]),
        (Selector("lora") & "bias", []),
        (optional("absent"), []),
        (~optional(["absent", "params"]), []),
        (lambda path, leaf: path.endswith("rel_bias"), CONV10[1:]),
        (lambda path, leaf: np.False_, []),
        (lambda path, leaf: jnp.array(True), EVERYTHING),
    ],
)
def test_forms(where, expected):
    assert chosen(where) == expected


def test_a_key_with_a_slash_is_tried_in_both_spellings():
    haiku = {"mlp/~/linear_0": {"w": 0}, "mlp/~/linear_01": {"w": 0}}
    for where in ("linear_0", "mlp/~/linear_0/w", "mlp~1~0~1linear_0"):
        assert chosen(where, haiku) == ["/mlp~1~0~1linear_0/w"]


def test_a_bare_leaf_and_odd_keys_can_be_selected():
    assert chosen(".*", 1.0) == chosen("", 1.0) == [""]
    assert chosen("/a", {"": {"a": 0}, "a": 0}) == ["/a"]
    assert chosen(".*b", {"a\nb": 0}) == ["/a\nb"]
    assert chosen(exact("/w[0]"), {"w[0]": 0, "w0": 0}) == ["/w[0]"]


def test_classes_select_instances_and_what_lies_below_them():
    model = zoo.make("nnx_module")
    assert chosen(nnx.BatchStat, model) == ["/norm/mean", "/norm/var"]
    assert chosen(nnx.BatchStat, nnx.state(model)) == ["/norm/mean", "/norm/var"]
    assert chosen(Selector(nnx.Linear) & "bias", model) == ["/head/bias", "/layers/0/bias"]
    assert len(chosen(nnx.BatchStat | nnx.Linear, model)) == 6
    assert chosen(eqx.nn.LayerNorm, zoo.make("equinox")) == ["/norm/weight", "/norm/bias"]


def test_a_class_is_asked_of_each_trees_own_leaves():
    assert chosen(jax.Array, {"a": jnp.ones(1), "b": abs}) == ["/a"]
    assert chosen(jax.Array, {"a": abs, "b": jnp.ones(1)}) == ["/b"]
    assert chosen(jax.Array, {"a": jax.ShapeDtypeStruct((), "float32"), "b": 1}) == ["/a"]


def test_a_typo_suggests_the_key():
    with pytest.raises(vp.NoMatchError) as caught:
        vp.select(zoo.make("dict"), "haed")
    assert str(caught.value) == (
        "pattern 'haed' matches none of the 4 leaves. "
        "Did you mean 'head' (/params/head/bias, /params/head/kernel)?\n"
        "If it may be absent, use optional('haed')."
    )


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("conv", r"whole segments.*'conv1'"),
        ("con*", r"glob.*'con\[\^/\]\*'"),
        ("params/*/kernel", r"glob.*'params/\[\^/\]\*/kernel'"),
        (r"conv1\.kernel", "Did you mean 'conv1/kernel'"),
        ("/conv10", "Did you mean 'conv10'"),
        ("conv10/", "Did you mean 'conv10'"),
        ("zzz", "The paths include /ema/params/conv1"),
        ("", "matches none"),
        (["bias", "lroa"], "'lroa'.*Did you mean 'lora'"),
        (~Selector("lroa"), "'lroa'"),
        (Selector("bias") | optional("x") | "lroa", "'lroa'"),
        (["lroa", "bais"], r"(?s)2 selectors match nothing.*'lroa'.*'bais'"),
        (exact("/params/conv"), r"(?s)Did you mean /params/conv1.*optional\(exact\("),
        (exact("conv10"), "starts with '/'.*Did you mean /params/conv10"),
        (zoo.Pair, "class Pair matches none.*containers are: dict"),
    ],
)
def test_what_matches_nothing_is_refused_with_a_hint(where, message):
    with pytest.raises(vp.NoMatchError, match=message):
        chosen(where)


def test_an_exact_path_must_lead_to_a_leaf():
    with pytest.raises(vp.NoMatchError):
        chosen(exact("/none"), zoo.make("dict"))


def test_a_tree_that_is_not_one_is_pointed_out():
    with pytest.raises(vp.NoMatchError, match="single leaf"):
        vp.select(zoo.MLP(), "head")
    with pytest.raises(vp.NoMatchError, match="tree is empty"):
        vp.select({}, "head")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("*/kernel", "not a valid regex.*glob.*try 'kernel'"),
        ("**/conv*", r"try 'conv\[\^/\]\*'"),
        ("conv(", "not a valid regex.*re.escape"),
        (TREE, "not a selector.*tree comes first"),
        (True, "not a selector"),
        (lambda path: True, r"two arguments, \(path, leaf\)"),
        (eqx.is_array, r"lambda path, leaf: f\(leaf\)"),
        (lambda path, leaf: re.search("x", path), f"returned None for {EMA}, not a bool"),
        (lambda path, leaf: 1, "returned 1"),
        (lambda path, leaf: np.ones(2, bool), r"bool \(2,\).*\.any\(\)"),
    ],
)
def test_what_is_not_a_selector_is_explained(where, message):
    with pytest.raises(vp.VarpathError, match=message):
        chosen(where)


def test_exact_takes_only_text():
    with pytest.raises(vp.VarpathError, match=r"exact\(\*paths\)"):
        exact(["/a"])


def test_a_predicates_own_error_is_left_as_it_is():
    with pytest.raises(TypeError, match="has no len"):
        chosen(lambda path, leaf: len(leaf) > 1)


def test_under_jit_a_predicate_may_read_shapes_but_not_values():
    by_shape = jax.jit(lambda t: vp.select(t, lambda path, leaf: leaf.ndim == 2))(zoo.params())
    assert chosen(None, by_shape) == ["/body/kernel", "/head/kernel"]
    with pytest.raises(vp.VarpathError, match="tracer for /body/bias"):
        jax.jit(lambda t: vp.select(t, lambda path, leaf: leaf.sum() > 0))(zoo.params())


def test_and_or_and_not_are_caught():
    with pytest.raises(vp.VarpathError, match=r"Use &, \| and ~"):
        Selector("a") and Selector("b")


def test_selectors_hash_by_value_and_print_as_typed():
    without_nnx.skip_if_absent()

    def build():
        return ~(Selector("a") & ["b", nnx.Param]) | optional(exact("/c", "/d"))

    assert {build(): 1}[build()] == 1
    assert Selector("a") != exact("a")
    assert repr(build()) == "(~(Selector('a') & ['b', Param]) | optional(exact('/c', '/d')))"


def test_floating_selects_by_dtype():
    tree = [
        jnp.ones(1, "bfloat16"),
        1j,
        1,
        jax.random.key(0),
        "a",
        jax.ShapeDtypeStruct((), "float32"),
    ]
    assert chosen(vp.floating, tree) == ["/0", "/1", "/5"]
    assert chosen(vp.floating, [1]) == []
    assert repr(~vp.floating) == "~floating"


def test_thirty_thousand_exact_paths_take_linear_memory():
    tree = {f"k{i}": 0 for i in range(30_000)}
    paths = [f"/{key}" for key in tree]
    tracemalloc.start()
    count = vp.size(tree, where=exact(*paths))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 30_000
    assert peak < 50e6


@pytest.mark.parametrize(("join", "count"), [(operator.or_, 3000), (operator.and_, 0)])
def test_a_long_chain_of_selectors_needs_no_recursion(join, count):
    tree = {f"k{i}": 0 for i in range(3000)}
    where = functools.reduce(join, [exact(f"/{key}") for key in tree])
    assert vp.size(tree, where=where) == count
    assert {where: 1}[pickle.loads(pickle.dumps(where))] == 1
    assert repr(where).count("exact") == 3000


@pytest.mark.parametrize(
    "pattern",
    [
        "b7/(kernel|bias)",
        "(?:b7|b8)/bias",
        "b7/(kernel)?.*",
        "(b7|b1)0?/bias",
        r"b(7|8)/bias",
        "b7|b8/bias",
    ],
)
def test_looking_up_keys_finds_what_the_regex_does(pattern):
    tree = {f"b{i}": {"kernel": 0, "bias": 1, "scale": 2} for i in range(12)}
    vp.select(tree, [f"b{i}" for i in range(12)])  # After many patterns, keys are looked up.
    paths = [path for path, _ in vp.flatten_with_paths(tree)]
    expected = [path for path in paths if re.search(f"/(?:{pattern})(/|$)", path)]
    assert [path for path, _ in vp.flatten_with_paths(tree, pattern)] == expected


def test_a_predicate_sees_only_the_undecided_leaves():
    mlp = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))

    def is_matrix(path, leaf):
        return leaf.ndim > 1

    assert vp.size(mlp, where=vp.floating & is_matrix) == 20
    assert vp.size(mlp, where=~vp.floating | is_matrix) == 20
    assert vp.size(mlp, where=[~vp.floating, is_matrix]) == 20
    assert vp.size(mlp, where=vp.floating & (vp.Selector("0/bias") | ~vp.Selector(is_matrix))) == 6


KEYS = ["body", "head", "q_proj", "o_proj", "value_proj", "LayerNorm_0", "Dense_1", "wo", "decoder"]


MODEL = {key: {"bias": 1.0, "kernel": 1.0} for key in KEYS}


@pytest.mark.parametrize(
    "pattern",
    [
        "body|haed",
        "bias|scale",
        "(q|k|v)_proj",
        "body|Dense_2",
        "body|wq|wk",
        "body|encoder",
        "head|heads",
        "[|b]ody",
    ],
)
def test_an_alternative_of_a_regex_may_be_absent(pattern):
    assert vp.size(MODEL, where=pattern) > 0


PIECES = ["a", "b", "a-b", r"a\.b", "a.b", ".*", "a?", "?", "", "^a", "b$", "~0", "(a|c)"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("/".join))
def test_looking_keys_up_selects_what_searching_does(pattern):
    keys = ["a", "b", "ab", "a.b", "a-b", "a/b", "~", "axb"]
    tree = {key: dict.fromkeys(keys, 1) for key in keys}
    for i in range(20):  # After a few patterns, the next ones are looked up.
        vp.mask(tree, vp.optional(f"x{i}"))
    if not pattern.startswith("?"):
        searched = vp.mask(tree, vp.optional(re.compile(pattern, re.MULTILINE)))
        assert vp.mask(tree, vp.optional(pattern)) == searched
