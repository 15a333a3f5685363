"""A dataclass comes back with its static fields."""

import enum
import json
from collections.abc import Callable

import equinox as eqx
import flax
import jax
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
