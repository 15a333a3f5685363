"""Rules in both directions, against arrays laid out by hand with NumPy."""

import collections.abc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zoo
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp
from varpath._convert.rules import assembly, dtypes

_seeds = itertools.count()


def random(*shape, dtype="float32"):
    return np.random.default_rng(next(_seeds)).normal(size=shape).astype(dtype)


def blank(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def check(rules, source, expected):
    """It loads into abstract, JAX and NumPy templates, and exports again bit for bit."""
    conversion = vp.Conversion(rules)
    for template in (
        blank(expected),
        jax.tree.map(jnp.zeros_like, expected),
        jax.tree.map(np.zeros_like, expected),
    ):
        loaded = conversion.load(template, source)
        zoo.assert_same(jax.device_get(loaded), expected)
        exported = conversion.export(loaded)
        zoo.assert_same(exported, source)
        assert safetensors.numpy.save(exported) == safetensors.numpy.save(source)


GPT_RULES = [
    ("wte.weight", "/embed/embedding"),
    ("h.{layer}.ln_{n}.weight", "/blocks/norm{n}/scale"),
    ("h.{layer}.qkv.weight", "/blocks/{part:q|k|v}/kernel", "(part h d) i -> layer i h d"),
    vp.Rule(
        ["h.{layer}.gate.weight", "h.{layer}.up.weight"],
        "/blocks/mlp/kernel",
        "o i -> layer i o",
        split=(-1, (5, 7)),
    ),
]
GPT = {"wte.weight": random(9, 4)} | {
    f"h.{layer}.{name}.weight": random(*shape)
    for layer in range(11)
    for name, shape in {
        "ln_1": (4,),
        "ln_2": (4,),
        "qkv": (18, 4),
        "gate": (5, 4),
        "up": (7, 4),
    }.items()
}


def layers(name):
    return np.stack([GPT[f"h.{layer}.{name}.weight"] for layer in range(11)])


STACKED = {
    "embed": {"embedding": GPT["wte.weight"]},
    "blocks": {
        **{f"norm{n}": {"scale": layers(f"ln_{n}")} for n in (1, 2)},
        **{
            part: {"kernel": layers("qkv")[:, 6 * i : 6 * i + 6].mT.reshape(11, 4, 2, 3)}
            for i, part in enumerate("qkv")
        },
        "mlp": {"kernel": np.concatenate([layers("gate").mT, layers("up").mT], -1)},
    },
}
TEMPLATE = blank(STACKED)


def test_layers_are_stacked_in_numeric_order_split_and_fused():
    check(GPT_RULES, GPT, STACKED)


W, A, B = random(12, 4), random(2, 3), random(2, 3)


@pytest.mark.parametrize(
    ("rule", "source", "expected"),
    [
        (
            ("l{l}.e{e}", "/w"),
            {f"l{i}.e{j}": W[3 * i + j] for i in range(4) for j in range(3)},
            {"w": W.reshape(4, 3, 4)},
        ),
        (("l{l}", "/w", "a b -> b l a"), {"l0": A, "l1": B}, {"w": np.stack([A.T, B.T], 1)}),
        (("l{l}", "/w", "a ... -> l ... a"), {"l0": A, "l1": B}, {"w": np.stack([A.T, B.T])}),
        (("w", "/l{l}"), {"w": np.stack([A, B])}, {"l0": A, "l1": B}),
        (
            ("{p:b|a}", "/w", "x y -> x (y p)"),
            {"a": A, "b": B},
            {"w": np.stack([B, A], -1).reshape(2, 6)},
        ),
        (
            vp.Rule("qkv", "/{p:q|k|v}", "(h p d) i -> i (h d)", sizes={"h": 2}),
            {"qkv": W},
            {p: W.reshape(2, 3, 2, 4)[:, i].reshape(4, 4).T for i, p in enumerate("qkv")},
        ),
        (
            vp.Rule("q", "/q", "(h two d) i -> i h (d two)", sizes={"two": 2}),
            {"q": W},
            {"q": W.reshape(2, 2, 3, 4).transpose(3, 0, 2, 1).reshape(4, 2, 6)},
        ),
        (
            vp.Rule("w", ["/a", "/b"], "o i -> i o", split=(0, (8, 4))),
            {"w": W},
            {"a": W[:8].T, "b": W[8:].T},
        ),
        (
            ("{m*}.weight", "/{m*}/kernel"),
            {"a.0.b.weight": A, "c.weight": B},
            {"a": {"0": {"b": {"kernel": A}}}, "c": {"kernel": B}},
        ),
        (("{n:gamma|beta}", "/{n:scale|bias}"), {"gamma": A, "beta": B}, {"scale": A, "bias": B}),
        (("w", "/w", "o i 1 () -> i o"), {"w": A[..., None, None].copy()}, {"w": A.T}),
        (
            ("s{l}", "/s"),
            {"s0": np.array(1, "int32"), "s1": np.array(2, "int32")},
            {"s": np.int32([1, 2])},
        ),
        (("s", "/s"), {"s": np.array(True)}, {"s": np.array(True)}),
        (("e", "/e", "a b -> b a"), {"e": random(0, 2)}, {"e": random(2, 0)}),
        (("{x}", "/{x}"), {"a~b": A}, {"a~b": A}),
        (
            vp.Rule("n", "/n", functions=(lambda x: x + 1.0, lambda x: x - 1.0)),
            {"n": np.array([0.5, -2], jnp.bfloat16)},
            {"n": np.array([1.5, -1], jnp.bfloat16)},
        ),
    ],
    ids=lambda value: "",
)
def test_layouts(rule, source, expected):
    check([rule], source, expected)


@st.composite
def generated_rules(draw):
    """A rule with up to five axes, shuffled and grouped, and both sides' arrays from NumPy."""
    stacked, split = (draw(st.sampled_from([[], [a], [a, b]])) for a, b in ("le", "pq"))
    free = draw(st.sampled_from([["a"], ["a", "b"]]))
    axes = stacked + split + free
    lengths = {axis: draw(st.integers(1, 3)) for axis in axes}
    dtypes = ["float32", "bfloat16", "float16", "int8"]
    whole = draw(zoo.bit_patterns(dtypes, [tuple(lengths.values())]))

    def side(named, own):
        order = draw(st.permutations(own + free))
        cuts = sorted({0, len(order), *draw(st.lists(st.integers(0, len(order)), max_size=4))})
        groups = [order[i:j] for i, j in itertools.pairwise(cuts)]
        shape = [np.prod([lengths[axis] for axis in group]) for group in groups]
        moved = whole.transpose([axes.index(axis) for axis in named + order])
        name = "w" + "".join(f"_{{{axis}}}" for axis in named)
        arrays = {
            name.format(**dict(zip(named, index, strict=True))): moved[index].reshape(shape).copy()
            for index in np.ndindex(*(lengths[axis] for axis in named))
        }
        return name, " ".join(f"({' '.join(group)})" for group in groups), arrays

    (source, left, tensors), (target, right, leaves) = side(stacked, split), side(split, stacked)
    return vp.Rule(source, f"/{target}", f"{left} -> {right}", sizes=lengths), tensors, leaves


@given(generated_rules())
def test_export_undoes_load_for_generated_rules(case):
    rule, tensors, leaves = case
    conversion = vp.Conversion([rule])
    loaded = conversion.load(blank(leaves), tensors)
    for result, expected in ((loaded, leaves), (conversion.export(loaded), tensors)):
        as_bits = lambda x: (x.shape, x.dtype, np.asarray(x).tobytes())  # noqa: E731
        assert {k: as_bits(x) for k, x in result.items()} == {
            k: as_bits(x) for k, x in expected.items()
        }


def test_ties_fill_every_name_and_must_agree():
    one_tensor = [("wte", "/embed"), ("wte", "/head", "v d -> d v")]
    check(one_tensor, {"wte": A}, {"embed": A, "head": A.T})
    with pytest.raises(vp.MismatchError, match="wte: /embed and /head disagree"):
        vp.Conversion(one_tensor).export({"embed": A, "head": B.T})
    one_leaf = [("wte", "/embed"), vp.Rule("lm_head", "/embed", optional=True)]
    check(one_leaf, {"wte": A, "lm_head": A}, {"embed": A})
    assert not vp.diff(vp.Conversion(one_leaf).load({"embed": B}, {"wte": A}), {"embed": A})
    with pytest.raises(
        vp.MismatchError, match=r"lm_head: disagrees with wte at \[0, 0\] of /embed"
    ):
        vp.Conversion(one_leaf).load({"embed": A}, {"wte": A, "lm_head": B})


class Lazy(collections.abc.Mapping):
    """Hands out tensors that know their shape, and notes when one's values are read."""

    def __init__(self, arrays):
        self.arrays, self.reads = arrays, []

    def __getitem__(self, name):
        array = self.arrays[name]
        read = lambda *_, **__: self.reads.append(name) or array  # noqa: E731
        return type("Tensor", (), {"shape": array.shape, "dtype": array.dtype, "__array__": read})()

    def __iter__(self):
        return iter(self.arrays)

    def __len__(self):
        return len(self.arrays)


def test_each_tensor_is_read_once_and_a_plan_reads_none():
    source, conversion = Lazy(GPT), vp.Conversion(GPT_RULES)
    assert len(conversion.plan(TEMPLATE, source).loaded) == 7
    assert source.reads == []
    conversion.load(TEMPLATE, source)
    assert sorted(source.reads) == sorted(GPT)


def test_all_faults_come_at_once_before_any_value_is_read():
    broken = GPT | {"h.2.up.weight": random(4, 7), "wte.weight": random(9, 4, dtype="float16")}
    broken["h.3.qkv.wieght"], broken["h.11.ln_1.weight"] = broken.pop("h.3.qkv.weight"), random(4)
    source = Lazy(broken)
    with pytest.raises(vp.MismatchError) as caught:
        vp.Conversion([*GPT_RULES, ("lm_haed", None)]).load(TEMPLATE | {"new": 1.0}, source)
    assert source.reads == []
    assert isinstance(caught.value, vp.NoMatchError)
    for part in (
        "Rule('lm_haed', None): wins nothing",
        "h.3.qkv.weight: missing, expected (18, 4) for /blocks/",
        "by Rule('h.{layer}.qkv.weight', ",
        "the nearest names are h.3.qkv.wieght",
        "h.2.up.weight: expected float32 (7, 4), found float32 (4, 7), for /blocks/mlp/kernel",
        "wte.weight: expected float32 (9, 4), found float16 (9, 4)",
        "h.11.ln_1.weight: extra, found float32 (4,); the template has no place for it",
        "/new: missing, expected 1.0, but no rule has it as a target",
        "cast=True",
    ):
        assert part in str(caught.value)


def test_options():
    conversion = vp.Conversion([("mask", None), ("{x}", "/{x}")])
    template, source = (
        {"a": A, "b": B, "f": abs, "n": 0},
        {"a": B.astype(float), "c": A, "mask": A, "n": np.int8(3)},
    )
    options = {"cast": True, "allow_missing": True, "allow_extra": True}
    zoo.assert_same(
        conversion.load(template, source, **options), {"a": B, "b": B, "f": abs, "n": 3}
    )
    for option in options:
        with pytest.raises(vp.MismatchError, match=f"{option}=True"):
            conversion.load(template, source, **options | {option: False})
    plan = conversion.plan(template, source)
    assert (plan.loaded, plan.kept, plan.unused) == (("/a", "/n"), ("/b",), ("c",))
    assert [line.split()[-4:-3] for line in str(plan).splitlines()[-2:]] == [["mask:"], ["c:"]]
    assert "<div" in plan._repr_html_()
    with pytest.raises(vp.MismatchError, match="nothing would be loaded"):
        conversion.load({"z": A}, source, **options)
    with pytest.raises(vp.MismatchError, match=r"a: 1000000.0 at \[1\] does not fit float16"):
        conversion.load(
            {"a": np.zeros(2, "float16")}, {"a": np.array([1, 1e6]), "mask": A}, cast=True
        )


def test_no_option_excuses_a_missing_layer():
    source = {name: x for name, x in GPT.items() if not name.startswith("h.10.")}
    with pytest.raises(vp.MismatchError, match="h.10.ln_1.weight: missing"):
        vp.Conversion(GPT_RULES).load(STACKED, source, allow_missing=True)


def test_where_leaves_the_rest_alone_whatever_the_source_has():
    conversion, head = vp.Conversion(GPT_RULES), {"embedding": random(2, 2)}
    loaded = conversion.load(TEMPLATE | {"embed": head}, GPT, where="blocks")
    assert not vp.diff(loaded, STACKED | {"embed": head})
    assert list(conversion.export(STACKED, where="embed")) == ["wte.weight"]
    with pytest.raises(vp.MismatchError, match="/embed/embedding: nothing fills it"):
        conversion.load(TEMPLATE, GPT, where="blocks")
    with pytest.raises(vp.MismatchError, match="h.0.qkv.weight: needs more leaves than /blocks/q"):
        conversion.export(STACKED, where="q")


def test_any_tree_is_a_source_and_any_tree_a_template(name):
    tree, other = zoo.make(name), zoo.make(name, 1)
    conversion = vp.Conversion([("/{path*}", "/{path*}")])
    loaded = conversion.load(tree, vp.select(other, vp.floating), where=vp.floating)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert not vp.diff(loaded, other, where=vp.floating)


def test_a_flat_dict_is_read_by_paths_if_the_rules_are():
    assert not vp.diff(vp.Conversion([("/a", "/b")]).load({"b": B}, {"a": A}), {"b": A})


def test_export_casts_only_floats_and_shares_no_memory():
    tree = {"n": np.arange(2), "w": A.copy()}
    conversion = vp.Conversion([("{x}", "/{x}")])
    zoo.assert_same(
        conversion.export(tree, dtype=jnp.bfloat16), tree | {"w": A.astype(jnp.bfloat16)}
    )
    assert not np.shares_memory(conversion.export(tree)["w"], tree["w"])
    with pytest.raises(vp.MismatchError, match="does not fit float16"):
        conversion.export({"w": np.float32([1e6])}, dtype="float16")
    with pytest.raises(vp.VarpathError, match="cannot be int8"):
        conversion.export(tree, dtype="int8")


def test_progress_shows_a_bar(capsys):
    conversion = vp.Conversion(GPT_RULES)
    conversion.export(conversion.load(TEMPLATE, GPT))
    assert capsys.readouterr().err == ""
    conversion.export(conversion.load(TEMPLATE, GPT, progress=True), progress=True)
    bars = capsys.readouterr().err
    assert all(part in bars for part in ("loading", "exporting", "56/56"))


@pytest.mark.parametrize(
    ("rules", "tree", "message"),
    [
        ([("a", "/a")], {"a": A, "b": B}, r"(?s)/b: extra.*no rule.*where="),
        ([("a", "/a"), ("b", "/bb")], {"a": A, "b": B}, "wins nothing.*nearest are /b"),
        ([("a", "/a")], {"a": blank(A)}, "/a: is abstract"),
        ([("a", "/a", "x -> x")], {"a": A}, r"/a: shape \(2, 3\) does not fit"),
        (
            [vp.Rule("a", "/a", "x y z -> x (y z)", sizes={"y": 2})],
            {"a": A},
            r"3 is not \(y z\) with y=2",
        ),
        (
            [vp.Rule(["a", "b"], "/a", split=(0, (1, 2)))],
            {"a": A},
            "split makes axis 0 of the leaf 3",
        ),
        ([vp.Rule(["a", "b"], "/a", split=(2, (1, 2)))], {"a": A}, "no axis 2"),
        ([("w", "/{p:a|b}")], {"a": A, "b": B.astype(int)}, "disagree in its shape or dtype"),
        ([("w", "/l{l}")], {"l0": A, "l2": B}, "needs more leaves"),
        ([("{x}", "/a/{x}"), ("b", "/b")], {"a": {"c": A}, "b": B}, "b: would not load back"),
        ([("{x*}", "/{x*}")], {"a": {"b": A}, "a.b": B}, "a.b: would be the name of each"),
        ([vp.Rule("a", "/a", functions=(np.ravel, np.ravel))], {"a": A}, "function turns"),
        ([vp.Rule("a", "/a", optional=True)], {}, "nothing would be exported"),
    ],
)
def test_export_refuses(rules, tree, message):
    with pytest.raises(vp.MismatchError, match=message):
        vp.Conversion(rules).export(tree)


@pytest.mark.parametrize(
    ("rules", "source", "message"),
    [
        ([("{x}", "/{x}"), ("a", "/b")], {"a": A, "b": B}, "earlier rules take a"),
        ([("x.{n}", "/{n}"), ("y", "/b")], {"x.a": A, "y": B}, "put the narrower rule first"),
        (
            [("b", None), ("{x}", "/{x}")],
            {"a": A, "b": B},
            r"b: missing.*the earlier Rule\('b', None\)",
        ),
        ([("w", "/{p:a|b|c}")], {"w": random(3, 2, 3)}, "no place for part of it"),
        ([("{x}", "/{x}")], {"a": A, "b": "text"}, "b: is not an array"),
        ([("{x}", "/{x}", "i -> i")], {"a": A, "b": B}, "the layout gives it 1 axes"),
        ([("a", "/a")], 3, "a source is a mapping"),
    ],
)
def test_load_refuses(rules, source, message):
    with pytest.raises(vp.VarpathError, match=message):
        vp.Conversion(rules).load({"a": A, "b": B}, source)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("a", "b"), {}, "starts with '/'"),
        ((3, "/b"), {}, "a name is text"),
        (("a{", "/b"), {}, "unbalanced"),
        (("a{}", "/b"), {}, "a placeholder is"),
        (("{a}{b}", "/b"), {}, "no text between"),
        (("{a:x|x}", "/b"), {}, "must differ"),
        (("{a}.{a*}", "/b"), {}, "in two ways"),
        (("{a*}", "/b"), {}, "both sides"),
        (("{a*}", "/{a}"), {}, "star on both"),
        (("{a:x|y}", "/{a:x|y|z}"), {}, "more values"),
        (("a", "/b", "o i"), {}, "one arrow"),
        (("a", "/b", "o i -> o"), {}, "'i' .* cannot be reversed"),
        (("a", "/b", "o -> o n"), {}, "'n' .* cannot be reversed"),
        (("a", "/b", "o o -> o"), {}, "twice"),
        (("a", "/b", "(o i -> o i"), {}, "is not axes"),
        (("a", "/b", "o 2 -> 2 o"), {}, "einops refuses"),
        (("h{layer}", "/b", "o i -> i o"), {}, r"\{layer\} .* on the right"),
        (("a", "/b", "h d -> (h d)"), {}, "sizes={'h'"),
        (("a", "/b"), {"sizes": {"h": 2}}, "not an axis"),
        (("a", "/b"), {"sizes": {"h": 0}}, "1 or more"),
        (("{p:a|b}", "/b"), {"sizes": {"p": 3}}, "lists 2 values"),
        ((["a", "b"], "/c"), {}, "needs split="),
        ((["a", "b"], ["/c", "/d"]), {}, "only one side"),
        ((["a{x}", "b"], "/c"), {}, "same placeholders"),
        (([], "/c"), {}, "not be empty"),
        (("a", "/b"), {"split": (0, (1, 1))}, "for a list"),
        (("a", "/b"), {"functions": abs}, "so that it can be reversed"),
        (("a", None, "o -> o"), {}, "no other options"),
    ],
)
def test_a_bad_rule_fails_where_it_is_written(arguments, options, message):
    with pytest.raises(vp.VarpathError, match=rf"^Rule\(.*{message}"):
        vp.Rule(*arguments, **options)


@pytest.mark.parametrize("rules", [[], ("a", "/b"), [("a",)], {"a": "/b"}])
def test_what_is_no_list_of_rules_is_refused(rules):
    with pytest.raises(vp.VarpathError, match="rule"):
        vp.Conversion(rules)


def test_an_abstract_nnx_model_runs_after_a_load():
    model = nnx.eval_shape(lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    rules = [("weight", "/kernel", "o i -> i o"), ("bias", "/bias")]
    model = vp.Conversion(rules).load(model, {"weight": A, "bias": B[:, 0]})
    np.testing.assert_allclose(model(B), B @ A.T + B[:, 0], rtol=1e-5)


@pytest.mark.parametrize("strip", [2, 10**9])
def test_transposing_in_strips(monkeypatch, strip):
    monkeypatch.setattr(assembly, "STRIP", strip)
    monkeypatch.setattr(assembly, "STRIP_FROM_BYTES", 0)
    check(GPT_RULES, GPT, STACKED)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("shortcut", [True, False])
def test_casting_in_chunks_or_unchecked(monkeypatch, dtype, shortcut):
    monkeypatch.setattr(dtypes, "CAST_CHUNK", 5)
    if not shortcut:
        monkeypatch.setattr(dtypes, "holds_exactly", lambda *_: False)
    loaded = vp.Conversion([("w", "/0")]).load([np.zeros(W.shape, dtype)], {"w": W}, cast=True)
    zoo.assert_same(loaded, [W.astype(dtype)])


@pytest.mark.parametrize("axis", ["tensor", "pattern"])
def test_any_name_may_be_an_axis(axis):
    conversion = vp.Conversion([("w", "/w", f"{axis} i -> i {axis}")])
    w = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(conversion.load({"w": w.T * 0}, {"w": w})["w"], w.T)


def test_rules_for_unselected_leaves_need_no_tensors():
    conversion = vp.Conversion([("encoder.w", "/enc"), ("decoder.w", "/dec")])
    template, source = {"enc": np.zeros(1), "dec": np.zeros(1)}, {"encoder.w": np.ones(1)}
    assert conversion.load(template, source, where="enc") == {"enc": 1, "dec": 0}
    with pytest.raises(vp.NoMatchError, match="wins nothing"):
        conversion.load(template, source)


FIRST, SECOND = np.float32([1, 2]), np.float32([3, 4])


def test_a_name_in_a_list_ties_with_a_literal_one():
    conversion = vp.Conversion([("lm_head.weight", "/wte"), ("{e:wte|wpe}.weight", "/{e}")])
    model, tensors = (
        {"wpe": SECOND, "wte": FIRST},
        {"lm_head.weight": FIRST, "wpe.weight": SECOND, "wte.weight": FIRST},
    )
    zoo.assert_same(conversion.export(model), tensors)
    zoo.assert_same(conversion.load(model, tensors), model)
    with pytest.raises(vp.MismatchError, match="disagrees"):
        conversion.load(model, tensors | {"lm_head.weight": SECOND})
    by_source = vp.Conversion([("wte.weight", "/head"), ("{e:wte|wpe}.weight", "/{e}")])
    del tensors["lm_head.weight"]
    zoo.assert_same(by_source.load(model | {"head": SECOND}, tensors), model | {"head": FIRST})


def test_an_earlier_rule_is_still_an_exception_to_a_later_one():
    open_rule = vp.Conversion([("lm_head.weight", "/wte"), ("{e}.weight", "/{e}")])
    assert list(open_rule.export({"wpe": SECOND, "wte": FIRST})) == ["lm_head.weight", "wpe.weight"]
    negated = vp.Rule("q", "/q", functions=(np.negative, np.negative))
    listed = vp.Conversion([negated, ("{p:q|k}", "/{p}")])
    zoo.assert_same(
        listed.load({"k": FIRST, "q": FIRST}, {"k": SECOND, "q": SECOND}),
        {"k": SECOND, "q": -SECOND},
    )


def test_two_leaves_that_spell_one_name_are_refused():
    conversion = vp.Conversion([("{x}_{y}", "/{x}/{y}/{p:q|k}")])
    tree = {"a": {"b_c": {"q": FIRST}}, "a_b": {"c": {"q": SECOND}}}
    with pytest.raises(vp.MismatchError, match="a_b_c: .*name of each of /a/b_c/q, /a_b/c/q"):
        conversion.export(tree)
    with pytest.raises(vp.MismatchError, match="a_b_c: .*name of each of /a/b_c/q, /a_b/c/q"):
        conversion.load(tree, {"a_b_c": np.stack([FIRST, SECOND])}, allow_extra=True)


def test_a_rules_functions_compute_in_the_wider_dtype():
    conversion = vp.Conversion([vp.Rule("w", "/w", functions=(lambda w: w - 1, lambda w: w + 1))])
    template = {"w": jnp.zeros(1, "bfloat16")}
    loaded = conversion.load(template, {"w": np.float32([1.003])}, cast=True)
    assert loaded["w"] == jnp.bfloat16(0.003)
    np.testing.assert_allclose(conversion.export(loaded, dtype="float32")["w"], 1.003, rtol=2e-5)
    assert conversion.load(template, {"w": np.int32([257])}, cast=True)["w"] == 256
    assert (
        conversion.load({"w": jnp.zeros(1, "int8")}, {"w": np.int32([128])}, cast=True)["w"] == 127
    )
