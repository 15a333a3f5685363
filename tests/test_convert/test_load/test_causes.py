"""One mistake is named in the first line, and following that gives the right result."""

import re

import jax
import numpy as np
import pytest
import zoo

import varpath as vp

PARAMS = {f"h{i}": {"b": np.float32([i]), "w": np.float32([i, i])} for i in range(50)}
ZEROS = jax.tree.map(np.zeros_like, PARAMS)
NAMED = vp.to_dict(PARAMS, sep=".")


def advice(call, pattern):
    try:
        _, message = str(call()).split("\n\n")  # A plan may have it below its table.
    except vp.MismatchError as error:
        message = str(error)
        assert len(message.splitlines()) <= 6  # With a title, three examples and a count.
    return re.search(pattern, message.splitlines()[0])[1]


def under(key, tree):
    return {key: tree} if key else tree


SIDES = [("params", ""), ("", "params"), ("params", "model")]


@pytest.mark.parametrize(("ours", "theirs"), SIDES)
def test_transfer_and_reset(ours, theirs):
    template, source, expected = under(ours, ZEROS), under(theirs, PARAMS), under(ours, PARAMS)
    names = {"get": vp.get, "source": source, "fresh": source}
    moved = advice(lambda: vp.transfer(template, source), "Pass (.*) as the source")
    zoo.assert_same(vp.transfer(template, eval(moved, names)), expected)
    rule = advice(lambda: vp.transfer(template, source), "add (.*) to rename")
    zoo.assert_same(vp.transfer(template, source, rename=[eval(rule)]), expected)
    moved = advice(lambda: vp.reset(template, "b|w", source), "Pass (.*) as `fresh`")
    zoo.assert_same(vp.reset(template, "b|w", eval(moved, names)), expected)


@pytest.mark.parametrize("method", ["load", "plan"])
@pytest.mark.parametrize(("ours", "theirs"), SIDES)
def test_a_prefix_on_the_paths(method, ours, theirs):
    start = f"/{theirs}" if theirs else ""
    conversion = vp.Conversion([(f"h{{i}}.{p}", f"{start}/h{{i}}/{p}") for p in "bw"])
    template = under(ours, ZEROS)
    moved = advice(
        lambda: getattr(conversion, method)(template, NAMED), "Pass (.*) as the template"
    )
    loaded = conversion.load(eval(moved, {"get": vp.get, "template": template}), NAMED)
    zoo.assert_same(loaded, under(theirs, PARAMS))


@pytest.mark.parametrize("method", ["load", "plan"])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("transformer.", ""), ("", "module.model."), ("a.", "bb.")]
)
def test_a_prefix_on_the_names(method, ours, theirs):
    rules = [(f"{ours}h{{i}}.{p}", f"/h{{i}}/{p}") for p in "bw"]
    source = {theirs + name: tensor for name, tensor in NAMED.items()}
    given = advice(
        lambda: getattr(vp.Conversion(rules), method)(ZEROS, source), "optional_prefix=(.*) to"
    )
    zoo.assert_same(vp.Conversion(rules, optional_prefix=eval(given)).load(ZEROS, source), PARAMS)


def test_a_prefix_on_a_source_that_is_a_tree():
    rules, source = [("/{x}/{p}", "/{x}/{p}")], {"params": PARAMS}
    given = advice(lambda: vp.Conversion(rules).load(ZEROS, source), "optional_prefix=(.*) to")
    zoo.assert_same(vp.Conversion(rules, optional_prefix=eval(given)).load(ZEROS, source), PARAMS)


def test_layers_that_do_not_start_at_zero():
    template, source = {"w": np.zeros(3)}, {f"h.{i}.w": np.float64(i) for i in (1, 2, 10)}
    listed = advice(
        lambda: vp.Conversion([("h.{layer}.w", "/w")]).load(template, source), "as in (.*)."
    )
    assert vp.Conversion([(f"h.{listed}.w", "/w")]).load(template, source)["w"].tolist() == [
        1,
        2,
        10,
    ]


def test_a_few_missing_tensors_are_listed_and_get_no_advice_on_prefixes():
    source = {name.replace("h7.", "h70."): tensor for name, tensor in NAMED.items()}
    with pytest.raises(vp.MismatchError, match="h7.b: missing") as caught:
        vp.Conversion([("{x}.{p}", "/{x}/{p}")]).load(ZEROS, source)
    assert "prefix" not in str(caught.value)
