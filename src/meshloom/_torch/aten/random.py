"""Random operations. They have PyTorch's distributions, and JAX's bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from meshloom._torch.table import KEPT, Ints, Like, Number, lowers, wide


def _kept(key: Array, rate: float, shape: Ints) -> Array:
    return checkpoint_name(jax.random.bernoulli(key, jnp.float32(1 - rate), shape), KEPT)


def dropped(x: Array, rate: float, key: Array | None) -> Array:
    return x if key is None else jnp.where(_kept(key, rate, x.shape), x * (1 / (1 - rate) if rate < 1 else 0), 0)


@lowers("dropout", operands="wide", draws=lambda arguments: arguments["train"] and arguments["p"])
def _dropout(x: Array, /, p: float, train: bool, *, key: Array | None) -> Array:
    return dropped(x, p, key)


@lowers("native_dropout", operands="wide", draws=lambda arguments: arguments["train"] is not False)
def _native_dropout(x: Array, /, p: float, train: bool | None, *, key: Array | None) -> tuple[Array, Array]:
    return dropped(x, p, key), jnp.ones(x.shape, bool) if key is None else _kept(key, p, x.shape)


@lowers("rand rand_like uniform")
def _uniform(_: Any, /, to: float = 1, *, like: Like, key: Array, **limits: float) -> Array:
    """The lower limit's name is `from`."""
    return jax.random.uniform(key, like.shape, like.dtype, limits.get("from", 0), to)


@lowers("randn randn_like normal_functional")
def _gaussian(_: Any, /, mean: Number = 0, std: Number = 1, *, like: Like, key: Array) -> Array:
    return jax.lax.stop_gradient(mean + std * jax.random.normal(key, like.shape, wide(like.dtype)))


lowers("normal")(lambda mean, /, std, size=None, *, like, key: _gaussian(None, mean, std, like=like, key=key))
lowers("exponential")(lambda _, /, lambd, *, like, key: jax.random.exponential(key, like.shape) / lambd)
lowers("bernoulli")(lambda x, /, p=None, *, key: jax.random.uniform(key, x.shape) < (x if p is None else p))
lowers("randperm")(lambda count, /, *, key: jax.random.permutation(key, count))
lowers("randint_like")(lambda _, /, high, low=0, *, like, key: jax.random.randint(key, like.shape, low, high))


@lowers("randint")
def _randint(first: int, /, size: Ints, high: int | None = None, *, key: Array) -> Array:
    return jax.random.randint(key, size, *((0, first) if high is None else (first, high)))


@lowers("multinomial")
def _multinomial(x: Array, /, num_samples: int, replacement: bool, *, key: Array) -> Array:
    shape = num_samples, *x.shape[:-1]
    return jnp.moveaxis(jax.random.categorical(key, jnp.log(x), shape=shape, replace=replacement), 0, -1)
