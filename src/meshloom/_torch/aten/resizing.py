"""Interpolation. Resizing acts on each dimension apart, and PyTorch itself is asked for the weights while tracing."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from meshloom._torch.aten.pointwise import hardtanh
from meshloom._torch.table import Ints, Like, lowers

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _resize(
    mode: str,
    antialias: bool,
    x: Array,
    /,
    output_size: Ints | None,
    align_corners: bool | None = None,
    scale_factors: tuple[float, ...] | None = None,
    *,
    like: Like,
) -> Array:
    def resized(probe: np.ndarray, dim: int) -> np.ndarray:
        """Of rows along `dim`. Antialiasing goes wrong if another dimension has a single element."""
        shape, wanted = [2] * (x.ndim - 2), list[float]([1 if scale_factors else 2] * (x.ndim - 2))
        shape[dim - 2], wanted[dim - 2] = x.shape[dim], scale_factors[dim - 2] if scale_factors else like.shape[dim]
        how = {"scale_factor": list(map(float, wanted))} if scale_factors else {"size": wanted}
        others = [axis for axis in range(1, x.ndim) if axis != dim]
        given = torch.from_numpy(np.expand_dims(probe, others)).expand(len(probe), 1, *shape).contiguous()
        made = torch.nn.functional.interpolate(
            given, **how, mode=mode, align_corners=align_corners, antialias=antialias
        )
        return made.numpy()[tuple(0 if axis in others else slice(None) for axis in range(x.ndim))]

    for dim in range(2, x.ndim):
        size = x.shape[dim]
        if mode == "bicubic" or antialias:
            weights = resized(np.eye(size, dtype=np.float32), dim).astype(x.dtype)
            x = jnp.moveaxis(jnp.tensordot(x, weights, (dim, 0), precision=lax.Precision.HIGHEST), -1, dim)
        elif mode.startswith("nearest"):
            x = jnp.take(x, resized(np.arange(size, dtype=np.float32)[None], dim)[0].astype(np.int32), dim)
        else:
            places = resized(np.arange(size, dtype=np.float64)[None], dim)[0]
            below = places.astype(np.int32)
            share = np.expand_dims((places - below).astype(x.dtype), tuple(range(1, x.ndim - dim)))
            x = jnp.take(x, below, dim) * (1 - share) + jnp.take(x, np.minimum(below + 1, size - 1), dim) * share
    return x


for _names, _mode in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": "nearest-exact",
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
}.items():
    lowers(_names, operands="wide")(partial(_resize, _mode, False))
for _mode in ("bilinear", "bicubic"):
    lowers(f"_upsample_{_mode}2d_aa", operands="wide")(partial(_resize, _mode, True))


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d", operands="wide")
def _grid_sample(x: Array, /, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Array:
    def inside(at: Array, size: int) -> Array:
        if padding_mode == _REFLECTION:
            low, length = (0, size - 1) if align_corners else (-0.5, size)
            at = length - jnp.abs(jnp.abs(at - low) % (2 * length) - length) + low if length else at * 0
        return at if padding_mode == _ZEROS else hardtanh(at, 0, size - 1)

    def taps(coordinate: Array, size: int) -> list[tuple[Array, Array]]:
        at = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
        if interpolation_mode == _BICUBIC:
            near = [jnp.floor(at) + step for step in (-1, 0, 1, 2)]
            return [(inside(place, size), _cubic(jnp.abs(at - place))) for place in near]
        below = jnp.floor(at := inside(at, size))
        if interpolation_mode == _NEAREST:
            return [(jnp.round(at), jnp.ones_like(at))]
        return [(below, below + 1 - at), (below + 1, at - below)]

    def read(image: Array, *places: Array) -> Array:
        return image.at[(slice(None), *places)].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    total = jnp.zeros((), x.dtype)
    for corner in itertools.product(*map(taps, jnp.unstack(grid, axis=-1)[::-1], x.shape[2:])):
        weight = jnp.stack([weight for _, weight in corner]).prod(0)
        total += jax.vmap(read)(x, *(place.astype(jnp.int32) for place, _ in corner)) * weight[:, None]
    return total


def _cubic(distance: Array, slope: float = -0.75) -> Array:
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    return jnp.where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * slope)
