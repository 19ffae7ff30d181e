"""Pooling in one to three dimensions, and folding."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshloom._torch.aten.products import each
from meshloom._torch.table import Ints, Like, lowers


def _window(
    x: Array, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, like: Like
) -> list[np.ndarray]:
    """For each pooled dimension, `[results, kernel]`: where each result looks, which may be outside."""
    sizes = (each(sizes, rank) for sizes in (kernel, stride or kernel, padding, dilation))
    return [
        np.arange(count)[:, None] * step - gap + np.arange(size) * spread
        for count, size, step, gap, spread in zip(like.shape[-rank:], *sizes, strict=True)
    ]


def _reduced(x: Array, places: Sequence[np.ndarray], start: float, operation: object) -> Array:
    ones, sizes = [1] * (x.ndim - len(places)), x.shape[-len(places) :]
    steps = [int(at[1, 0] - at[0, 0]) if len(at) > 1 else 1 for at in places]
    gaps = [(-int(at[0, 0]), int(at[-1, -1]) + 1 - size) for at, size in zip(places, sizes, strict=True)]
    x = x[(..., *(slice(size + min(high, 0)) for size, (_, high) in zip(sizes, gaps, strict=True)))]
    gaps = [(0, 0)] * len(ones) + [(low, max(high, 0)) for low, high in gaps]
    window = ones + [at.shape[1] for at in places]
    return lax.reduce_window(x, np.array(start, x.dtype), operation, window, ones + steps, gaps)  # type: ignore[arg-type]


def _largest(x: Array, places: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """The first of each window's largest elements, and its index among the pooled dimensions."""
    rank, sizes = len(places), x.shape[-len(places) :]
    flat = np.zeros((1,) * 2 * rank, np.int64)
    for dim, (at, size) in enumerate(zip(places, sizes, strict=True)):
        # A place that is outside repeats the nearest of its window that is not.
        inside = np.ma.masked_outside(at, 0, size - 1)
        at = np.clip(at, inside.min(1, keepdims=True).filled(0), inside.max(1, keepdims=True).filled(0))
        flat = flat * size + np.expand_dims(at, [axis for axis in range(2 * rank) if axis % rank != dim])
    flat = flat.reshape(*flat.shape[:rank], -1)
    windows = jnp.take(lax.collapse(x, x.ndim - rank), flat, -1)
    best = windows.argmax(-1, keepdims=True)
    values, indices = (jnp.take_along_axis(y, best, -1) for y in (windows, jnp.broadcast_to(flat, windows.shape)))
    return values[..., 0], indices[..., 0]


def _max_pool(
    rank: int,
    with_indices: bool,
    x: Array,
    /,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    *,
    like: Like,
) -> Array | tuple[Array, Array]:
    places = _window(x, rank, kernel_size, stride, padding, dilation, like)
    if with_indices:
        return _largest(x, places)
    is_plain = set(each(dilation, rank)) == {1} and jnp.issubdtype(x.dtype, jnp.floating)
    return _reduced(x, places, -np.inf, lax.max) if is_plain else _largest(x, places)[0]


def _avg_pool(
    rank: int,
    x: Array,
    /,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
    *,
    like: Like,
) -> Array:
    places = _window(x, rank, kernel_size, stride, padding, (1,), like)
    margins = each(padding if count_include_pad else 0, rank)
    counts = [
        ((-margin <= at) & (at < size + margin)).sum(1)
        for at, size, margin in zip(places, x.shape[-rank:], margins, strict=True)
    ]
    divisor = divisor_override or math.prod(np.ix_(*counts))
    return _reduced(x, places, 0, lax.add) / np.asarray(divisor, x.dtype)


def _adaptive(size: int, count: int) -> np.ndarray:
    """`[results, longest window]`, with `size` after a window's end."""
    starts, stops = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    at = starts[:, None] + np.arange((stops - starts).max())
    return np.where(at < stops[:, None], at, size)


def _adaptive_avg(rank: int, x: Array, /, output_size: Ints, *, like: Like) -> Array:
    if not like.size:
        return jnp.zeros(like.shape, like.dtype)
    for dim in range(x.ndim - rank, x.ndim):
        size, count = x.shape[dim], like.shape[dim]
        if size % count == 0:
            x = x.reshape(*x.shape[:dim], count, size // count, *x.shape[dim + 1 :]).mean(dim + 1)
        else:
            at = _adaptive(size, count)
            lengths = np.expand_dims((at < size).sum(1).astype(x.dtype), tuple(range(1, x.ndim - dim)))
            x = jnp.take(x, at, dim, fill_value=0).sum(dim + 1) / lengths
    return x


def _adaptive_max(rank: int, x: Array, /, output_size: Ints, *, like: Like) -> tuple[Array, Array]:
    return _largest(x, list(map(_adaptive, x.shape[-rank:], like.shape[-rank:])))


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d")(partial(_max_pool, _rank, False))
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank, True))
    lowers(f"avg_pool{_rank}d", operands="wide")(partial(_avg_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d", operands="wide")(partial(_adaptive_avg, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max, _rank))


@lowers("col2im")
def _fold(
    x: Array, /, output_size: Ints, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints, *, like: Like
) -> Array:
    sizes = (each(sizes, 2) for sizes in (output_size, kernel_size, dilation, padding, stride))
    rows, columns = (
        np.arange(size)[:, None] * spread + np.arange(0, length + 2 * gap - (size - 1) * spread, step) - gap
        for length, size, spread, gap, step in zip(*sizes, strict=True)
    )
    rows, columns = np.broadcast_arrays(rows[:, None, :, None], columns[None, :, None, :])
    target = jnp.zeros(like.shape, like.dtype).at[..., rows, columns]
    return target.add(x.reshape(*like.shape[:-2], *rows.shape), mode="drop", wrap_negative_indices=False)
