"""Each attention kernel, with its gradients, against the plain formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import meshloom as ml
from meshloom._cli.doctoring.check import Check, Skipped
from meshloom._ops.attention import plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.choice import fused_for
from meshloom._ops.attention.formula import Variant, compare
from meshloom._ops.attention.operands import Operands
from meshloom._ops.attention.trial import both_passes, run_trial

_DTYPES = ("float32", "bfloat16", "float16")


def checks() -> Iterator[Check]:
    for dtype in _DTYPES:
        yield Check(f"attention, plain blocks, {dtype}", partial(_plain, Variant(dtype)))
    for dtype in _DTYPES:
        yield Check(f"attention, fused kernel, {dtype}", partial(_fused, Variant(dtype)))
    yield Check("attention, as a step gets it", _as_chosen)


def _plain(variant: Variant) -> str:
    return _text(compare(partial(both_passes, plain), variant, [Band(0, 150)]))


def _fused(variant: Variant) -> str:
    device = jax.local_devices()[0]
    like: Any = jax.ShapeDtypeStruct((2, 384, 2, variant.size), jnp.dtype(variant.dtype))
    # JAX calls AMD's devices "gpu" too.
    if (
        fused := fused_for(
            "rocm" if "rocm" in device.client.platform_version.lower() else device.platform, Operands(like, like, like)
        )
    ) is None:
        raise Skipped(f"there is none for that type on this {device.platform.upper()}")
    return f"{_text(run_trial(fused, variant))} ({fused.name.rpartition('.')[2].partition(':')[0]})"


def _as_chosen() -> str:
    def passes(band: Band, scale: float, operands: Operands, cotangent: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(partial(ml.attention, segments=operands.query_segments), *operands[:3])
        return [out, *pull_back(cotangent)]

    return _text(compare(passes, Variant("bfloat16"), [Band(0, None)]))


def _text(error: float) -> str:
    return f"values and gradients within {error:.1e} of the formula"
