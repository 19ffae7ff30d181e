"""The forward and the backward pass as the compiler sees them: their factors, and their kernel on each platform."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._graph.factors import Dim, Factor, Factors, Kind, Tiles, parallel
from meshloom._graph.graph import Node, Value
from meshloom._graph.kernels import Kernel, call
from meshloom._ops.attention import ring, zigzag
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.choice import Kernels, kernels_for
from meshloom._ops.attention.operands import Operands, Residuals, wide


@dataclass(frozen=True)
class _Pass(Kernel):
    band: Band
    scale: float

    def mapped(self, size: int, operands: Sequence[jax.Array], flags: Sequence[bool]) -> Sequence[jax.Array]:
        pairs = zip(operands, flags, strict=True)
        return call(self, *(x if flag else jnp.broadcast_to(x, (size, *x.shape)) for x, flag in pairs))

    def share(self, tiles: Tiles) -> float:
        """On a plain causal ring the last device has nearly twice the mean's work, and the others wait."""
        plain = (n for x, n in tiles.parts.items() if x.circulates and not zigzag.takes(tiles, x, self.band))
        return super().share(tiles) * (2 - 1 / max(plain, default=1) if self.band.least == 0 else 1)

    def _ring(self, tiles: Tiles, tokens: Factor) -> ring.Ring | zigzag.Zigzag:
        return (zigzag.Zigzag if zigzag.takes(tiles, tokens, self.band) else ring.Ring)(tiles, tokens, self.band)

    def in_band(self, band: Band, *operands: jax.Array) -> list[jax.Array]:
        return call(replace(self, band=band), *operands)

    def _prepared(self, platform: str, operands: Operands) -> tuple[Kernels, Band]:
        band = self.band.within(operands.q.shape[1], operands.k.shape[1])
        assert band is not None
        return kernels_for(platform, operands, band), band

    def _dims(self, shapes: Sequence[tuple[int, ...]], shared: Kind) -> tuple[list[list[Dim]], list[Dim]]:
        """Those of the operands, and of the totals. Queries that read the same keys are of the kind `shared`."""
        (*batch, queries, heads, _), (keys, key_heads) = shapes[0], shapes[1][-3:-1]
        rows, groups = parallel(batch), Factor(key_heads)
        own: Dim = (Factor(queries, shared),) if self.band == Band() else ()
        other: Dim = ()
        if queries == keys:
            own = other = (Factor(keys, Kind.NEIGHBOURING, positional=True, circulates=True),)
        each = (groups, Factor(heads // key_heads, shared)) if heads > key_heads else (groups,)
        of_keys = [*rows, other, (groups,), ()]
        operands = [[*rows, own, each, ()], of_keys, of_keys, [*rows, own], [*rows, other]]
        return operands[: len(shapes)], [*rows, each, own]

    def _pairs(self, q: tuple[int, ...], k: tuple[int, ...]) -> int:
        """About how many products of an element of a query with one of a key there are."""
        least, most = self.band.limits(q[-3], k[-3])
        return math.prod(q) * min(k[-3] // (1 + (least >= 0)), most - least + 1)


class Forward(_Pass):
    def results(self, q: Any, *others: Any) -> Sequence[jax.ShapeDtypeStruct]:
        *batch, queries, heads, _ = q.shape
        return jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((*batch, heads, queries), wide(q.dtype))

    def compute(self, platform: str, *arrays: jax.Array) -> Sequence[jax.Array]:
        batch = arrays[0].shape[:-3]
        operands = Operands(*_flattened(arrays, batch))
        kernels, band = self._prepared(platform, operands)
        return _unflattened(kernels.forward(band, self.scale, operands), batch)

    def factors(self, node: Node) -> Factors:
        operands, totals = self._dims([value.shape for value in node.inputs], Kind.PARALLEL)
        return Factors(operands, [operands[0], totals], partial(self._on_tiles, operands[0][-3]))

    def flops(self, node: Node) -> int:
        return 4 * self._pairs(node.inputs[0].shape, node.inputs[1].shape)

    def circulating(self, node: Node) -> Sequence[Value]:
        return node.inputs[1:3]

    def _on_tiles(self, tokens: Dim, tiles: Tiles, *arrays: jax.Array) -> Sequence[jax.Array]:
        if not tiles.is_split(tokens) or not tokens[0].circulates:
            return call(self, *arrays)
        operands = Operands(*(tiles.masked(position, x, 0) for position, x in enumerate(arrays)))
        return self._ring(tiles, tokens[0]).forward(self.in_band, operands)


class Backward(_Pass):
    """Its operands are the `Residuals` and then the `Operands`."""

    def results(self, *operands: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, wide(x.dtype)) for x in operands[3:6]]

    def compute(self, platform: str, *arrays: jax.Array) -> Sequence[jax.Array]:
        batch = arrays[0].shape[:-3]
        residuals, operands = _parts(_flattened(arrays, batch))
        kernels, band = self._prepared(platform, operands)
        return _unflattened(kernels.backward(band, self.scale, operands, residuals), batch)

    def factors(self, node: Node) -> Factors:
        operands, totals = self._dims([value.shape for value in node.inputs[3:]], Kind.REDUCED)
        q = operands[0]
        return Factors([q, totals, q, *operands], operands[:3], partial(self._on_tiles, q[-3]))

    def flops(self, node: Node) -> int:
        return 10 * self._pairs(node.inputs[3].shape, node.inputs[4].shape)

    def circulating(self, node: Node) -> Sequence[Value]:
        return node.inputs[4:6] + node.outputs[1:]

    def _on_tiles(self, tokens: Dim, tiles: Tiles, *given: jax.Array) -> Sequence[jax.Array]:
        arrays = [tiles.masked(position, x, 0) for position, x in enumerate(given)]
        if not tiles.is_split(tokens) or not tokens[0].circulates:
            return call(self, *arrays)
        return self._ring(tiles, tokens[0]).backward(self.in_band, *_parts(arrays))


def _parts(arrays: Sequence[jax.Array]) -> tuple[Residuals, Operands]:
    return Residuals(*arrays[:3]), Operands(*arrays[3:])


def _flattened(arrays: Sequence[jax.Array], batch: tuple[int, ...]) -> list[jax.Array]:
    return [x.reshape(-1, *x.shape[len(batch) :]) for x in arrays]


def _unflattened(arrays: Sequence[jax.Array], batch: tuple[int, ...]) -> list[jax.Array]:
    return [x.reshape(*batch, *x.shape[1:]) for x in arrays]
