"""A fault of XLA with dynamic slices. One device has it too, but the moves of a mesh would bring it out."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from meshloom._compiler.module import Module
from meshloom._graph.graph import Node


def clamp_starts(module: Module) -> None:
    """Clamp the start of each dynamic slice, which XLA forgets when it merges a slice of a slice."""
    module.graph.rewrite(lambda node: _with_clamps(node) if node.name == "dynamic_slice" else None)


def _with_clamps(node: Node) -> list[Node]:
    (array, *starts), clamps = node.inputs, list[Node]()
    for dim, (start, size, part) in enumerate(zip(starts, array.shape, node.outputs[0].shape, strict=True)):
        if not isinstance(start.constant, np.ndarray | int) or not 0 <= start.constant <= size - part:
            run = partial(_clamped, min(size - part, np.iinfo(start.dtype).max))
            clamps.append(Node("clamp", [start], [start.like()], run, manual=node.manual, source=node.source))
            node.inputs[1 + dim] = clamps[-1].outputs[0]
    return [*clamps, node]


def _clamped(limit: int, start: Any) -> list[Any]:
    return [lax.clamp(lax.full_like(start, 0), start, lax.full_like(start, limit))]
