"""Every optimizer and wrapper that optax has, found by looking through its modules."""

import inspect

import jax
import jax.numpy as jnp
import optax

import varpath as vp

ADAM = optax.adam(0.1)


SCHEDULE = optax.constant_schedule(0.1)


def kernels(params):
    return vp.mask(params, lambda _, leaf: leaf.ndim == 2)


def by_rank(params):
    return vp.labels(params, {"a": lambda _, leaf: leaf.ndim == 2}, default="b")


# A value for each required argument of optax's functions, by its name.
ARGUMENTS = {
    **dict.fromkeys(["inner", "opt", "optimizer", "base_optimizer", "inner_optimizer"], ADAM),
    **dict.fromkeys(["fast_optimizer", "adv_optimizer"], ADAM),
    **dict.fromkeys(["sync_period", "max_consecutive_errors", "every_k_schedule", "k"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps", "seed"], 2),
    "step_size_fn": SCHEDULE,
    "transforms": {"a": ADAM, "b": optax.sgd(0.1, 0.9)},
    "param_labels": by_rank,
    "mask": kernels,
    "f": lambda updates, _: updates,
    "should_transform_fn": lambda step: True,
    "key": jax.random.key(0),
}


SPECIAL = {
    "chain": lambda: optax.chain(optax.clip(1), ADAM, optax.ema(0.9)),
    "named_chain": lambda: optax.named_chain(("a", ADAM), ("b", optax.trace(0.9))),
    "with_extra_args_support": lambda: optax.with_extra_args_support(ADAM),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(SCHEDULE),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(0.1),
    "MultiSteps": lambda: optax.MultiSteps(ADAM, 2).gradient_transformation(),
    "freeze": lambda: optax.freeze(kernels),
    "selective_transform": lambda: optax.selective_transform(ADAM, freeze_mask=False),
    "snapshot": lambda: optax.snapshot("one", lambda _: jnp.ones(())),
    "measure_with_ema": lambda: optax.measure_with_ema(lambda updates: updates, 0.9),
    "monitor": lambda: optax.monitor({"norm": optax.tree.norm}),
}


def factories():
    """Yield every function that optax exports and declares to return a transformation."""
    for module in (optax, optax.contrib):
        for name, thing in sorted(vars(module).items()):
            returns = getattr(thing, "__annotations__", {}).get("return")
            is_factory = inspect.isfunction(thing) and "Transformation" in str(returns)
            if name in SPECIAL or (is_factory and not name.startswith("_")):
                yield name, thing


def build(name, factory):
    if name in SPECIAL:
        return SPECIAL[name]()
    parameters = inspect.signature(factory).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_KEYWORD]
    needed += [p.name for p in parameters if p.name == "key" and p.default is None]
    return factory(**{name: ARGUMENTS.get(name, 0.1) for name in needed})


FACTORIES = dict(factories())
