"""Every rule is run on a program that uses its primitive, and keeps the guarantee."""

import equinox as eqx
import equinox.internal
import jax.ad_checkpoint
import jax.custom_batching
import jax.numpy as jnp
import networks
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.ode import odeint
from jax.sharding import AxisType, NamedSharding

import varpath as vp
from varpath._trace.analysis.primitives import PRIMITIVES  # No public call lists the rules.

KEY = jax.random.key(0)
FINEST = "highest" if jax.__version_info__ >= (0, 12, 2) else "high"
ROWS = np.array([2, 0, 0, 1])
MESHES = {kind: jax.make_mesh((1,), ("d",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit)}


def small(h):
    return jax.nn.sigmoid(h) * 0.8 + 0.1


def whole(h):
    return (3 * abs(h)).astype("int32") + 1


def in_lax(names):
    return [getattr(lax, name) for name in names.split() if hasattr(lax, name)]


UNARY = in_lax(
    "abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh "
    "cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2 "
    "log2p1 logistic neg one_minus_square round rsqrt sign sin sinh sinpi sqrt square "
    "stop_gradient tan tanh"
)
BINARY = in_lax(
    "add atan2 atan2pi div eq ge gt igamma igamma_grad_a igammac le lt max min mul ne nextafter "
    "pow rem sub"
)
ON_INTS = in_lax(
    "bitwise_and bitwise_or bitwise_xor mulhi shift_left shift_right_arithmetic shift_right_logical"
)


def window(h, start, f):
    return lax.reduce_window(h, start, f, (2, 1), (1, 1), "SAME")


def noise(h):
    """Draw in every way. The draws are multiplied by 0, so that the outputs can be compared."""
    keys = jax.random.split(jax.random.fold_in(jax.random.key(ROWS[0]), 1), 3)
    raw = jax.random.wrap_key_data(jax.random.key_data(jax.random.clone(keys[0])))
    draws = [jax.random.normal(raw, h.shape), jax.random.gamma(keys[1], small(h))]
    draws += [jax.random.poisson(keys[2], small(h)), jax.random.gumbel(KEY, h.shape, mode=FINEST)]
    return [h + 0 * x for x in (*draws, lax.rng_uniform(0.0, 1.0, h.shape))]


def logged(h):
    jax.debug.print("{}", h)
    jax.debug.callback(lambda h: None, h)
    return [h]


def on_each_device(h):
    def local(h):
        gathered = lax.all_gather(h, "d", tiled=True) + lax.all_gather(h, "d")[0]
        moved = lax.ppermute(gathered, "d", [(0, 0)]) * (1 + lax.axis_index("d"))
        return lax.psum_scatter(moved, "d", tiled=True), lax.psum(h, "d") * h

    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
    return jax.shard_map(local, mesh=MESHES[AxisType.Auto], **specs)(h)


def through_a_reference(h):
    reference = jax.new_ref(jnp.zeros(h.shape))
    reference[...] = h
    return [reference[...]]


@jax.custom_vjp
def with_vjp(h):
    return jnp.sin(h)


with_vjp.defvjp(lambda h: (jnp.sin(h), None), lambda _, g: (g,))

# Each takes (4, 6) activations, and gives arrays whose last axis still counts the six units.
KEEPING = {
    "unary": lambda h: [f(small(h)) for f in UNARY] + [f(small(h) / 3) for f in in_lax("tanpi")],
    "binary": lambda h: [f(small(h), small(2 * h)) for f in BINARY],
    "ternary": lambda h: [
        f(small(h), small(2 * h), small(-h)) for f in in_lax("betainc clamp fma fmuladd")
    ],
    "special": lambda h: [
        jax.scipy.special.ndtr(h),
        lax.acosh(1 + small(h)),
        lax.zeta(2 + small(h), small(h)),
        lax.polygamma(1.0, small(h)),
    ],
    "ints": lambda h: (
        [f(whole(h), whole(2 * h)) for f in ON_INTS]
        + [f(whole(h)) for f in in_lax("bitwise_not clz population_count")]
    ),
    "complex": lambda h: [lax.conj(lax.complex(h, h**3)).imag, jnp.fft.fft(h, axis=0).real],
    "casts": lambda h: [
        lax.reduce_precision(h, 8, 20),
        lax.bitcast_convert_type(jnp.floor(h), "int32") % 7,
        lax.bitcast_convert_type(jnp.floor(h), "uint8")[..., 3],
        jnp.where(h > 0, jnp.copy(h), jnp.zeros_like(h) * jnp.zeros_like(jnp.empty(6))),
        0 * (jnp.empty(h.shape) > 0),
    ],
    "placement": lambda h: [
        jax.device_put(h),
        with_layout_constraint(h, Layout((0, 1))),
        *lax.optimization_barrier((h, h[0])),
        jax.ad_checkpoint.checkpoint_name(h, "h"),
        lax.with_sharding_constraint(h, NamedSharding(MESHES[AxisType.Auto], jax.P())),
    ],
    "gradient": lambda h: [jax.grad(lambda h: (h * jnp.tanh(h)).sum())(h)],
    "reductions": lambda h: [
        *(f(h, 0) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)),
        *(f(h > 0, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)),
        lax.reduce(h, 0.0, lambda a, b: a + b, (0,)),
        h - h.max(-1, keepdims=True),
    ],
    "collectives": lambda h: [
        jax.vmap(lambda row, f=f: f(row, "rows"), axis_name="rows")(h)
        for f in (lax.psum, lax.pmax, lax.pmin)
    ],
    "along the rows": lambda h: [
        *(f(h, 0) for f in in_lax("cumsum cumprod cummax cummin cumlogsumexp")),
        *lax.sort((h, -h), 0),
        lax.top_k(h.T, 2)[0].T,
        h[::-1] + lax.iota("float32", 4)[:, None],
    ],
    "windows": lambda h: [
        *(window(h, *pair) for pair in [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)]),
        window(h, 1.0, lambda a, b: a * b),
        lax.conv_general_dilated(
            h[None], jnp.ones((2, 1, 6)), (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 6
        ),
    ],
    "products": lambda h: [
        h @ h.T @ h,
        lax.ragged_dot(h, jnp.stack([h.T @ h] * 2), np.int32([1, 3])),
    ],
    "moves": lambda h: [
        *jnp.split(h, 2),
        *jnp.unstack(h),
        jnp.concatenate([h, jnp.stack([h[0], h[1]])]),
        jnp.tile(h, (2, 1)),
        jnp.tile(h, (1, 2)).reshape(8, 6),
        jnp.pad(h, [(1, 2), (0, 0)]),
        jnp.pad(h, 1)[:, 1:-1],
        lax.pad(h, 0.0, [(-1, 0, 1), (0, 0, 0)]),
        lax.reshape(h.T, (2, 2, 6), (1, 0)),
        lax.slice(jnp.stack([h, -h], -1).reshape(4, 12), (0, 1), (4, 12), (1, 2)),
        lax.squeeze(h[None], (0,)),
        h[:0].sum(0),
    ],
    "indexing": lambda h: [
        h[ROWS],
        jnp.take_along_axis(h, jnp.argsort(h, 0), 0),
        jax.vmap(lambda i: lax.dynamic_slice(h, (i, 0), (2, 6)))(ROWS),
        lax.dynamic_slice(h, (whole(h).max() % 2, 0), (2, 6)),
        lax.dynamic_update_slice(h, -h[:1], (whole(h).max() % 2, 0)),
        *(
            getattr(h.at[ROWS[:2]], f)(h[2:])
            for f in ("set", "add", "subtract", "mul", "min", "max")
        ),
        jax.vmap(lambda column, i: column.at[i].set(0), (1, 0), 1)(h, h.argmax(0)),
    ],
    "checks": lambda h: [
        eqx.error_if(h, jnp.isnan(h).any(), "a NaN"),
        h * eqx.internal.unvmap_all(h < 99) * eqx.internal.unvmap_max(whole(h)),
    ],
    "derivatives of pooling": lambda h: [
        jax.grad(lambda h: (window(h, -np.inf, lax.max) ** 2).sum())(h),
        jax.jvp(lambda h: window(h, -np.inf, lax.max), (h,), (h,))[1],
    ],
    "picking": lambda h: [
        h * jax.nn.one_hot(h.argmax(1), 6),
        h * (jnp.arange(6) != h.argmin(1)[:, None]),
        h * jnp.take_along_axis(h, lax.top_k(h, 2)[1], 1).sum(1, keepdims=True),
        h * lax.top_k(h, 2)[0][:, 1:],
        h * h[0, h[1].argmax()],
        h * jnp.take(h[0], lax.top_k(h, 3)[1][:, 2:]),
        lax.dynamic_update_slice(h, h.max(1, keepdims=True), (0, h[0].argmin())),
        jax.vmap(lambda row: row.at[row.argmax()].mul(2))(h),
    ],
    "shard_map": on_each_device,
    "noise": noise,
    "logging": logged,
    "references": through_a_reference,
    "an ODE": lambda h: [odeint(lambda y, t: -y * t, h, jnp.float32([0, 1]))],
    "calls": lambda h: [
        jax.jit(jax.checkpoint(with_vjp))(jax.nn.relu(h)),
        jax.custom_batching.sequential_vmap(jnp.cos)(h),
        lax.switch(whole(h).max() % 3, [jnp.sin, jnp.cos, jnp.zeros_like], h),
        *lax.scan(lambda c, row: (c / 2 + row, c), jnp.zeros(6), h, reverse=True),
        lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * s[2], s[2]), (0, h, h[0]))[
            1
        ],
    ],
}
PLANE = np.ones((1, 1, 2), "float32")
# In each of these the order of the units matters.
FIXING = {
    **{
        f.__name__: lambda h, f=f: f(h, 1)
        for f in in_lax("cumsum cumprod cummax cummin cumlogsumexp sort")
    },
    "top_k": lambda h: lax.top_k(h, 6)[1],
    "argmax of bools": lambda h: h * jax.nn.one_hot((h > 0).argmax(1), 6),
    "argmin": lambda h: h * h.argmin(1)[:, None],
    "reduce": lambda h: h * lax.reduce(h, 0.0, lambda a, b: a / 2 + b, (1,))[:, None],
    "rev": lambda h: h[:, ::-1],
    "fft": lambda h: jnp.fft.fft(h).real,
    "iota": lambda h: h + lax.broadcasted_iota("float32", h.shape, 1),
    "window": lambda h: window(h.T, 0.0, lax.add).T,
    "convolution": lambda h: lax.conv(h[:, None], PLANE, (1,), "SAME")[:, 0],
    "gather": lambda h: h[:, np.array([1, 0, 2, 3, 5, 4])],
    "scatter": lambda h: h.at[:, ROWS[:2]].set(0),
    "dynamic_slice": lambda h: h * lax.dynamic_slice(h, (0, whole(h).max() % 2), (4, 1)),
    "dynamic_update_slice": lambda h: lax.dynamic_update_slice(
        h, h[:, :0].sum(1)[:, None], (0, whole(h).max())
    ),
    "interior padding": lambda h: lax.pad(h, 0.0, [(0, 0, 0), (0, -5, 1)]),
    "uneven stride": lambda h: h * lax.slice(h, (0, 0), (4, 6), (1, 4)).sum(1)[:, None],
    "unstack": lambda h: jnp.stack(jnp.unstack(h, axis=1)[::-1], 1),
    "scan": lambda h: lax.scan(lambda c, column: (c + column, c), jnp.zeros(4), h.T)[1].T,
    "part of a reference": lambda h: h * jax.new_ref(h)[:, 0][:, None],
    "no rule": lambda h: jnp.linalg.qr(h.T)[0].T,
    "callback": lambda h: jax.pure_callback(np.sort, jax.ShapeDtypeStruct(h.shape, h.dtype), h),
}


def around(f):
    def fn(p, x):
        return [y.astype("float32") @ p["down"] for y in f(x @ p["up"])]

    return fn, networks.weights(up=(3, 6), down=(6, 2)), networks.inputs(4, 3)


def resharded(h):
    return [jax.sharding.reshard(h, NamedSharding(MESHES[AxisType.Explicit], jax.P("d")))]


@pytest.mark.parametrize("name", KEEPING)
def test_the_units_pass_through(name):
    if name == "references" and jax.__version_info__ < (0, 10):
        pytest.skip("This JAX spells `[...]` as an index, and its scans use no references.")
    table = networks.check_guarantee(*around(KEEPING[name]))
    assert table.find("up", 1, size=6).paths == ("/up", "/down")


def test_the_units_pass_through_an_explicit_mesh():
    with jax.set_mesh(MESHES[AxisType.Explicit]):
        assert networks.check_guarantee(*around(resharded)).find("up", 1).size == 6


def test_a_convolution_divides_its_batch_into_groups():
    def grouped(h):
        kernel = jnp.ones((2, 1, 1))
        y = lax.conv_general_dilated(h.T[:, None], kernel, (1,), "SAME", batch_group_count=2)
        return [y.reshape(3, 2, 4).transpose(2, 1, 0).reshape(4, 6)]

    assert [units.size for units in networks.check_guarantee(*around(grouped)).values()] == [2, 3]


@pytest.mark.parametrize("name", FIXING)
def test_the_units_are_fixed(name):
    assert not vp.find_units(*around(lambda h: [FIXING[name](h)]))


def primitives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for value in jax.tree.leaves(list(equation.params.values())):
            if hasattr(value, "eqns"):
                yield from primitives_in(value)


def test_every_rule_is_covered():
    programs = map(around, [*KEEPING.values(), resharded])
    covered = {name for fn, *args in programs for name in primitives_in(jax.make_jaxpr(fn)(*args))}
    in_this_jax = {getattr(lax, name).name for name in dir(lax) if name.endswith("_p")}
    absent = (
        "acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 mulhi one_minus_square"
    )
    newer = {
        *absent.split(),
        "eval_jaxpr",
        "polynomial",
        "random_poisson",
        "sinpi",
        "stack",
        "tanpi",
        "tile",
        "unstack",
        "empty",
    } - in_this_jax
    assert set(PRIMITIVES) - covered - newer == set()


def test_a_parameter_that_is_not_known_fixes_the_axes(monkeypatch):
    older = PRIMITIVES["integer_pow"]._replace(parameters=frozenset())
    monkeypatch.setitem(PRIMITIVES, "integer_pow", older)
    with pytest.raises(vp.NoMatchError, match="`integer_pow`, for which varpath has no rule"):
        vp.find_units(*around(lambda h: [h**3])).find("up", 1)
