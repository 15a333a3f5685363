"""A dataclass comes back with its static fields."""

import dataclasses
import enum
import json
from collections.abc import Callable

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp


def static(default):
    return flax.struct.field(pytree_node=False, default=default)


class Phase(enum.Enum):
    TRAIN = 1
    TEST = 2


@flax.struct.dataclass
class Metric:
    total: float = 0.0
    count: int = static(0)
    shape: tuple = static(())
    phase: Phase = static(Phase.TRAIN)
    name: str | None = static("loss")
    reduce: Callable = static(sum)


USED = Metric(2.5, 100, (3, (4, "NaN")), Phase.TEST, None)


@pytest.mark.parametrize("tag_scalars", [False, True])
def test_plain_static_fields_come_back(tag_scalars):
    assert vp.from_json(vp.to_json([USED], tag_scalars=tag_scalars), [Metric()]) == [USED]
    assert list(json.loads(vp.to_json(USED))) == ["total", "count", "shape", "phase", "name"]


def test_a_file_without_them_keeps_the_templates():
    assert vp.from_json(vp.to_json(vp.to_dict(USED)), Metric(count=7)) == Metric(2.5, 7)


@pytest.mark.parametrize("member", ['"count": {}', '"phase": 3', '"reduce": "max"'])
def test_a_value_that_does_not_fit_is_refused(member):
    with pytest.raises(vp.MismatchError, match="/" + member.split('"')[1]):
        vp.from_json(f'{{"total": 1.0, {member}}}', Metric())


def test_a_modules_static_fields_and_a_missing_function_stay_the_templates():
    layer = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    assert list(json.loads(vp.to_json(layer))) == ["weight", "bias"]
    state = zoo.make("train_state")
    assert vp.from_json(vp.to_json(state.replace(apply_fn=None)), state).apply_fn is state.apply_fn


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 1
    dtype: type = jnp.float32
    activation: Callable = abs


@pytest.mark.parametrize(
    ("value", "template"),
    [
        (jnp.bfloat16, jnp.float32),
        (jnp.dtype("bfloat16"), np.dtype("float32")),
        (np.int8, np.float32),
        (None, jnp.float32),
        ((jnp.int8, jnp.float16, jnp.bool), (jnp.float32,)),
        ({"top": 5, "sizes": [1, 2], "inner": {"a": "NaN"}}, {"old": 1}),
        ({"dtype": jnp.float16, "f": abs}, {"dtype": jnp.float32, "f": abs}),
        ({1: "cat", 2: "dog"}, {0: "none"}),
        ({}, {"old": 1}),
        ({"top": 5}, None),
        (flax.core.FrozenDict(a={"b": (1, 2)}), flax.core.FrozenDict()),
        (frozenset({"b", "a"}), frozenset()),
        (Config(8, jnp.bfloat16), Config()),
        (zoo.Pair(Phase.TEST, 2), zoo.Pair(Phase.TRAIN, 0)),
    ],
)
def test_dtypes_dicts_and_configs_come_back(value, template):
    result = vp.from_json(vp.to_json(Metric(name=value)), Metric(name=template)).name
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("stored", "template"),
    [('"float33"', jnp.float32), ('{"depth": 2}', Config()), ('{"activation": "relu"}', Config())],
)
def test_a_dtype_or_a_config_that_does_not_fit_is_refused(stored, template):
    with pytest.raises(vp.MismatchError, match="/name: "):
        vp.from_json(f'{{"total": 1.0, "name": {stored}}}', Metric(name=template))


def test_a_module_and_an_optimizer_are_not_stored():
    for code in (zoo.MLP(), zoo.make("train_state").tx):
        assert "name" not in json.loads(vp.to_json(Metric(name=code)))
