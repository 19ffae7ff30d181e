"""Operations that rearrange or repeat elements, or count them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, parallel
from meshloom._graph.graph import Node
from meshloom._graph.traits import ALL, declare


def _at_tile_shape(tiles: Tiles, *operands: Any) -> Sequence[Any]:
    return tiles.run(*operands, shape=tiles.result_shape())


@declare("transpose", reorders=True, linear=ALL)
def _transpose(node: Node) -> Factors:
    dims = parallel(node.inputs[0].shape)
    return Factors([dims], [[dims[dim] for dim in node.params["permutation"]]])


@declare("squeeze", reshapes=True, linear=ALL)
def _squeeze(node: Node) -> Factors:
    dims = parallel(node.inputs[0].shape)
    return Factors([dims], [[factors for dim, factors in enumerate(dims) if dim not in node.params["dimensions"]]])


@declare("broadcast_in_dim", repeats=True, linear=ALL)
def _broadcast(node: Node) -> Factors:
    dims, sources = parallel(node.outputs[0].shape), node.params["broadcast_dimensions"]
    operand = [dims[dim] if size > 1 else () for dim, size in zip(sources, node.inputs[0].shape, strict=True)]
    return Factors([operand], [dims], _at_tile_shape)


@declare("empty", cheap=True)
def _empty(node: Node) -> Factors:
    return Factors([], [parallel(node.outputs[0].shape)], _at_tile_shape)


@declare("iota", cheap=True)
def _iota(node: Node) -> Factors:
    dims, dim, dtype = parallel(node.outputs[0].shape), node.params["dimension"], node.outputs[0].dtype
    (counted,) = dims[dim]
    counted.positional = True

    def on_tiles(tiles: Tiles) -> Sequence[Any]:
        if counted not in tiles.parts:
            return _at_tile_shape(tiles)
        return [(lax.broadcasted_iota(np.int32, tiles.result_shape(), dim) + tiles.start(counted)).astype(dtype)]

    return Factors([], [dims], on_tiles)


@declare("reshape", reshapes=True, linear=ALL)
def _reshape(node: Node) -> Factors:
    """Both shapes are cut into common factors. Where they share none, as [3, 4] and [4, 3], the rest is whole."""
    shapes = node.inputs[0].shape, node.outputs[0].shape
    dims: list[list[Dim]] = [[() for _ in shape] for shape in shapes]
    left, at = [list(shape) for shape in shapes], [0, 0]

    def take(side: int, factor: Factor) -> None:
        dims[side][at[side]] += (factor,)
        left[side][at[side]] //= factor.size

    def ahead(side: int) -> int:
        """What is left of the current dimension, or 0 after the last."""
        while at[side] < len(left[side]) and left[side][at[side]] == 1:
            at[side] += 1
        return left[side][at[side]] if at[side] < len(left[side]) else 0

    while ahead(0) and ahead(1):
        if (common := math.gcd(ahead(0), ahead(1))) > 1:
            factor = Factor(common)
            take(0, factor)
            take(1, factor)
            continue
        passed = [1, 1]
        while passed == [1, 1] or passed[0] != passed[1]:
            side = int(passed[1] < passed[0])
            passed[side] *= ahead(side)
            take(side, Factor(ahead(side), Kind.WHOLE))
    return Factors(dims[:1], dims[1:], lambda tiles, x: tiles.run(x, new_sizes=tiles.result_shape()))
