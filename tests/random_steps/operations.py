"""The operations that random steps are made of. Each takes a `Source` and an array of rank 3, and gives another."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import meshloom as ml

SMOOTH, JUMPY, LINEAR_ALGEBRA, CONTROL, NARROW = [], [], [], [], []


def kind(group):
    return lambda operation: group.append(operation) or operation


class Source(random.Random):
    """The choices and weights of one operation. JAX may trace a body twice, so they depend only on its `path`."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, path, case, weights):
        super().__init__(path)
        self.path, self.case, self.weights, self.names = path, case, weights, itertools.count()

    def weight(self, *shape):
        name = f"{self.path}w{next(self.names)}"
        self.case.shapes[name] = shape
        return self.weights[name] if name in self.weights else jnp.zeros(shape, self.case.dtype)

    def size(self):
        return self.choice([1, 2, 3, 4, 4, 5, 6, 8, 8, 9, 12])

    def integers(self, low, high, *shape):
        """Known only when the step runs."""
        fixed = np.array([self.randrange(low, high) for _ in range(math.prod(shape))], np.int32).reshape(shape)
        return fixed + self.weights["zero"]

    def chain(self, length):
        """A function that applies some operations in turn."""
        path = f"{self.path}c{next(self.names)}"

        def apply(x):
            for i in range(length):
                source = Source(f"{path}.{i}", self.case, self.weights)
                operation = source.choice(self.case.operations + CONTROL * (path.count("c") < 3))
                self.case.used[source.path] = operation.__name__
                x = operation(source, x).astype(self.case.dtype)
                x = x[:12, :12, :12] if x.size > 2000 else x
            return x

        return apply

    def body(self):
        """Likewise, and it keeps the shape."""
        apply = self.chain(1)
        return lambda x: x / 2 + jnp.tanh(fitted(apply(x), x.shape))


def fitted(x, shape):
    x = x[tuple(map(slice, shape))]
    return jnp.pad(x, [(0, want - have) for want, have in zip(shape, x.shape, strict=True)], constant_values=0.5)


def along(source, x):
    dim = source.randrange(3)
    return dim, x.shape[dim]


@kind(SMOOTH)
def pointwise(source, x):
    return source.choice([jnp.tanh, jnp.sin, jax.nn.gelu, lambda x: x * jnp.cos(x), lambda x: 1 / (1 + x * x)])(x)


@kind(SMOOTH)
def scale(source, x):
    shape = [source.choice([1, size]) for size in x.shape]
    return x * source.weight(*shape) + source.weight(x.shape[-1])


@kind(SMOOTH)
def dense(source, x):
    dim, size = along(source, x)
    weight = source.weight(size, source.size()) / size**0.5
    y = jnp.tensordot(x, weight, (dim, 0))
    return jnp.moveaxis(jnp.tanh(y) @ weight.T if source.random() < 0.3 else y, -1, dim)


@kind(SMOOTH)
def experts(source, x):
    return jnp.einsum("aec,ecf->aef", x, source.weight(*x.shape[1:], source.size())) / x.shape[2] ** 0.5


@kind(SMOOTH)
def attention(source, x):
    scores = jnp.einsum("aqc,akc->aqk", x, x * source.weight(x.shape[2])) / x.shape[2]
    return jnp.einsum("aqk,akc->aqc", jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -30)), x)


@kind(SMOOTH)
def transpose(source, x):
    return x.transpose(source.sample(range(3), 3))


@kind(SMOOTH)
def reshape(source, x):
    a, b, c = x.shape
    first = source.choice([size for size in range(1, x.size + 1) if x.size % size == 0 and size <= 48])
    second = source.choice([size for size in range(1, x.size // first + 1) if x.size // first % size == 0])
    shape = source.choice([(a * b, 1, c), (a, b * c, 1), (1, a * b, c), (first, second, -1)])
    y = x.reshape(shape)
    return (jnp.tanh(y) * source.weight(y.shape[2])).reshape(source.choice([x.shape, shape]))


@kind(SMOOTH)
def normalize(source, x):
    dims = tuple(source.sample(range(3), source.randint(1, 3)))
    return (x - x.mean(dims, keepdims=True)) * lax.rsqrt(x.var(dims, keepdims=True) + 0.5)


@kind(SMOOTH)
def reduce(source, x):
    dim, _ = along(source, x)
    how = source.choice([jnp.mean, jax.nn.logsumexp, lambda x, *a, **k: jnp.prod(1 + jnp.tanh(x) / 8, *a, **k)])
    y = how(x, dim, keepdims=True)
    return source.choice([y, x - y])


@kind(SMOOTH)
def cut(source, x):
    dim, size = along(source, x)
    start = source.randrange(size)
    return lax.slice_in_dim(x, start, source.randint(start + 1, size), source.randint(1, 3), dim)


@kind(SMOOTH)
def pad(source, x):
    dim, size = along(source, x)
    edges = source.randint(-(size > 2), 3), source.randint(-(size > 2), 3), source.randint(0, 2)
    return lax.pad(x, source.weight(), [edges if other == dim else (0, 0, 0) for other in range(3)])


@kind(SMOOTH)
def rearrange(source, x):
    dim, size = along(source, x)
    return source.choice([
        lambda: jnp.roll(x, source.randint(-size, size), dim),
        lambda: jnp.flip(x, dim) + x / 2,
        lambda: jnp.concatenate([jnp.sin(x), lax.slice_in_dim(x, 0, source.randint(1, size), axis=dim)], dim),
        lambda: jnp.stack(jnp.unstack(x, axis=dim)[:3], source.randrange(3)),
        lambda: jnp.tile(x, [1 + (other == dim) for other in range(3)]),
        lambda: jnp.cumsum(x, dim) / size,
        lambda: x + lax.broadcasted_iota(np.float32, x.shape, dim) / size,
    ])()  # fmt: skip


@kind(SMOOTH)
def window(source, x):
    sizes = [source.choice([size, source.randint(1, size)]) for size in x.shape]
    read, write = ([*source.integers(-2, 12, 3)] for _ in range(2))
    piece = lax.dynamic_slice(x, read, sizes)
    return source.choice([piece, lax.dynamic_update_slice(x, jnp.sin(piece), write)])


@kind(SMOOTH)
def look_up(source, x):
    dim, size = along(source, x)
    mode, style = source.choice(["clip", "fill", "wrap"]), source.randrange(4)
    if style == 0:
        return jnp.take(x, source.integers(-1, size + 1, source.size()), dim, mode=mode, fill_value=0.5)
    if style == 1:
        shape = [source.size() if other == dim else length for other, length in enumerate(x.shape)]
        return jnp.take_along_axis(x, source.integers(0, size, *shape), dim)
    if style == 2:
        return x[jnp.arange(len(x)), source.integers(0, x.shape[1], len(x))][:, None] * x
    table = source.weight(source.size(), x.shape[2])
    return x + table[source.integers(0, len(table), *x.shape[:2]) + (x[..., 0] > 1e9)]


@kind(SMOOTH)
def scatter(source, x):
    dim, size = along(source, x)
    shape = [source.size() if other == dim else length for other, length in enumerate(x.shape)]
    target = source.choice([jnp.zeros, lambda shape: source.weight(*shape)])(shape)
    at = (slice(None),) * dim + (source.integers(-1, shape[dim] + 1, size),)
    if source.random() < 0.3:
        return x.at[1:4, :, 1:3].set(jnp.sin(x[1:4, :, 1:3]))
    return getattr(jnp.asarray(target).at[at], source.choice(["add", "subtract"]))(
        x, mode=source.choice(["drop", "clip"])
    )


@kind(SMOOTH)
def convolve(source, x):
    if source.case.special:
        # Whether the zeros of padding are multiplied by a NaN differs between XLA's own kernels.
        padding, spread = (0, 0), 1
    else:
        padding, spread = (source.randint(0, 2), source.randint(0, 3)), source.choice([1, 1, 2, 3])
    groups = source.choice([count for count in (1, 1, 2, 3, x.shape[2]) if x.shape[2] % count == 0])
    if source.case.special:
        groups = 1  # On one device, XLA lets an infinity reach the kernel's gradient in other groups.
    taps, gap = source.randint(1, 3), source.randint(1, 2)
    if (taps - 1) * gap >= (x.shape[1] - 1) * spread + 1 + sum(padding) or (source.case.special and taps > 1):
        taps = 1
    kernel = source.weight(taps, x.shape[2] // groups, groups * source.randint(1, 3)) / (taps * x.shape[2]) ** 0.5
    stride = 1 if source.case.special else source.randint(1, 3)
    return lax.conv_general_dilated(x, kernel, (stride,), [padding], (spread,), (gap,), ("NWC", "WIO", "NWC"), groups)


def pooled(source, x, start, combine):
    sizes = [min(size, source.choice([1, 2, 3])) for size in x.shape]
    return lax.reduce_window(
        x, start, combine, sizes, [source.randint(1, 2) for _ in sizes], source.choice(["SAME", "VALID"])
    )


@kind(SMOOTH)
def average_pool(source, x):
    return pooled(source, x, 0.0, lax.add) / 3


@kind(SMOOTH)
def noise(source, x):
    key = jax.random.fold_in(
        jax.random.key(source.randrange(99), impl=source.choice(["threefry2x32"] * 3 + ["rbg"])), source.weights["zero"]
    )
    if source.random() < 0.3:
        return x + jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(jax.random.split(key, len(x)))
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0) + jax.random.uniform(key, (len(x), 3))[
        :, None
    ] @ source.weight(3, x.shape[2])


@kind(SMOOTH)
def constrain(source, x):
    spec = source.case.layout(source, 3)
    return ml.shard(x, ml.Layout(source.case.mesh, spec)) if source.case.on_mesh else x


@kind(SMOOTH)
def by_hand(source, x):
    """A `shard_map` over one axis, beside what it computes."""
    axis, dim, weight = source.choice(list(source.case.mesh.shape)), source.randrange(2), source.weight(x.shape[2])
    if not source.case.on_mesh or x.shape[dim] % source.case.mesh.shape[axis]:
        return jnp.sin(x * weight) - x.mean(dim, keepdims=True)
    body = lambda x, weight: jnp.sin(x * weight) - lax.pmean(x.mean(dim, keepdims=True), axis)  # noqa: E731
    spec = jax.P(*[None] * dim, axis)
    return jax.shard_map(body, in_specs=(spec, jax.P()), out_specs=spec, axis_names={axis})(x, weight)


@kind(JUMPY)
def max_pool(source, x):
    return pooled(source, x, -np.inf, lax.max)


@kind(JUMPY)
def extremes(source, x):
    dim, size = along(source, x)
    # The gradient of a maximum tests floats for equality, which XLA breaks on one device too if it computes them twice.
    fixed = lax.stop_gradient(x)
    return source.choice([
        lambda: x - fixed.max(dim, keepdims=True),
        lambda: fixed.min(dim, keepdims=True) + 0 * x,
        lambda: x + jnp.argmax(x, dim, keepdims=True) / size,
        lambda: jnp.sort(x, dim),
        lambda: lax.top_k(x, source.randint(1, x.shape[2]))[0],
        lambda: jnp.where((x > 0.3).any(dim, keepdims=True), x, 0) + (x < 0.3).all(),
        lambda: x + jnp.bitwise_xor.reduce((x > 0.3) * source.integers(0, 8, *x.shape), dim, keepdims=True) / 8,
        lambda: x + fixed.at[source.integers(0, len(x), len(x))].max(jnp.sin(fixed) + 0.1),
    ])()  # fmt: skip


@kind(LINEAR_ALGEBRA)
def matrices(source, x):
    square = jnp.tanh(x) @ jnp.tanh(x).mT / x.shape[2] + jnp.eye(x.shape[1])
    return source.choice([
        lambda: jnp.linalg.cholesky(square),
        lambda: jnp.linalg.solve(square, x),
        lambda: jnp.fft.irfft(jnp.fft.rfft(x, 8, source.randrange(3)) * 0.5, 6),
    ])()  # fmt: skip


@kind(LINEAR_ALGEBRA)
def ragged(source, x):
    if any(name == "mapped" and source.path.startswith(f"{path}c") for path, name in source.case.used.items()):
        return x  # JAX cannot vmap it.
    rows, groups = x.reshape(-1, x.shape[2]), source.randint(2, 6)
    sizes = jnp.bincount(source.integers(0, groups + (source.random() < 0.3), len(rows)), length=groups)
    rows = lax.ragged_dot(rows, source.weight(groups, x.shape[2], 4), sizes) / 3
    if source.random() < 0.5:
        rows = lax.ragged_dot(jnp.cos(rows), source.weight(groups, 4, 3), sizes) / 2
    return rows.reshape(*x.shape[:2], -1)


@kind(NARROW)
def narrow_product(source, x):
    dtype = source.choice([jnp.bfloat16, jnp.float16])
    weight = (source.weight(x.shape[2], source.size()) / x.shape[2]).astype(dtype)
    return (jnp.tanh(x).astype(dtype) @ weight + source.weight(weight.shape[1]).astype(dtype)).astype(np.float32)


@kind(NARROW)
def narrow_move(source, x):
    dim, size = along(source, x)
    dtype = source.choice([jnp.bfloat16, jnp.float16, jnp.int8, jnp.int4, jnp.float8_e4m3fn, jnp.uint8])
    whole = (source.integers(0, 4, *x.shape) + (x > 1e9)).astype(dtype)
    moved = source.choice(
        [lambda: jnp.roll(whole, 2, dim), lambda: jnp.take(whole, source.integers(0, size, size), dim, mode="clip")]
    )()
    return x * moved.astype(np.float32) / 2


@kind(CONTROL)
def scan_layers(source, x):
    stack, body = source.weight(source.randint(1, 4), x.shape[2], x.shape[2]) / x.shape[2], source.body()
    layer = lambda x, w: (body(x @ w), x.mean(0))  # noqa: E731
    x, seen = lax.scan(
        jax.checkpoint(layer) if source.random() < 0.3 else layer, x, stack, reverse=source.random() < 0.3
    )
    return x + seen.mean(0)


@kind(CONTROL)
def scan_rows(source, x):
    dim, _ = along(source, x)
    rows = jnp.moveaxis(x, dim, 0)
    weight = source.weight(rows.shape[2], rows.shape[2]) / rows.shape[2]
    _, outputs = lax.scan(lambda h, row: (jnp.tanh(h @ weight + row),) * 2, jnp.zeros(rows.shape[1:]), rows)
    return jnp.moveaxis(outputs, 0, dim)


@kind(CONTROL)
def branch(source, x):
    return lax.switch(source.integers(0, 2) + (x.sum() > 1e9), [source.body(), source.body()], x)


@kind(CONTROL)
def repeat(source, x):
    """A `while` has no gradient, so its result is a constant."""
    start = lax.stop_gradient(x), 0, 0.0
    frozen = Source(source.path, source.case, jax.tree.map(lax.stop_gradient, source.weights))
    body, limit = frozen.body(), source.integers(0, 3)
    y, _, total = lax.while_loop(lambda c: c[1] < limit, lambda c: (body(c[0]), c[1] + 1, c[2] + c[0].mean()), start)
    return x * y + total


@kind(CONTROL)
def recompute(source, x):
    return source.choice([jax.checkpoint, jax.jit])(source.chain(1))(x)


@kind(CONTROL)
def mapped(source, x):
    apply = source.chain(1)
    return jax.vmap(apply)(jnp.stack([x, jnp.sin(x)])).mean(0)
