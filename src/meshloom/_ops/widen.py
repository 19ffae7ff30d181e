"""Weights in blocks of 8 or 4 bits, with a scale for each block. Widening them is one primitive, so that the compiler
can do it after a gather, and again wherever they are needed."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from meshloom._graph.factors import Factor, Factors, Kind, parallel
from meshloom._graph.graph import Node
from meshloom._graph.traits import declare

_WIDEN = "meshloom_widen"
BLOCK = 64
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
"""The quantiles of a normal distribution that QLoRA (Dettmers and others, 2023) gives to the sixteen codes."""


def block_of(length: int) -> int:
    return math.gcd(length, BLOCK)


def scales_of(weight: Any, block: int) -> Any:
    """This and the next two take NumPy's arrays or JAX's."""
    return abs(_in_blocks(weight.astype(np.float32), block)).max(-1)


def codes_of(weight: Any, block: int, kind: str) -> Any:
    """int8 as it is, or two codes of nf4 in a uint8, the first in its high bits."""
    scales = scales_of(weight, block)[..., None]
    unit = (_in_blocks(weight.astype(np.float32), block) / (scales + (scales == 0))).reshape(weight.shape)
    if kind == "int8":
        return (unit * 127).round().astype(np.int8)
    codes = sum((unit > edge).astype(np.uint8) for edge in (NF4[1:] + NF4[:-1]) / 2)
    return codes[..., ::2] * 16 + codes[..., 1::2]  # type: ignore[index]


def values_of(codes: Any, scales: Any) -> Any:
    """In float32."""
    library = np if isinstance(codes, np.ndarray) else jnp
    if codes.dtype == np.int8:
        unit = codes.astype(np.float32) * np.float32(1 / 127)
    else:
        halves = library.stack([codes >> 4, codes & 15], -1).reshape(*codes.shape[:-1], -1)
        unit = NF4[halves] if library is np else _looked_up(halves, list(NF4), 8)
    return (_in_blocks(unit, unit.shape[-1] // scales.shape[-1]) * scales[..., None]).reshape(unit.shape)


def widen(codes: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    return _primitive().bind(codes, lax.stop_gradient(scales), dtype=np.dtype(dtype))


def shape_of(codes: Any) -> tuple[int, ...]:
    return *codes.shape[:-1], codes.shape[-1] * (1 if codes.dtype == np.int8 else 2)


def _in_blocks(array: Any, block: int) -> Any:
    return array.reshape(*array.shape[:-1], array.shape[-1] // block, block)


def _looked_up(codes: jax.Array, table: Sequence[Any], bit: int) -> Any:
    """By selects, which fuse into whatever reads them, where a gather may not."""
    if not bit:
        return table[0]
    return jnp.where(
        codes & bit > 0, _looked_up(codes, table[bit:], bit // 2), _looked_up(codes, table[:bit], bit // 2)
    )


@declare(_WIDEN, widens=True)
def _rule(node: Node) -> Factors:
    (codes, scales), (result,) = node.inputs, node.outputs
    rows, blocks = parallel(scales.shape[:-1]), Factor(scales.shape[-1])
    of_codes, of_result = ([*rows, (blocks, Factor(x.shape[-1] // blocks.size, Kind.WHOLE))] for x in (codes, result))
    return Factors([of_codes, [*rows, (blocks,)]], [of_result])


@cache
def _primitive() -> core.Primitive:
    def compute(codes: Any, scales: Any, dtype: np.dtype) -> jax.Array:
        return values_of(jnp.asarray(codes), jnp.asarray(scales)).astype(dtype)

    def batched(operands: Sequence[Any], dims: Sequence[Any], dtype: np.dtype) -> tuple[jax.Array, int]:
        size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        return widen(*(batching.bdim_at_front(x, dim, size) for x, dim in zip(operands, dims, strict=True)), dtype), 0  # type: ignore[call-arg]

    primitive = core.Primitive(_WIDEN)
    primitive.def_impl(compute)
    primitive.def_abstract_eval(lambda codes, scales, dtype: codes.update(shape=shape_of(codes), dtype=dtype))
    batching.primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    return primitive
