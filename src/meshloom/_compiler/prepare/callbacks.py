"""Hold back the errors of host callbacks until the program has ended.

A callback runs for one device. If it raised there, the others would wait in their next collective until XLA
aborted the process.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshloom import _cluster
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Value
from meshloom._layout.formats import spans_hosts

_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")


class HeldErrors:
    """From the first error on, the callbacks of `graph` are skipped, and give zeros.

    Zeros might keep a `while` loop from ever ending, so the callbacks of a graph that has one are left alone.
    """

    def __init__(self, graph: Graph) -> None:
        self._error: Exception | None = None
        if not any(node.name == "while" for node in graph.walk()):
            self._guard_all(graph)

    def release(self, mesh: jax.sharding.Mesh) -> None:
        """Once a call has ended, raise its error, on every process so that all keep the same state."""
        error, self._error = self._error, None
        texts = _cluster.exchange("callbacks", error and repr(error)) if spans_hosts(mesh) else []
        if error is not None:
            raise error
        for rank, text in enumerate(texts):
            if text:
                raise RuntimeError(f"A host callback failed on rank {rank} with {text}.")

    def _guard_all(self, graph: Graph) -> None:
        for position, node in enumerate(graph.nodes):
            for body in node.bodies:
                self._guard_all(body)
            if node.name in _CALLBACKS:
                graph.nodes[position] = with_params(node, callback=self._guard(node.params["callback"], node.outputs))

    def _guard(self, callback: Callable[..., Any], outputs: Sequence[Value]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if self._error is None:
                try:
                    return callback(*arguments)
                except Exception as error:
                    self._error = error
            return [np.zeros(value.shape, value.dtype) for value in outputs]

        return guarded
