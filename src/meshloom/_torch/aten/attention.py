"""Scaled dot-product attention: as written, and by our kernels where its mask is understood."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshloom._ops.attention import band_attention
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import PADDING
from meshloom._torch.aten.random import dropped
from meshloom._torch.table import Like, lowers, wide


@lowers("scaled_dot_product_attention", is_costly=True, draws=lambda arguments: arguments["dropout_p"])
def _attention(
    q: Array,
    /,
    keys: Array,
    value: Array,
    attn_mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    *,
    like: Like,
    key: Array | None,
) -> Array:
    """A query that sees no key gives zeros."""
    q, k, v = (x.astype(like.dtype) for x in (q, keys, value))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = jnp.matmul(q, k.mT, preferred_element_type=wide(q.dtype)) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == bool else scores + attn_mask
    highest = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(scores - jnp.where(highest == -jnp.inf, 0, highest))
    weights = powers / jnp.where(highest == -jnp.inf, 1, powers.sum(-1, keepdims=True))
    return dropped(weights, dropout_p, key).astype(v.dtype) @ v


def fused_attention(
    q: Array,
    /,
    k: Array,
    v: Array,
    band: Band,
    scale: float,
    segments: tuple[Array, Array] | None,
    real_keys: tuple[Array, ...],
    sees: Array | None,
    *,
    like: Like,
) -> Array:
    """`segments` are the queries' and the keys'. `sees` says of each query whether it sees a key, if one may not."""
    q, k, v = (x.astype(like.dtype).swapaxes(1, 2) for x in (q, k, v))

    def by_token(x: Array, of: Array) -> Array:
        rows = len(x) if x.ndim > 2 else 1
        return jnp.broadcast_to(x.reshape(rows, -1), of.shape[:2])

    own = other = None
    if segments or real_keys:
        own, other = (by_token(x, of).astype(jnp.int32) for x, of in zip(segments or jnp.zeros(2), (q, k), strict=True))
        for real in real_keys:
            other = jnp.where(by_token(real, k), other, PADDING + 1)
        if sees is not None:
            # The kernels need a key for every query. What this one gives is dropped.
            sees = by_token(sees, q)
            own = jnp.where(sees, own, other[:, :1] if band == Band() else other)
    if (lacking := k.shape[-1] - v.shape[-1]) > 0:
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, lacking)])
    out = jax.lax.slice_in_dim(band_attention(q, k, v, band, scale, own, other), 0, like.shape[-1], axis=3)
    return (out if sees is None else jnp.where(sees[:, :, None, None], out, 0)).swapaxes(1, 2)
