"""Seeded programs that mix primitives whose order matters with those whose order does not."""

import jax
import jax.numpy as jnp
import networks
import numpy as np
from jax import lax

MEMBERS = 2, 4


class Program:
    """Takes random steps on a pool of arrays. The same seed takes the same steps in each call."""

    def __init__(self, seed, params, members):
        self.rng, self.params, self.members = np.random.default_rng(seed), params, members
        self.shapes = {}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, shared=False):
        shape = shape if shared else (self.members, *shape)
        alike = [name for name, own in self.shapes.items() if own == shape]
        name = self.pick(alike) if alike and self.rng.random() < 0.15 else f"w{len(self.shapes)}"
        self.shapes[name] = shape
        return jnp.zeros(shape) if self.params is None else self.params[name]

    def dense(self, h, width=None):
        width = width or self.pick([2, 4, 4, 6, 8, 12])
        if self.rng.random() < 0.15:
            return jnp.tanh(h @ self.weight(h.shape[-1], width, shared=True))
        return jnp.tanh(h @ self.weight(h.shape[-1], width) + self.weight(1, width))

    def divisor(self, n):
        return self.pick([d for d in range(1, n + 1) if n % d == 0])

    def grouped(self, h):
        return h.reshape(*h.shape[:2], self.divisor(h.shape[-1]), -1)

    def combine(self, h, other):
        if other.shape != h.shape:
            other = self.dense(other, h.shape[-1])
        return self.pick([jnp.add, jnp.multiply, jnp.maximum])(h, other)

    def cut(self, h, _):
        start = self.rng.integers(h.shape[-1])
        stop = self.rng.integers(start, h.shape[-1]) + 1
        return lax.slice_in_dim(h, start, stop, self.pick([1, 1, 2]), -1)

    def halves(self, h, _):
        pieces = jnp.split(h, self.divisor(h.shape[-1]), -1)
        return pieces[0] * pieces[-1]

    def regroup_members(self, h, _):
        """Reshape across the members' axis, do something there, and reshape back."""
        flat = h.transpose(self.pick([(0, 1, 2), (1, 0, 2), (0, 2, 1), (2, 0, 1)]))
        rows = flat.reshape(self.divisor(h.size), -1)
        rows = self.pick([jnp.sin, jnp.transpose, lambda r: r - r.mean(-1, keepdims=True)])(rows)
        return rows.reshape(h.shape) if self.rng.random() < 0.7 else rows.reshape(h.shape[::-1]).T

    def convolve(self, h, _):
        groups = self.divisor(h.shape[-1])
        kernel = self.weight(2, h.shape[-1] // groups, groups * self.pick([1, 2]))

        def one(h, kernel):
            layout = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(
                h[None], kernel, (1,), "SAME", None, None, layout, groups
            )[0]

        return jnp.tanh(jax.vmap(one)(h, kernel))

    def scan_members(self, h, other):
        kernel, uses_carry = self.weight(h.shape[-1], h.shape[-1]), self.rng.random() < 0.5

        def step(carry, own):
            new = jnp.tanh(own[0] @ own[1] + (carry if uses_carry else carry.sum()))
            return (new if uses_carry else carry + new.sum()), new

        return lax.scan(step, jnp.zeros(h.shape[1:] if uses_carry else ()), (h, kernel))[1]

    def step(self, h, other):
        axis = self.pick([0, 1, 2, 2])
        steps = [
            *[lambda h, _: self.dense(h)] * 5,
            *[self.combine] * 3,
            *[lambda h, other: jnp.concatenate([h, other], -1)] * 2,
            self.cut,
            self.halves,
            self.regroup_members,
            self.convolve,
            self.scan_members,
            lambda h, _: self.grouped(h).swapaxes(-1, -2).reshape(h.shape),
            lambda h, _: jax.nn.softmax(self.grouped(h), self.pick([2, 3])).reshape(h.shape),
            lambda h, _: self.grouped(h).max(self.pick([2, 3])),
            lambda h, _: self.pick([jnp.cumsum, jnp.flip, jnp.sort])(h, axis),
            lambda h, _: jnp.roll(h, self.rng.integers(1, 5), axis),
            lambda h, _: h - h.mean(axis, keepdims=True),
            lambda h, _: self.pick(
                [h.repeat(2, -1), jnp.tile(h, 2), jnp.pad(h, [(0, 0), (0, 0), (1, 3)])]
            ),
            lambda h, other: jnp.einsum(
                "ef,fbh->ebh", jnp.einsum("ebh,fbh->ef", other, other) / 9, h
            ),
            lambda h, other: jnp.einsum("ebh,ebk->ebhk", h[..., :3], other[..., :2]).reshape(
                *h.shape[:2], -1
            ),
            lambda h, other: lax.cond(
                other.sum() > 0.3, jnp.sin, lambda h: h[..., ::-1] if axis == 1 else h, h
            ),
        ]
        return self.pick(steps)(h, other)

    def run(self, x):
        pool = [self.dense(jnp.broadcast_to(x, (self.members, *x.shape)))]
        for _ in range(self.rng.integers(2, 9)):
            pool.append(self.step(pool[-1], self.pick(pool)))
        outputs = self.dense(pool[-1], 2)
        return outputs if self.rng.random() < 0.5 else outputs.sum(0)


class Routed(Program):
    """A program that also ranks axes, and uses the positions in ways that may or may not fix."""

    def route(self, h, other):
        scores = self.dense(h, 4) + 1e-3 * (h @ self.weight(h.shape[-1], 4))
        _, chosen = lax.top_k(scores, self.pick([1, 2]))
        misuses = [lambda c: (c + 1) % 4, jnp.sort, lambda c: jnp.minimum(c, 2), lambda c: c[::-1]]
        if self.rng.random() < 0.3:
            chosen = self.pick(misuses)(chosen)
        return self.pick([self.gather, self.mask, self.take, self.scatter])(h, scores, chosen)

    def gather(self, h, scores, chosen):
        up, down = self.weight(4, h.shape[-1], 6), self.weight(4, 6, 2)
        pick = jax.vmap(lambda experts, chosen: experts[chosen])
        hidden = jnp.tanh(jnp.einsum("ebi,ebkih->ebkh", h, pick(up, chosen)))
        hidden = self.pick(
            [jnp.sin, jnp.sin, lambda h: h - h.mean(self.pick([0, 1, 2]), keepdims=True)]
        )(hidden)
        return jnp.einsum("ebkh,ebkho->ebo", hidden, pick(down, chosen))

    def mask(self, h, scores, chosen):
        return jax.nn.one_hot(chosen, 4).sum(2) * self.dense(h, 4)

    def take(self, h, scores, chosen):
        return jnp.take_along_axis(self.dense(h, 4), chosen, -1)

    def scatter(self, h, scores, chosen):
        return jnp.put_along_axis(scores, chosen, 0.5, -1, inplace=False)

    def step(self, h, other):
        return self.route(h, other) if self.rng.random() < 0.4 else self.dense(h)


class Sharded(Program):
    """A program with steps that run on each shard of one axis."""

    def __init__(self, mesh, *args):
        super().__init__(*args)
        self.mesh = mesh

    def step(self, h, other):
        if self.rng.random() < 0.5:
            return super().step(h, other)
        h, spec = self.dense(h, 8), jax.P(*[None] * self.pick([0, 1, 2, 2]), "model")
        local = self.pick(
            [
                jax.nn.softmax,
                lambda h: h * lax.pmax(h, "model"),
                lambda h: h + lax.ppermute(h, "model", [(0, 1), (1, 0)]),
                lambda h: h * (1 + lax.axis_index("model")),
                lambda h: h.cumsum(-1),
            ]
        )
        return jax.shard_map(local, mesh=self.mesh, in_specs=spec, out_specs=spec)(h)


def generated(seed, kind=Program):
    members, x = MEMBERS[seed % 2], networks.inputs(2, 3)
    dry = kind(seed, None, members)
    jax.eval_shape(dry.run, x)
    return (
        lambda params, x: kind(seed, params, members).run(x),
        networks.weights(**dry.shapes),
        x,
    )


SIZES = [7, 8, 9, 10, 11, 12, 13]


class WithNamedWidths(Program):
    """A program whose every set has one of `SIZES`, so that it can be written at other widths."""

    def width(self):
        return networks.w(self.pick(SIZES))

    def weight(self, *shape, shared=False):
        name = f"w{len(self.shapes)}"
        self.shapes[name] = shape if shared else (self.members, *shape)
        return jnp.zeros(self.shapes[name]) if self.params is None else self.params[name] / 2

    def dense(self, h, width=None):
        return super().dense(h, width or self.width())

    def heads(self, h):
        count, size = self.width(), self.width()
        h = self.dense(h, count * size).reshape(*h.shape[:2], count, size)
        h = self.pick([jax.nn.softmax, jax.nn.standardize])(h, self.pick([2, 3]))
        return self.pick([h, h.swapaxes(2, 3)]).reshape(*h.shape[:2], count * size)

    def pieces(self, h):
        a, b = self.width(), self.width()
        h = self.dense(h, a + b + a)
        if self.rng.random() < 0.5:
            return h[..., :a] * h[..., a + b :] + self.dense(h[..., a : a + b], a)
        first, middle, last = jnp.split(h, [a, a + b], -1)
        return jnp.concatenate([middle, first - last], -1)

    def every_other(self, h):
        h = self.dense(h, 2 * self.width())
        return lax.slice_in_dim(h, 0, None, 2, -1) * lax.slice_in_dim(h, 1, None, 2, -1)

    def padded(self, h):
        before, after = self.width(), self.width()
        wider = jnp.pad(h, [(0, 0), (0, 0), (before, after)], constant_values=0.5)
        return wider * self.dense(h, wider.shape[-1])

    def repeated(self, h):
        h, times = self.dense(h), self.width()
        return self.pick([jnp.tile(h, times), h.repeat(times, -1)])

    def convolved(self, h):
        groups, inputs, outputs = self.width(), self.width(), self.width()
        h, kernel = self.dense(h, groups * inputs), self.weight(2, inputs, groups * outputs)

        def one(h, kernel):
            layout = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(
                h[None], kernel, (1,), "SAME", None, None, layout, groups
            )

        return jnp.tanh(jax.vmap(one)(h, kernel)[:, 0])

    def recurrent(self, h):
        h = self.dense(h)
        kernel = self.weight(h.shape[-1], h.shape[-1])

        def step(carry, _):
            return jax.nn.relu(carry @ kernel + h), None

        return lax.scan(step, jnp.ones(h.shape), length=2)[0]

    def step(self, h, other):
        steps = [
            self.heads,
            self.pieces,
            self.every_other,
            self.padded,
            self.repeated,
            self.convolved,
            self.recurrent,
            lambda h: jnp.concatenate([h, other], -1),
            lambda h: h[:, np.array([1, 1])] + lax.dynamic_slice_in_dim(h, 1, 1, 1),
            lambda h: lax.cond(other.sum() > 0.3, jnp.sin, jnp.ones_like, h),
            lambda h: h / (1 + h.var(-1, keepdims=True)),
        ]
        return self.pick(steps)(h)


def with_named_widths(seed):
    x = networks.inputs(2, 3)
    dry = WithNamedWidths(seed, None, 2)
    jax.eval_shape(dry.run, x)

    def fn(params, x):
        outputs = WithNamedWidths(seed, params, 2).run(x)
        return outputs.cumsum(0)  # So that the two members are no set.

    return fn, networks.weights(**dry.shapes), x
