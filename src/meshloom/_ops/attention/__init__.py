"""Attention that never holds the scores of all queries against all keys."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from meshloom._base.counts import checked_count
from meshloom._graph.kernels import call, varying_alike
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Gradients, Operands, Residuals
from meshloom._ops.attention.passes import Backward, Forward


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    causal: bool = True,
    segments: ArrayLike | None = None,
    window: int | None = None,
    scale: float | jax.Array | None = None,
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` for each head, in memory that grows with the tokens and not their square.

    Args:
        q: `[batch, tokens, heads, size]`.
        k: Likewise. With fewer heads, each serves a group of neighbouring query heads. With more tokens, the
            queries are the last of them.
        v: With the tokens and heads of `k`.
        causal: Whether a query sees only the keys up to its own position.
        segments: Integers, `[batch, tokens]`. A query sees only the keys of its own number.
        window: A query sees only the keys fewer than this many positions away.
        scale: By default, one over the square root of `size`.

    Returns:
        An array of the shape and dtype of `q`.

    Example:
        ```python
        q, kv = jnp.ones((2, 6, 4, 8)), jnp.ones((2, 6, 2, 8))
        assert ml.attention(q, kv, kv, window=3).shape == q.shape
        ```
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    _check(q, k, v)
    queries, keys = q.shape[-3], k.shape[-3]
    window = None if window is None else checked_count("window", window)
    if queries > keys and (causal or window):
        raise ValueError(
            f"With causal=True or a window the queries are the last tokens of the keys, but there are {queries} "
            f"queries and {keys} keys. For attention to another sequence, pass causal=False."
        )
    if not q.size:
        return q
    band = Band(0 if causal else window and 1 - window, window and window - 1)
    if isinstance(scale, jax.Array):
        q, scale = (q * scale).astype(q.dtype), 1.0
    ids = [] if segments is None else [_checked_segments(jnp.asarray(segments), q, k)] * 2
    forward = Forward(band.shifted(keys - queries), 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale))
    attend, sharding = (lambda operands: _attend(forward, operands)), jax.typeof(q).sharding
    if axes := sharding.mesh.explicit_axes:
        # Under a caller's own `jit`, XLA's partitioner is left to split the blocks.
        attend = jax.sharding.auto_axes(attend, axes=axes, out_sharding=sharding.spec)
    return attend(Operands(*varying_alike(q, k, v, *ids)))


def tree_attention(q: jax.Array, k: jax.Array, v: jax.Array, reach: jax.Array) -> jax.Array:
    """Causal attention among texts that share their openings, laid out as a tree is walked depth first.

    `reach` is `[batch, tokens]`: for each token, the index of the last one that sees it.
    """
    index = jax.lax.broadcasted_iota(np.int32, reach.shape, reach.ndim - 1)
    forward = Forward(Band(0, nested=True), 1 / math.sqrt(q.shape[-1]))
    return _attend(forward, Operands(*varying_alike(q, k, v, index, reach.astype(np.int32))))


def band_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, band: Band, scale: float, own: jax.Array | None, other: jax.Array | None
) -> jax.Array:
    """Within any band, where the queries' segments are `own` and the keys' `other`. Each query must see a key."""
    segments = [] if own is None or other is None else [own, other]
    return _attend(Forward(band, scale), Operands(*varying_alike(q, k, v, *segments)))


def _check(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    fits = 3 <= q.ndim == k.ndim and k.shape == v.shape and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
    if not fits or not all(k.shape[-3:]) or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"attention takes [batch, tokens, heads, size], not q {list(q.shape)}, k {list(k.shape)} and "
            f"v {list(v.shape)}. k and v have one shape, with the batch and size of q, and heads that divide its heads."
        )
    if not q.dtype == k.dtype == v.dtype or not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(f"q, k and v must be floats of one dtype, not {q.dtype}, {k.dtype} and {v.dtype}. Cast them.")


def _checked_segments(segments: jax.Array, q: jax.Array, k: jax.Array) -> jax.Array:
    if segments.shape != q.shape[:-2] or segments.shape != k.shape[:-2] or segments.dtype.kind not in "iub":
        raise ValueError(
            f"segments must be integers of [batch, tokens], the same for q {list(q.shape)} and k {list(k.shape)}, "
            f"not {segments.dtype}{list(segments.shape)}."
        )
    return segments.astype(np.int32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(forward: Forward, operands: Operands) -> jax.Array:
    return call(forward, *operands.arrays())[0]


def _attend_and_keep(forward: Forward, operands: Operands) -> tuple[jax.Array, tuple[Operands, jax.Array, jax.Array]]:
    out, total = (checkpoint_name(x, "attention") for x in call(forward, *operands.arrays()))
    return out, (operands, out, total)


def _pull_back(forward: Forward, kept: tuple[Operands, jax.Array, jax.Array], cotangent: jax.Array) -> tuple[Operands]:
    operands, out, total = kept
    backward = Backward(forward.band, forward.scale, precision=forward.precision)
    gradients = Gradients(*call(backward, *Residuals(out, total, cotangent), *operands.arrays()))
    return (Operands(*(gradient.astype(out.dtype) for gradient in gradients)),)


_attend.defvjp(_attend_and_keep, _pull_back)
