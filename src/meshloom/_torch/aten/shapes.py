"""Views, copies, joins, padding and new tensors."""

from itertools import accumulate
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshloom._torch.table import Ints, Like, Number, axis_of, lowers

RESHAPES = """
    reshape view view_as reshape_as _unsafe_view _reshape_alias view_copy flatten unflatten ravel squeeze unsqueeze
    squeeze_copy unsqueeze_copy contiguous clone alias alias_copy lift_fresh lift_fresh_copy resolve_conj resolve_neg
    to _to_copy type_as
"""
"""These keep the order of the elements, so the result's shape and type say all."""
EXPANSIONS = "expand expand_as expand_copy broadcast_to"


@lowers("reshape")
def _reshape(x: Array, /, *, like: Like) -> Array:
    x = x.reshape(like.shape)
    return x != 0 if like.dtype == bool != x.dtype else x


lowers("expand")(lambda x, /, *, like: jnp.broadcast_to(x, like.shape))
lowers("detach")(lambda x, /: lax.stop_gradient(x))
lowers("copy")(lambda x, /, src, *, like: jnp.broadcast_to(src, like.shape))
lowers("t t_copy numpy_T")(lambda x, /: x.T)
lowers("mT")(lambda x, /: x.mT if x.ndim else x)
lowers("permute permute_copy")(lambda x, /, dims: jnp.transpose(x, dims))
lowers("transpose transpose_copy")(lambda x, /, dim0, dim1: jnp.swapaxes(x, dim0, dim1) if x.ndim else x)
lowers("flip")(lambda x, /, dims: jnp.flip(x, dims) if x.ndim else x)
lowers("repeat")(lambda x, /, repeats: jnp.tile(x, repeats))
lowers("tril")(lambda x, /, diagonal: jnp.tril(x, diagonal))
lowers("triu")(lambda x, /, diagonal: jnp.triu(x, diagonal))
lowers("diagonal diagonal_copy")(lambda x, /, offset, dim1, dim2: jnp.diagonal(x, offset, dim1, dim2))
lowers("stack", operands="result")(lambda tensors, /, dim: jnp.stack(tensors, dim))
lowers("unbind unbind_copy")(lambda x, /, dim: jnp.unstack(x, axis=dim))
lowers("select select_copy")(lambda x, /, dim, index: lax.index_in_dim(x, index, axis_of(dim, x), keepdims=False))


@lowers("view.dtype")
def _bitcast(x: Array, /, *, like: Like) -> Array:
    return x.view(like.dtype)


@lowers("roll")
def _roll(x: Array, /, shifts: Ints, dims: Ints) -> Array:
    return jnp.roll(x, shifts, dims or None) if x.size else x


@lowers("cat concat concatenate", operands="result")
def _cat(tensors: tuple[Array, ...], /, dim: int, *, like: Like) -> Array:
    """PyTorch skips an empty vector, whatever the others' shapes."""
    kept = [x for x in tensors if x.size]
    return jnp.concatenate(kept, dim) if kept else jnp.zeros(like.shape, like.dtype)


def span(x: Any, dim: int, start: int | None, end: int | None, step: int = 1) -> tuple[int, int, int]:
    first, stop, _ = slice(start, end, step).indices(x.shape[dim])
    return first, max(first, stop), step


@lowers("slice slice_copy")
def _slice(x: Array, /, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return lax.slice_in_dim(x, *span(x, dim, start, end, step), axis=axis_of(dim, x))


@lowers("slice_scatter", operands="result")
def slice_scatter(x: Array, /, src: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    first, stop, _ = span(x, dim := axis_of(dim, x), start, end, step)
    if step > 1:
        return x.at[(*[slice(None)] * dim, slice(first, stop, step))].set(src)
    parts = lax.slice_in_dim(x, 0, first, axis=dim), src, lax.slice_in_dim(x, stop, None, axis=dim)
    return jnp.concatenate([part for part in parts if part.shape[dim]] or [x], dim)


@lowers("select_scatter", operands="result")
def select_scatter(x: Array, /, src: Array, dim: int, index: int) -> Array:
    index %= x.shape[dim]
    return slice_scatter(x, jnp.expand_dims(src, dim), dim, index, index + 1, 1)


@lowers("diagonal_scatter", operands="result")
def _diagonal_scatter(x: Array, /, src: Array, offset: int, dim1: int, dim2: int) -> Array:
    at = np.arange(src.shape[-1])
    last = jnp.moveaxis(x, (dim1, dim2), (-2, -1)).at[..., at - min(offset, 0), at + max(offset, 0)].set(src)
    return jnp.moveaxis(last, (-2, -1), (dim1, dim2))


@lowers("split_with_sizes split_with_sizes_copy")
def _split_with_sizes(x: Array, /, split_sizes: Ints, dim: int) -> list[Array]:
    return jnp.split(x, list(accumulate(split_sizes[:-1])), dim)


@lowers("split split_copy unsafe_split")
def _split(x: Array, /, split_size: int | Ints, dim: int) -> list[Array]:
    if isinstance(split_size, tuple):
        return _split_with_sizes(x, split_size, dim)
    return jnp.split(x, list(range(split_size, x.shape[dim], split_size or 1)), dim)


@lowers("chunk unsafe_chunk")
def _chunk(x: Array, /, chunks: int, dim: int) -> list[Array]:
    return _split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


@lowers("unfold unfold_copy")
def _unfold(x: Array, /, dimension: int, size: int, step: int, *, like: Like) -> Array:
    if not x.ndim:
        return jnp.broadcast_to(x, like.shape)
    dim = axis_of(dimension, x)
    return jnp.moveaxis(jnp.take(x, np.arange(like.shape[dim])[:, None] * step + np.arange(size), dim), dim + 1, -1)


@lowers("as_strided as_strided_copy")
def _as_strided(
    x: Array, /, size: Ints, stride: Ints, storage_offset: int | None, *, strides: tuple[Ints, int]
) -> Array:
    """`strides` has those of `x` itself, and its offset."""

    def addresses(shape: Ints, steps: Ints, offset: int) -> np.ndarray:
        along = (index * step for index, step in zip(np.indices(shape, sparse=True), steps, strict=True))
        return np.broadcast_to(sum(along, np.int64(offset)), shape).ravel()

    own = addresses(x.shape, *strides)
    wanted = addresses(size, stride, strides[1] if storage_offset is None else storage_offset)
    if not np.isin(wanted, own).all() or len(np.unique(own)) < len(own):
        raise ValueError("as_strided reads memory outside its tensor, or an expanded one; use unfold or indexing")
    order = np.argsort(own)
    return x.ravel()[order[np.searchsorted(own[order], wanted)].reshape(size)]


@lowers("pad")
def _pad(x: Array, /, pad: Ints, mode: str = "constant", value: float | None = None) -> Array:
    gaps = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0).astype(x.dtype), [(*gap, 0) for gap in gaps])
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in gaps]
    more, zero = [(max(low, 0), max(high, 0)) for low, high in gaps], jnp.zeros((), x.dtype)
    if mode == "circular":
        return jnp.pad(lax.pad(x, zero, cuts), more, "wrap")
    return lax.pad(jnp.pad(x, more, "reflect" if mode == "reflect" else "edge"), zero, cuts)


lowers("constant_pad_nd")(lambda x, /, pad, value: _pad(x, pad, "constant", value))
lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, /, padding: _pad(x, padding, "reflect"))
lowers("replication_pad1d replication_pad2d replication_pad3d")(lambda x, /, padding: _pad(x, padding, "replicate"))

ONLY_SHAPES = """
    zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted ones
    ones_like new_ones full full_like new_full fill rand_like randn_like randint_like uniform normal_functional
    exponential copy
"""
"""These read no value of their first argument."""


def _filled(like: Like, value: Number) -> Array:
    return jnp.broadcast_to(jnp.asarray(value).astype(like.dtype), like.shape)


@lowers("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(_: Any, /, size: Any = None, stride: Any = None, physical_layout: Any = None, *, like: Like) -> Array:
    return _filled(like, 0)


lowers("ones ones_like new_ones")(lambda _, /, size=None, *, like: _filled(like, 1))
lowers("full full_like new_full")(lambda _, /, fill_value, size=None, *, like: _filled(like, fill_value))
lowers("fill")(lambda _, /, value, *, like: _filled(like, value))
lowers("scalar_tensor")(lambda value, /, *, like: _filled(like, value))
lowers("eye")(lambda _, /, m=None, *, like: jnp.eye(like.shape[0], like.shape[1], dtype=like.dtype))


@lowers("arange")
def _arange(start: float, /, end: float | None = None, step: float = 1, *, like: Like) -> Array:
    start = 0 if end is None else start
    if jnp.issubdtype(like.dtype, jnp.integer):
        return lax.iota(like.dtype, like.shape[0]) * int(step) + int(start)
    return jnp.asarray(start + step * np.arange(like.shape[0], dtype=np.float64), like.dtype)
