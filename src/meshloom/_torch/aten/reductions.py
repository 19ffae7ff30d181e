"""Sums, extremes, norms, running totals, sorting and Fourier transforms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshloom._torch.aten.pointwise import absolute
from meshloom._torch.table import Ints, Like, axis_of, is_inexact, lowers, widened

Dims = int | Ints | None
summing = partial(lowers, operands="wide")


def _axes(dim: Dims, x: Array) -> Ints:
    """No dimensions means all."""
    if dim is None or dim == () or not x.ndim:
        return tuple(range(x.ndim))
    return (axis_of(dim, x),) if isinstance(dim, int) else tuple(axis_of(each, x) for each in dim)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, /, dim=None, keepdim=False: function(x, axis=_axes(dim, x), keepdims=keepdim)


def _on_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function along one dimension, which PyTorch also applies to a scalar."""

    def apply(x: Array, dim: int, *others: Any) -> Any:
        if x.ndim:
            return function(x, axis_of(dim, x), *others)
        return jax.tree.map(lambda result: result.reshape(()), function(x[None], 0, *others))

    return apply


for _name in ("sum", "mean", "prod", "amax", "amin"):
    summing(_name)(_reduction(getattr(jnp, _name)))
summing("logsumexp")(_reduction(jax.nn.logsumexp))
lowers("aminmax")(lambda x, /, dim, keepdim: [_reduction(each)(x, dim, keepdim) for each in (jnp.amin, jnp.amax)])
lowers("max")(lambda x, /: x.max())
lowers("min")(lambda x, /: x.min())
# For these two, no dimensions means none.
lowers("any")(lambda x, /, dim=None, keepdim=False: x != 0 if dim == () else _reduction(jnp.any)(x, dim, keepdim))
lowers("all")(lambda x, /, dim=None, keepdim=False: x != 0 if dim == () else _reduction(jnp.all)(x, dim, keepdim))
lowers("argmax")(lambda x, /, dim, keepdim: jnp.argmax(x, dim if x.ndim else None, keepdims=keepdim))
lowers("argmin")(lambda x, /, dim, keepdim: jnp.argmin(x, dim if x.ndim else None, keepdims=keepdim))


def _picked(x: Array, index: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The gradient goes to that element alone, even among equals."""
    values = jnp.take_along_axis(x, index, dim)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@_on_vectors
def _extreme(x: Array, dim: int, find: Callable[..., Array], keepdim: bool) -> tuple[Array, Array]:
    return _picked(x, find(x, dim, keepdims=True), dim, keepdim)


lowers("max")(lambda x, /, dim, keepdim: _extreme(x, dim, jnp.argmax, keepdim))
lowers("min")(lambda x, /, dim, keepdim: _extreme(x, dim, jnp.argmin, keepdim))


def root(squares: Array, power: float = 2) -> Array:
    """Its slope at zero is taken to be zero."""
    positive = jnp.where(squares == 0, 1, squares)
    return jnp.where(squares == 0, 0, jnp.sqrt(positive) if power == 2 else positive ** (1 / power))


@lowers("var")
def _var(
    x: Array, /, dim: Dims = None, unbiased: bool = True, correction: float | None = None, keepdim: bool = False
) -> Array:
    x, axes = widened(x), _axes(dim, x)
    count = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
    return jnp.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim) / max(count, 0)


@lowers("std")
def _std(
    x: Array, /, dim: Dims = None, unbiased: bool = True, correction: float | None = None, keepdim: bool = False
) -> Array:
    return root(_var(x, dim, unbiased, correction, keepdim))


def _with_mean(spread: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda x, /, dim=None, unbiased=True, correction=None, keepdim=False: (
        spread(x, dim, unbiased, correction, keepdim),
        widened(x).mean(_axes(dim, x), keepdims=keepdim),
    )


lowers("var_mean")(_with_mean(_var))
lowers("std_mean")(_with_mean(_std))


@lowers("linalg_vector_norm")
def vector_norm(x: Array, /, ord: float, dim: Dims, keepdim: bool = False) -> Array:
    over: dict[str, Any] = {"axis": _axes(dim, x), "keepdims": keepdim}
    x = widened(x)
    if ord == 2 and not jnp.iscomplexobj(x):
        return root(jnp.square(x).sum(**over))
    x = absolute(x)
    if ord == 0:
        return (x != 0).sum(**over)
    if math.isinf(ord):
        return x.max(**over, initial=0) if ord > 0 else x.min(**over)
    powers = jnp.where(x == 0, 0 if ord > 0 else jnp.inf, jnp.where(x == 0, 1, x) ** ord)
    return root(powers.sum(**over), ord)


lowers("norm")(lambda x, /, p, dim=None, keepdim=False: vector_norm(x, 2 if p is None else p, dim, keepdim))
lowers("cdist _cdist_forward")(
    lambda x, /, x2, p, compute_mode: vector_norm(x[..., :, None, :] - x2[..., None, :, :], p, -1)
)


@lowers("_pdist_forward")
def _pdist(x: Array, /, p: float) -> Array:
    first, second = jnp.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)


def _along(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, /, dim, half_to_float=False: _on_vectors(function)(x, dim) if x.size else x


summing("softmax _softmax")(_along(jax.nn.softmax))
summing("log_softmax _log_softmax")(_along(jax.nn.log_softmax))
summing("_safe_softmax")(_along(lambda x, dim: jax.nn.softmax(x, dim, where=x != -jnp.inf)))
summing("cumsum")(_along(jnp.cumsum))
summing("cumprod")(_along(jnp.cumprod))
summing("logcumsumexp")(_along(lax.cumlogsumexp))


@lowers("diff", operands="result")
def _diff(x: Array, /, n: int, dim: int, prepend: Array | None, append: Array | None) -> Array:
    return jnp.diff(x, n, dim, prepend, append)


@_on_vectors
def _running_extreme(x: Array, dim: int, run: Callable[..., Array]) -> tuple[Array, Array]:
    is_record = (x == run(lax.stop_gradient(x), dim)) | jnp.isnan(x)
    return _picked(
        x, lax.cummax(jnp.where(is_record, lax.broadcasted_iota(jnp.int32, x.shape, dim), 0), dim), dim, True
    )


lowers("cummax")(lambda x, /, dim: _running_extreme(x, dim, lax.cummax))
lowers("cummin")(lambda x, /, dim: _running_extreme(x, dim, lax.cummin))


@_on_vectors
def _sorted(x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    return _picked(x, jnp.argsort(lax.stop_gradient(x), dim, descending=descending), dim, True)


lowers("sort")(lambda x, /, dim, descending, stable=None: _sorted(x, dim, descending))
lowers("argsort")(lambda x, /, dim, descending, stable=None: _sorted(x, dim, descending)[1])


@_on_vectors
def _top(x: Array, dim: int, k: int, largest: bool) -> tuple[Array, Array]:
    scores = lax.stop_gradient(x if largest else -x if is_inexact(x) else ~x)
    return _picked(x, lax.top_k(scores, k, axis=dim)[1], dim, True)


lowers("topk")(lambda x, /, k, dim, largest, sorted: _top(x, dim, k, largest))


@_on_vectors
def _kth(x: Array, dim: int, k: int | None, keepdim: bool) -> tuple[Array, Array]:
    """With no `k`, the lower median, or any NaN."""
    order = _sorted(x, dim, False)[1]
    index = lax.index_in_dim(order, (x.shape[dim] - 1) // 2 if k is None else k - 1, dim)
    if k is None:
        index = jnp.where(jnp.isnan(x).any(dim, keepdims=True), jnp.isnan(x).argmax(dim, keepdims=True), index)
    return _picked(x, index, dim, keepdim)


lowers("kthvalue")(lambda x, /, k, dim, keepdim: _kth(x, dim, k, keepdim))
lowers("median")(lambda x, /, dim, keepdim: _kth(x, dim, None, keepdim))


def _scaled(x: Array, count: int, normalization: int) -> Array:
    return x / count ** (normalization / 2) if normalization else x


@lowers("_fft_r2c")
def _real_fft(x: Array, /, dim: Ints, normalization: int, onesided: bool) -> Array:
    transformed = (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dim)
    return _scaled(transformed, math.prod(x.shape[axis] for axis in dim), normalization)


@lowers("_fft_c2c")
def _complex_fft(x: Array, /, dim: Ints, normalization: int, forward: bool) -> Array:
    transformed = jnp.fft.fftn(x, axes=dim) if forward else jnp.fft.ifftn(x, axes=dim, norm="forward")
    return _scaled(transformed, math.prod(x.shape[axis] for axis in dim), normalization)


@lowers("_fft_c2r")
def _inverse_real_fft(x: Array, /, dim: Ints, normalization: int, last_dim_size: int, *, like: Like) -> Array:
    sizes = [like.shape[axis] for axis in dim]
    return _scaled(jnp.fft.irfftn(x, sizes, dim, norm="forward"), math.prod(sizes), normalization)
