"""Following the argument that an error recommends gives the right result."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx

import varpath as vp

ONE, TWO = np.ones(2, "float32"), np.full(2, 2, "float32")
HALF, MATRIX = TWO.astype("float16"), np.float32([[1, 2, 3], [4, 5, 6]])
SAME = vp.Conversion([("{x}", "/{x}")])
ADAM = optax.adam(0.1).init({"w": ONE})
AGENT = {"a": {"w": ONE}, "b": {"w": TWO}, "opt": ADAM}
FILLERS = {
    "transfer": vp.transfer,
    "load": SAME.load,
    "from_json": lambda template, source, **more: vp.from_json(
        vp.to_json(source), template, **more
    ),
}


def follow(call, advice, expected, **arguments):
    with pytest.raises(vp.VarpathError, match=re.escape(advice)):
        call()
    vp.assert_close([call(**arguments)], [expected], rtol=0, atol=0)


@pytest.mark.parametrize("name", FILLERS)
def test_the_options_of_a_load(name):
    def fill(template, source):
        return functools.partial(FILLERS[name], template, source)

    both = {"a": TWO, "b": ONE}
    follow(fill({"a": ONE, "b": ONE}, {"a": TWO}), "allow_missing=True", both, allow_missing=True)
    follow(fill({"a": ONE}, both), "allow_extra=True", {"a": TWO}, allow_extra=True)
    follow(fill({"a": ONE}, {"a": HALF}), "cast=True", {"a": TWO}, cast=True)


@pytest.mark.parametrize("name", FILLERS)
def test_an_abstract_leaf_is_not_told_to_keep_its_value(name):
    template = jax.eval_shape(lambda: {"a": ONE, "b": ONE})
    with pytest.raises(vp.MismatchError, match="b: missing") as caught:
        FILLERS[name](template, {"a": TWO})
    assert "To keep the template's value" not in str(caught.value)


def flattened(template, tree=None, **options):
    return vp.FlatView(template, **options).flatten(template if tree is None else tree).tolist()


def sized(**sizes):
    rule = vp.Rule("w", "/w", "a b -> (b a)", **sizes)
    return vp.Conversion([rule]).load({"w": np.zeros(6, "float32")}, {"w": MATRIX})["w"].tolist()


def joined(**split):
    rule = vp.Rule(["a", "b"], "/w", **split)
    template = {"w": np.zeros(4, "float32")}
    return vp.Conversion([rule]).load(template, {"a": ONE, "b": TWO})["w"].tolist()


def call(function, *args):
    return functools.partial(function, *args)


# A call, the advice in its error, the arguments that follow it, and the result.
CASES = [
    (call(vp.transfer, {"a": ONE}, {"b": TWO}), "rename=", {"rename": [("b", "a")]}, {"a": TWO}),
    (
        call(vp.transfer, {"a": 0 * MATRIX.T}, {"a": MATRIX}),
        "transform=",
        {"transform": {"a": np.transpose}},
        {"a": MATRIX.T},
    ),
    (
        call(vp.transfer, {"a": ONE}, {"a": MATRIX[1]}),
        "resize=",
        {"resize": "a"},
        {"a": MATRIX[1, :2]},
    ),
    (
        call(vp.Conversion([("a", "/a")]).export, {"a": ONE, "b": TWO}),
        "where=",
        {"where": "a"},
        {"a": ONE},
    ),
    (sized, "sizes={'b': ...}", {"sizes": {"b": 3}}, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]),
    (joined, "split=(axis, 2 lengths)", {"split": (0, [2, 2])}, [1.0, 1.0, 2.0, 2.0]),
    (call(vp.assert_close, TWO, HALF), "check_dtype=False", {"check_dtype": False}, None),
    (call(vp.from_json, "true", 0.0), "cast=True", {"cast": True}, 1.0),
    (call(vp.to_json, {"a": {1}}), "default=", {"default": list}, '{"a":[1]}'),
    (
        call(vp.labels, {"a": 1, "b": 2}, {"x": "a"}),
        "default=",
        {"default": "y"},
        {"a": "x", "b": "y"},
    ),
    (
        call(vp.tree_map, np.add, {"a": ONE, "b": ONE}, {"a": ONE}),
        "where=",
        {"where": "a"},
        {"a": TWO, "b": ONE},
    ),
    (
        lambda **more: vp.size(vp.take(AGENT, [0], {"/a": 0}, **more)),
        "optimizers=",
        {"optimizers": {"/opt": "/a"}},
        6,
    ),
    (
        lambda **more: vp.size(vp.take(AGENT, [0], {"/a": 0}, **more)),
        "None for the parameters' path",
        {"optimizers": {"/opt": None}},
        8,
    ),
    (call(flattened, [np.ones(1)]), "dtype=jnp.float32", {"dtype": jnp.float32}, [1.0]),
    (call(flattened, [HALF], [TWO]), "a wider dtype=", {"dtype": jnp.float32}, [2.0, 2.0]),
    (
        lambda **more: flattened([TWO, TWO + 1j], dtype="float32", **more),
        "where=",
        {"where": "0"},
        [2.0, 2.0],
    ),
]


@pytest.mark.parametrize(
    ("call", "advice", "arguments", "expected"), CASES, ids=[c[1] for c in CASES]
)
def test_an_argument(call, advice, arguments, expected):
    follow(call, advice, expected, **arguments)


# A call, the advice in its error, the call that follows it, and the result.
REWRITES = [
    (
        lambda: vp.reset({"a": ONE}, "a", {"a": HALF}),
        "transfer(tree, fresh, where=..., cast=True)",
        lambda: vp.transfer({"a": ONE}, {"a": HALF}, where="a", cast=True),
        {"a": TWO},
    ),
    (
        lambda: vp.take([ONE, np.arange(4)], [1], {None: 0}),
        "Axis(axis, outer=..., inner=...)",
        lambda: vp.take([ONE, np.arange(4)], [1], {"0": 0, "1": vp.Axis(0, inner=2)}),
        [ONE[:1], np.array([2, 3])],
    ),
    (
        lambda: vp.size([1], where="a"),
        "optional('a')",
        lambda: vp.size([1], where=vp.optional("a")),
        0,
    ),
    (
        lambda: vp.assert_close(ONE, TWO, where=lambda *_: False),
        "optional()",
        lambda: vp.assert_close(ONE, TWO, where=vp.optional(lambda *_: False)),
        None,
    ),
    (
        lambda: vp.assign({"a": 0, "b": 0, "c": 0}, {"a|b": 1, "a": 2}, default=3),
        "optional()",
        lambda: vp.assign({"a": 0, "b": 0, "c": 0}, {"a|b": 1, vp.optional("a"): 2}, default=3),
        {"a": 1, "b": 1, "c": 3},
    ),
    (
        lambda: vp.tree_map(np.negative, {"a": ONE}, "a"),
        "where=",
        lambda: vp.tree_map(np.negative, {"a": ONE}, where="a"),
        {"a": -ONE},
    ),
    (
        lambda: flattened({"a": TWO}, {"a": TWO, "b": ONE}),
        "from all of it, with where=",
        lambda: flattened({"a": TWO, "b": ONE}, where="a"),
        [2.0, 2.0],
    ),
    (
        lambda: flattened({"a": TWO, "n": 1}, {"a": TWO, "n": ONE[0]}),
        "where=floating",
        lambda: flattened({"a": TWO, "n": 1}, {"a": TWO, "n": ONE[0]}, where=vp.floating),
        [2.0, 2.0],
    ),
    (
        lambda: nnx.state(zoo.Net(), vp.Selector("head")),
        "nnx_filter(model, where)",
        lambda: list(nnx.state(zoo.Net(), vp.nnx_filter(zoo.Net(), "head"))),
        ["head"],
    ),
    (
        lambda: vp.l2_norm([ONE, MATRIX.T], batch_dims=1),
        "Select only the leaves that are stacked",
        lambda: vp.l2_norm([ONE, MATRIX.T], where="0", batch_dims=1),
        ONE,
    ),
]


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "expected"), REWRITES, ids=[r[1] for r in REWRITES]
)
def test_another_call(wrong, advice, right, expected):
    with pytest.raises(vp.VarpathError, match=re.escape(advice)):
        wrong()
    vp.assert_close(right(), expected, rtol=0, atol=0)


def test_the_arguments_of_the_readers(tmp_path):
    log = tmp_path / "log"
    log.write_text('{"step": 0, "a": 1}\n{"a": 2}\n')
    with pytest.warns(vp.VarpathWarning, match="leave out by="):
        vp.read_columns(log, by="step")
    assert vp.read_columns(log)["a"].tolist() == [1, 2]
    with pytest.raises(vp.FormatError, match="max_bytes"):
        vp.read_jsonl(log, max_bytes=10)
    assert len(vp.read_jsonl(log, max_bytes=100)) == 2
    log.write_text("".join(f'{{"c{i}": 1}}\n' for i in range(12_000)))
    with pytest.raises(vp.FormatError, match="fewer columns with where="):
        vp.read_columns(log)
    assert np.nansum(vp.read_columns(log, where="c1.")["c15"]) == 1


def test_the_arguments_of_a_view():
    state = zoo.train_state()
    view = pickle.loads(pickle.dumps(vp.FlatView(state)))
    follow(functools.partial(view.unflatten, view.flatten(state)), "base=", state, base=state)
