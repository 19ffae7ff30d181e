"""Operations whose results each come from a range of an operand: slices, padding, joining and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from meshloom._graph.factors import Factor, Factors, Kind, Tiles, Window, identity, parallel
from meshloom._graph.graph import Node
from meshloom._graph.rules.along import except_on
from meshloom._graph.rules.indexing import pick
from meshloom._graph.traits import ALL, declare

# Each piece that is joined along a split dimension costs a pass over the result.
_MOST_PIECES = 8


@dataclass(frozen=True)
class Slide:
    """Result `o` comes from `extent` places, from `o * stride - low` on, of an operand spread out by `dilation`."""

    stride: int = 1
    extent: int = 1
    low: int = 0
    dilation: int = 1

    def factor(self, size: int, operands: Sequence[int] = (0,), kind: Kind = Kind.NEIGHBOURING) -> Factor:
        # Tiles of such a length all begin at the same distance from an element of the operand.
        multiple = self.dilation // math.gcd(self.dilation, self.stride)
        return Factor(size, kind, positional=True, reach=dict.fromkeys(operands, self.window), multiple=multiple)

    def window(self, length: int) -> Window:
        count = max(1, -(-(self._span(length) - self.low % self.dilation) // self.dilation))
        return Window(-(self.low // self.dilation), length * self.stride // self.dilation, count)

    def padding(self, length: int) -> tuple[int, int]:
        """What a tile's window needs at its ends to give `length` results."""
        before = self.low % self.dilation
        return before, self._span(length) - before - (self.window(length).length - 1) * self.dilation - 1

    def _span(self, length: int) -> int:
        return (length - 1) * self.stride + self.extent


@declare("slice", takes=True, linear=ALL, cheap=True)
def _slice(node: Node) -> Factors:
    old, new, starts = node.inputs[0].shape, node.outputs[0].shape, node.params["start_indices"]
    strides = node.params["strides"] or (1,) * len(old)

    def factor(dim: int) -> Factor:
        if old[dim] == new[dim]:
            return Factor(old[dim])
        if new[dim] == 1:
            return Factor(old[dim], Kind.REDUCED, picks=True, positional=True)
        return Slide(strides[dim], low=-starts[dim]).factor(new[dim])

    factors = list(map(factor, range(len(old))))

    def on_tiles(tiles: Tiles, x: Any) -> Sequence[Any]:
        first, limits = list(starts), list(node.params["limit_indices"])
        for dim, each in enumerate(factors):
            if each in tiles.parts:
                x = pick(x, dim, starts[dim] - tiles.start(each), 1) if each.picks else x
                first[dim], limits[dim] = 0, x.shape[dim]
        return tiles.run(x, start_indices=tuple(first), limit_indices=tuple(limits))

    return Factors([[(each,) for each in factors]], [[() if each.picks else (each,) for each in factors]], on_tiles)


@declare("pad", joins=True, linear=ALL, cheap=True)
def _pad(node: Node) -> Factors:
    config = node.params["padding_config"]
    slides = [Slide(low=low, dilation=gap + 1) for low, _, gap in config]
    factors = [
        slide.factor(size) if any(padding) else Factor(size)
        for slide, size, padding in zip(slides, node.outputs[0].shape, config, strict=True)
    ]

    def on_tiles(tiles: Tiles, x: Any, fill: Any) -> Sequence[Any]:
        local = tuple(
            (*slide.padding(tiles.length(factor)), padding[2]) if factor in tiles.parts else padding
            for factor, slide, padding in zip(factors, slides, config, strict=True)
        )
        return tiles.run(tiles.masked(0, x, fill), fill, padding_config=local)

    dims = [(factor,) for factor in factors]
    return Factors([dims, []], [dims], on_tiles)


@declare("rev", reorders=True, linear=ALL)
def _reverse(node: Node) -> Factors:
    dims = parallel(node.inputs[0].shape)
    for dim in node.params["dimensions"]:
        size = node.inputs[0].shape[dim]
        dims[dim] = (Factor(size, Kind.NEIGHBOURING, positional=True, reach={0: partial(_from_the_end, size)}),)
    return Factors([dims], [dims])


def _from_the_end(size: int, length: int) -> Window:
    return Window(size - length, -length, length)


@declare("concatenate", joins=True, linear=ALL, cheap=True)
def _concatenate(node: Node) -> Factors:
    dim, dims = node.params["dimension"], parallel(node.outputs[0].shape)
    offsets = np.cumsum([0, *(value.shape[dim] for value in node.inputs)]).tolist()
    reach = {i: Slide(low=offset).window for i, offset in enumerate(offsets[:-1])}
    kind = Kind.NEIGHBOURING if len(node.inputs) <= _MOST_PIECES else Kind.WHOLE
    joined = Factor(offsets[-1], kind, positional=True, reach=reach)
    dims[dim] = (joined,)

    def on_tiles(tiles: Tiles, *pieces: Any) -> Sequence[Any]:
        if joined not in tiles.parts:
            return tiles.run(*pieces)
        result = pieces[0]
        at = lax.broadcasted_iota(np.int32, result.shape, dim) + tiles.start(joined)
        for piece, offset in zip(pieces[1:], offsets[1:], strict=False):
            result = lax.select(at >= offset, piece, result)
        return [result]

    return Factors([dims] * len(node.inputs), [dims], on_tiles)


def _pool_slides(node: Node) -> list[Slide | None]:
    """None for a dimension that the windows leave alone."""
    params, ones = node.params, (1,) * len(node.inputs[0].shape)
    settings = zip(
        params["window_strides"],
        params["window_dimensions"],
        params.get("window_dilation", ones),
        params["padding"],
        params.get("base_dilation", ones),
        strict=True,
    )
    return [
        Slide(stride, (size - 1) * gap + 1, padding[0], dilation)
        if any(padding) or stride * size * dilation > 1
        else None
        for stride, size, gap, padding, dilation in settings
    ]


@declare("reduce_window_max reduce_window_min", exact=True)
@declare("reduce_window reduce_window_sum")
def _pool(node: Node) -> Factors:
    slides, count = _pool_slides(node), len(node.outputs)
    factors = [
        slide.factor(size, range(count)) if slide else Factor(size)
        for slide, size in zip(slides, node.outputs[0].shape, strict=True)
    ]

    def on_tiles(tiles: Tiles, *operands: Any) -> Sequence[Any]:
        # The general form brings the values that it pads with.
        fills = operands[count:] or [identity(node.name.rpartition("_")[2], operands[0].dtype)]
        padding = tuple(
            slide.padding(tiles.length(factor)) if slide and factor in tiles.parts else given
            for factor, slide, given in zip(factors, slides, node.params["padding"], strict=True)
        )
        return tiles.run(*map(tiles.masked, range(count), operands, fills), *operands[count:], padding=padding)

    dims = [(factor,) for factor in factors]
    return Factors([dims] * count + [[]] * (len(node.inputs) - count), [dims] * count, on_tiles)


@declare("select_and_gather_add")
def _pool_tangent(node: Node) -> Factors:
    return except_on(node, [dim for dim, slide in enumerate(_pool_slides(node)) if slide])


@declare("select_and_scatter_add", exact=True)
def _pool_gradient(node: Node) -> Factors:
    """A tile takes every window that touches it, and so needs all of the operand that those cover."""
    slides = _pool_slides(node)

    def windows(slide: Slide, length: int) -> Window:
        first = (slide.low - max(slide.extent, slide.stride)) // slide.stride + 1
        return Window(first, length // slide.stride, (length - 1 + slide.low) // slide.stride - first + 1)

    def covered(slide: Slide, length: int) -> Window:
        taken = windows(slide, length)
        span = (taken.length - 1) * slide.stride + max(slide.extent, slide.stride)
        return Window(taken.start * slide.stride - slide.low, length, span)

    def factor(slide: Slide | None, size: int) -> Factor:
        if slide is None:
            return Factor(size)
        reach = {0: partial(windows, slide), 1: partial(covered, slide)}
        return Factor(size, Kind.NEIGHBOURING, positional=True, reach=reach, multiple=slide.stride)

    factors = list(map(factor, slides, node.outputs[0].shape))

    def on_tiles(tiles: Tiles, source: Any, x: Any) -> Sequence[Any]:
        never_chosen = identity("max" if node.params["select_prim"].name == "ge" else "min", x.dtype)
        split = [slide is not None and each in tiles.parts for slide, each in zip(slides, factors, strict=True)]
        padding = tuple((0, 0) if flag else given for flag, given in zip(split, node.params["padding"], strict=True))
        (result,) = tiles.run(tiles.masked(0, source, 0), tiles.masked(1, x, never_chosen), padding=padding)
        for dim in np.flatnonzero(split).tolist():
            window = tiles.window(1, dim)
            assert window is not None
            result = lax.slice_in_dim(result, -window.start, window.step - window.start, axis=dim)
        return [result]

    dims = [(each,) for each in factors]
    return Factors([dims, dims], [dims], on_tiles)
