"""What a key can do to a table or a message."""

import ast
import dataclasses
import pickle
import traceback

import jax.numpy as jnp
import pytest
import zoo

import varpath as vp

KEYS = ["a\x1b[2Jb", "a\n/fake  row", "a\u202eb", "a\rb", "k" * 10_000, "k " * 5_000]


def message_of(call):
    with pytest.raises(vp.VarpathError) as caught:
        call()
    return str(caught.value)


def texts(key):
    tree, other = ({key: {"a": jnp.full((2, 2), x), "b": jnp.ones(2)}} for x in (1.0, 2.0))
    table = vp.find_units(lambda tree: tree[key]["a"].sum(), tree)
    return [
        vp.summarize(tree),
        str(vp.diff(tree, other)),
        vp.diff(tree, other)._repr_html_(),
        str(table),
        str(table.find("a", 0)),
        message_of(lambda: vp.assert_close(tree, other)),
        message_of(lambda: vp.transfer(tree, {"other": 1.0})),
        message_of(lambda: vp.select(tree, "nothing")),
        message_of(lambda: vp.get(tree, "/nothing")),
        message_of(lambda: vp.from_json(vp.to_json(tree), {})),
        message_of(lambda: vp.to_json({key: object()})),
        message_of(lambda: vp.take(tree, [5], {"a": 0})),
    ]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_a_key_cannot_change_the_terminal_or_add_a_line(key):
    for text, plain in zip(texts(key), texts("plain"), strict=True):
        assert text.replace("\n", "").isprintable(), text
        assert text.count("\n") == plain.count("\n"), text
        assert len(text) < len(plain) + 2000, text[:300]


@pytest.mark.parametrize(
    "call",
    [
        lambda: vp.find_units(jnp.sum, jnp.ones(2))["x"],
        lambda: vp.assert_close([1.0], [2.0]),
        lambda: vp.assign({"a": 1, "b": 2}, [("a", 1), ("a", 2)], default=0),
        lambda: vp.from_json("{"),
    ],
)
def test_a_traceback_and_a_pickle_name_only_what_users_can_catch(call):
    with pytest.raises(vp.VarpathError) as caught:
        call()
    error = copy = caught.value
    module, name = traceback.format_exception_only(error)[0].partition(":")[0].split(".")
    assert module == "varpath"
    assert isinstance(error, getattr(vp, name))
    for _ in range(2):
        data = pickle.dumps(copy)
        copy = pickle.loads(data)
        assert b"varpath._" not in data
        assert (str(copy), type(copy).__bases__) == (str(error), type(error).__bases__)


def test_no_message_shows_a_private_name():
    @dataclasses.dataclass
    class Hidden:
        w: object

    with pytest.raises(vp.MismatchError, match=r"/a/w differs \(shape\)"):
        vp.transfer({"a": Hidden(jnp.ones(2))}, {"a": Hidden(jnp.ones(3))})
    for file in zoo.ROOT.glob("varpath/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert "FaultKind" not in node.value, file
