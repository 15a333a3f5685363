"""Real trees of every kind, and the helpers that the tests share."""

import collections
import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import chex
import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import without_nnx
from flax.training.train_state import TrainState
from hypothesis import strategies as st

nnx = without_nnx.nnx_or_stand_in()

ROOT = Path(__file__).parent.parent

FLOATS = [
    name
    for name in dir(jnp)
    if name.startswith(("float", "bfloat")) and name[-1] != "_" and any(map(str.isdigit, name))
]
INTS = [f"{u}int{bits}" for u in ("", "u") for bits in (1, 2, 4, 8, 16, 32, 64)]
INTS = [name for name in INTS if hasattr(jnp, name)]  # Older versions have no int1.
DTYPES = [*FLOATS, *INTS, "bool", "complex64", "complex128"]


class MLP(nn.Module):
    width: int = 13

    @nn.compact
    def __call__(self, x):
        return nn.Dense(5, name="head")(nn.relu(nn.Dense(self.width, name="body")(x)))


class Net(nnx.Module):
    def __init__(self, seed=0, width=4):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, width, rngs=rngs)])
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs, deterministic=True)
        self.head = nnx.Linear(width, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.layers[0](x)))))


@flax.struct.dataclass
class Struct:
    head: Any
    body: Any
    note: str = flax.struct.field(pytree_node=False, default="static")


@chex.dataclass
class ChexPair:
    head: Any
    body: Any


class Pair(NamedTuple):
    head: Any
    body: Any


@jax.tree_util.register_pytree_node_class
class Keyless:
    """A custom node registered without keys, with static data of any kind."""

    def __init__(self, *children, meta=None):
        self.children, self.meta = children, meta

    def tree_flatten(self):
        return self.children, self.meta

    @classmethod
    def tree_unflatten(cls, meta, children):
        return cls(*children, meta=meta)


def normal(seed, *shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def params(seed=0, width=13):
    """The parameters of `MLP(width)` on 7 inputs, with no zeros among them."""
    return {
        "body": {"bias": normal(seed, width), "kernel": normal(seed + 100, 7, width)},
        "head": {"bias": normal(seed + 200, 5), "kernel": normal(seed + 300, width, 5)},
    }


def train_state(seed=0, tx=None, steps=1, width=13):
    tx = tx or optax.adam(0.1)
    state = TrainState.create(apply_fn=MLP(width).apply, params=params(seed, width), tx=tx)
    for _ in range(steps):
        state = jax.jit(lambda s: s.apply_gradients(grads=s.params))(state)
    return state


def _parts(seed):
    return {"head": normal(seed, 2, 3), "body": [normal(seed + 1, 3), jnp.int32(seed)]}


def _attention(seed):
    layer = nn.MultiHeadDotProductAttention(
        num_heads=1, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None,) * 3)
    )
    return {"head": jax.jit(layer.init)(jax.random.key(seed), jnp.ones((1, 2, 2)))}


def _equinox(seed):
    head = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed))
    return {"head": head, "norm": eqx.nn.LayerNorm(3)}


# Each has floating leaves at or below a key named "head".
TREES = {
    "dict": lambda seed: {"params": params(seed), "empty": {}, "none": None},
    "frozen": lambda seed: flax.core.freeze({"params": params(seed)}),
    "ordered": lambda seed: collections.OrderedDict(_parts(seed)),
    "defaultdict": lambda seed: collections.defaultdict(list, _parts(seed)),
    "struct": lambda seed: Struct(**_parts(seed)),
    "chex": lambda seed: ChexPair(**_parts(seed)),
    "namedtuple": lambda seed: Pair(**_parts(seed)),
    "keyless": lambda seed: Keyless(_parts(seed), None, (normal(seed, 2),), meta="m"),
    "train_state": train_state,
    "partitioned": _attention,
    "nnx_module": Net,
    "nnx_state": lambda seed: nnx.state(Net(seed)),
    "nnx_optimizer": lambda seed: nnx.Optimizer(Net(seed), optax.adam(0.1), wrt=nnx.Param),
    "equinox": _equinox,
}


@functools.cache
def make(name, seed=0):
    return TREES[name](seed)


def arrays_only(tree):
    return eqx.filter(tree, eqx.is_array)


def is_key(leaf):
    return jnp.issubdtype(getattr(leaf, "dtype", object), jax.dtypes.prng_key)


def floats(tree):
    """The floating leaves, found without varpath."""
    leaves = jax.tree.leaves(tree)
    return [x for x in leaves if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)]


def norm64(tree):
    return np.sqrt(sum((np.abs(np.asarray(x, np.complex128)) ** 2).sum() for x in floats(tree)))


def assert_same_leaf(a, b):
    """The same kind of leaf, shape, dtype and bits. A NaN equals any NaN."""
    assert type(a) is type(b)
    if not hasattr(a, "dtype"):
        assert a is b or repr(a) == repr(b)
        return
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert getattr(a, "weak_type", None) == getattr(b, "weak_type", None)
    a, b = (np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    for x, y in [(a.real, b.real), (a.imag, b.imag)] if a.dtype.kind == "c" else [(a, b)]:
        with np.errstate(invalid="ignore"):
            numbers = x == x
            np.testing.assert_array_equal(numbers, y == y)
        assert x[numbers].tobytes() == y[numbers].tobytes()


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert_same_leaf(x, y)


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an item whenever XLA compiles a program."""
    compiled = []
    _COMPILED.append(compiled)
    try:
        yield compiled
    finally:
        _COMPILED.pop()


def _note_compilation(event, seconds, **_):
    if event.endswith("backend_compile_duration") and _COMPILED:
        _COMPILED[-1].append(seconds)


_COMPILED = []
jax.monitoring.register_event_duration_secs_listener(_note_compilation)


def python(*args, cwd=None, **env):
    """Run Python in a fresh process that can import the zoo, and return what it printed."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | env
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


KEYS = st.text("ab/~01.é ", max_size=3)


def trees(leaves, max_leaves=8):
    """Random nests of dicts, lists, tuples, named tuples and `None`."""
    return st.recursive(
        leaves | st.none(),
        lambda inner: (
            st.dictionaries(KEYS, inner, max_size=4)
            | st.dictionaries(st.integers(-2, 11), inner, max_size=3)
            | st.lists(inner, max_size=3)
            | st.lists(inner, max_size=3).map(tuple)
            | st.builds(Pair, inner, inner)
        ),
        max_leaves=max_leaves,
    )


def bits_of(dtype):
    if dtype == np.bool_:
        return 1
    return (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).bits


@st.composite
def bit_patterns(draw, dtypes, shapes=((), (0,), (3,), (2, 0), (2, 2), (1, 2, 1))):
    """NumPy arrays whose elements are any values of their dtype."""
    dtype = np.dtype(getattr(jnp, draw(st.sampled_from(dtypes))))
    shape = draw(st.sampled_from(shapes))
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=count, max_size=count)), np.uint8)
    return (raw & np.uint8(2 ** min(bits_of(dtype), 8) - 1)).view(dtype).reshape(shape)
