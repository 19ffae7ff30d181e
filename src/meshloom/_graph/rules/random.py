"""Random numbers. With JAX's default keys, each element of a draw is a hash of the key and the element's position."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from meshloom._graph.binding import setting_of
from meshloom._graph.factors import Factors, Tiles, parallel
from meshloom._graph.graph import Node
from meshloom._graph.rules.pointwise import aligned, elementwise
from meshloom._graph.traits import declare
from meshloom._layout.formats import is_key

_THREEFRY = "key<fry>"


@declare("random_fold_in", cheap=True, draws=True)
@declare("random_gamma random_poisson")
def _for_each_key(node: Node) -> Factors:
    """An `rbg` generator, given several keys, makes all its results from the first."""
    key = next(value for value in (*node.inputs, *node.outputs) if is_key(value.dtype))
    if "rbg" in str(key.dtype):
        return aligned(node, [])
    return aligned(node, parallel(node.outputs[0].shape if node.name == "random_fold_in" else key.shape))


@declare("random_bits random_split", cheap=True, draws=True)
def _draw(node: Node) -> Factors:
    (key,), shape, streams = node.inputs, tuple(node.params["shape"]), len(node.outputs)
    width = node.params.get("bit_width", 32)
    known = str(key.dtype) == _THREEFRY and (streams == 1 or (streams == 2 and width <= 32))
    if not known or not setting_of(node, "jax_threefry_partitionable"):
        return _for_each_key(node)
    keys, drawn = parallel(key.shape), parallel(shape)
    for (factor,) in drawn:
        factor.positional = True

    def on_tiles(tiles: Tiles, keys: Any) -> Sequence[Any]:
        if not any(map(tiles.is_split, drawn)):
            return tiles.run(keys)
        tile, data = tiles.result_shape(), jax.random.key_data(keys)
        halves = (lax.broadcast_in_dim(data[..., half], tile, range(keys.ndim)) for half in (0, 1))
        first, second = threefry2x32_p.bind(*halves, *_positions(tile, shape, [tiles.start(f) for (f,) in drawn]))
        if node.name == "random_split":
            return [jax.random.wrap_key_data(jnp.stack([first, second], -1), dtype=key.dtype)]
        dtype = node.outputs[0].dtype
        if streams == 2:
            return [first.astype(dtype), second.astype(dtype)]
        return [first.astype(dtype) << 32 | second.astype(dtype) if width == 64 else (first ^ second).astype(dtype)]

    return Factors([keys], [keys + drawn] * streams, on_tiles)


def _positions(tile: tuple[int, ...], shape: tuple[int, ...], starts: Sequence[Any]) -> tuple[Any, Any]:
    """The high and low 32 bits of each element's place in the whole draw."""
    high = low = jnp.zeros(tile, np.uint32)
    for dim, start in enumerate(starts):
        at = (lax.broadcasted_iota(np.int32, tile, len(tile) - len(shape) + dim) + start).astype(np.uint32)
        upper, lower = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 2**32))
        total = low + at * lower
        if math.prod(shape) > 2**32:
            high = high + at * upper + lax.mulhi(at, lower) + (total < low).astype(np.uint32)
        low = total
    return high, low


declare("random_seed", cheap=True)(elementwise)
declare("random_gamma_grad")(elementwise)
