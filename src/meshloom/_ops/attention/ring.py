"""Attention over a split sequence: the queries stay, and each device's keys visit the devices after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom._graph.factors import Factor, Tiles
from meshloom._ops.attention.band import Band
from meshloom._ops.attention.operands import Operands, Residuals, wide

InBand = Callable[..., Sequence[jax.Array]]
"""A pass on one device, from a band and the pass's operands."""


class Ring:
    def __init__(self, tiles: Tiles, tokens: Factor, band: Band) -> None:
        self._tiles, self._tokens, self._is_causal = tiles, tokens, band.least == 0
        self._devices, length = tiles.parts[tokens], tiles.length(tokens)
        # A kernel's mask is fixed when it is compiled, so there is a branch for each that a device can need.
        self._bands = {
            behind: band.shifted(behind * length).within(length, length)
            for behind in range(1 - self._devices, self._devices)
        }
        self._stops = 1 + max(behind % self._devices for behind, seen in self._bands.items() if seen is not None)

    def forward(self, attend: InBand, operands: Operands) -> Sequence[jax.Array]:
        q, dtype = operands.q, wide(operands.q.dtype)

        def add(band: Band, visiting: Operands, sums: Any) -> Any:
            return merged(sums, *attend(band, *visiting.arrays()))

        start = jnp.zeros(q.shape, dtype), jnp.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), -np.inf, dtype)
        out, total = self._go_round(operands, add, start, lambda sums: sums)
        return out.astype(q.dtype), total

    def backward(self, pull_back: InBand, residuals: Residuals, operands: Operands) -> Sequence[jax.Array]:
        """The gradients of keys and values travel with them, and go home at the end."""

        def add(band: Band, visiting: Operands, sums: Any) -> Any:
            return list(map(jnp.add, sums, pull_back(band, *residuals, *visiting.arrays())))

        start = [jnp.zeros(x.shape, wide(x.dtype)) for x in operands.arrays()[:3]]
        of_q, *others = self._go_round(operands, add, start, lambda sums: [sums[0], *self._pass_on(sums[1:], 1)])
        return of_q, *self._pass_on(others, 1 - self._stops)

    def _go_round(self, operands: Operands, add: Callable[..., Any], sums: Any, hand_on: Callable[[Any], Any]) -> Any:
        q, k, v, own, other = operands
        length = self._tiles.length(self._tokens)
        # Padding gets a segment that no query here has, unless it is hidden already by coming last.
        if has_padding := not self._is_causal and length * self._devices > self._tokens.size:
            own = other = jnp.zeros(q.shape[:-2], np.int32) if own is None else own
            unused = jnp.zeros(own.size + 1, bool).at[jnp.clip(own, 0, own.size)].set(True).argmin().astype(np.int32)
        bands = list(dict.fromkeys(self._bands.values()))
        branches = jnp.array([bands.index(band) for band in self._bands.values()], np.int32)
        index = self._tiles.index(self._tokens)

        def visit(stop: Any, keys: Any, sums: Any) -> Any:
            home, segments = (index - stop) % self._devices, keys[2]
            if has_padding:
                segments = jnp.where(home * length + lax.iota(np.int32, length) < self._tokens.size, segments, unused)
            behind, visiting = index - home, Operands(q, keys[0], keys[1], own, segments)
            options = [(lambda sums: sums) if band is None else partial(add, band, visiting) for band in bands]
            return lax.switch(branches[behind + self._devices - 1], options, sums)

        def step(stop: Any, carry: Any) -> Any:
            # The next keys travel while these are used.
            return self._pass_on(carry[0], 1), hand_on(visit(stop, *carry))

        return visit(self._stops - 1, *lax.fori_loop(0, self._stops - 1, step, ((k, v, other), sums)))

    def _pass_on(self, arrays: Any, distance: int) -> Any:
        receivers = [(device + distance) % self._devices for device in range(self._devices)]
        return jax.tree.map(partial(self._tiles.pass_on, self._tokens, receivers), arrays) if distance else arrays


def merged(sums: Sequence[jax.Array], out: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The result and the total so far, with those for more keys."""
    joint = jnp.logaddexp(sums[1], total)
    base = jnp.where(joint == -np.inf, 0, joint)  # No key so far has any weight.
    old, new = (jnp.exp(each - base).swapaxes(-1, -2)[..., None] for each in (sums[1], total))
    # A kernel may give anything for a row that sees none of these keys.
    return sums[0] * old + jnp.where(new == 0, 0, out * new), joint
