import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx

import varpath as vp

W = np.arange(12, dtype="float32").reshape(3, 4)


class Tagger(nnx.Module):
    def __init__(self, words=5):
        rngs = nnx.Rngs(0)
        self.embed, self.drop = nnx.Embed(words, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.body, self.head = nnx.Linear(4, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        self.out = nnx.Embed(words, 4, rngs=rngs)
        self.out.embedding = self.embed.embedding


TAGGER = vp.Conversion([("wte", "/embed/embedding"), ("fc", "/body/kernel", "o i -> i o")])


FILLERS = {
    "load": lambda template, **more: TAGGER.load(template, {"wte": W, "fc": W}, **more),
    "transfer": lambda template, **more: vp.transfer(
        template, {"embed": {"embedding": W}, "body": {"kernel": W.T}}, **more
    ),
}


each_filler = pytest.mark.parametrize("fill", FILLERS.values(), ids=FILLERS)


@each_filler
@pytest.mark.parametrize("words", [2, 3, 5])
def test_init_supplies_what_the_source_lacks(fill, words):
    init = functools.partial(Tagger, words)
    options = {"where": "embedding|body", "allow_missing": True, "resize": "embedding"}
    model = fill(nnx.eval_shape(init), init=init, **options)
    rows = np.vstack([W, init().embed.embedding[3:]])[:words]
    expected = vp.update(init(), {"/body/kernel": jnp.array(W.T)})
    vp.assert_close(model, expected, where=~vp.Selector("embedding"))
    np.testing.assert_allclose(model.embed.embedding[...], rows, rtol=1e-6)
    assert model.out.embedding is model.embed.embedding
    vp.assert_close(fill(init(), **options | {"resize": "embed"}), model)
    assert model.drop(jnp.ones(4)).shape == (4,)


@each_filler
def test_the_errors_lead_to_resize_and_init(fill):
    template = nnx.eval_shape(Tagger)
    options = {}
    for advice, more in [
        ("resize=", {"resize": "embedding"}),
        ("allow_missing=True and init=", {"allow_missing": True}),
        ("pass init=", {"init": Tagger}),
    ]:
        with pytest.raises(vp.MismatchError, match=advice):
            fill(template, **options)
        options |= more
    assert fill(template, **options).head.kernel.shape == (3, 2)
    with pytest.raises(vp.MismatchError, match="(?s)missing.*allow_missing=True"):
        fill(template, resize="embedding", init=Tagger)
    with pytest.raises(vp.MismatchError, match="(?s)new elements.*pass init="):
        fill(
            jax.eval_shape(lambda: vp.select(vp.to_dict(Tagger()), "embed|body/kernel")),
            resize="embed",
        )
    with pytest.raises(vp.MismatchError, match="(?s)`init` builds.*expected float32 .5, 4."):
        fill(template, **options | {"init": lambda: Tagger(6)})
    with pytest.raises(vp.VarpathError, match="init is a function"):
        fill(template, init={})


def test_init_computes_only_what_is_needed():
    def init():  # Computing the first of these would take a terabyte.
        return {"w": jnp.ones((2**19, 2**19)).cumsum(0)[:3, :4], "head": jnp.full(4, 7.0)}

    conversion = vp.Conversion([("w", "/w")])
    assert conversion.load(jax.eval_shape(init), {"w": W}, where="w", init=init)["head"][0] == 7
    assert conversion.load({"w": W}, {"w": W}, init=lambda: 1 / 0)["w"].shape == W.shape


@pytest.mark.parametrize(
    ("rule", "tensors", "shape", "overlap"),
    [
        (("w", "/w", "o i -> i o"), {"w": W}, (6, 2), W.T[:, :2]),
        (("{layer}", "/w"), {str(i): W[i] for i in range(3)}, (5, 3), W[:, :3]),
        (("{layer}", "/w"), {str(i): W[i] for i in range(3)}, (2, 4), W[:2]),
        (
            vp.Rule("w", "/w", "o (h d) -> h d o", sizes={"d": 2}),
            {"w": W},
            (3, 2, 3),
            W.T.reshape(2, 2, 3),
        ),
        (vp.Rule(["a", "b"], "/w", split=(1, [1, 3])), {"a": W[:, :1], "b": W[:, 1:]}, (4, 4), W),
    ],
)
def test_resize_follows_the_layout(rule, tensors, shape, overlap):
    expected = np.full(shape, -1, "float32")
    loaded = vp.Conversion([rule]).load({"w": jnp.array(expected)}, tensors, resize="w")
    expected[tuple(map(slice, overlap.shape))] = overlap
    zoo.assert_same(loaded["w"], jnp.array(expected))


@pytest.mark.parametrize(
    ("rule", "tensors", "shape"),
    [
        (("{p:a|b}", "/w", "o i -> (p o) i"), {"a": W, "b": W}, (8, 4)),
        (("w", "/w", "o (h d) -> h d o"), {"w": W}, (3, 2, 3)),
    ],
)
def test_resize_never_guesses_where_the_elements_go(rule, tensors, shape):
    with pytest.raises(vp.MismatchError, match="expected float32") as caught:
        vp.Conversion([rule]).load({"w": jnp.zeros(shape)}, tensors, resize="w")
    assert "resize=" not in str(caught.value)
