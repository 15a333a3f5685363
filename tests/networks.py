"""Models with the sets of units that an expert would list, and a check of the guarantee."""

import contextlib
import functools

import equinox as eqx
import flax.linen as nn
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
import zoo
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding

import varpath as vp

KEY = jax.random.key(0)
NETWORKS = {}


def network(*sizes, batched=()):
    """Register a function that returns `(fn, tree, *args)`, with the sizes of its sets."""

    def register(build):
        expected = sorted(
            [(size, 0) for size in sizes] + [(s, 1) if type(s) is int else s for s in batched]
        )
        NETWORKS[build.__name__] = build, expected
        return build

    return register


_WIDTHS = {}


def w(size):
    """The number of units of a set: `size`, unless the network is being rebuilt."""
    return _WIDTHS.get(size, size)


@contextlib.contextmanager
def rebuilt_with(widths):
    """Build and run the networks with other widths, given as `{usual: new}`."""
    _WIDTHS.update(widths)
    try:
        yield
    finally:
        _WIDTHS.clear()


def randomised(tree, seed=0):
    """Give every floating array, real or abstract, new values. Variances stay positive."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        if not (hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        values = 0.4 * rng.normal(size=leaf.shape)
        return jax.device_put(
            (abs(values) + 0.5 if path.endswith("var") else values).astype(leaf.dtype)
        )

    return vp.tree_map_with_path(draw, tree)


def shuffles(table, tree, rng):
    """Return a random order for each set, with another at each index of its batch axes."""
    orders = {}
    for name, units in table.items():
        batch = vp.get(tree, units.paths[0]).shape[: units.batch_dims]
        identity = np.broadcast_to(np.arange(units.size), (*batch, units.size))
        orders[name] = identity
        while (orders[name] == identity).all() or (
            batch and (orders[name] == orders[name][0]).all()
        ):
            orders[name] = rng.permuted(identity, axis=-1)
    return orders


def assert_close(actual, expected, note=""):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=2e-4 * np.abs(b).max(initial=1e-3), err_msg=str(note))


def check_guarantee(fn, tree, *args, table=None):
    """Reorder each set alone, and then all at once, and compare the outputs. Return the table."""
    table = vp.find_units(fn, tree, *args) if table is None else table
    orders = shuffles(table, tree, np.random.default_rng(0))
    run = eqx.filter_jit(fn)
    choices = [{name: order} for name, order in orders.items()]
    if len(choices) > 1:
        choices.append(orders)
    with jax.default_matmul_precision("highest"):
        for choice in choices:
            reordered = vp.take(tree, choice, table, leave=vp.optional(vp.exact(*table.unused)))
            assert_close(run(reordered, *args), run(tree, *args), f"{list(choice)}\n{table}")
    return table


def weights(**shapes):
    return randomised({name: jax.ShapeDtypeStruct(s, "float32") for name, s in shapes.items()})


def inputs(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def linen(body, *args, **options):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, *args):
            return body(*args)

    model = Model()
    tree = randomised(jax.eval_shape(model.init, KEY, *args))
    return functools.partial(model.apply, **options), tree, *args


IMAGES, ROWS, SEQUENCES = inputs(2, 8, 8, 3), inputs(2, 4), inputs(2, 5, 4)
TOKENS = np.random.default_rng(0).integers(11, size=(2, 5))


def conv(width, x, size=3, **options):
    return nn.Conv(width, (size, size), **options)(x)


def norm(x):
    return nn.BatchNorm(use_running_average=True)(x)


def pooled_head(x):
    return nn.Dense(3)(x.mean((1, 2)))


def flat_head(x):
    return nn.Dense(3)(x.reshape(len(x), -1))


@network(4, 4)
def mlp_of_equal_widths():
    return linen(lambda x: nn.Dense(4)(nn.gelu(nn.Dense(w(4))(nn.relu(nn.Dense(w(4))(x))))), ROWS)


@network(4)
def nnx_with_batch_norm_and_dropout():
    return lambda net, x: net(x), randomised(zoo.Net(width=w(4))), inputs(6, 3)


@network(5, 5)
def equinox_mlp():
    return lambda mlp, x: jax.vmap(mlp)(x), randomised(eqx.nn.MLP(4, 2, w(5), 2, key=KEY)), ROWS


def resnet_body(x, norm=norm):
    x = nn.max_pool(nn.relu(norm(conv(w(4), x))), (3, 3), (2, 2), "SAME")
    x = nn.relu(x + norm(conv(w(4), nn.relu(norm(conv(w(5), x))))))
    shortcut = norm(conv(w(6), x, 1, strides=2))
    return pooled_head(
        nn.relu(shortcut + norm(conv(w(6), nn.relu(norm(conv(w(7), x, strides=2))))))
    )


@network(4, 5, 6, 7)
def resnet():
    return linen(resnet_body, IMAGES)


@network(4, 5, 6, 7)
def resnet_in_training_mode():
    body = functools.partial(resnet_body, norm=lambda x: nn.BatchNorm(False)(x))
    apply, *rest = linen(body, IMAGES, mutable="batch_stats")
    return lambda *args: apply(*args)[0], *rest


@network(4, 2)
def shortcut_that_pads_channels():
    def body(x):
        x = conv(w(4), x)
        return pooled_head(jnp.pad(x, [(0, 0)] * 3 + [(0, w(2))]) + conv(w(4) + w(2), nn.relu(x)))

    return linen(body, IMAGES)


@network(4, 3, 3, 3, 5)
def densenet():
    def body(x):
        x = conv(w(4), x)
        for _ in range(3):
            x = jnp.concatenate([x, conv(w(3), nn.relu(norm(x)))], -1)
        return pooled_head(nn.avg_pool(conv(w(5), norm(x), 1), (2, 2), (2, 2)))

    return linen(body, IMAGES)


@network(4, 5, 6, 7, 8)
def unet():
    def body(x):
        top = nn.relu(
            conv(w(4), jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"), padding="VALID")
        )
        middle = nn.relu(
            conv(
                w(5),
                jnp.pad(top, [(0, 0), (1, 0), (1, 0), (0, 0)], "edge"),
                strides=2,
                padding="VALID",
            )
        )
        low = nn.relu(conv(w(6), nn.avg_pool(middle, (2, 2), (2, 2))))
        up = nn.ConvTranspose(w(7), (2, 2), (2, 2))(low)
        up = conv(
            w(8),
            jnp.concatenate([up, middle, jax.image.resize(low, (2, 4, 4, w(6)), "nearest")], -1),
        )
        both = [
            top,
            jax.image.resize(up, (2, 8, 8, w(8)), "bilinear"),
            up.repeat(2, 1).repeat(2, 2),
        ]
        return conv(2, jnp.concatenate(both, -1))

    return linen(body, IMAGES)


@network(6, 2, 4)
def depthwise_with_squeeze_and_excite():
    def body(x):
        x = nn.silu(conv(w(6), conv(w(6), x, 1), feature_group_count=w(6)))
        gate = nn.sigmoid(nn.Dense(w(6))(nn.relu(nn.Dense(w(2))(x.mean((1, 2))))))
        return pooled_head(conv(w(4), x * gate[:, None, None], 1))

    return linen(body, IMAGES)


@network(2, 3, 5)
def grouped_convolution():
    return linen(
        lambda x: pooled_head(
            conv(w(2) * w(5), nn.relu(conv(w(2) * w(3), x)), feature_group_count=w(2))
        ),
        IMAGES,
    )


@network(2, 3)
def group_norm():
    return linen(lambda x: pooled_head(nn.relu(nn.GroupNorm(w(2))(conv(w(2) * w(3), x)))), IMAGES)


@network(2, 3, 4)
def group_norm_after_a_concatenation():
    def body(x):
        return pooled_head(
            nn.relu(
                nn.GroupNorm(w(2) + w(3))(
                    jnp.concatenate([conv(w(2) * w(4), x), conv(w(3) * w(4), x)], -1)
                )
            )
        )

    return linen(body, IMAGES)


def diffusion_unet(groups):
    """The groups of 4 and of 8 channels join into groups of 12."""

    def block(width, x):
        return conv(width, nn.silu(nn.GroupNorm(groups)(x)))

    def body(x):
        skip = conv(groups * w(4), x)
        low = block(groups * 2 * w(4), skip)
        return block(2, jnp.concatenate([low + block(groups * 2 * w(4), low), skip], -1))

    return linen(body, IMAGES)


for groups in (2, 3, 8):
    NETWORKS[f"diffusion_unet_of_{groups}_groups"] = (
        functools.partial(diffusion_unet, groups),
        [(4, 0)],
    )


@network(2, 3)
def equinox_convolutions():
    width = w(2) * w(3)
    layers = [
        eqx.nn.Conv2d(3, width, 3, key=KEY),
        eqx.nn.GroupNorm(w(2), width),
        eqx.nn.Lambda(jax.nn.relu),
    ]
    layers += [
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(9 * width, 2, key=KEY),
    ]
    return lambda model, x: model(x), randomised(eqx.nn.Sequential(layers)), inputs(3, 8, 8)


def channels_first(x):
    return x.transpose(0, 3, 1, 2)


@network(4)
def flatten_channels_last():
    return linen(lambda x: flat_head(conv(w(4), x)), IMAGES)


@network(4, 5)
def concatenate_then_flatten_channels_last():
    return linen(lambda x: flat_head(jnp.concatenate([conv(w(4), x), conv(w(5), x)], -1)), IMAGES)


@network(4, 5)
def concatenate_then_flatten_channels_first():
    return linen(
        lambda x: flat_head(channels_first(jnp.concatenate([conv(w(4), x), conv(w(5), x)], -1))),
        IMAGES,
    )


@network(4, 5)
def flatten_both_ways_then_concatenate():
    def body(x):
        maps = [conv(w(4), x), channels_first(conv(w(5), x, strides=2))]
        return nn.Dense(3)(jnp.concatenate([each.reshape(2, -1) for each in maps], -1))

    return linen(body, IMAGES)


@network(5)
def pixel_shuffle():
    def body(x):
        x = conv(4 * w(5), x).reshape(2, 8, 8, w(5), 2, 2).transpose(0, 1, 4, 2, 5, 3)
        return conv(2, x.reshape(2, 16, 16, w(5)))

    return linen(body, IMAGES)


def recurrent(cell):
    return linen(lambda x: nn.Dense(2)(nn.RNN(cell(w(6)))(nn.RNN(cell(w(6)))(x))), SEQUENCES)


@network(6, 6)
def lstm():
    return recurrent(nn.OptimizedLSTMCell)


@network(6, 6)
def gru():
    return recurrent(nn.GRUCell)


@network(5, 6)
def equinox_cells_with_fused_gates():
    def fn(model, xs):
        lstm, gru, head = model

        def step(state, x):
            hidden = lstm(x, state[0])
            return (hidden, gru(hidden[0], state[1])), None

        return head(lax.scan(step, ((jnp.zeros(w(5)),) * 2, jnp.zeros(w(6))), xs)[0][1])

    cells = eqx.nn.LSTMCell(4, w(5), key=KEY), eqx.nn.GRUCell(w(5), w(6), key=KEY)
    return fn, randomised((*cells, eqx.nn.Linear(w(6), 2, key=KEY))), SEQUENCES[0]


@network(6)
def nnx_lstm():
    def fn(model, x):
        return model[1](model[0](x))

    rngs = nnx.Rngs(0)
    model = (
        nnx.RNN(nnx.LSTMCell(4, w(6), rngs=rngs), rngs=nnx.Rngs(1)),
        nnx.Linear(w(6), 2, rngs=rngs),
    )
    return fn, randomised(model), SEQUENCES


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(w(3), qkv_features=4 * w(3))(
            nn.LayerNorm()(x), mask=mask
        )
        gate, up = jnp.split(nn.Dense(2 * w(7))(nn.RMSNorm()(x)), 2, -1)
        return x + nn.Dense(w(8))(nn.silu(gate) * up), None


def language_model(blocks):
    def body(tokens):
        embed = nn.Embed(11, w(8))
        return embed.attend(
            nn.LayerNorm()(blocks(embed(tokens) + nn.Embed(16, w(8))(jnp.arange(5))))
        )

    return linen(body, TOKENS)


@network(8, *[3, 4, 4, 7] * 2)
def transformer():
    return language_model(lambda x: Block()(Block()(x)[0])[0])


@network(8, batched=[3, 4, 4, 7])
def transformer_under_scan_and_remat():
    stacked = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )
    return language_model(lambda x: stacked()(x, None)[0])


def rotate(x, interleaved=False):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** (jnp.arange(half) / half)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
    )


def attend_by_hand(q, k, v, is_causal):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.where(jnp.tril(jnp.ones((5, 5), bool)), jnp.einsum("bthd,bshd->bhts", q, k), -1e9)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def grouped_queries(attend, interleaved, layers=()):
    queries, keys = w(2) * w(3) * 4, w(2) * 4

    def block(x, p):
        parts = jnp.split(x @ p["qkv"], [queries, queries + keys], -1)
        q, k, v = (part.reshape(2, 5, -1, 4) for part in parts)
        mixed = attend(rotate(q, interleaved), rotate(k, interleaved), v, is_causal=True)
        return x + mixed.reshape(2, 5, queries) @ p["out"], None

    def fn(p, tokens):
        x = p["embed"][tokens]
        x = lax.scan(block, x, p["blocks"])[0] if layers else block(x, p["blocks"])[0]
        return x @ p["embed"].T

    return (
        fn,
        weights(embed=(11, w(7)))
        | {
            "blocks": weights(qkv=(*layers, w(7), queries + 2 * keys), out=(*layers, queries, w(7)))
        },
        TOKENS,
    )


@network(7, 2, 3, 4)
def grouped_queries_by_hand():
    return grouped_queries(attend_by_hand, interleaved=True)


@network(7, batched=[2, 3, 4])
def grouped_queries_with_jax_attention():
    return grouped_queries(jax.nn.dot_product_attention, interleaved=False, layers=(3,))


@network(3, 5)
def heads_fused_one_by_one():
    def fn(p, x):
        fused = (x @ p["qkv"]).reshape(2, 5, w(3), 3, 5)
        mixed = jax.nn.dot_product_attention(*(fused[:, :, :, i] for i in range(3)))
        return mixed.reshape(2, 5, 5 * w(3)) @ p["out"]

    return fn, weights(qkv=(4, 15 * w(3)), out=(5 * w(3), 4)), SEQUENCES


@network(2, 3, 5)
def equinox_attention():
    attention = eqx.nn.MultiheadAttention(w(2), 4, qk_size=3, vo_size=w(5), key=KEY)
    return lambda model, x: model(x, x, x), randomised(attention), SEQUENCES[0]


@network(2, 3, 3)
def nnx_attention():
    attention = nnx.MultiHeadAttention(w(2), 4, 3 * w(2), decode=False, rngs=nnx.Rngs(0))
    return lambda model, x: model(x), randomised(attention), SEQUENCES


def two_layers(p, x):
    return jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]


def members(*batch):
    return weights(up=(*batch, 4, w(6)), bias=(*batch, w(6)), down=(*batch, w(6), 4))


@network(batched=[6])
def ensemble():
    return jax.vmap(two_layers, (0, None)), members(3), ROWS


@network(3, batched=[6])
def ensemble_that_is_averaged():
    return lambda p, x: jax.vmap(two_layers, (0, None))(p, x).mean(0), members(w(3)), ROWS


@network(3, batched=[6])
def ensemble_under_lax_map():
    return lambda p, x: lax.map(lambda own: two_layers(own, x), p).min(0), members(w(3)), ROWS


@network(batched=[(6, 2)])
def ensemble_of_scanned_layers():
    def member(p, x):
        return lax.scan(lambda x, own: (x + two_layers(own, x), None), x, p)[0]

    return jax.vmap(member, (0, None)), members(2, 3), ROWS


@network(batched=[4, 5, 6, 7])
def ensemble_of_resnets():
    apply, tree, x = resnet()
    stacked = jax.tree.map(lambda *x: jnp.stack(x), tree, randomised(tree, 1))
    return jax.vmap(apply, (0, None)), stacked, x


@network(5, batched=[6])
def critics_on_a_shared_encoder():
    def fn(p, x, action):
        features = jnp.concatenate([jnp.tanh(x @ p["encoder"]), action], -1)
        values = jax.vmap(lambda own: two_layers(own, features))(p["critics"])
        return jnp.minimum(values[0], values[1])

    critics = weights(up=(2, w(5) + 2, w(6)), bias=(2, w(6)), down=(2, w(6), 1))
    return fn, weights(encoder=(4, w(5))) | {"critics": critics}, ROWS, inputs(2, 2)


def mixed_members(mix):
    def fn(p, x):
        hidden = jnp.tanh(jnp.einsum("bi,eih->ebh", x, p["up"]) + p["bias"][:, None])
        return jnp.einsum("ebh,eho->ebo", mix(hidden), p["down"])

    return fn, members(3), ROWS


for name, mix in {
    "mean": lambda h: h - h.mean(0),
    "flip": lambda h: h + h[::-1],
    "roll": lambda h: h * jnp.roll(h, 1, 0),
    "cumsum": lambda h: h.cumsum(0),
    "attention": lambda h: jnp.einsum("ef,fbh->ebh", jnp.einsum("ebh,fbh->ef", h, h), h),
    "reshape": lambda h: h + h.reshape(2, 3, w(6)).swapaxes(0, 1),
    "gather": lambda h: h[jnp.array([2, 0, 1])],
    "scan": lambda h: lax.scan(lambda i, own: (i - 1, own + h[i]), 2, h)[1],
}.items():
    NETWORKS[f"members_mixed_by_{name}"] = functools.partial(mixed_members, mix), [(6, 0)]


@network(3, batched=[6])
def soft_mixture_of_experts():
    def fn(p, x):
        outputs = jax.vmap(two_layers, (0, None))(p["experts"], x)
        return jnp.einsum("be,ebo->bo", jax.nn.softmax(x @ p["router"]), outputs)

    return fn, weights(router=(4, w(3))) | {"experts": members(w(3))}, ROWS


def routed(mix):
    def fn(p, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ p["router"]), 2)
        return mix(p["experts"], x, gates, chosen)

    return fn, weights(router=(4, w(3))) | {"experts": members(w(3))}, inputs(5, 4)


@network(3, batched=[6])
def top_k_experts_by_mask():
    def mix(experts, x, gates, chosen):
        share = (jax.nn.one_hot(chosen, w(3)) * gates[..., None]).sum(1)
        return jnp.einsum("be,ebo->bo", share, jax.vmap(two_layers, (0, None))(experts, x))

    return routed(mix)


@network(3, batched=[6])
def top_k_experts_by_gather():
    def mix(experts, x, gates, chosen):
        picked = jax.tree.map(lambda x: x[chosen], experts)
        return (jax.vmap(jax.vmap(two_layers, (0, None)))(picked, x) * gates[..., None]).sum(1)

    return routed(mix)


@network(3, batched=[6])
def top_k_experts_by_take_along_axis():
    def mix(experts, x, gates, chosen):
        outputs = jax.vmap(two_layers, (0, None), 1)(experts, x)
        return (jnp.take_along_axis(outputs, chosen[..., None], 1) * gates[..., None]).sum(1)

    return routed(mix)


@network(3, batched=[6])
def top_k_experts_by_scatter():
    def mix(experts, x, gates, chosen):
        share = jnp.zeros((5, w(3))).at[jnp.arange(5)[:, None], chosen].set(gates)
        return jnp.einsum("be,ebo->bo", share, jax.vmap(two_layers, (0, None))(experts, x))

    return routed(mix)


@network(batched=[3, (6, 2)])
def best_expert_in_scanned_layers():
    def token(p, x):
        best = (x @ p["router"]).argmax()
        return x + two_layers(jax.tree.map(lambda leaf: leaf[best], p["experts"]), x)

    def fn(p, x):
        return lax.scan(lambda x, own: (jax.vmap(token, (None, 0))(own, x), None), x, p)[0]

    return fn, weights(router=(2, 4, w(3))) | {"experts": members(2, w(3))}, inputs(5, 4)


@network(6)
def top_k_experts_by_sorting():
    def mix(experts, x, gates, chosen):
        order, counts = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=3)
        bias = experts["bias"][chosen.ravel()[order]]
        hidden = jnp.tanh(lax.ragged_dot(x[order // 2], experts["up"], counts) + bias)
        outputs = lax.ragged_dot(hidden, experts["down"], counts) * gates.ravel()[order, None]
        return jnp.zeros_like(x).at[order // 2].add(outputs)

    return routed(mix)


@network(6)
def through_every_wrapper():
    @jax.custom_vjp
    def clipped(x):
        return jnp.tanh(x)

    clipped.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))
    mesh = jax.make_mesh((1,), ("d",), (AxisType.Auto,))

    @jax.jit
    def fn(p, x):
        h = lax.with_sharding_constraint(x @ p["up"], NamedSharding(mesh, jax.P("d")))
        h = jax.checkpoint(clipped)(jax.nn.relu(h))
        h = lax.cond(x.sum() > 0, lambda h: h * p["if"], lambda h: h + p["else"], h)
        h, _ = lax.while_loop(
            lambda s: s[1] < 2, lambda s: (jnp.tanh(s[0] @ p["loop"]), s[1] + 1), (h, 0)
        )
        h = jax.vmap(lambda r: lax.while_loop(lambda r: abs(r).max() > 0.2, lambda r: r / 2, r))(h)
        return jax.custom_batching.sequential_vmap(jnp.sin)(h) @ p["down"]

    return (
        fn,
        weights(
            up=(4, w(6)), loop=(w(6), w(6)), down=(w(6), 2), **{"if": (w(6),), "else": (w(6),)}
        ),
        ROWS,
    )


def between_two_layers(f, sizes=()):
    width = sum(map(w, sizes)) or 8
    return (
        lambda p, x: f(jnp.tanh(x @ p["up"])) @ p["down"],
        weights(up=(4, width), down=(width, 2)),
        ROWS,
    )


for name, (f, sizes) in {
    "cumsum": (lambda h: h.cumsum(-1), []),
    "flip": (lambda h: jnp.flip(h, -1), []),
    "sort": (jnp.sort, []),
    "roll": (lambda h: jnp.roll(h, w(3), -1), [3, 5]),
    "roll_and_add": (lambda h: h + jnp.roll(h, 1, -1), []),
    "difference": (lambda h: jnp.diff(h, prepend=0), []),
    "position": (lambda h: h * jnp.arange(8), []),
    "argmax": (lambda h: h * h.argmax(-1)[:, None], []),
    "regrouping": (lambda h: h.reshape(4, 4).T.reshape(2, 8) + h.reshape(8, 2).T, []),
    "softmax": (jax.nn.softmax, [8]),
    "outer_product": (
        lambda h: (h[:, :, None] * h[:, None]).reshape(2, w(8) ** 2).max(-1)[:, None] * h,
        [8],
    ),
}.items():
    NETWORKS[name] = functools.partial(between_two_layers, f, sizes), [(size, 0) for size in sizes]


@network(3)
def bilinear_pooling():
    def fn(p, x):
        h = x @ p["up"]
        return (h[:, :, None] * h[:, None]).reshape(2, w(3) ** 2) @ p["down"]

    return fn, weights(up=(4, w(3)), down=(w(3) ** 2, 2)), ROWS


def haiku_style(is_training):
    """Flat dicts whose keys have slashes, and state beside the parameters."""

    def apply(tree, x):
        params, state = tree
        h = x @ params["net/~/linear"]["w"] + params["net/~/linear"]["b"]
        mean = h.mean(0, keepdims=True) if is_training else state["net/~/norm/~/ema"]["average"]
        h = jax.nn.standardize(h - 0.9 * mean - 0.1 * state["net/~/norm/~/ema"]["average"])
        return jax.nn.gelu(h.reshape(2, w(5))) @ params["net/~/linear_1"]["w"]

    params = {
        "net/~/linear": weights(w=(4, w(5)), b=(w(5),)),
        "net/~/linear_1": weights(w=(w(5), 2)),
    }
    return apply, (params, {"net/~/norm/~/ema": weights(average=(1, w(5)))}), ROWS


NETWORKS["haiku_style"] = functools.partial(haiku_style, False), [(5, 0)]
NETWORKS["haiku_style_in_training_mode"] = functools.partial(haiku_style, True), [(5, 0)]
