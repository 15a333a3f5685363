"""Names that are easy to misread: in patterns, in keys, in rules and in folders."""

import json
import os
import re

import numpy as np
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import varpath as vp

KEYS = ["body", "head", "q_proj", "o_proj", "value_proj", "LayerNorm_0", "Dense_1", "wo", "decoder"]
MODEL = {key: {"bias": 1.0, "kernel": 1.0} for key in KEYS}
A, B = np.float32([1, 2]), np.float32([3, 4])


@pytest.mark.parametrize(
    "pattern",
    [
        "body|haed",
        "bias|scale",
        "(q|k|v)_proj",
        "body|Dense_2",
        "body|wq|wk",
        "body|encoder",
        "head|heads",
        "[|b]ody",
    ],
)
def test_an_alternative_of_a_regex_may_be_absent(pattern):
    assert vp.size(MODEL, where=pattern) > 0


PIECES = ["a", "b", "a-b", r"a\.b", "a.b", ".*", "a?", "?", "", "^a", "b$", "~0", "(a|c)"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("/".join))
def test_looking_keys_up_selects_what_searching_does(pattern):
    keys = ["a", "b", "ab", "a.b", "a-b", "a/b", "~", "axb"]
    tree = {key: dict.fromkeys(keys, 1) for key in keys}
    for i in range(20):  # After a few patterns, the next ones are looked up.
        vp.mask(tree, vp.optional(f"x{i}"))
    if not pattern.startswith("?"):
        searched = vp.mask(tree, vp.optional(re.compile(pattern, re.MULTILINE)))
        assert vp.mask(tree, vp.optional(pattern)) == searched


@pytest.mark.parametrize(
    ("unrolled", "layers", "name", "stacked", "each"),
    [
        (
            {"mlp/~/linear_0": {"w": A}, "mlp/~/linear_1": {"w": B}},
            r"linear_(\d+)",
            "linear",
            {"mlp/~/linear": {"w": np.stack([A, B])}},
            "linear_{}",
        ),
        (
            {"block_0/w": A, "block_1/w": B, "head/w": A},
            r"block_(\d+)",
            "blocks",
            {"blocks/w": np.stack([A, B]), "head/w": A},
            "block_{}",
        ),
        (
            {"p": {"h/0/w": A, "h/1/w": B}},
            r"h/(\d+)",
            "all",
            {"p": {"all/w": np.stack([A, B])}},
            "h/{}",
        ),
    ],
)
def test_keys_with_slashes_stack_and_unstack(unrolled, layers, name, stacked, each):
    zoo.assert_same(vp.stack(unrolled, layers, name), stacked)
    zoo.assert_same(vp.unstack(stacked, name, each), unrolled)


def test_keys_with_slashes_form_groups_and_can_clash():
    flat = {"block_0/b": 3.0, "block_0/w": 4.0, "block_1/w": 1.0}
    assert vp.group_norms(flat, r"block_\d") == {"/block_0": 5, "/block_1": 1}
    with pytest.raises(vp.MismatchError, match="would hold two things"):
        vp.unstack({"blocks/w": A, "block_0/w": A}, "blocks", "block_{}")


def test_a_name_in_a_list_ties_with_a_literal_one():
    conversion = vp.Conversion([("lm_head.weight", "/wte"), ("{e:wte|wpe}.weight", "/{e}")])
    model, tensors = {"wpe": B, "wte": A}, {"lm_head.weight": A, "wpe.weight": B, "wte.weight": A}
    zoo.assert_same(conversion.export(model), tensors)
    zoo.assert_same(conversion.load(model, tensors), model)
    with pytest.raises(vp.MismatchError, match="disagrees"):
        conversion.load(model, tensors | {"lm_head.weight": B})
    by_source = vp.Conversion([("wte.weight", "/head"), ("{e:wte|wpe}.weight", "/{e}")])
    del tensors["lm_head.weight"]
    zoo.assert_same(by_source.load(model | {"head": B}, tensors), model | {"head": A})


def test_an_earlier_rule_is_still_an_exception_to_a_later_one():
    open_rule = vp.Conversion([("lm_head.weight", "/wte"), ("{e}.weight", "/{e}")])
    assert list(open_rule.export({"wpe": B, "wte": A})) == ["lm_head.weight", "wpe.weight"]
    negated = vp.Rule("q", "/q", functions=(np.negative, np.negative))
    listed = vp.Conversion([negated, ("{p:q|k}", "/{p}")])
    zoo.assert_same(listed.load({"k": A, "q": A}, {"k": B, "q": B}), {"k": B, "q": -B})


def test_two_leaves_that_spell_one_name_are_refused():
    conversion = vp.Conversion([("{x}_{y}", "/{x}/{y}/{p:q|k}")])
    tree = {"a": {"b_c": {"q": A}}, "a_b": {"c": {"q": B}}}
    with pytest.raises(vp.MismatchError, match="a_b_c: .*name of each of /a/b_c/q, /a_b/c/q"):
        conversion.export(tree)
    with pytest.raises(vp.MismatchError, match="a_b_c: .*name of each of /a/b_c/q, /a_b/c/q"):
        conversion.load(tree, {"a_b_c": np.stack([A, B])}, allow_extra=True)


SHARD, INDEX = "model-00001-of-00002.safetensors", "model.safetensors.index.json"


def load(path):
    return vp.Conversion([("{x}", "/{x}")]).load({"a": A, "b": A}, path, allow_missing=True)["a"]


def test_a_folder_with_two_saves_or_one_shard_is_refused(tmp_path):
    save_file({"a": A}, tmp_path / SHARD)
    with pytest.raises(vp.FormatError, match="one of 2 shards.*pass its path"):
        load(tmp_path)
    assert load(tmp_path / SHARD).tolist() == [1, 2]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": SHARD}}))
    save_file({"a": B}, tmp_path / "consolidated.safetensors")
    assert load(tmp_path).tolist() == [1, 2]
    save_file({"a": B}, tmp_path / "model.safetensors")
    with pytest.raises(vp.FormatError, match=f"has model.safetensors, and {INDEX}"):
        load(tmp_path)
    assert [load(tmp_path / name)[0] for name in (INDEX, "model.safetensors")] == [1, 3]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "model.safetensors"}}))
    assert load(tmp_path).tolist() == [3, 4]


def test_an_index_that_lists_a_name_twice_is_refused(tmp_path):
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "x", "a": "y"}}')
    with pytest.raises(vp.FormatError, match="the key 'a' 2 times"):
        load(tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("name", ["model.safetensors", INDEX, SHARD])
def test_a_pipe_or_a_folder_is_no_checkpoint_file(tmp_path, make, name):
    make(tmp_path / name)
    if name == SHARD:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": SHARD}}))
    with pytest.raises(vp.FormatError, match="a folder, a pipe or a device"):
        load(tmp_path)
