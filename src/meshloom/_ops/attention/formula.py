"""The plain formula for attention and its gradients, in NumPy's float64, to hold the kernels against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._compiler.backends import backend_of
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Operands

# Several blocks of every kernel. A TPU's takes only multiples of 128, and the others must also handle a part of one.
_TOKENS = {"splash": 384}
_OTHER_TOKENS = 300
# A few roundings to the type's own precision. An accelerator multiplies float32 as TF32 or bfloat16.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}
_FLOAT32_TOLERANCES = {"flash": 3e-3, "splash": 2e-2}
_RESULTS = ("the result", "q's gradient", "k's gradient", "v's gradient")

Passes = Callable[[Band, float, Operands, jax.Array], Sequence[jax.Array]]
"""From a band, a scale, the operands and a cotangent, to the result and the gradients of q, k and v."""


class Variant(NamedTuple):
    """What a kernel is specialized for, other than lengths."""

    dtype: str
    size: int = 64
    group: int = 2
    is_packed: bool = True
    precision: str | None = None
    is_nested: bool = False


def compare(passes: Passes, variant: Variant, bands: Sequence[Band]) -> float:
    """The largest relative error, on the first local device. More than rounding is an `ArithmeticError`."""
    family, random = backend_of().attention or "", np.random.default_rng(0)
    tokens, scale = _TOKENS.get(family, _OTHER_TOKENS), variant.size**-0.5
    q, k, v, cotangent = (
        random.standard_normal((2, tokens, heads, variant.size)).astype(jnp.dtype(variant.dtype))
        for heads in (2 * variant.group, 2, 2, 2 * variant.group)
    )
    segments = np.sort(random.integers(3, size=(2, tokens), dtype=np.int32)) if variant.is_packed else None
    tolerance = _FLOAT32_TOLERANCES.get(family) if variant.dtype == "float32" else None
    tolerance, worst = tolerance or _TOLERANCES[variant.dtype], 0.0
    for band in (each._replace(nested=variant.is_nested) for each in bands):
        with jax.default_matmul_precision(variant.precision):
            run = jax.jit(lambda *arrays, band=band: passes(band, scale, Operands(*arrays[1:]), arrays[0]))
            found = run(cotangent, q, k, v, segments, segments)
        expected = _formula(band, scale, segments, *(x.astype(np.float64) for x in (q, k, v, cotangent)))
        for name, ours, theirs in zip(_RESULTS, found, expected, strict=True):
            error = float(np.linalg.norm(np.asarray(ours, np.float64) - theirs) / np.linalg.norm(theirs))
            if not error <= tolerance:
                raise ArithmeticError(f"{name} is off by {error:.2g} of its norm, where rounding allows {tolerance:g}")
            worst = max(worst, error)
    return worst


def _formula(band: Band, scale: float, segments: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    q, k, v, cotangent = (x.swapaxes(1, 2) for x in arrays)
    (rows, key_heads, tokens, size), group = k.shape, q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    (least, most), behind = band.limits(tokens, tokens), np.subtract.outer(np.arange(tokens), np.arange(tokens))
    visible = (least <= behind) & (behind <= most)
    if segments is not None:
        visible = visible & band.joins(segments[:, None, :, None], segments[:, None, None])
    weights = np.where(visible, np.exp(scale * q @ k.mT), 0)
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v
    slopes = scale * weights * (cotangent @ v.mT - (out * cotangent).sum(-1, keepdims=True))
    shared = [x.reshape(rows, key_heads, group, tokens, size).sum(2) for x in (slopes.mT @ q, weights.mT @ cotangent)]
    return [x.swapaxes(1, 2) for x in (out, slopes @ k, *shared)]
