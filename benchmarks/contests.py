"""Each function takes a tree, and returns varpath's way and a peer's way to do one job on it."""

import functools
import itertools
import json
import re
import uuid
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optree
import orjson
from flax import serialization, traverse_util
from jax.flatten_util import ravel_pytree

import varpath as vp
from benchmarks import trees


class Contest(NamedTuple):
    ours: Callable
    peer: Callable
    comparable: Callable = lambda result: result  # Applied to both results, outside the timing.
    on_device: bool = True


def on_host(*fields):
    """Make a contest with no device work. Waiting on its leaves would only blur the difference."""
    return Contest(*fields, on_device=False)


def _keystr(path):
    return "/" + jax.tree_util.keystr(path, simple=True, separator="/")


def _with_keystr(tree):
    return [(_keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def paths_optree(tree):
    def peer():
        paths, leaves, _ = optree.tree_flatten_with_path(tree)
        return [("/" + "/".join(path), leaf) for path, leaf in zip(paths, leaves, strict=True)]

    return on_host(lambda: vp.flatten_with_paths(tree), peer)


def paths_flax(tree):
    return on_host(
        lambda: vp.flatten_with_paths(tree),
        lambda: traverse_util.flatten_dict(tree, sep="/"),
        lambda pairs: {path.lstrip("/"): leaf for path, leaf in dict(pairs).items()},
    )


def paths_keystr(tree):
    return on_host(lambda: vp.flatten_with_paths(tree), lambda: _with_keystr(tree))


def paths_bare(tree):
    return on_host(
        lambda: vp.flatten_with_paths(tree),
        lambda: jax.tree.flatten(tree)[0],
        lambda items: [item[1] if isinstance(item, tuple) else item for item in items],
    )


def _new_structures(tree):
    """Return two like streams of trees, each with a root key that no cache has seen."""
    run = uuid.uuid4().hex[:8]
    return (({f"{run}_{i}": tree} for i in itertools.count()) for _ in range(2))


def new_index(tree):
    ours, theirs = _new_structures(tree)
    return on_host(
        lambda: vp.flatten_with_paths(next(ours)),
        lambda: _with_keystr(next(theirs)),
        lambda pairs: [(path.split("/", 2)[2], leaf) for path, leaf in pairs],
    )


def _same(leaf):
    return leaf  # Any real work would hide what the map itself costs.


def regex_map(tree):
    return on_host(
        lambda: vp.tree_map(_same, tree, where="attention/.*/kernel"),
        lambda: jax.tree.map(_same, tree),
    )


def new_regex_map(tree):
    ours, theirs = _new_structures(tree)
    regex = re.compile("attention/.*/kernel")

    def visit(path, leaf):
        return _same(leaf) if regex.search(_keystr(path)) else leaf

    return on_host(
        lambda: vp.tree_map(_same, next(ours), where=regex),
        lambda: jax.tree.map_with_path(visit, next(theirs)),
    )


def _lazy_view(tree):
    """Return a function that gives the view, so that a first call pays for building it."""
    return functools.cache(lambda: vp.FlatView(tree))


def _floats(tree):
    """Leave out a train state's counters, as varpath does. Under jit this costs nothing."""
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind == "f"]


def flatten_eager(tree):
    view = _lazy_view(tree)
    return Contest(lambda: view().flatten(tree), lambda: ravel_pytree(tree)[0])


def flatten_jit(tree):
    view, ravel = _lazy_view(tree), jax.jit(lambda tree: ravel_pytree(_floats(tree))[0])
    return Contest(lambda: view().flatten(tree), lambda: ravel(tree))


def flatten_copy(tree):
    view, vector = vp.FlatView(tree), np.array(ravel_pytree(tree)[0])
    return Contest(lambda: view.flatten(tree), vector.copy)


def unflatten_eager(tree, wrap=lambda f: f):
    view, (vector, unravel) = _lazy_view(tree), ravel_pytree(tree)
    unravel = wrap(unravel)
    return Contest(lambda: view().unflatten(vector), lambda: unravel(vector))


def unflatten_jit(tree):
    return unflatten_eager(tree, jax.jit)


def hypernetwork(tree):
    view = vp.FlatView(tree)
    given = trees.filled({"w": (32, view.size), "codes": (64, 32), "x": (16, 784)})

    def by_hand(vectors):
        return {"bias": vectors[:, :10], "kernel": vectors[:, 10:].reshape(64, 784, 10)}

    def step_with(unflatten):
        def loss(w, codes, x):
            nets = unflatten(codes @ w)
            return jnp.sum((x @ nets["kernel"] + nets["bias"][:, None] - 1) ** 2)

        step = jax.jit(lambda w, codes, x: w - 0.1 * jax.grad(loss)(w, codes, x))
        return lambda: step(**given)

    return Contest(step_with(view.unflatten), step_with(by_hand))


def norm(tree):
    peer = jax.jit(lambda tree: optax.tree.norm(_floats(tree)))
    return Contest(lambda: vp.l2_norm(tree), lambda: peer(tree))


def group_norms(tree):
    peer = jax.jit(lambda tree: {f"/{key}": optax.tree.norm(tree[key]) for key in tree})
    return Contest(lambda: vp.group_norms(tree, r"block_\d+"), lambda: peer(tree))


def _in_jit(ours, peer, argument):
    ours, peer = jax.jit(ours), jax.jit(peer)
    return Contest(lambda: ours(argument), lambda: peer(argument))


def norm_in_jit(tree):
    return _in_jit(vp.l2_norm, optax.tree.norm, tree)


def norm_in_grad(tree):
    return _in_jit(jax.grad(vp.l2_norm), jax.grad(optax.tree.norm), tree)


def round_trip_in_jit(tree):
    def halve_with(split):
        def halve(tree):
            vector, back = split(tree)
            return back(vector / 2)

        return halve

    return _in_jit(halve_with(vp.destructure), halve_with(ravel_pytree), tree)


def unflatten_in_grad(tree):
    view, (vector, unravel) = _lazy_view(tree), ravel_pytree(tree)

    def slope_with(unflatten):
        return jax.grad(lambda v: sum(jnp.sin(x).sum() for x in jax.tree.leaves(unflatten(v))))

    return _in_jit(slope_with(lambda v: view().unflatten(v)), slope_with(unravel), vector)


def step_through_unflatten(tree):
    """Take a step of gradient descent on a vector, through a loss that reads every weight."""
    view, (vector, unravel) = vp.FlatView(tree), ravel_pytree(tree)
    x = trees.filled((16, 256))

    def loss(params):
        h = x
        for block in params.values():
            for layer in (*block["attention"].values(), block["mlp"]["up"], block["mlp"]["down"]):
                h = jnp.tanh(h @ layer["kernel"] + layer["bias"])
            for norm in (block["norm_1"], block["norm_2"]):
                h = h * (1 + norm["scale"]) + norm["bias"]
        return jnp.mean(h**2)

    def step_with(unflatten):
        return lambda v: v - 0.1 * jax.grad(lambda v: loss(unflatten(v)))(v)

    return _in_jit(step_with(view.unflatten), step_with(unravel), vector)


def stats_in_jit(tree):
    def by_hand(block):
        leaves = jax.tree.leaves(block)
        return {
            "norm": jnp.sqrt(sum(jnp.sum(x**2) for x in leaves)),
            "max_abs": functools.reduce(jnp.maximum, [jnp.abs(x).max() for x in leaves]),
            "nonfinite": sum(jnp.sum(~jnp.isfinite(x)) for x in leaves),
        }

    return _in_jit(
        lambda tree: vp.group_stats(tree, r"block_\d+", ["norm", "max_abs", "nonfinite"]),
        lambda tree: {f"/{name}": by_hand(block) for name, block in tree.items()},
        tree,
    )


def step_with_resets(params):
    """Take an Adam step, then reset the quietest units and their moments."""
    tx, x = optax.adam(1e-3), trees.filled((128, 256))
    state = {"params": params, "opt_state": tx.init(params)}
    fresh = jax.tree.map(jnp.copy, state)

    def with_along(state, quiet):
        units = vp.along(quiet, {"/params/hidden": -1, "/params/out": 0})
        return vp.reset(state, vp.with_slots(units), fresh)

    def by_hand(state, quiet):
        def reset(old, new):
            hidden = jax.tree.map(lambda a, b: jnp.where(quiet, b, a), old["hidden"], new["hidden"])
            return {"hidden": hidden, "out": jnp.where(quiet[:, None], new["out"], old["out"])}

        (adam, rest), (start, _) = state["opt_state"], fresh["opt_state"]
        adam = adam._replace(mu=reset(adam.mu, start.mu), nu=reset(adam.nu, start.nu))
        return {"params": reset(state["params"], fresh["params"]), "opt_state": (adam, rest)}

    def loss(params):
        hidden = jax.nn.relu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
        return jnp.mean((hidden @ params["out"] - 1) ** 2), hidden.mean(0)

    def step_with(reset):
        def step(state):
            grads, activity = jax.grad(loss, has_aux=True)(state["params"])
            updates, opt_state = tx.update(grads, state["opt_state"])
            stepped = {
                "params": optax.apply_updates(state["params"], updates),
                "opt_state": opt_state,
            }
            return reset(stepped, activity < 0.1 * activity.mean())

        return step

    return _in_jit(step_with(with_along), step_with(by_hand), state)


def reset_one_block(state):
    """Reset a block's 16 weights and their moments. Both results share no memory with `fresh`."""
    fresh = jax.tree.map(jnp.zeros_like, state)

    def by_hand(path, old, new):
        return jnp.copy(new) if "'block_7'" in jax.tree_util.keystr(path) else old

    return Contest(
        lambda: vp.reset(state, "block_7", fresh),
        lambda: jax.tree.map_with_path(by_hand, state, fresh),
        jax.tree.leaves,  # A train state's `tx` cannot be pickled, to leave a fresh process.
    )


def dump_metrics(metrics):
    return on_host(
        lambda: vp.to_json(metrics),
        lambda: json.dumps({name: float(value) for name, value in metrics.items()}),
        json.loads,
    )


def load_metrics(metrics):
    text = vp.to_json(metrics)
    return Contest(lambda: vp.from_json(text, metrics), lambda: jax.device_put(json.loads(text)))


def _plain_dump(tree):
    """Do what bobbin does, whose own package does not dump on current JAX."""

    def listed(array):
        data = array.tolist()
        return {"__array__": True, "dtype": array.dtype.name, "data": data} if array.ndim else data

    return json.dumps(serialization.to_state_dict(tree), default=listed)


def _plain_parse(text):
    def revive(node):
        return np.array(node["data"], node["dtype"]) if "__array__" in node else node

    return json.loads(text, object_hook=revive)


def dump(tree):
    return on_host(lambda: vp.to_json(tree), lambda: _plain_dump(tree), _plain_parse)


def load(tree):
    """Each reads the text that it would itself have written."""
    ours, theirs = vp.to_json(tree), _plain_dump(tree)
    return Contest(
        lambda: vp.from_json(ours, tree),
        lambda: serialization.from_state_dict(tree, _plain_parse(theirs)),
    )


def dump_floor(tree):
    """Bare orjson, on NumPy views of the arrays, with no dtypes and no checks."""

    def peer():
        return orjson.dumps(jax.tree.map(np.asarray, tree), option=orjson.OPT_SERIALIZE_NUMPY)

    return on_host(lambda: vp.to_json(tree), peer, lambda text: vp.from_json(text, tree))


def load_floor(tree):
    """Bare orjson, which stops at lists of Python floats."""
    text = vp.to_json(tree).encode()
    return Contest(
        lambda: vp.from_json(text, tree),
        lambda: Lists(orjson.loads(text)),
        lambda x: _plain_parse(json.dumps(x.document)) if isinstance(x, Lists) else x,
    )


class Lists:
    """Keeps the wait for a result from walking through every parsed float."""

    def __init__(self, document):
        self.document = document


def stats_by_group(tree, keep=False):
    """Measure each top-level sub-tree, or with `keep` each row of all the leaves together."""

    def by_hand(leaves):
        def over(f, reduce):
            return [reduce(f(x).reshape(len(x), -1), 1 if keep else None) for x in leaves]

        return {
            "norm": jnp.sqrt(sum(over(jnp.square, jnp.sum))),
            "max_abs": functools.reduce(jnp.maximum, over(jnp.abs, jnp.max)),
        }

    stats = ["norm", "max_abs"]
    if keep:
        peer = jax.jit(lambda tree: {"": by_hand(jax.tree.leaves(tree))})
        return Contest(lambda: vp.group_stats(tree, 0, stats, keep={None: 0}), lambda: peer(tree))
    peer = jax.jit(lambda tree: {f"/{k}": by_hand(jax.tree.leaves(x)) for k, x in tree.items()})
    return Contest(lambda: vp.group_stats(tree, 1, stats), lambda: peer(tree))


def stats_by_unit(tree):
    return stats_by_group(tree, keep=True)


def masks_for_each_layer(tree):
    """Clear other units in each layer of a stack, by a traced mask."""
    mask = jax.device_put(np.random.default_rng(0).random(tree["bias"].shape) < 0.25)

    def ours(tree, mask):
        units = vp.along(mask, {"bias|up": -1, "down": 1}, batch_dims=1)
        return vp.tree_map(jnp.zeros_like, tree, where=units)

    def by_hand(tree, mask):
        masks = {"bias": mask, "up": mask[:, None, :], "down": mask[:, :, None]}
        return {name: jnp.where(masks[name], 0, leaf) for name, leaf in tree.items()}

    return _in_jit(lambda both: ours(*both), lambda both: by_hand(*both), (tree, mask))


def take_new_shapes(params):
    """Cut the inner channels of every block, with Adam's moments, to widths not seen before."""
    state = {"params": params, "opt_state": {"mu": params, "nu": params}}
    host = jax.device_get(state)
    inner = {"conv1": 3, "scale": 0, "bias": 0, "conv2": 2}
    widths = {name: len(block["bias"]) for name, block in params.items()}
    rounds = itertools.count(1), itertools.count(1)

    def choice(side):
        rng = np.random.default_rng(next(rounds[side]))
        return {
            name: rng.permutation(width)[: rng.integers(width // 2, width)]
            for name, width in widths.items()
        }

    def ours():
        cut = state
        for name, kept in choice(0).items():
            cut = vp.take(cut, kept, {f"/params/{name}/{leaf}": a for leaf, a in inner.items()})
        return cut

    def in_numpy():
        kept = choice(1)

        def cut(path, leaf):
            name, key = (entry.key for entry in path[-2:])
            return leaf.take(kept[name], inner[key])

        return jax.tree.map_with_path(cut, host)

    return Contest(ours, in_numpy)
