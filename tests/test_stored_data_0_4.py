"""What release 0.4.0 wrote must keep opening. Add to `format_v1/`, but never change it."""

import enum
import pickle

import flax
import jax.numpy as jnp
import numpy as np
import pytest
import test_stored_data_0_3 as older
import zoo
from test_stored_data import RULES, pickled_tree

import varpath as vp

FOLDER = zoo.ROOT / "tests/format_v1/release_0_4"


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
    dtype: type = static(jnp.float32)  # That release left out this field and the next.
    options: dict = static(flax.core.FrozenDict(top=1))


METRIC = Metric(2.5, 100, (3, (4, "NaN")), Phase.TEST, None)
STEPS = [0, 1, 2, 3, 1, 2]


def record(number):
    return {"step": STEPS[number], "loss": jnp.float32(number), "hits": jnp.array([number, 1])}


PICKLED = older.PICKLED | {
    "weights": lambda: vp.weights & ~vp.Selector("body"),
    "along_members": lambda: vp.along([[0], [1]], {"w": 1}, batch_dims=1),
    "class": lambda: vp.FlatView,
    "take_fn": lambda: vp.take_fn,
}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_equals_what_is_made_today(name):
    old, new = unpickled(name), PICKLED[name]()
    assert (type(old), old, hash(old)) == (type(new), new, hash(new))


@pytest.mark.parametrize("name", older.PICKLED_ERRORS)
def test_a_pickled_error_is_caught_as_before(name):
    old, new = unpickled(name), older.PICKLED_ERRORS[name]()
    public = [vp.NoMatchError, vp.MismatchError, vp.FormatError, AssertionError, KeyError]
    assert [isinstance(old, cls) for cls in public] == [isinstance(new, cls) for cls in public]
    assert str(old)


def test_pickled_objects_still_work():
    table, params = unpickled("table"), older.network()
    assert dict(table) == dict(older.table())
    smaller = vp.take(params, {"/b:1": [2]}, table)
    zoo.assert_same(smaller["out"], params["out"][np.array([0, 1, 2, 3, 4, 5, 8])])
    assert repr(unpickled("conversion")) == repr(vp.Conversion(RULES, optional_prefix="module."))
    vector, restructure = vp.destructure(pickled_tree(), "a|b")
    zoo.assert_same(unpickled("restructure")(vector), restructure(vector))


def test_static_fields_open_whole():
    assert vp.read_json(FOLDER / "static_fields.json", Metric()) == METRIC


def test_a_resumed_log_opens_whole():
    log = FOLDER / "log.jsonl"
    zoo.assert_same(vp.read_jsonl(log, record(0)), list(map(record, range(6))))
    assert vp.read_columns(log)["step"].tolist() == STEPS
    assert vp.read_columns(log, by="step", rewind=True)["loss"].tolist() == [0, 4, 5]
