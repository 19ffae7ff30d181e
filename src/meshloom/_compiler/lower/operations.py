"""What the nodes of a device's program run, other than moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jax import lax

from meshloom._compiler.lower.collectives import Group
from meshloom._compiler.place.partition import Split
from meshloom._graph.factors import Factor, Tiles
from meshloom._graph.graph import Node, Value
from meshloom._graph.placement import named
from meshloom._graph.traits import declare
from meshloom._layout.formats import zeros

declare("zeros", cheap=True)(None)


@dataclass(eq=False)
class OnTiles:
    """An operation of the step, as a device runs it."""

    node: Node
    split: Split
    group: Callable[[tuple[str, ...]], Group]
    wide: bool

    @cached_property
    def tiles(self) -> Tiles:
        def index(factor: Factor) -> Any:
            return lax.axis_index(named(choice[factor]))

        def send(factor: Factor, receivers: Sequence[int], array: Any) -> Any:
            return group(named(choice[factor])).pass_to(receivers, array)

        choice, group = self.split.choice, self.group
        return Tiles(self.node, self.split.factors, self.split.parts, index, self.wide, send)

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


def sends_along(node: Node) -> tuple[str, ...]:
    """The axes of the compiler's own collective, or of the ring round which an operation sends its operands."""
    if node.moves:
        return node.moves[0].axes if node.traits.collective else ()
    return node.run.split.ring if isinstance(node.run, OnTiles) else ()


def zeros_node(result: Value) -> Node:
    return Node("zeros", [], [result], partial(_zeros, result.shape, result.dtype))


def _zeros(shape: tuple[int, ...], dtype: Any) -> list[Any]:
    return [zeros(shape, dtype)]
