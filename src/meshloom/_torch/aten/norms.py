"""Normalization, in at least 32 bits."""

import math

import jax.numpy as jnp
from jax import Array, lax

from meshloom._torch.aten.reductions import vector_norm
from meshloom._torch.table import Ints, lowers, widened

_STATISTICS = ("running_mean", "running_var")


def _moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * jnp.broadcast_to(widened(weight), x.shape)
    return x if bias is None else x + jnp.broadcast_to(widened(bias), x.shape)


def _by_channel(vector: Array | None, x: Array) -> Array | None:
    return None if vector is None else widened(vector).reshape(-1, *[1] * (x.ndim - 2))


@lowers("native_layer_norm")
def _native_layer_norm(
    x: Array, /, normalized_shape: Ints, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    mean, variance = _moments(x := widened(x), tuple(range(-len(normalized_shape), 0)))
    scale = lax.rsqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), *lax.stop_gradient((mean, scale))


@lowers("layer_norm")
def _layer_norm(
    x: Array, /, normalized_shape: Ints, weight: Array | None, bias: Array | None, eps: float, cudnn_enable: bool
) -> Array:
    return _native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@lowers("rms_norm")
def _rms_norm(x: Array, /, normalized_shape: Ints, weight: Array | None, eps: float | None) -> Array:
    squares = jnp.square(x := widened(x)).mean(tuple(range(-len(normalized_shape), 0)), keepdims=True)
    return _affine(x * lax.rsqrt(squares + (jnp.finfo(x.dtype).eps if eps is None else eps)), weight, None)


@lowers("native_group_norm")
def _native_group_norm(
    x: Array, /, weight: Array | None, bias: Array | None, group: int, eps: float, N: int = 0, C: int = 0, HxW: int = 0
) -> tuple[Array, Array, Array]:
    """The last three repeat the sizes of `x`."""
    groups = widened(x).reshape(len(x), group, x.shape[1] // group, *x.shape[2:])
    mean, variance = _moments(groups, tuple(range(2, groups.ndim)))
    scale = lax.rsqrt(variance + eps)
    y = _affine(((groups - mean) * scale).reshape(x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return y, mean.reshape(len(x), group), scale.reshape(len(x), group)


lowers("group_norm")(
    lambda x, /, num_groups, weight, bias, eps, cudnn_enabled: _native_group_norm(x, weight, bias, num_groups, eps)[0]
)


def _normalized(
    x: Array,
    axes: Ints | None,
    affine: tuple[Array | None, ...],
    running: tuple[Array | None, ...],
    rate: float,
    eps: float,
) -> tuple[Array | None, ...]:
    """The result and the running statistics. With no `axes` to measure over, it uses those."""
    x = widened(x)
    mean, variance = _moments(x, axes) if axes else (_by_channel(vector, x) for vector in running)
    assert mean is not None and variance is not None
    y = _affine((x - mean) * lax.rsqrt(variance + eps), *(_by_channel(vector, x) for vector in affine))
    if not axes or not x.size:
        return y, *running
    count = math.prod(x.shape[axis] for axis in axes)
    measured = lax.stop_gradient((mean, variance * count / (count - 1)))
    return y, *(
        None if old is None else (1 - rate) * widened(old) + rate * new.mean(0).ravel()
        for old, new in zip(running, measured, strict=True)
    )


@lowers("batch_norm", writes=_STATISTICS)
def _batch_norm(
    x: Array,
    /,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Array | None, ...]:
    axes = (0, *range(2, x.ndim)) if training else None
    return _normalized(x, axes, (weight, bias), (running_mean, running_var), momentum, eps)


@lowers("instance_norm", writes=_STATISTICS)
def _instance_norm(
    x: Array,
    /,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Array | None, ...]:
    axes = tuple(range(2, x.ndim)) if use_input_stats else None
    return _normalized(x, axes, (weight, bias), (running_mean, running_var), momentum, eps)


@lowers("_weight_norm", operands="wide")
def _weight_norm(v: Array, /, g: Array, dim: int) -> Array:
    others = tuple(axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim)
    return v * (g / (vector_norm(v, 2, others, True) if others else jnp.abs(v)))
