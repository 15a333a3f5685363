from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

LONG = {f"layer_{i}": {"b": 1.0, "w": 2.0} for i in range(40)}


def parsed(result):
    return ElementTree.fromstring(f"<body>{result._repr_html_()}</body>")


@pytest.mark.parametrize("show", [vp.summarize, lambda tree: vp.diff(tree, {})])
def test_a_prompt_shows_a_table_cut_short_and_str_stays_whole(show):
    short = show(zoo.params())
    assert repr(short) == str(short)
    assert "... and 30 more rows" in repr(show(LONG))
    assert "/layer_39/w" not in repr(show(LONG))
    assert "/layer_39/w" in str(show(LONG))


@pytest.mark.parametrize("show", [vp.summarize, lambda tree: vp.diff(tree, {})])
def test_html_folds_sub_trees_and_escapes_keys(show):
    page = parsed(show({"<script>&": {'"a"': 1, "<b>": {"c": 1, "d": 1}}}))
    assert {element.tag for element in page.iter()} == {
        "body",
        "style",
        "div",
        "details",
        "summary",
        "span",
    }
    assert [x.text.strip() for x in page.iter("summary")] == ["/<script>&", "/<script>&/<b>"]
    folds = list(parsed(show(LONG)).iter("details"))
    assert [fold.get("open") for fold in folds] == [None] * 40
    assert "70 more rows" in show({f"k{i}": 1 for i in range(5070)})._repr_html_()


def test_a_summary_is_text_and_no_differences_need_no_table():
    assert isinstance(vp.summarize({}), str)
    assert vp.diff(1, 1)._repr_html_() == repr(vp.diff(1, 1)) == "no differences"


def test_stats_add_columns():
    tree = {
        "a": np.float32([1, 2, 6]),
        "bad": jnp.array([jnp.nan, jnp.inf]),
        "c": np.complex64([1j, -1j]),
        "n": 3,
    }
    assert [line.split()[5:] for line in vp.summarize(tree, stats=True).splitlines()] == [
        ["mean", "std", "min", "max", "nonfinite"],
        ["3", "2.16", "1", "6", "0"],
        ["nan", "nan", "nan", "nan", "2"],
        ["0+0j", "1", "0"],
        [],
        ["2"],
    ]
    row = vp.summarize(tree, where=vp.along([0, 1], {"a": 0}), stats=True).splitlines()[1]
    assert " ".join(row.split()) == "/a part of (3,) float32 2 8 1.5 0.5 1 2 0"
    with pytest.raises(vp.MismatchError, match="group_stats"):
        jax.jit(lambda x: vp.summarize(x, stats=True))(1.0)
    with pytest.raises(vp.MismatchError, match="is abstract"):
        vp.summarize(jax.eval_shape(zoo.params), stats=True)
