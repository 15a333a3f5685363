"""JSON's fast paths give the values, placements and errors that the plain ones do."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from hypothesis import example, given
from hypothesis import strategies as st

import varpath as vp
from varpath._core.tree import template
from varpath._json import decoder as decode
from varpath._json import parser as parse
from varpath._json import reader as load
from varpath._json import writer as dump

ITEMS = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(
    [0, 1, 2, 0.5, True, False, None, "NaN", "1", 2**70, 10**400, [], {}]
)
DTYPES = st.sampled_from(["float32", "float64", "bfloat16", "float8_e8m0fnu", "int8", "complex64"])


def assert_same_without(module, name, stand_in, call):
    def outcome():
        try:
            return call()
        except vp.VarpathError as error:
            return repr(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, stand_in)
        plain = outcome()
    zoo.assert_same(outcome(), plain)


@given(st.lists(st.lists(ITEMS, min_size=2, max_size=2), max_size=2), DTYPES, st.booleans())
@example([[0.5, True]], "float32", False)
@example([[2, False]], "float32", True)
@example([[0, 1]], "float32", False)
def test_packed_rows(rows, dtype, cast):
    like = np.zeros((len(rows), 2), getattr(jnp, dtype))
    call = lambda: vp.from_json(json.dumps(rows), like, cast=cast)  # noqa: E731
    assert_same_without(decode, "_pack_rows", lambda rows: None, call)


def test_an_array_read_from_packed_rows_can_be_written_to():
    assert vp.from_json(vp.to_json(np.full(3, 0.5))).flags.writeable


@given(ITEMS, DTYPES, st.sampled_from([(), (1,), (0,)]))
@example(-0.0, "float32", ())
@example(3.4028235e38, "float32", ())
@example(1e-300, "float8_e8m0fnu", ())
def test_reading_a_scalar(item, dtype, shape):
    call = lambda: vp.from_json(json.dumps(item), np.zeros(shape, getattr(jnp, dtype)))  # noqa: E731
    assert_same_without(load, "in_range", lambda *_: False, call)


@given(zoo.bit_patterns(["float32"], [()]))
@example(np.array(0x15AE43FD, "uint32").view("float32"))
@example(np.array(-np.inf, "float32"))
def test_writing_a_scalar(value):
    tree = [value, value[()], jnp.asarray(value)]
    assert_same_without(dump, "_FLOAT32", np.dtype(object), lambda: vp.to_json(tree))


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        jax.disable_jit,
        lambda: jax.transfer_guard_host_to_device("disallow"),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("x",))),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool"])
def test_moving_a_scalar_to_the_device(context, dtype):
    value = np.ones((), getattr(jnp, dtype))
    with context():
        fast, plain = (
            vp.transfer(jax.ShapeDtypeStruct((), value.dtype), value),
            jax.device_put(value),
        )
    zoo.assert_same(fast, plain)
    assert (fast.sharding, fast.committed) == (plain.sharding, plain.committed)


PLAIN = zoo.trees(st.floats() | st.integers() | st.booleans() | st.text(":N", max_size=2))


@given(PLAIN, PLAIN)
def test_passing_over_plain_leaves(tree, other):
    text = vp.to_json(tree)
    for like in (tree, other):
        assert_same_without(load, "_PLAIN", (), lambda t=like: vp.from_json(text, t))


# Written as text, since a tree cannot have a key twice.
TEXTS = st.recursive(
    st.sampled_from(["1", '"a:"', r'"\u003a"', str(2**70 + 1), "0.5"]),
    lambda inner: st.lists(st.tuples(st.sampled_from(["a", "b:"]), inner), max_size=3).map(
        lambda pairs: "{" + ",".join(f'"{key}":{value}' for key, value in pairs) + "}"
    ),
)


@given(PLAIN.map(vp.to_json) | TEXTS)
@example('{"a":1,"a":2}')
@example(r'{"a":1,"a":"\u003a"}')
@example(str(2**70 + 1))
def test_parsing_with_orjson(text):
    call = lambda: vp.from_json(text)  # noqa: E731
    assert_same_without(parse.DocumentStats, "lost_nothing_of", lambda *_: False, call)


@pytest.mark.parametrize("count", [1, 31, 32, 70])
def test_values_that_are_copied_together(count):
    like = [jnp.zeros((), ["float32", "int32"][i % 9 == 8]) for i in range(count)]
    like += [jnp.zeros(3), jnp.asarray(0.0), jax.device_put(np.float32(0), jax.devices()[0])]
    source = [leaf + i for i, leaf in enumerate(like)]
    for call in (lambda: vp.from_json(vp.to_json(source), like), lambda: vp.transfer(like, source)):
        assert_same_without(template, "needs_only_a_copy", lambda *_: False, call)
        zoo.assert_same(call(), source)
        assert [leaf.committed for leaf in call()] == [leaf.committed for leaf in like]
    pointers = {leaf.unsafe_buffer_pointer() for leaf in source}
    assert pointers.isdisjoint(x.unsafe_buffer_pointer() for x in vp.transfer(like, source))
