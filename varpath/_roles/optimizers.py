"""What is known of particular optimizers. No other file names one."""

# Fields of optax's states that do not follow the parameters. Other scalars need no listing.
SHARED_FIELDS = frozenset(
    {"count", "key", "rng_key", "ns_coeffs", "weights_memory", "hyperparams", "hyperparams_states"}
)


SHARED_FIELDS_OF = {"MechanicState": frozenset("rmvs")}


COUNTERS = frozenset(
    {"count", "step", "step_count", "mini_step", "notfinite_count", "steps_since_sync", "t"}
)


def is_optax_state(cls: type) -> bool:
    """Tell whether a class is that of one of optax's states."""
    return cls.__module__.startswith("optax.") and cls.__name__ != "LookaheadParams"


# These optimizers compute the next parameters from a copy that they keep in their state.
PARAMETER_COPIES = {"ScheduleFreeState": "z", "COCOBState": "init_particles", "MadgradState": "x0"}


def is_branch(cls: type | None) -> bool:
    """Tell whether a state is for only some parameters, as in a branch of `multi_transform`."""
    return cls is not None and is_optax_state(cls) and cls.__name__ == "MaskedState"
