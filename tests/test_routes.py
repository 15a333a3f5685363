"""Following a known structure gives what flattening does, whatever came before."""

import collections
import gc
import weakref

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp
from varpath import _index, _routes

X, Y = jnp.ones(2), jnp.zeros(3)
KNOWN = {"p": {"a": X, "b": {"c": Y}, "e": {}}}
DICTS = st.recursive(
    st.builds(lambda: X + 0),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


def assert_read_plainly(tree):
    fast, plain = _routes.flatten_to_read(tree), _index.flatten(tree)
    assert (fast.names.paths, fast.names.nodes) == (plain.names.paths, plain.names.nodes)
    assert list(map(id, fast.leaves)) == list(map(id, plain.leaves))
    return fast


def test_a_known_structure_is_followed_in_any_key_order():
    _routes.flatten_to_read(KNOWN)
    assert assert_read_plainly({"p": {"e": {}, "b": {"c": X}, "a": Y}}).treedef is None


@pytest.mark.parametrize(
    "change",
    [
        {"z": X},
        {"a": None},
        {"a": [X]},
        {"a": {"c": X}},
        {"a": np.ones(2)},
        {"b": X},
        {"b": {}},
        {"b": {"d": Y}},
        {"b": flax.core.freeze({"c": Y})},
        {"b": collections.defaultdict(list)},
        {"b": collections.OrderedDict(c=Y)},
        {"e": {"c": X}},
        {"e": None},
    ],
    ids=repr,
)
def test_any_other_structure_is_flattened(change):
    _routes.flatten_to_read(KNOWN)
    other = {"p": KNOWN["p"] | change}
    before = jax.tree.structure(other)
    assert assert_read_plainly(other).treedef == before == jax.tree.structure(other)
    assert_read_plainly(other)
    assert_read_plainly(KNOWN)


@given(st.lists(DICTS, max_size=6))
def test_any_sequence_of_dicts(trees):
    for tree in trees:
        assert_read_plainly({"p": tree})


def test_errors_are_the_same_after_a_known_structure():
    vp.l2_norm(KNOWN)
    with pytest.raises(vp.FormatError, match="/p has keys that JAX cannot sort"):
        vp.l2_norm({"p": KNOWN["p"] | {0: X}})
    view = vp.FlatView(KNOWN)
    view.flatten(KNOWN)
    with pytest.raises(vp.MismatchError, match=r"/p/a: expected float32 \(2,\)"):
        view.flatten({"p": KNOWN["p"] | {"a": Y}})
    zoo.assert_same(view.flatten(KNOWN), jnp.concatenate([X, Y]))


def test_routes_hold_no_leaves_and_stay_bounded():
    leaf = jnp.ones(7)
    watch = weakref.ref(leaf)
    for i in range(1000):
        vp.flatten_with_paths({f"key_{i}": [leaf] * (i % 40) or leaf})
        vp.flatten_with_paths({f"key_{i}": {"w": leaf}})
    del leaf
    gc.collect()
    assert watch() is None
    assert len(_routes._GUESSES) <= _routes.MAX_GUESSES
    assert len(_routes._ROUTES) < 2 * _index.MAX_STRUCTURES
