"""Projections, norms and rotary positions. Activations stay in the model's dtype; float32 is only ever fused."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom.models._layers import Params, add_bias, has_adapter, low_rank, product
from meshloom.models._llama.settings import Settings, head_size
from meshloom.models._quantized import with_weight

Rotation = tuple[jax.Array, jax.Array]
"""Cosines and signed sines, `[rows or 1, tokens, 1, head size]`."""


def project(params: Params, x: jax.Array, times: Callable[[jax.Array, jax.Array], jax.Array] = product) -> jax.Array:
    """`x @ weight.T`, with the bias and the low-rank adapter that `params` may hold."""
    y = with_weight(times, x, params["weight"])
    if has_adapter(params):
        y += low_rank(params, x, times)
    return add_bias(y, jnp.asarray(params["bias"], y.dtype)) if "bias" in params else y


def into_heads(params: Params, x: jax.Array, size: int) -> jax.Array:
    """`project`, to `[..., heads, size]`. A TPU would copy the result to reshape it, so the weight is reshaped."""
    if len(params) > 1:
        y = project(params, x)
        return y.reshape(*y.shape[:-1], y.shape[-1] // size, size)
    return with_weight(
        lambda x, w: jnp.einsum("...d,hkd->...hk", x, w.reshape(-1, size, x.shape[-1])), x, params["weight"]
    )


def from_heads(params: Params, x: jax.Array) -> jax.Array:
    """`project`, from `[..., heads, size]`."""
    if len(params) > 1:
        return project(params, lax.collapse(x, -2))
    return with_weight(lambda x, w: jnp.einsum("...hk,dhk->...d", x, w.reshape(-1, *x.shape[-2:])), x, params["weight"])


# Under `checkpoint` the backward pass keeps only the narrow operands, and none of the float32 steps.
@partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
def rms_norm(params: Params, x: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (unit * jnp.broadcast_to(params["weight"].astype(jnp.float32), x.shape)).astype(x.dtype)


@jax.custom_vjp
def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    """The barriers have each result computed once, and not again inside every product that reads it."""
    return lax.optimization_barrier(_swiglu(gate, up))


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


gated.defvjp(
    lambda gate, up: (gated(gate, up), (gate, up)),
    lambda operands, cotangent: lax.optimization_barrier(jax.vjp(_swiglu, *operands)[1](cotangent)),
)


def rotation_at(model: Settings, positions: jax.Array) -> Rotation:
    """For positions `[rows or 1, tokens]`."""
    frequencies = _frequencies(model)
    # The sine is odd and the cosine even, so negative angles give the first half its sign.
    signed = np.concatenate([-frequencies, frequencies]).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * signed[None, None, None]
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Feature `i` of each head turns in a plane with feature `i + size / 2`."""
    cosines, sines = rotation
    if x.dtype == jnp.bfloat16:
        # Exact, and on an accelerator far cheaper than cutting the last dimension in two.
        partners = x @ np.roll(np.eye(x.shape[-1], dtype=x.dtype), x.shape[-1] // 2, 0)
    else:
        partners = jnp.concatenate(jnp.split(x, 2, axis=-1)[::-1], axis=-1)
    return (x.astype(jnp.float32) * cosines + partners.astype(jnp.float32) * sines).astype(x.dtype)


def _frequencies(model: Settings) -> np.ndarray:
    size = head_size(model)
    plain = float(model.rope_theta) ** (-np.arange(0, size, 2) / size)
    if not isinstance(model.rope_scaling, tuple):
        return plain / (model.rope_scaling or 1)
    # Waves that turn often within the original context stay, those that turn rarely stretch, and the rest blend.
    factor, rarely, often, context = model.rope_scaling
    return plain * np.interp(plain * context / (2 * np.pi), [rarely, often], [1 / factor, 1])
