"""Causal attention over a split sequence, with the same work on every device.

On a plain ring the last device's queries see all the keys, and the first's only its own. So each tile is cut in two,
and the halves are dealt out again: of 2N, device `d` gets half `d` and half `2N - 1 - d`. Then at each stop of the
ring either all of a device's queries see the early half of the visiting keys, or its late queries see them all.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.factors import Factor, Tiles
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Operands, Residuals, wide
from meshloom._ops.attention.ring import InBand, merged

# Where each kind of array has its tokens.
_OPERANDS, _RESIDUALS = Operands(-3, -3, -3, -1, -1), Residuals(-3, -1, -3)  # type: ignore[arg-type]
_EARLY, _LATE = 0, 1
_LANES = 128


def takes(tiles: Tiles, tokens: Factor, band: Band) -> bool:
    """A short window leaves the devices alike already. A tile that suits a TPU's kernel must have halves that do."""
    has_halves = tiles.length(tokens) % 2 == 0 and tiles.length(tokens) % (2 * _LANES) != _LANES
    return has_halves and band.least == 0 and (band.most is None or band.most >= tokens.size - 1)


class Zigzag:
    """Padding comes last, so no real query sees it."""

    def __init__(self, tiles: Tiles, tokens: Factor, band: Band) -> None:
        self._send, self._index = partial(tiles.pass_on, tokens), tiles.index(tokens)
        self._causal, self._full = Band(0, None, band.nested), Band(nested=band.nested)
        self._devices = count = tiles.parts[tokens]
        self._homes = [[min(half, 2 * count - 1 - half) for half in range(side, 2 * count, 2)] for side in (0, 1)]
        """For each device, where its first half goes, and its second. Each is a permutation."""

    def forward(self, attend: InBand, given: Operands) -> Sequence[jax.Array]:
        q, k, v, _, other = operands = Operands(*map(self._dealt, given, _OPERANDS))

        def to_early(keys: Any, sums: Any) -> Any:
            return merged(sums, *attend(self._full, *_with_early_keys(operands, keys)))

        def from_late(keys: Any, sums: Any) -> Any:
            found = attend(self._full, *_with_late_queries(operands, keys))
            late = merged([_half(sums[0], -3, _LATE), _half(sums[1], -1, _LATE)], *found)
            return tuple(
                jnp.concatenate([_half(x, dim, _EARLY), new], dim)
                for x, new, dim in zip(sums, late, (-3, -1), strict=True)
            )

        def step(stop: Any, carry: Any) -> Any:
            # The next keys travel while these are used.
            return self._next(carry[0]), lax.cond(stop <= self._index, to_early, from_late, *carry)

        arriving, (out, total) = self._next((k, v, other)), attend(self._causal, *operands.arrays())
        start = merged([jnp.zeros(q.shape, wide(q.dtype)), jnp.full_like(total, -np.inf)], out, total)
        carry = lax.fori_loop(1, self._devices - 1, step, (arriving, start))
        out, total = lax.cond(self._devices - 1 <= self._index, to_early, from_late, *carry)
        return self._gathered(out.astype(q.dtype), -3), self._gathered(total, -1)

    def backward(self, pull_back: InBand, kept: Residuals, given: Operands) -> Sequence[jax.Array]:
        """The gradients of keys and values travel with them, and go home at the end."""
        _, k, v, _, other = operands = Operands(*map(self._dealt, given, _OPERANDS))
        residuals = list(map(self._dealt, kept, _RESIDUALS))

        def to_early(keys: Any) -> list[jax.Array]:
            of_q, *others = pull_back(self._full, *residuals, *_with_early_keys(operands, keys))
            return [of_q, *(jnp.concatenate([x, jnp.zeros_like(x)], -3) for x in others)]

        def from_late(keys: Any) -> list[jax.Array]:
            late = (_half(x, dim, _LATE) for x, dim in zip(residuals, _RESIDUALS, strict=True))
            of_q, *others = pull_back(self._full, *late, *_with_late_queries(operands, keys))
            return [jnp.concatenate([jnp.zeros_like(of_q), of_q], -3), *others]

        def add(stop: Any, keys: Any, sums: Any) -> list[jax.Array]:
            found = lax.cond(stop <= self._index, to_early, from_late, keys)
            return list(map(jnp.add, [sums[0], *self._next(sums[1:])], found))

        def step(stop: Any, carry: Any) -> Any:
            return self._next(carry[0]), add(stop, *carry)

        start = self._next((k, v, other)), list(pull_back(self._causal, *residuals, *operands.arrays()))
        of_q, *others = add(self._devices - 1, *lax.fori_loop(1, self._devices - 1, step, start))
        return [self._gathered(x, -3) for x in (of_q, *self._next(others))]

    def _next(self, arrays: Any) -> Any:
        return jax.tree.map(partial(self._send, [(d + 1) % self._devices for d in range(self._devices)]), arrays)

    def _dealt(self, tile: Any, dim: Any) -> Any:
        if tile is None:
            return None
        halves = [self._send(homes, _half(tile, dim, side)) for side, homes in enumerate(self._homes)]
        return jnp.concatenate(self._swapped_if_odd(*halves), dim)

    def _gathered(self, dealt: jax.Array, dim: int) -> jax.Array:
        halves = self._swapped_if_odd(_half(dealt, dim, _EARLY), _half(dealt, dim, _LATE))
        return jnp.concatenate(
            [self._send(np.argsort(x).tolist(), half) for x, half in zip(self._homes, halves, strict=True)], dim
        )

    def _swapped_if_odd(self, one: jax.Array, other: jax.Array) -> list[jax.Array]:
        """An odd device's early half was the second of its tile."""
        is_odd = self._index % 2 == 1
        return [jnp.where(is_odd, other, one), jnp.where(is_odd, one, other)]


def _half(array: Any, dim: Any, side: int) -> Any:
    return None if array is None else jnp.split(array, 2, dim)[side]


def _with_early_keys(own: Operands, visiting: Sequence[Any]) -> Sequence[jax.Array]:
    k, v, segments = (_half(x, dim, _EARLY) for x, dim in zip(visiting, (-3, -3, -1), strict=True))
    return Operands(own.q, k, v, own.query_segments, segments).arrays()


def _with_late_queries(own: Operands, visiting: Sequence[Any]) -> Sequence[jax.Array]:
    k, v, segments = visiting
    return Operands(_half(own.q, -3, _LATE), k, v, _half(own.query_segments, -1, _LATE), segments).arrays()
