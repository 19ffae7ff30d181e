"""Frozen weights that are held, gathered and saved in 8 or 4 bits, and widened only where they are used."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._checkpoint.importers.tensors import Tensor
from meshloom._layout.lazy import Index, Lazy
from meshloom._ops import widen

KINDS = ("int8", "nf4")
_CODES, _SCALES = ".weight.codes", ".weight.scales"
# So many elements at a time stay in the processor's cache.
_PIECE = 2**18


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    codes: Any
    scales: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return widen.shape_of(self.codes)


def is_quantized(node: object) -> bool:
    return isinstance(node, Quantized)


def quantized(weight: Any, kind: str) -> Quantized:
    """One that is still on disk is quantized as its tiles are read."""
    *rows, length = weight.shape
    block, per_byte = widen.block_of(length), 1 if kind == "int8" else 2
    if block % per_byte:
        raise ValueError(f"nf4 packs pairs of numbers, and a weight has rows of {length}; use int8")
    codes, scales = partial(widen.codes_of, block=block, kind=kind), partial(widen.scales_of, block=block)
    if not isinstance(weight, Lazy):
        return Quantized(codes(weight), scales(weight))
    return Quantized(
        Lazy(
            (*rows, length // per_byte),
            np.dtype("i1" if kind == "int8" else "u1"),
            partial(_fill, weight, codes, per_byte),
        ),
        Lazy((*rows, length // block), np.dtype(np.float32), partial(_fill, weight, scales, block)),
    )


def _fill(
    weight: Lazy, make: Callable[[np.ndarray], np.ndarray], per_element: int, index: Index, out: np.ndarray
) -> None:
    """A tile may begin or end inside a block, whose scale needs all of it."""
    *outer, rows, columns = index
    block = widen.block_of(weight.shape[-1])
    first, last = columns.start * per_element // block * block, -(-columns.stop * per_element // block) * block
    skipped, step = columns.start - first // per_element, max(_PIECE // max(last - first, 1), 1)
    for place in itertools.product(*(range(part.stop - part.start) for part in outer)):
        at = [slice(part.start + i, part.start + i + 1) for part, i in zip(outer, place, strict=True)]
        for start in range(rows.start, rows.stop, step):
            piece = weight.read((*at, slice(start, min(start + step, rows.stop)), slice(first, last)))
            made = make(piece.reshape(piece.shape[-2:]))
            out[place][start - rows.start :][: len(made)] = made[:, skipped : skipped + out.shape[-1]]


def as_array(weight: Any, dtype: Any) -> jax.Array:
    return widen.widen(weight.codes, weight.scales, dtype) if is_quantized(weight) else jnp.asarray(weight, dtype)


def widened(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: as_array(x, dtype) if is_quantized(x) else x, tree, is_leaf=is_quantized)


def with_weight(times: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, weight: Any) -> jax.Array:
    """`times(x, weight)` in the type of `x`. The backward pass widens a narrow weight again, and keeps no wide copy."""

    def apply(x: jax.Array, weight: Any) -> jax.Array:
        return times(x, as_array(weight, x.dtype))

    is_narrow = is_quantized(weight) or weight.dtype.itemsize < x.dtype.itemsize
    return jax.checkpoint(apply)(x, weight) if is_narrow else apply(x, weight)


def as_floats(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With one float32 tensor for each pair of codes and scales."""

    def load(module: str) -> np.ndarray:
        return widen.values_of(*(np.asarray(tensors[module + part].load()) for part in (_CODES, _SCALES)))

    found = {}
    for name, tensor in tensors.items():
        if name.endswith(_CODES):
            module = name.removesuffix(_CODES)
            found[f"{module}.weight"] = Tensor(widen.shape_of(tensor), np.dtype(np.float32), partial(load, module))
        elif not name.endswith(_SCALES):
            found[name] = tensor
    return found
