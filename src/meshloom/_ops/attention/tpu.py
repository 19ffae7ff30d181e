"""Attention on TPUs, by JAX's splash kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from meshloom._ops.attention.band import Band
from meshloom._ops.attention.kept import Differentiated
from meshloom._ops.attention.operands import Gradients, Operands, Residuals

_LANES = 128


def takes(operands: Operands) -> bool:
    (_, queries, _, size), keys = operands.q.shape, operands.k.shape[1]
    fits = not queries % _LANES and not keys % _LANES and size <= 256
    # With 64-bit types on, the kernel mixes two widths of index and does not lower.
    return fits and operands.q.dtype in (jnp.bfloat16, np.float32) and not jax.enable_x64.value


def forward(band: Band, scale: float, operands: Operands, *, interpret: bool = False) -> tuple[jax.Array, jax.Array]:
    kernel = _kernel(band, operands, save_residuals=True, interpret=interpret)
    with _precision_for(operands):
        out, (total,) = jax.vmap(kernel)(*_by_head(operands, scale))
    return out.swapaxes(1, 2), total


def backward(
    band: Band, scale: float, operands: Operands, residuals: Residuals, *, interpret: bool = False
) -> Gradients:
    kernel = _kernel(band, operands, save_residuals=False, interpret=interpret)

    def row(q: Any, k: Any, v: Any, segments: Any, out: Any, total: Any, cotangent: Any) -> Any:
        return Differentiated(lambda *arrays: kernel(*arrays, segments), (q, k, v)).pull_back(out, total, cotangent)

    out, total, cotangent = residuals
    with _precision_for(operands):
        found = jax.vmap(row)(*_by_head(operands, scale), out.swapaxes(1, 2), total, cotangent.swapaxes(1, 2))
    of_q, of_k, of_v = (x.swapaxes(1, 2).astype(np.float32) for x in found)
    return Gradients(of_q * scale, of_k, of_v)


def _precision_for(operands: Operands) -> AbstractContextManager[Any]:
    """A TPU's kernels have only the default precision and the highest, and refuse the highest for bfloat16."""
    is_asked = jax.default_matmul_precision.value not in (None, "default", "bfloat16")
    return jax.default_matmul_precision("highest" if is_asked and operands.q.dtype == np.float32 else None)


def _by_head(operands: Operands, scale: float) -> tuple[jax.Array, jax.Array, jax.Array, splash.SegmentIds | None]:
    q, k, v, own, other = operands
    scaled = (q.astype(np.float32) * scale).astype(q.dtype)
    segments = None if own is None or other is None else splash.SegmentIds(own, other)
    return scaled.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segments


def _kernel(band: Band, operands: Operands, **options: bool) -> Callable[..., Any]:
    (_, queries, heads, _), keys = operands.q.shape, operands.k.shape[1]
    mask: splash.Mask = splash.FullMask((queries, keys))
    if band.most is not None:
        mask = splash.LocalMask((queries, keys), (band.most, None if band.least is None else -band.least), 0)
    elif band.least is not None:
        mask = splash.CausalMask((queries, keys), -band.least)
    rows, columns = (next(size for size in (512, 256, _LANES) if not length % size) for length in (queries, keys))
    backward = {"block_q_dkv": rows, "block_kv_dkv": columns, "block_q_dq": rows, "block_kv_dq": columns}
    sizes = splash.BlockSizes(rows, columns, **backward)  # type: ignore[arg-type]
    return splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads), block_sizes=sizes, **options)
