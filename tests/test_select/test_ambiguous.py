"""Selectors that were probably written in another library's notation."""

import pathlib
import pickle
import re

import pytest
import zoo

import varpath as vp

TREES = {
    "linen": (zoo.params, ("head", "kernel")),
    "nnx": (zoo.Net, ("layers", 0, "kernel")),
    "equinox": (lambda: zoo.make("equinox"), ("layers", "1", "weight")),
    "haiku": (lambda: {"mlp/~/linear": {"b": 1.0, "w": 1.0}}, ("mlp/~/linear", "w")),
}


@pytest.mark.parametrize("name", TREES)
def test_a_tuple_that_spells_a_path_is_refused_with_that_path(name):
    make, keys = TREES[name]
    with pytest.raises(vp.VarpathError, match="spells part of the path") as caught:
        vp.reset(make(), keys, make())
    advised = re.search("For that path, pass '(.*?)'", str(caught.value))[1]
    ((path, _),) = vp.flatten_with_paths(make(), where=advised)
    assert path.endswith(vp.join_path(*keys))


def test_other_tuples_and_all_lists_select_any_item():
    params = zoo.params()
    assert vp.size(params, where=("head", "body")) == vp.size(params)
    assert vp.size(params, where=("kernel", "head")) == vp.size(params, where=["head", "kernel"])
    assert vp.size(params, where=["head", "kernel"]) == 7 * 13 + 13 * 5 + 5
    selector = vp.Selector(("head", "body"))
    assert pickle.loads(pickle.dumps(selector)) == selector


HAIKU = {name: {"w": 1.0} for name in ("linear", "linear_1", "linear_2", "norm")}


@pytest.mark.parametrize("glob", ["linear*", "linear*/w", "norm|linear*", "linear_*"])
@pytest.mark.parametrize("use", [vp.mask, vp.group_norms, lambda t, w: vp.mask(t, vp.optional(w))])
def test_a_glob_that_would_select_more_is_refused(glob, use):
    with pytest.raises(vp.NoMatchError, match="looks like a glob") as caught:
        use(HAIKU, glob)
    advised = re.search("For those too, pass '(.*?)'", str(caught.value))[1]
    assert {"linear_1", "linear_2"} <= vp.to_dict(HAIKU, where=advised).keys()


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (re.compile("linear*"), 1),
        ("norm*", 1),
        ("linear.*", 3),
        (r"linear\w*", 3),
        (r"linear_\d*", 2),
    ],
)
def test_a_star_that_is_no_mistake_is_accepted(pattern, count):
    assert vp.size(HAIKU, where=pattern) == count


def test_the_advice_for_a_glob_groups_by_block():
    params = {f"block_{i}": {"a": 3.0, "b": 4.0} for i in range(2)}
    with pytest.raises(vp.NoMatchError, match=re.escape("'block_[^/]*'")):
        vp.group_norms(params, "block_*")
    assert vp.group_norms(params, "block_[^/]*") == {"/block_0": 5, "/block_1": 5}
    with pytest.raises(vp.NoMatchError, match=re.escape("'block.*a'")):
        vp.select(params, "block*a")


@pytest.mark.parametrize(
    "for_tuples",
    [
        lambda path, _: path[-1] != "bias",
        lambda path, _: path[-1].key != "bias",
        lambda path, _: path != ("head", "bias"),
        lambda path, _: path[-2:] != ("head", "bias"),
        lambda path, _: path[:1] not in [("head",)],
    ],
)
def test_a_predicate_for_flaxs_tuples_is_refused(for_tuples):
    with pytest.raises(vp.VarpathError, match=r"path.endswith\('/bias'\).*split_path"):
        vp.mask({"head": {"bias": 1, "kernel": 2}}, for_tuples)


@pytest.mark.parametrize(
    "for_text",
    [
        lambda path, _: not path.endswith("/bias"),
        lambda path, _: vp.split_path(path)[-1] != "bias",
        lambda path, _: path[-4:] != "bias",
        lambda path, _: path not in {"/head/bias", None},
        lambda path, _: path != None and "bias" not in path,  # noqa: E711
        lambda path, _: pathlib.PurePosixPath(path).name != "bias",
    ],
)
def test_a_predicate_may_use_its_path_as_any_text(for_text):
    mask = vp.mask({"head": {"bias": 1, "kernel": 2}}, for_text)
    assert mask == {"head": {"bias": False, "kernel": True}}
