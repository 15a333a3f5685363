import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st

import varpath as vp
from varpath._inspect import elements


def test_a_tree_is_close_to_its_copy_in_other_containers(tree):
    assert vp.assert_close(tree, vp.to_dict(vp.tree_map(jnp.copy, tree, where=jax.Array))) is None


def test_the_message_shows_a_stacked_leafs_layer(monkeypatch):
    monkeypatch.setattr(elements, "COMPARE_CHUNK", 7)
    expected = {"blocks": jnp.ones((12, 4)), "gone": 1, "name": "a", "shape": jnp.ones(2)}
    actual = {
        "blocks": expected["blocks"].at[(2, 9), (0, 3)].set([1.5, 4]),
        "name": "b",
        "shape": jnp.ones(3),
    }
    with pytest.raises(AssertionError) as caught:
        vp.assert_close(actual, expected)
    assert isinstance(caught.value, vp.MismatchError)
    assert str(caught.value).splitlines()[1:] == [
        "  /blocks: by up to 3: 2 of 48 differ, most at [9, 3]: 4.0 vs 1.0, "
        "first at [2, 0]: 1.5 vs 1.0",
        "  /gone: missing, expected 1",
        "  /name: 'b' differs from 'a'",
        "  /shape: expected float32 (2,), found float32 (3,)",
    ]
    with pytest.raises(AssertionError, match=r"1 of 8 differ, most at \[2, 0\]"):
        vp.assert_close(actual, expected, where=vp.along([1, 2], {"blocks": 0}))


NANS = jnp.full(2, jnp.nan)


@pytest.mark.parametrize(
    ("a", "b", "options", "close"),
    [
        (NANS, NANS, {}, False),
        (NANS, NANS + 1, {"equal_nan": True}, True),
        (np.float32("inf"), np.float32("inf"), {}, True),
        (np.float32(1 + 1e-6), np.float32(1), {}, True),
        (np.float32(1 + 1e-4), np.float32(1), {}, False),
        (np.float32(1 + 1e-6), np.float32(1), {"rtol": 0, "atol": 0}, False),
        (np.float64(1 + 1e-6), np.float64(1), {}, False),
        (jnp.bfloat16(1.01), jnp.bfloat16(1), {}, True),
        (jnp.bfloat16(1.05), jnp.bfloat16(1), {}, False),
        (jnp.bfloat16(0.1), np.float64(0.1), {}, False),
        (jnp.bfloat16(0.1), np.float64(0.1), {"check_dtype": False}, True),
        (np.int8(3), np.float32(3), {"check_dtype": False}, True),
        (np.uint64(2**62), np.int64(2**62 + 1), {"check_dtype": False}, False),
        (np.int32(10**6), np.int32(10**6 + 1), {}, False),
        (0.1, jnp.float32(0.1), {}, True),
        (jax.random.key(0), np.uint32(0), {"check_dtype": False}, False),
    ],
)
def test_tolerances_default_by_dtype(a, b, options, close):
    if close:
        assert vp.assert_close([a], [b], **options) is None
    else:
        with pytest.raises(AssertionError, match="/0: "):
            vp.assert_close([a], [b], **options)


@given(
    zoo.bit_patterns(["float16"], [(2, 9)]), st.sampled_from([0, 0.5, 2]), st.sampled_from([0, 100])
)
def test_the_count_agrees_with_numpy(pair, rtol, atol):
    with np.errstate(all="ignore"):
        count = (~np.isclose(*pair.astype(float), rtol, atol, equal_nan=True)).sum()
    assert (f" {count} of 9 differ" if count else "no diff") in str(
        vp.diff(*pair, rtol=rtol, atol=atol)
    )


def test_diff_counts_what_is_not_finite_apart():
    text = str(vp.diff(np.array([3, np.nan, 0]), np.ones(3)))
    assert text.endswith(
        "value, by up to 2 and 1 not finite: 3 of 3 differ, most at [1]: nan vs 1.0, "
        "first at [0]: 3.0 vs 1.0"
    )
    assert str(vp.diff(np.nan, 1.0)).endswith("value, 1 not finite: nan vs 1.0")


def test_keys_are_compared_in_part():
    a = jax.random.split(jax.random.key(0), 3)
    b = a.at[1].set(a[0])
    assert [bool(vp.diff(a, b, where=vp.along([i], {None: 0}))) for i in range(3)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vp.assert_close([1], [2], where=vp.floating), "selects none"),
        (lambda: vp.assert_close(NANS, jax.eval_shape(lambda: NANS)), "is abstract"),
        (lambda: vp.assert_close(1, 1, rtol=np.nan), "0 or more"),
    ],
)
def test_an_assertion_that_could_not_fail_is_refused(call, message):
    with pytest.raises(vp.VarpathError, match=message):
        call()


def test_the_first_difference_is_given_beside_the_worst():
    actual = np.zeros((12, 10_000))  # More than one chunk.
    actual[2, 7], actual[5, 0], actual[11, 3] = 0.5, 1, 9
    report = "3 of 120,000 differ, most at [11, 3]: 9.0 vs 0.0, first at [2, 7]: 0.5 vs 0.0"
    with pytest.raises(AssertionError, match=re.escape(report)):
        vp.assert_close(actual, 0 * actual)
    assert report in str(vp.diff(actual, 0 * actual))


def test_layers_are_printed_in_the_order_of_their_numbers():
    a, b = ({"h.10": x, "h.2": x} for x in (1, 2))
    with pytest.raises(AssertionError, match="(?s)h.2.*h.10"):
        vp.assert_close(a, b)
    assert re.search("(?s)h.2.*h.10", str(vp.diff(a, b)))
    assert vp.diff(a, b).value == ("/h.10", "/h.2")


def test_an_assertion_about_no_layer_is_refused():
    with pytest.raises(vp.NoMatchError, match="nothing would be asserted"):
        vp.assert_close([1.0], [2.0], where=vp.along([False], r"(\d)"))
