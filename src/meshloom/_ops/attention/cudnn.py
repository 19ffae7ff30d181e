"""Attention on NVIDIA GPUs by cuDNN, where it has the mask. It compiles only with the driver there."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._ops.attention.band import Band
from meshloom._ops.attention.kept import Differentiated
from meshloom._ops.attention.operands import Gradients, Operands, Residuals

BANDS = Band(0, None), Band(0, 150), Band()
"""For its trial."""


def takes(capability: float, operands: Operands, band: Band) -> bool:
    (_, queries, _, size), keys = operands.q.shape, operands.k.shape[1]
    has_mask = operands.query_segments is None and (band[:2] == (None, None) or (band.least == 0 and queries == keys))
    fits = size % 8 == 0 and size <= (256 if capability >= 9 else 128) and queries % 2 == keys % 2 == 0
    return has_mask and fits and capability >= 8 and operands.q.dtype in (jnp.bfloat16, np.float16)


def forward(band: Band, scale: float, operands: Operands) -> tuple[jax.Array, jax.Array]:
    # With `return_residual`, JAX would round the totals to 16 bits.
    kernel = _kernel(band, scale, operands)
    return kernel.out, kernel.total


def backward(band: Band, scale: float, operands: Operands, residuals: Residuals) -> Gradients:
    return Gradients(*(x.astype(np.float32) for x in _kernel(band, scale, operands).pull_back(*residuals)))


def _kernel(band: Band, scale: float, operands: Operands) -> Differentiated:
    mask: dict[str, Any] = {
        "is_causal": band.least == 0,
        "local_window_size": None if band.most is None else (band.most, 0),
    }
    attend = partial(jax.nn.dot_product_attention, scale=scale, implementation="cudnn", **mask)
    return Differentiated(attend, operands.arrays())
