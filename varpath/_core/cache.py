"""A cache keyed on tree structures, which keeps no array alive."""

import collections
import gc
import threading
import types
from collections.abc import Hashable
from typing import Generic

import jax
import numpy as np

from varpath._core.types import T, TreeDef

MAX_STRUCTURES = 128
MAX_PER_KEY = 16

# These stay alive whatever we do. Every treedef refers to JAX's registry of node types.
_PERMANENT = (type, types.ModuleType, type(jax.tree_util.default_registry))


def same_structure(a: TreeDef, b: TreeDef) -> bool:
    """Compare treedefs, whose `==` raises when their static data holds an array."""
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):
        return False


class StructureCache(Generic[T]):
    """What is known of recently used structures.

    A treedef's hash ignores dict keys and static data, so unrelated structures collide, and
    its `==` may raise. A dict keyed on treedefs would be slow and then fail. So the caller
    gives a cheap key, and each key has a short list of treedefs to compare.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buckets: collections.OrderedDict[Hashable, list[tuple[TreeDef, T]]]
        self._buckets = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))

    def find(self, key: Hashable, treedef: TreeDef) -> T | None:
        """Return what was stored for an equal structure."""
        with self._lock:
            bucket = self._buckets.get(key, [])
            if bucket:
                self._buckets.move_to_end(key)
        # Outside the lock, since `==` runs users' code. Buckets are replaced, never changed.
        for known, value in bucket:
            if same_structure(known, treedef):
                return value
        return None

    def add(self, key: Hashable, treedef: TreeDef, value: T) -> None:
        """Store a value, unless holding the treedef would keep an array alive."""
        if _reaches_an_array(treedef):
            return
        with self._lock:
            older = self._buckets.pop(key, [])
            self._buckets[key] = [(treedef, value), *older[: MAX_PER_KEY - 1]]
            while len(self) > MAX_STRUCTURES:
                self._buckets.popitem(last=False)


def _reaches_an_array(treedef: TreeDef) -> bool:
    """Tell whether static data, such as a train state's `apply_fn`, has captured an array.

    `node_data` gives a treedef's static data, but no JAX function looks inside it. An array may
    lie in a closure, a bound method, a partial or a class with slots, and the garbage collector's
    `get_referents` is the only public call that sees into all of those.
    """
    pending, seen = [treedef], {}
    while pending:
        thing = pending.pop()
        cls = type(thing)
        if id(thing) in seen or issubclass(cls, _PERMANENT):
            continue
        seen[id(thing)] = thing
        if issubclass(cls, jax.Array | jax.core.Tracer | np.ndarray):
            return True
        if cls is types.FunctionType:  # Not its globals, which are permanent too.
            pending += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
        elif callable(thing) and "__wrapped__" in getattr(thing, "__dict__", ()):
            pending.append(thing.__wrapped__)  # Past a jitted function, not into JAX's caches.
        else:
            pending += [x for x in gc.get_referents(thing) if type(x) is not str]  # Most are keys.
    return False
