from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp


def test_a_tree_agrees_with_its_copy_in_other_containers(tree):
    copy = vp.to_dict(vp.tree_map(jnp.copy, tree, where=jax.Array))
    assert not vp.diff(tree, copy)
    assert str(vp.diff(tree, copy)) == "no differences"


def test_each_kind_of_difference_has_its_field_and_its_row():
    a = {"both": jnp.ones(2), "gone": 1, "l10": jnp.ones(2), "l2": jnp.ones(2), "same": "x"}
    b = {
        "both": jnp.ones(3, int),
        "l10": jnp.array([1, 3.5]),
        "l2": np.ones(2),
        "new": 2,
        "same": "x",
    }
    result = vp.diff(a, b)
    assert result == vp.Diff(("/gone",), ("/new",), ("/both",), ("/both", "/l2"), ("/l10",))
    assert str(result).splitlines() == [
        "path   a             b             difference",
        "/both  float32 (2,)  int32 (3,)    shape",
        "/both  float32 (2,)  int32 (3,)    dtype",
        "/gone  1             -             missing",
        "/l2    float32 (2,)  float64 (2,)  dtype",
        "/l10   float32 (2,)  float32 (2,)  value, by up to 2.5: "
        "1 of 2 differ, most at [1]: 1.0 vs 3.5",
        "/new   -             2             extra",
    ]


def test_it_explains_at_once_what_flax_reports_one_leaf_at_a_time():
    wanted = jax.eval_shape(zoo.MLP(12).init, jax.random.key(0), jnp.ones(7))
    result = vp.diff(wanted, {"params": zoo.params()})
    assert result == vp.Diff(
        shape=("/params/body/bias", "/params/body/kernel", "/params/head/kernel")
    )


@pytest.mark.parametrize(
    ("a", "b", "options", "differ"),
    [
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf]), {}, False),
        (np.array([np.nan]), np.array([1.0]), {"atol": 9}, True),
        (np.array([1.0]), np.array([np.inf]), {"rtol": 1}, True),
        (np.float32(100), np.float32(101), {"rtol": 0.01}, False),
        (np.float32(101), np.float32(100), {"rtol": 0.009}, True),
        (np.array([0.0]), np.array([0.5]), {"atol": 0.5}, False),
        (np.int64(2**62), np.int64(2**62 + 1), {}, True),
        (np.uint8(0), np.uint8(1), {"atol": 1}, False),
        (np.int8(-128), np.int8(127), {"atol": 2}, True),
        (np.array([1], jnp.int4), np.array([2], jnp.int4), {}, True),
        (np.array([1], jnp.bfloat16), np.array([1.01], jnp.bfloat16), {}, True),
        (np.complex64(1j), np.complex64(-1j), {"atol": 1}, True),
        (True, False, {}, True),
        (0.1, jnp.float32(0.1), {}, False),
        (0, jnp.int32(1), {}, True),
        (jax.random.key(0), jax.random.key(1), {"atol": 9}, True),
        (jax.random.key(0), jax.random.key(0), {}, False),
        ("a", "b", {}, True),
        (abs, max, {}, True),
    ],
)
def test_values(a, b, options, differ):
    assert vp.diff([a], [b], **options) == vp.Diff(value=("/0",) * differ)


def test_where_may_match_in_either_tree():
    a, b = zoo.make("nnx_module"), vp.to_dict(zoo.make("nnx_module", 1)) | {"new": 1}
    assert vp.diff(a, b, where="new") == vp.Diff(extra=("/new",))
    assert vp.diff(b, a, where=nnx.Linear).value == ("/head/kernel", "/layers/0/kernel")
    with pytest.raises(vp.NoMatchError):
        vp.diff(a, b, where="old")


def test_values_that_cannot_be_read_are_refused():
    with pytest.raises(vp.MismatchError, match="/0: is traced"):
        jax.jit(lambda x: vp.diff([x], [x]))(1.0)
    donated = jnp.ones(2)
    donated.delete()
    with pytest.raises(vp.MismatchError, match="/0: was deleted"):
        vp.diff([donated], [jnp.ones(2)])


@pytest.mark.parametrize("compare", [vp.diff, vp.assert_close])
@pytest.mark.parametrize("text", ["a.json", "checkpoint", b"{}", Path("a.json")])
def test_a_bare_name_is_no_tree(compare, text):
    for pair in ((text, text), ({"w": 1.0}, text)):
        with pytest.raises(vp.VarpathError, match="is text, not a tree.*load_file.*in a list"):
            compare(*pair)
    assert not compare([text], [text])
