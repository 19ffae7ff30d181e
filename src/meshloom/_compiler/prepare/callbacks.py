"""Errors in host callbacks.

A callback runs for one device. If it raised there, the others would wait in their next collective until XLA
aborted the process.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshloom import _cluster
from meshloom._compiler.module import Module
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Node, Value
from meshloom._graph.jaxprs import calls_host
from meshloom._layout.formats import spans_hosts


def guard_callbacks(module: Module) -> None:
    """Hold back the errors of host callbacks until the program has ended."""
    module.calls_host = calls_host(module.graph)
    # Zeros might keep a `while` loop from ever ending, so the callbacks of a graph that has one are left alone.
    if module.calls_host and module.holds_errors:
        module.errors = HeldErrors()
        if not any(node.name == "while" for node in module.graph.walk()):
            module.graph.rewrite(module.errors.guarded)


class HeldErrors:
    """From the first error on, the callbacks are skipped, and give zeros."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def release(self, mesh: jax.sharding.Mesh) -> None:
        """Once a call has ended, raise its error, on every process so that all keep the same state."""
        error, self._error = self._error, None
        texts = _cluster.exchange("callbacks", error and repr(error)) if spans_hosts(mesh) else []
        if error is not None:
            raise error
        for rank, text in enumerate(texts):
            if text:
                raise RuntimeError(f"A host callback failed on rank {rank} with {text}.")

    def guarded(self, node: Node) -> list[Node] | None:
        callback = node.params.get("callback") if node.traits.calls_host else None
        return callback and [with_params(node, callback=self._guard(callback, node.outputs))]

    def _guard(self, callback: Callable[..., Any], outputs: Sequence[Value]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if self._error is None:
                try:
                    return callback(*arguments)
                except Exception as error:
                    self._error = error
            return [np.zeros(value.shape, value.dtype) for value in outputs]

        return guarded
