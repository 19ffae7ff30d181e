"""For each rule, small functions that trace to its primitive."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax
from jax.extend.random import threefry2x32_p
from jax.lax import linalg
from jobs import draw

from meshloom._graph.rules.pointwise import elementwise
from meshloom._graph.traits import TRAITS

X, Y = draw(0, 5, 6), draw(1, 5, 6)
CUBE, WHOLE_NUMBERS = draw(2, 4, 6, 5), (np.abs(X) * 7).astype(np.int32)
SQUARES = draw(3, 5, 3, 3) @ draw(3, 5, 3, 3).mT + np.eye(3, dtype=np.float32)
KEY = jax.random.key(3)
KEYS = jax.random.split(KEY, 5)
SIZES = np.array([2, 0, 3, 1], np.int32)


def gradient(fn):
    return lambda *arrays: jax.grad(lambda arrays: jnp.sin(fn(*arrays)).sum())(arrays)


def convolve(x, w, stride=1, padding=(1, 1), spread=1, gap=1, groups=1):
    return lax.conv_general_dilated(x, w, (stride,), [padding], (spread,), (gap,), ("NWC", "WIO", "NWC"), groups)


def pool(x, start=-np.inf, combine=lax.max, size=3, stride=2, padding="SAME", **options):
    return lax.reduce_window(x, start, combine, (1, size), (1, stride), padding, **options)


def on_each_element():
    """Most are a function in `lax` of their own name, on floats or integers."""
    on_integers = ("and", "or", "xor", "not", "clz", "population_count", "mulhi", "shift_")
    special = {
        "add_any": (lambda x: jax.grad(lambda x: (x * x).sum())(x), X),
        "conj": (lambda x: lax.conj(x * 1j), X),
        "convert_element_type": (lambda x: x.astype(np.int8), X),
        "copy": (jnp.copy, X),
        "device_put": (lambda x: jax.device_put(x, jax.memory.Space.Device), X),
        "eq_to": (lambda x: lax.eq_to_p.bind(x, x), X),
        "imag": (lambda x: lax.imag(x * 1j), X),
        "integer_pow": (lambda x: x**3, X),
        "le_to": (lax.le_to_p.bind, X, Y),
        "lt_to": (lax.lt_to_p.bind, X, Y),
        "name": (lambda x: ad_checkpoint.checkpoint_name(x, "x"), X),
        "polynomial": (lambda x, y: lax.polynomial(x, [1.0, y]), X, Y),
        "random_clone": (jax.random.clone, KEYS),
        "real": (lambda x: lax.real(x * 1j), X),
        "reduce_precision": (lambda x: lax.reduce_precision(x, 5, 4), X),
        "regularized_incomplete_beta": (lax.betainc, np.abs(X), np.abs(Y), np.abs(np.tanh(X))),
        "select_n": (lambda x, y: lax.select_n(x > 0, x, y), X, Y),
        "threefry2x32": (threefry2x32_p.bind, *[WHOLE_NUMBERS.astype(np.uint32)] * 4),
    }
    for name in sorted(
        name
        for name, traits in TRAITS.items()
        if traits.rule is elementwise and not traits.collective and name != "random_gamma_grad"
    ):
        fn = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
        if name in special:
            if name != "polynomial" or fn:
                yield name, special[name]
        elif fn is not None:
            count = sum(p.default is p.empty for p in inspect.signature(fn).parameters.values())
            operands = [WHOLE_NUMBERS] * 3 if name.startswith(on_integers) else [np.abs(X) / 3, np.abs(Y[:1]) + 1, X]
            yield name, (fn, *(operands if name != "clamp" else [X, Y, X + 1])[:count])


EXAMPLES = {
    **dict(on_each_element()),
    "reductions": (lambda x: [f(x, (0, 2)) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod)], CUBE),
    "bitwise reductions": (
        lambda x: [f(x, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
        WHOLE_NUMBERS,
    ),
    "positions": (lambda x: (x.argmax(0), x.argmin(1)), X),
    "custom reduction": (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,)), X / 4),
    "barriers": (lambda x: (lax.optimization_barrier((x, x[0])), gradient(jax.checkpoint(jnp.sin))(x)), X),
    "bits": (lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8), np.int32), X),
    "shapes": (lambda x: (x.transpose(2, 0, 1), jnp.broadcast_to(x[:, :1], (3, 4, 2, 5)), x[:, None].squeeze(1)), CUBE),
    "iota": (lambda: (lax.broadcasted_iota(np.float32, (5, 4), 0), lax.empty((5,), np.float32)),),
    "reshapes": (lambda x: [x.reshape(shape) for shape in [(24, 5), (2, 2, 30), (6, 4, 5), (5, 1, 24), (120,)]], CUBE),
    "scans": (lambda x: [f(x, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)], X),
    "sorts": (lambda x: (lax.sort((x, -x), 0), lax.top_k(x, 2), lax.approx_max_k(x, 2)), X),
    "fft": (lambda x: jnp.fft.irfft(jnp.fft.rfft(x, axis=-1)), X),
    "factorizations": (
        lambda x: [f(x) for f in (linalg.cholesky, linalg.eigh, linalg.lu, linalg.qr, linalg.svd)],
        SQUARES,
    ),
    "more of them": (
        lambda x: [f(x) for f in (linalg.eig, linalg.schur, linalg.hessenberg, linalg.tridiagonal)],
        SQUARES,
    ),
    "reflectors": (
        lambda x, taus: (linalg.householder_product(x, taus), linalg.ormqr(x, taus, x)),
        SQUARES,
        draw(4, 5, 3),
    ),
    "solvers": (
        lambda x, b: (
            linalg.triangular_solve(x, x),
            linalg.tridiagonal_solve(b / 9, b + 9, b / 7, x),
            linalg.lu_pivots_to_permutation(linalg.lu(x)[1], 3),
            jax.vmap(linalg.symmetric_product)(x, x),
        ),
        SQUARES,
        draw(4, 5, 3),
    ),
    "dot": (lambda a, b: jnp.einsum("bik,bjk->bij", a, b), CUBE, draw(5, 4, 3, 5)),
    "ragged dot": (gradient(lambda x, w: lax.ragged_dot(x, w, SIZES)), draw(5, 7, 3), draw(6, 4, 3, 5)),
    "convolution": (gradient(convolve), draw(5, 3, 7, 4), draw(6, 3, 4, 5)),
    "strided convolution": (
        gradient(partial(convolve, stride=2, gap=2, padding=(0, 3))),
        draw(5, 1, 9, 1),
        draw(6, 3, 1, 1),
    ),
    "transposed convolution": (
        gradient(partial(convolve, spread=3, padding=(2, 1))),
        draw(5, 1, 5, 1),
        draw(6, 2, 1, 1),
    ),
    "grouped convolution": (gradient(partial(convolve, groups=3)), draw(5, 2, 3, 6), draw(6, 2, 2, 12)),
    "slices": (lambda x: (x[1:4, 2:3], lax.slice(x, (0, 1), (5, 6), (3, 2))), X),
    "pads": (lambda x: (lax.pad(x, 0.5, [(2, 1, 0), (-1, 3, 2)]), lax.pad(x, 1.0, [(1, -2, 1), (0, 0, 0)])), X),
    "joins": (lambda x, y: (jnp.concatenate([x, y[:1], y], 0), lax.rev(x, (0, 1))), X, Y),
    "pools": (
        lambda x: [
            pool(x, 0.0, lax.add, base_dilation=(1, 2), padding=((0, 0), (1, 2))),
            pool(x, np.inf, lax.min, window_dilation=(1, 2), stride=1),
            pool(x, 1.0, lax.mul),
            jax.jvp(pool, (x,), (x * 2,)),
        ],
        draw(5, 3, 9),
    ),
    "pool gradients": (
        lambda x: [
            gradient(partial(pool, size=n, stride=s, padding=p))(x)
            for n, s, p in [(3, 2, "SAME"), (3, 1, "VALID"), (2, 3, "VALID")]
        ],
        draw(5, 2, 10),
    ),
    "dynamic slices": (
        lambda x, at: (
            lax.dynamic_slice(x, (at, 1, 0), (2, 6, 1)),
            lax.dynamic_update_slice(x, x[:3, :, :2], (at, 0, at)),
        ),
        CUBE,
        np.int32(3),
    ),
    "look-ups": (
        lambda x, at: [
            jnp.take(x, at, 0, mode="fill", fill_value=7),
            x.at[at % 5, at].get(mode="clip"),
            jnp.take_along_axis(x, jnp.tile(at[:3] % 6, (5, 1)), 1),
        ],
        X,
        np.array([4, 0, 9, 2, -7, 2, 1], np.int32),
    ),
    "scatters": (
        lambda x, at, rows: [
            *(getattr(x.at[at], kind)(rows, mode="drop") for kind in ("add", "subtract", "multiply", "max", "min")),
            x.at[at].add(rows, mode="clip"),
            x.at[at[:4]].set(rows[:4], mode="drop"),
            x.at[1:4, 2:5].set(rows[:3, :3]),
            gradient(lambda x: jnp.take_along_axis(x, jnp.tile(at[:3] % 6, (5, 1)), 1))(x),
        ],
        X,
        np.array([4, 0, 9, 2, -7, 2, 1], np.int32),
        draw(5, 7, 6),
    ),
    "draws": (
        lambda key, keys: [
            *(jax.random.bits(key, (5, 3), dtype) for dtype in (np.uint8, np.uint16, np.uint32)),
            jax.random.randint(key, (7,), 0, 100),
            jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, 2), 3))(keys),
            jax.random.wrap_key_data(jax.random.key_data(keys)),
            jax.vmap(jax.random.key)(jnp.arange(5)),
        ],
        KEY,
        KEYS,
    ),
    "gamma": (
        lambda keys, a: jax.vmap(jax.grad(lambda a, key: jax.random.gamma(key, a).sum()))(a, keys),
        KEYS,
        np.abs(X),
    ),
    "poisson": (jax.vmap(jax.random.poisson), KEYS, np.abs(X)),
}
