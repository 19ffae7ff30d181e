"""Each kernel and each narrow type against the plain formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import meshloom as ml
from meshloom._cli.doctoring.check import Check, Skipped
from meshloom._ops.attention import cudnn, plain
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.choice import fused_for, has_cudnn
from meshloom._ops.attention.formula import Variant, compare
from meshloom._ops.attention.operands import Operands
from meshloom._ops.attention.trial import Fused, both_passes, run_trial
from meshloom._ops.widen import values_of
from meshloom.models._llama.experts import mixture
from meshloom.models._quantized import as_array, quantized

_DTYPES = ("float32", "bfloat16", "float16")


def checks() -> Iterator[Check]:
    for dtype in _DTYPES:
        yield Check(f"attention, plain blocks, {dtype}", partial(_plain, Variant(dtype)))
    for dtype in _DTYPES:
        yield Check(f"attention, fused kernel, {dtype}", partial(_fused, Variant(dtype)))
    for dtype in _DTYPES[1:]:
        yield Check(f"attention, cuDNN, {dtype}", partial(_cudnn, Variant(dtype, is_packed=False)))
    yield Check("attention, as a step gets it", _as_chosen)
    for kind in ("int8", "float8"):
        yield Check(f"products in {kind}", partial(_products, kind))
    for kind in ("int8", "nf4"):
        yield Check(f"weights in {kind}", partial(_weights, kind))
    yield Check("experts", _experts)


def _plain(variant: Variant) -> str:
    return _text(compare(partial(both_passes, plain), variant, [Band(0, 150)]))


def _fused(variant: Variant) -> str:
    device = jax.local_devices()[0]
    like: Any = jax.ShapeDtypeStruct((2, 384, 2, variant.size), jnp.dtype(variant.dtype))
    if (fused := fused_for(_platform(), Operands(like, like, like))) is None:
        raise Skipped(f"there is none for that type on this {device.platform.upper()}")
    return f"{_text(run_trial(fused, variant))} ({fused.name.rpartition('.')[2].partition(':')[0]})"


def _cudnn(variant: Variant) -> str:
    like: Any = jax.ShapeDtypeStruct((2, 384, 2, variant.size), jnp.dtype(variant.dtype))
    if not has_cudnn(_platform(), Operands(like, like, like), Band()):
        raise Skipped("it is for NVIDIA's GPUs, from Ampere on")
    return _text(run_trial(Fused(cudnn.__name__), variant))


def _platform() -> str:
    """JAX calls AMD's devices "gpu" too."""
    device = jax.local_devices()[0]
    return "rocm" if "rocm" in device.client.platform_version.lower() else device.platform


def _as_chosen() -> str:
    def passes(band: Band, scale: float, operands: Operands, cotangent: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(partial(ml.attention, segments=operands.query_segments), *operands[:3])
        return [out, *pull_back(cotangent)]

    return _text(compare(passes, Variant("bfloat16"), [Band(0, None)]))


def _draw(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _near(found: Any, expected: np.ndarray, most: float) -> str:
    error = np.linalg.norm(np.asarray(found, np.float32) - expected) / np.linalg.norm(expected)
    if not error <= most:
        raise ArithmeticError(f"the result is off by {error:.1e}, where rounding explains {most:.0e}")
    return f"within {error:.1e} of NumPy"


def _products(kind: str) -> str:
    x, w = _draw(256, 512), _draw(512, 128)
    return _near(jax.jit(ml.low_precision(jnp.matmul, kind))(x, w), x @ w, 0.02 if kind == "int8" else 0.06)


def _weights(kind: str) -> str:
    held = quantized(_draw(128, 256), kind)
    return _near(jax.jit(partial(as_array, dtype=np.float32))(held), values_of(held.codes, held.scales), 1e-6)


def _experts() -> str:
    x, gate, weights = _draw(512, 128), _draw(4, 128) / 8, [_draw(4, 128, 128) / size for size in (9, 10, 11)]
    params = {"gate": {"weight": gate}, "experts": {f"w{i}": {"weight": w} for i, w in enumerate(weights, 1)}}
    with jax.default_matmul_precision("highest"):
        found = jax.jit(lambda params, x: mixture(params, x[None], 1)[0][0])(params, x)
    up, down, gated = (w[(x @ gate.T).argmax(1)] for w in weights)
    hidden = np.einsum("td,thd->th", x, up)
    hidden *= np.einsum("td,thd->th", x, gated) / (1 + np.exp(-hidden))
    return _near(found, np.einsum("th,tdh->td", hidden, down), 1e-4)


def _text(error: float) -> str:
    return f"values and gradients within {error:.1e} of the formula"
