"""Replacing leaves with checked values: from a fresh tree, an initializer or a checkpoint."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from varpath._errors import (
    MAX_LISTED,
    NoMatchError,
    VarpathError,
    brief,
    first_few,
    listing,
    nearest,
)
from varpath._index import flatten
from varpath._leaves import (
    NUMERIC,
    NUMPY,
    describe,
    is_abstract,
    is_traced,
    jax_dtype,
    kind_of,
    spec_of,
)
from varpath._match import OPTION_FIXES, Fault, fill, refuse, unfilled
from varpath._patterns import Pattern, compile_regex
from varpath._selectors import SelectorLike, first_match, positions

T = TypeVar("T")
Rename = tuple[Pattern, str | Callable[[re.Match[str]], str] | None]


def reset(tree: T, /, where: SelectorLike, fresh: Any) -> T:
    """Take the selected leaves from `fresh`, by path.

    A pattern matches anywhere, so on a train state it resets a layer and its optimizer moments.

    Args:
        tree: Any pytree. The result keeps its containers and shardings.
        where: The leaves to replace.
        fresh: A tree with those paths, in containers of any type.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If `fresh` lacks a selected leaf, or has another shape or dtype there.

    Examples:
        >>> vp.reset({"body": 1.0, "head": 2.0}, "head", {"body": 0.0, "head": 0.0})
        {'body': 1.0, 'head': 0.0}
    """
    flat = flatten(tree)
    expected, found = flat.by_path(positions(where, flat)), flatten(fresh).by_path()
    values, faults = fill(expected, found, allow_extra=True)
    fixes = {
        "missing": "Build `fresh` the way the tree was built, so that it has the same paths.",
        "dtype": "To convert dtypes, use transfer(tree, fresh, where=..., cast=True).",
    }
    unused = (path for path in found if path not in flat.names.position)
    refuse("`fresh` does not match the selected leaves", faults, fixes, unused)  # type: ignore[arg-type]
    return flat.replace(values)


def reinit(tree: T, /, where: SelectorLike, initializer: Callable[..., Any], key: jax.Array) -> T:
    """Draw new values for the selected leaves.

    A leaf's key depends on `key` and its path alone: not on the process, nor on what else
    is selected.

    Args:
        tree: Any pytree, concrete or abstract.
        where: The leaves to replace.
        initializer: `initializer(key, shape, dtype)`, as in JAX and Flax.
        key: A PRNG key.

    Raises:
        NoMatchError: If part of `where` matches nothing.
        MismatchError: If the initializer fails on a leaf, or gives another shape or dtype.

    Examples:
        >>> zeros = jax.nn.initializers.zeros
        >>> vp.reinit({"b": jnp.ones(2)}, "b", zeros, jax.random.key(0))
        {'b': Array([0., 0.], dtype=float32)}
    """
    if not callable(initializer) or spec_of(key) is None or np.isscalar(key):
        raise VarpathError(
            "reinit(tree, where, initializer, key) takes a function and then a key such as "
            f"jax.random.key(0), but found {describe(initializer)} and {describe(key)}."
        )
    flat = flatten(tree)
    expected, drawn, faults = {}, {}, []
    for path, leaf in flat.by_path(positions(where, flat)).items():
        spec = spec_of(leaf)
        if spec is None or kind_of(leaf) not in NUMERIC:
            faults.append(Fault("value", path, f"{describe(leaf)} holds no numbers"))
            continue
        leaf_key, dtype = _key_for(key, path), jax_dtype(spec.dtype)
        try:
            value = initializer(leaf_key, spec.shape, dtype)
        except (TypeError, ValueError, IndexError) as error:
            faults.append(Fault("value", path, f"the initializer fails on {spec}: {error}"))
            continue
        # Without x64, JAX draws 32 bits for a 64-bit NumPy leaf.
        widen = isinstance(leaf, NUMPY) and dtype != spec.dtype and not is_traced(value)
        expected[path], drawn[path] = leaf, np.asarray(value, spec.dtype) if widen else value
    values, misfits = fill(expected, drawn)
    fix = "Pass an initializer, such as normal(0.02), and select only the leaves that suit it."
    refuse("cannot re-initialise", faults + misfits, {"value": fix})
    return flat.replace(values)


def _key_for(key: jax.Array, path: str) -> jax.Array:
    # Not hash(), which differs between processes; and 64 bits, as 32 collide in large models.
    digest = hashlib.sha256(path.encode(errors="surrogatepass")).digest()
    for word in np.frombuffer(digest[:8], "<u4"):
        key = jax.random.fold_in(key, word)
    return key


def transfer(
    template: T,
    source: Any,
    /,
    *,
    where: SelectorLike = None,
    rename: Iterable[Rename] = (),
    transform: Mapping[Any, Callable[[Any], Any]] | None = None,
    cast: bool = False,
    allow_missing: bool = False,
    allow_extra: bool = False,
) -> T:
    r"""Fill the template's selected leaves from a source tree, by path.

    Args:
        template: The tree to fill, concrete or abstract. Unselected leaves keep their values.
        source: Any pytree, such as the flat `{name: array}` of a safetensors file.
        where: The template's leaves to fill; all by default.
        rename: `(regex, replacement)` pairs, applied in order with `re.sub` to the source's
            paths. A replacement of `None` drops the leaves that match.
        transform: `{where: function}` on the template's paths. The first that matches is
            applied to the source's value.
        cast: Convert dtypes. Floats may round; any other change of value is an error.
        allow_missing: Keep the template's value where the source has none.
        allow_extra: Ignore source paths that the template lacks.

    Raises:
        NoMatchError: If a rule, or part of `where`, matches nothing.
        MismatchError: If paths, shapes or dtypes disagree, two sources end at one path,
            or an abstract leaf is left unfilled.

    Examples:
        >>> template = {"fc": {"kernel": jnp.zeros((2, 1))}}
        >>> source = {"fc.weight": np.array([[1, 2]], "float32")}
        >>> rename = [(r"\.", "/"), ("weight$", "kernel")]
        >>> model = vp.transfer(template, source, rename=rename, transform={"kernel": np.transpose})
        >>> model["fc"]["kernel"].tolist()
        [[1.0], [2.0]]
    """
    flat = flatten(template)
    expected = flat.by_path(positions(where, flat))
    leaves = flatten(source).by_path()
    origins: dict[str, str] = {}
    found, faults = {}, []
    for old, new in _renamed(list(leaves), rename).items():
        if new in origins:
            faults.append(Fault("value", new, f"has two sources, {origins[new]} and {old}"))
        elif new in expected or new not in flat.names.position:
            found[new] = leaves[old]
        origins[new] = old

    transform = {} if transform is None else transform
    if not (isinstance(transform, Mapping) and all(map(callable, transform.values()))):
        raise VarpathError("transform is {where: function}, as in {'kernel': np.transpose}.")
    functions = list(transform.values())
    for path, rule in zip(flat.names.paths, first_match(transform, flat), strict=True):
        if rule is not None and path in found:
            try:
                found[path] = functions[rule](found[path])
            except (TypeError, ValueError, IndexError) as error:
                detail = f"the transform fails on {describe(found.pop(path))}: {error}"
                faults.append(Fault("value", path, detail))
                del expected[path]

    values, misfits = fill(
        expected, found, cast=cast, allow_missing=allow_missing, allow_extra=allow_extra
    )
    faults += misfits
    settled = values.keys() | {fault.path for fault in faults}
    faults += [
        unfilled(p) for p, x in flat.by_path().items() if is_abstract(x) and p not in settled
    ]
    fixes = OPTION_FIXES | {
        "missing": f"To map other names, pass rename=... {OPTION_FIXES['missing']}",
        "shape": "To transpose or reshape, pass transform={where: function}.",
    }
    unused = (path for path in found if path not in expected)
    refuse("the source does not match the template", faults, fixes, unused)  # type: ignore[arg-type]
    return flat.replace(values)


def _renamed(paths: list[str], rules: Iterable[Rename]) -> dict[str, str]:
    """Map each source path that is not dropped to its new path."""
    current = {path: path for path in paths}
    idle: list[str] = []
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        if not (isinstance(rule, tuple | list) and len(rule) == 2):
            raise VarpathError(f"rename is a list of (regex, replacement), but has {brief(rule)}.")
        regex, replacement = compile_regex(rule[0]), rule[1]
        hits = [old for old, new in current.items() if regex.search(new)]
        if not hits:
            now = list(current.values())
            close = nearest(regex.pattern, now, 3) if len(idle) < MAX_LISTED else []
            idle.append(f"{regex.pattern!r}; the paths by then include {first_few(close or now)}")
        for old in hits:
            if replacement is None:
                del current[old]
                continue
            try:
                current[old] = regex.sub(replacement, current[old])
            except (re.error, IndexError) as error:
                raise VarpathError(f"replacement {replacement!r} is invalid: {error}.") from None
    if idle:
        fix = "Each rule sees the paths as the rules before it left them."
        raise NoMatchError(listing("these rename rules match no path of the source", idle, fix))
    return current
