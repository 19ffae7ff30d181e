"""Look-ups and scatters. Where PyTorch would raise for an index out of range, a float that is read is NaN."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshloom._torch.table import Like, Number, axis_of, carrying, is_inexact, lowers, widened

Indices = tuple[Array | None, ...]
_SUM, _MEAN, _MAX = range(3)


def _subscript(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _along(dim: int, x: Array, index: Array) -> tuple[Any, ...]:
    return (*[slice(None)] * axis_of(dim, x), index)


def _at_each(dim: int, index: Array) -> tuple[Array, ...]:
    """The place of each element of `index`, with that element in dimension `dim`."""
    places = jnp.indices(index.shape, sparse=True)
    return tuple(index if axis == dim else place for axis, place in enumerate(places))


def _set(x: Array, where: Any, values: Number) -> Array:
    """Of several values for one place, each gets the gradient, as in PyTorch."""
    values = jnp.asarray(values).astype(x.dtype)
    result = lax.stop_gradient(x).at[where].set(lax.stop_gradient(values))
    if not is_inexact(x):
        return result
    return carrying(result, jnp.where(jnp.zeros(x.shape, bool).at[where].set(True), 0, x).at[where].add(values))


def _add(x: Array, where: Any, values: Number) -> Array:
    values = jnp.asarray(values).astype(x.dtype)
    return x.at[where].max(values) if x.dtype == bool else x.at[where].add(values)


@lowers("index")
def _index(x: Array, /, indices: Indices) -> Array:
    return x.at[_subscript(indices)].get(mode="fill")


@lowers("index_select")
def _index_select(x: Array, /, dim: int, index: Array, *, like: Like) -> Array:
    return jnp.take(jnp.atleast_1d(x), index.ravel(), dim).reshape(like.shape)


lowers("take")(lambda x, /, index: jnp.take(x.ravel(), index))


@lowers("gather")
def _gather(x: Array, /, dim: int, index: Array, sparse_grad: bool, *, like: Like) -> Array:
    if not index.size:
        return jnp.zeros(like.shape, like.dtype)
    x, index, dim = jnp.atleast_1d(x), jnp.atleast_1d(index), axis_of(dim, x)
    part = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    return jnp.take_along_axis(part, index, dim).reshape(like.shape)


def puts_by_mask(x: Any, indices: tuple[Any, ...], values: Any) -> bool:
    """Whether one mask chooses the places, and all get the same value, so that no shape depends on the data."""
    masks = [index for index in indices if index is not None]
    if len(masks) != 1:
        return False
    rest = len(x.shape) - (len(indices) - 1) - len(masks[0].shape)
    return indices[-1] is not None and math.prod(values.shape[: max(len(values.shape) - rest, 0)]) == 1


@lowers("index_put")
def _index_put(x: Array, /, indices: Indices, values: Array, accumulate: bool) -> Array:
    if (mask := indices[-1]) is not None and mask.dtype == bool:
        rest = x.ndim - (len(indices) - 1) - mask.ndim
        values = values.reshape(values.shape[max(values.ndim - rest, 0) :]).astype(x.dtype)
        return jnp.where(mask.reshape(*mask.shape, *[1] * rest), x + values if accumulate else values, x)
    return (_add if accumulate else _set)(x, _subscript(indices), values)


def _rows_at(x: Array, dim: int, index: Array, source: Array) -> tuple[Array, Any, Array]:
    x = jnp.atleast_1d(x)
    return x, _along(dim, x, index.ravel()), jnp.atleast_1d(source)


@lowers("index_add")
def _index_add(x: Array, /, dim: int, index: Array, source: Array, alpha: float) -> Array:
    return _add(*_rows_at(x, dim, index, source if alpha == 1 else source * alpha)).reshape(x.shape)


@lowers("index_copy")
def _index_copy(x: Array, /, dim: int, index: Array, source: Array) -> Array:
    return _set(*_rows_at(x, dim, index, source)).reshape(x.shape)


@lowers("index_fill")
def _index_fill(x: Array, /, dim: int, index: Array, value: Number) -> Array:
    dim = axis_of(dim, x)
    is_filled = jnp.zeros(jnp.atleast_1d(x).shape[dim], bool).at[index].set(True)
    return jnp.where(
        is_filled.reshape((-1, *[1] * (x.ndim - dim - 1))[: x.ndim]), jnp.asarray(value).astype(x.dtype), x
    )


@lowers("max_unpool2d max_unpool3d")
def _max_unpool(
    x: Array, /, indices: Array, output_size: tuple[int, ...], stride: Any = None, padding: Any = None, *, like: Like
) -> Array:
    x, indices, zeros = (
        lax.collapse(y, x.ndim - len(output_size)) for y in (x, indices, jnp.zeros(like.shape, x.dtype))
    )
    return _set(zeros, _at_each(x.ndim - 1, indices), x).reshape(like.shape)


@lowers("index_reduce")
def _index_reduce(x: Array, /, dim: int, index: Array, source: Array, reduce: str, include_self: bool) -> Array:
    return _reduce(*_rows_at(x, dim, index, source), reduce, include_self).reshape(x.shape)


def _elements_at(x: Array, dim: int, index: Array, source: Number) -> tuple[Array, Any, Array]:
    x, index = jnp.atleast_1d(x), jnp.atleast_1d(index)
    if not index.size:
        index = index.reshape([0] * x.ndim)
    if not jnp.ndim(source):
        return x, _at_each(axis_of(dim, x), index), jnp.broadcast_to(jnp.asarray(source).astype(x.dtype), index.shape)
    return x, _at_each(axis_of(dim, x), index), jnp.asarray(source)[tuple(map(slice, index.shape))]


@lowers("scatter")
def _scatter(
    x: Array, /, dim: int, index: Array, src: Array | None = None, value: float = 0, reduce: str | None = None
) -> Array:
    operands = _elements_at(x, dim, index, value if src is None else src)
    if reduce == "multiply":
        return _reduce(*operands, "prod", True).reshape(x.shape)
    return (_add if reduce else _set)(*operands).reshape(x.shape)


@lowers("scatter_add")
def _scatter_add(x: Array, /, dim: int, index: Array, src: Array) -> Array:
    return _scatter(x, dim, index, src, reduce="add")


@lowers("scatter_reduce")
def _scatter_reduce(x: Array, /, dim: int, index: Array, src: Array, reduce: str, include_self: bool) -> Array:
    return _reduce(*_elements_at(x, dim, index, src), reduce, include_self).reshape(x.shape)


def _reduce(x: Array, where: Any, values: Array, how: str, include_self: bool) -> Array:
    counts = jnp.zeros(x.shape, jnp.int32).at[where].add(1)
    counts_self = (counts == 0) | include_self
    if how in ("sum", "mean"):
        total, counts = _add(jnp.where(counts_self, x, 0).astype(x.dtype), where, values), counts + counts_self
        return total if how == "sum" else total / counts if is_inexact(x) else total // counts
    if how == "prod":
        return _product(jnp.where(counts_self, x, 1).astype(x.dtype), where, values)
    own, given = lax.stop_gradient((x, values))
    start = jnp.where(counts_self, own, own.at[where].set(given))
    result = start.at[where].max(given) if how == "amax" else start.at[where].min(given)
    if not is_inexact(x):
        return result
    # Equal winners share the gradient. PyTorch counts an equal `x` among them even where it takes no part.
    wins, others_win = own == result, given == result[where]
    shares = wins.astype(x.dtype).at[where].add(others_win.astype(x.dtype))
    return carrying(
        result, jnp.where(wins & counts_self, x, 0).at[where].add(jnp.where(others_win, values, 0)) / shares
    )


def _product(x: Array, where: Any, values: Array) -> Array:
    """JAX has no gradient for products at repeated places. A factor's is the product of the others."""
    own, given = lax.stop_gradient((x, values))
    factor = jnp.ones_like(own).at[where].multiply(given)
    if not is_inexact(x):
        return own * factor
    is_zero = given == 0
    nonzero, zeros = (
        jnp.where(is_zero, 1, given),
        jnp.zeros(x.shape, jnp.int32).at[where].add(is_zero.astype(jnp.int32)),
    )
    others = jnp.where(zeros[where] == is_zero, own.at[where].multiply(nonzero)[where] / nonzero, 0)
    return carrying(own * factor, (x * factor).at[where].add(values * others))


@lowers("masked_scatter")
def _masked_scatter(x: Array, /, mask: Array, source: Array, *, like: Like) -> Array:
    mask = jnp.broadcast_to(mask, like.shape)
    if not source.size:
        return jnp.broadcast_to(x, like.shape)
    order = jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0)
    return jnp.where(mask, jnp.take(source.ravel(), order).reshape(like.shape), x)


@lowers("one_hot")
def _one_hot(x: Array, /, num_classes: int) -> Array:
    return x[..., None] == lax.broadcasted_iota(x.dtype, (*x.shape, num_classes), x.ndim)


@lowers("embedding")
def _embedding(
    weight: Array, /, indices: Array, padding_idx: int, scale_grad_by_freq: bool, sparse: bool = False
) -> Array:
    rows = weight.at[indices].get(mode="fill", wrap_negative_indices=False)
    if scale_grad_by_freq:
        uses = jnp.zeros(len(weight), rows.dtype).at[indices].add(1)[indices]
        rows = carrying(rows, rows / uses[..., None])
    return rows if padding_idx < 0 else jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@lowers("embedding_bag")
def _embedding_bag(
    weight: Array,
    /,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Array | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    bag_size: int | None = None,
    *,
    like: Like,
) -> tuple[Array, None, None, None]:
    """With `bag_size`, the bags are known to be alike. They are then rows, which a mesh can split."""
    if scale_grad_by_freq:
        raise ValueError("EmbeddingBag's scale_grad_by_freq is not supported; turn it off")
    bags, padding = like.shape[0], -1 if padding_idx is None else padding_idx % len(weight)
    indices = indices.reshape(bags, bag_size) if bag_size else indices.ravel()
    rows, counted = widened(_embedding(weight, indices, -1, False)), (indices != padding)[..., None]
    if per_sample_weights is not None:
        rows *= per_sample_weights.reshape(counted.shape)
    if bag_size:
        total, owners = lambda x: x.sum(1), None
    else:
        owners = jnp.searchsorted(offsets, jnp.arange(indices.size), side="right") - 1
        total = lambda x: jax.ops.segment_sum(x, owners, bags)  # noqa: E731
    if mode == _MAX:
        counted = _first_largest(jnp.where(counted, lax.stop_gradient(rows), -jnp.inf), owners, bags) & counted
    result = total(jnp.where(counted, rows, 0))
    return result / jnp.maximum(total(counted.astype(rows.dtype)), 1) if mode == _MEAN else result, None, None, None


def _first_largest(rows: Array, owners: Array | None, bags: int) -> Array:
    if owners is None:
        return lax.broadcasted_iota(jnp.int32, rows.shape, 1) == rows.argmax(1, keepdims=True)
    number = lax.broadcasted_iota(jnp.int32, rows.shape, 0)
    is_largest = rows == jax.ops.segment_max(rows, owners, bags)[owners]
    return number == jax.ops.segment_min(jnp.where(is_largest, number, len(rows)), owners, bags)[owners]


@lowers("searchsorted")
def _searchsorted(
    bounds: Array, /, self: Number, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    bounds = bounds if sorter is None else jnp.take_along_axis(bounds, sorter, -1)

    def search(bounds: Array, x: Number) -> Array:
        return jnp.searchsorted(bounds, x, side="right" if right or side == "right" else "left")

    return search(bounds, self) if bounds.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(bounds, self)


@lowers("bucketize")
def _bucketize(x: Number, /, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return _searchsorted(boundaries, x, out_int32, right, None, None)


@lowers("histc")
def _histc(x: Array, /, bins: int, min: float, max: float) -> Array:
    x = lax.stop_gradient(x).ravel().astype(jnp.float32)
    low, high = (x.min(), x.max()) if min == max and x.size else (jnp.float32(min), jnp.float32(max))
    low, high = low - (low == high), high + (low == high)
    chosen = jnp.minimum(((x - low) * bins / (high - low)).astype(jnp.int32), bins - 1)
    return (_one_hot(chosen, bins) & ((low <= x) & (x <= high))[:, None]).sum(0)
