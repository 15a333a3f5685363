import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import varpath as vp

TREE = {
    "layer_10": {"w": jnp.ones((100, 20), jnp.bfloat16)},
    "layer_2": {"w": jnp.ones(3), "n": np.int8(1), "act": abs},
    "key": jax.random.key(0),
    "step": 0,
}


def test_size_counts_numbers(tree):
    arrays = [x for x in jax.tree.leaves(zoo.arrays_only(tree)) if not zoo.is_key(x)]
    assert vp.size(tree) == sum(x.size for x in arrays)
    assert type(vp.size(tree)) is int


def test_summarize_lists_leaves_in_natural_order():
    assert vp.summarize(TREE).splitlines() == [
        "path          shape      dtype                       count  bytes",
        "/key          ()         key<fry>                        0      8",
        "/layer_2/act             builtin_function_or_method      0      0",
        "/layer_2/n    ()         int8                            1      1",
        "/layer_2/w    (3,)       float32                         3     12",
        "/layer_10/w   (100, 20)  bfloat16                    2,000  4,000",
        "/step         ()         int                             1      8",
        "total         6 leaves                               2,005  4,029",
    ]


def test_depth_merges_rows():
    assert vp.summarize(TREE, where=["w", "n"], depth=1).splitlines()[1:] == [
        "/layer_2   2 leaves  int8, float32      4     13",
        "/layer_10  1 leaf    bfloat16       2,000  4,000",
        "total      3 leaves                 2,004  4,013",
    ]
    assert vp.summarize({}).splitlines()[1].split() == ["total", "0", "leaves", "0", "0"]
    with pytest.raises(vp.VarpathError, match="depth"):
        vp.summarize(TREE, depth=-1)


def test_an_abstract_tree_gives_the_same_table():
    assert vp.summarize(jax.eval_shape(zoo.params)) == vp.summarize(zoo.params())


def test_seven_billion_parameters_need_no_memory():
    def init():
        block = {"attention": [(4096, 4096)] * 4, "mlp": [(4096, 11008)] * 3, "norm": [(4096,)] * 2}
        shapes = {"embed": [(32000, 4096)] * 2, "blocks": [block] * 33}
        return jax.tree.map(jnp.zeros, shapes, is_leaf=lambda x: isinstance(x, tuple))

    count = 2 * 32000 * 4096 + 33 * 4096 * (4 * 4096 + 3 * 11008 + 2)
    held = sum(x.nbytes for x in jax.live_arrays())
    tree = jax.eval_shape(init)
    view = vp.FlatView(tree)
    assert view.size == vp.size(tree) == count > 6.9e9
    assert vp.summarize(tree).split()[-2:] == [f"{count:,}", f"{4 * count:,}"]
    assert view.locate(count - 1) == ("/embed/1", (31999, 4095))
    vector = jax.eval_shape(view.flatten, tree)
    assert vector.shape == (count,)
    assert jax.eval_shape(view.unflatten, vector) == tree
    assert sum(x.nbytes for x in jax.live_arrays()) <= held
