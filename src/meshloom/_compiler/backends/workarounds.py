"""Move bfloat16 arrays as integers. XLA's CPU backend would widen a whole stack to read or write one slice of it."""

from collections.abc import Callable, Sequence
from typing import Any

from meshloom._graph.graph import Graph, Value
from meshloom._graph.replay import AS_BITS, as_bits, from_bits

_SLICING = ("dynamic_slice", "dynamic_update_slice")


def move_as_bits(graph: Graph) -> None:
    for node in graph.walk():
        if node.name in ("scan", "while") and node.run is None:
            node.params = node.params | {AS_BITS: True}
        elif node.name in _SLICING and node.run is not None:
            node.run = _on_bits(node.run, node.outputs)


def _on_bits(run: Callable[..., Sequence[Any]], outputs: Sequence[Value]) -> Callable[..., Sequence[Any]]:
    return lambda *arguments: from_bits(run(*as_bits(arguments)), outputs)
