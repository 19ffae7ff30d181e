"""Losses. A class that is out of range, where PyTorch would raise, makes the loss NaN."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshloom._ops import head
from meshloom._torch.aten.pointwise import absolute
from meshloom._torch.table import carrying, is_inexact, lowers, widened

NONE, MEAN, SUM = range(3)
elementwise = partial(lowers, operands="wide")


def _reduced(losses: Array, reduction: int, count: Array | None = None) -> Array:
    if reduction == MEAN:
        # With nothing to count, the loss is NaN and the gradient zero.
        count = jnp.asarray(losses.size if count is None else count, losses.dtype)
        return losses.sum() / jnp.where(count == 0, 1, count) + jnp.where(count == 0, jnp.nan, 0)
    return losses.sum() if reduction == SUM else losses


def _strays(target: Array, classes: int, ignore_index: int) -> Array:
    return jnp.where((target != ignore_index) & ((target < 0) | (target >= classes)), jnp.nan, 0)


@lowers("nll_loss_nd nll_loss nll_loss2d")
def _nll_loss(
    x: Array, /, target: Array, weight: Array | None, reduction: int, ignore_index: int, smoothing: float = 0
) -> Array:
    x = jnp.moveaxis(widened(x), min(x.ndim - 1, 1), -1)
    classes, target = x.shape[-1], target.reshape(x.shape[:-1])
    counted = target != ignore_index
    # A comparison, not a gather: it fuses into the sum, and splits with the classes.
    is_target = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == target[..., None]
    x = x if weight is None else x * weight
    losses = -jnp.where(is_target, x, 0).sum(-1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * x.mean(-1)
    counts = counted if weight is None else jnp.where(is_target & counted[..., None], weight, 0)
    return _reduced(jnp.where(counted, losses, 0) + _strays(target, classes, ignore_index), reduction, counts.sum())


@lowers("cross_entropy_loss")
def _cross_entropy(
    x: Array, /, target: Array, weight: Array | None, reduction: int, ignore_index: int, label_smoothing: float
) -> Array:
    axis = min(x.ndim - 1, 1)
    logs = jax.nn.log_softmax(widened(x), axis)
    if not is_inexact(target):
        return _nll_loss(logs, target, weight, reduction, ignore_index, label_smoothing)
    terms = jnp.moveaxis(logs * (target * (1 - label_smoothing) + label_smoothing / x.shape[axis]), axis, -1)
    return _reduced(-(terms if weight is None else terms * weight).sum(-1), reduction)


def head_loss(
    x: Array,
    /,
    weight: Array,
    bias: Array | None,
    target: Array,
    reduction: int,
    ignore_index: int,
    squash: Callable[[Array], Array] | None,
) -> Array:
    """The cross-entropy of `squash(x @ weight.T + bias)`, with only a chunk of those logits alive at a time."""
    x = x.reshape(x.shape[0] if x.ndim > 2 else 1, math.prod(x.shape[x.ndim > 2 : -1]), x.shape[-1])
    given = target.reshape(x.shape[:2])
    targets, strays = jnp.where(given == ignore_index, -1, given), _strays(given, len(weight), ignore_index)
    count = (given != ignore_index).sum()
    if bias is not None or squash is not None:
        losses = head.adjusted_losses(x, weight, bias, targets, squash)
    elif reduction == NONE:
        losses = -head.log_probs(x, weight, targets)
    else:
        return _reduced(head.total_loss(x, weight, targets) + strays.sum(), reduction, count)
    losses += strays
    return losses.reshape(target.shape) if reduction == NONE else _reduced(losses, reduction, count)


elementwise("mse_loss")(lambda x, /, target, reduction: _reduced(jnp.square(x - target), reduction))


@elementwise("smooth_l1_loss")
def _smooth_l1(x: Array, /, target: Array, reduction: int, beta: float) -> Array:
    gap = absolute(x - target)
    return _reduced(jnp.where(gap < beta, 0.5 * gap**2 / beta, gap - 0.5 * beta) if beta else gap, reduction)


elementwise("huber_loss")(lambda x, /, target, reduction, delta: delta * _smooth_l1(x, target, reduction, delta))


@elementwise("binary_cross_entropy")
def _binary(x: Array, /, target: Array, weight: Array | None, reduction: int) -> Array:
    """PyTorch bounds the logarithms in the loss, and the divisor in the gradient."""
    p, t = lax.stop_gradient((x, target))
    yes, no = jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)
    losses = carrying(-t * yes - (1 - t) * no, x * ((p - t) / jnp.maximum(p * (1 - p), 1e-12)) + target * (no - yes))
    return _reduced(losses if weight is None else losses * weight, reduction)


@elementwise("binary_cross_entropy_with_logits")
def _binary_with_logits(
    x: Array, /, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int
) -> Array:
    surprise = -jax.nn.log_sigmoid(x)
    losses = (1 - target) * x + (surprise if pos_weight is None else surprise * ((pos_weight - 1) * target + 1))
    return _reduced(losses if weight is None else losses * weight, reduction)
