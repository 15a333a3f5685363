"""A cache keyed on tree structures, which keeps no array alive."""

import collections
import contextlib
import gc
import threading
import types
import weakref
from collections.abc import Hashable
from typing import Generic

import jax
import numpy as np

from varpath._core.types import T, TreeDef

MAX_STRUCTURES = 128
MAX_PER_KEY = 16

# These stay alive whatever we do. Every treedef refers to JAX's registry of node types.
_PERMANENT = (type, types.ModuleType, type(jax.tree_util.default_registry))

_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray)
_HOLDERS: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()  # By id.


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
    pending = collections.deque([treedef])
    holder_of: dict[int, object] = {id(treedef): None}
    while pending:
        thing = pending.popleft()
        for part in _parts_of(thing):
            if id(part) in holder_of or issubclass(type(part), _PERMANENT):
                continue
            holder_of[id(part)] = thing
            if issubclass(type(part), _ARRAYS) or id(part) in _HOLDERS:
                _remember_holders(thing, holder_of)
                return True
            pending.append(part)
    return False


def _parts_of(thing: object) -> list[object]:
    if isinstance(thing, types.FunctionType):  # Not its globals, which are permanent too.
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
    # A bound method shows the attributes of its function, but also holds its object.
    is_wrapper = callable(thing) and not isinstance(thing, types.MethodType)
    attributes = getattr(thing, "__dict__", {}) if is_wrapper else {}
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]  # Past a jitted function, not into JAX's caches.
    return [part for part in gc.get_referents(thing) if type(part) is not str]  # Most are keys.


def _remember_holders(thing: object, holder_of: dict[int, object]) -> None:
    """Note the objects that lead to an array, so that the next search stops at the first."""
    while thing is not None:
        with contextlib.suppress(TypeError):  # A dict or a tuple has no weak references.
            _HOLDERS[id(thing)] = thing
        thing = holder_of[id(thing)]
