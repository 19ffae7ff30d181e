"""What the nodes of a device's program run, other than moves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from meshloom._compiler.lower.collectives import Links, pass_round
from meshloom._graph.factors import Factor, Factors, Tiles
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import Choice, named, parts
from meshloom._layout.formats import zeros


@dataclass(frozen=True)
class OnTiles:
    """An operation that is split."""

    tiles: Tiles
    ring: tuple[str, ...]
    """The axes round which it sends its operands."""

    @classmethod
    def of(cls, node: Node, factors: Factors, choice: Choice, links: Links, *, wide: bool) -> "OnTiles":
        def send(factor: Factor, distance: int, array: Any) -> Any:
            return pass_round(named(choice[factor]), links, distance, array)

        counts = {factor: parts(axes, links.sizes) for factor, axes in choice.items()}
        ring = [axis for factor, axes in choice.items() if factor.circulates for axis in named(axes)]
        return cls(Tiles(node, factors, counts, partial(_index, choice), wide, send), tuple(ring))

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return self.tiles.compute(*operands)


@dataclass(frozen=True)
class OnFirstDevice:
    """An operation that must run once. The other devices give zeros, so its results are partial sums."""

    run: Callable[..., Sequence[Any]]
    axes: tuple[str, ...]
    results: tuple[Value, ...]

    def __call__(self, *operands: Any) -> Sequence[Any]:
        return lax.cond(
            lax.axis_index(self.axes) == 0,
            lambda: list(self.run(*operands)),
            lambda: [zeros(value.shape, value.dtype) for value in self.results],
        )


def cast(dtype: Any, array: Any) -> list[Any]:
    return [jnp.asarray(array).astype(dtype)]


def make_zeros(shape: tuple[int, ...], dtype: Any) -> list[Any]:
    return [zeros(shape, dtype)]


def _index(choice: Mapping[Factor, Any], factor: Factor) -> Any:
    return lax.axis_index(named(choice[factor]))
