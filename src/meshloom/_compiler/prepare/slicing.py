"""Two faults of XLA with dynamic slices. One device has both, but the moves of a mesh would bring them out."""

from functools import partial
from typing import Any

import numpy as np
from jax import lax

from meshloom._compiler.place.constraints import VIEWS
from meshloom._graph.graph import Graph, Node, Value
from meshloom._layout.formats import to_bits, zeros

_READS = ("dynamic_slice", "gather", "slice")


def clamp_starts(graph: Graph) -> None:
    """XLA merges a slice of a slice by adding their starts, and forgets that the first may have been out of range."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            clamp_starts(body)
        if node.name == "dynamic_slice":
            array, *starts = node.inputs
            for dim, (start, size, part) in enumerate(zip(starts, array.shape, node.outputs[0].shape, strict=True)):
                if not isinstance(start.constant, np.ndarray | int) or not 0 <= start.constant <= size - part:
                    run = partial(_clamped, min(size - part, np.iinfo(start.dtype).max))
                    nodes.append(Node("clamp", [start], [start.like()], run, manual=node.manual, source=node.source))
                    node.inputs[1 + dim] = nodes[-1].outputs[0]
        nodes.append(node)
    graph.nodes = nodes


def separate_reads(graph: Graph) -> None:
    """XLA's CPU backend fuses a read of one part of an array into an in-place write of another. If a reshape hides that
    both are of one buffer, it reads what it has just written.

    For each value, `origins` has the array that it is a reshape of, and `parts` those that it shows a part of.
    """
    nodes: list[Node] = []
    origins: dict[Value, Value] = {}
    parts: dict[Value, frozenset[Value]] = {}
    for node in graph.nodes:
        for body in node.bodies:
            separate_reads(body)
        if node.name == "dynamic_update_slice":
            target, update, *starts = node.inputs
            if update.size and origins.get(target, target) in parts.get(update, ()):
                nodes.append(Node("written_out", [update], [update.like()], _written_out))
                node.inputs = [target, *nodes[-1].outputs, *starts]
        elif node.name in (*VIEWS, *_READS, "concatenate", "pad", "rev"):
            (result,), origin = node.outputs, origins.get(node.inputs[0], node.inputs[0])
            if node.name in ("reshape", "squeeze", "broadcast_in_dim", "transpose", "copy"):
                origins[result] = origin
            shown = [parts[value] for value in node.inputs if value.shape and value in parts]
            parts[result] = frozenset([origin] if node.name in _READS else []).union(*shown)
        nodes.append(node)
    graph.nodes = nodes


def _clamped(limit: int, start: Any) -> list[Any]:
    return [lax.clamp(lax.full_like(start, 0), start, lax.full_like(start, limit))]


def _written_out(array: Any) -> list[Any]:
    # JAX 0.10 drops a barrier before it fuses, but nothing is fused across a branch. The last is never taken.
    index = (to_bits(array).ravel()[0] != 0).astype(np.int32)
    return [lax.switch(index, [lambda: array, lambda: array, lambda: zeros(array.shape, array.dtype)])]
