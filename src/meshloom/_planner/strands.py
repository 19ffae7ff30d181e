"""Group the dimensions of a graph's values into strands: those that stay split if one of them is.

The columns of a matrix, the features that it produces and the rows of the next matrix are one strand.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from meshloom._compiler.batch_rules import BARRIERS, ELEMENTWISE, Sum, follow
from meshloom._graph.graph import Graph, Node, Value

Dim = tuple[Value, int]

PRODUCTS = ("dot_general", "conv_general_dilated")
_RESIZING = ("concatenate", "conv_general_dilated", "dynamic_slice", "pad", "slice", "split")


class Strands:
    """A strand is named by one of its dimensions."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Dim, Dim] = {}
        sums: list[tuple[Dim, Node]] = []
        for node in graph.walk():
            for one, other in _across_bodies(node) if node.bodies else _through(node):
                if other is None:
                    sums.append((one, node))
                elif _can_split(one) and _can_split(other):
                    self._parents[self.of(*one)] = self.of(*other)
        self.sums: dict[Dim, dict[Node, None]] = defaultdict(dict)
        """For each strand, the nodes that sum over it, whose results would need an all-reduce."""
        for dim, node in sums:
            self.sums[self.of(*dim)][node] = None

    def of(self, value: Value, dim: int) -> Dim:
        parents, at = self._parents, (value, dim)
        while (parent := parents.get(at, at)) != at:
            parents[at] = parents.get(parent, parent)
            at = parent
        return at

    def all_of(self, value: Value) -> list[Dim]:
        return [self.of(value, dim) for dim in range(len(value.shape))]


def _can_split(dim: Dim) -> bool:
    return dim[0].shape[dim[1]] > 1 and dim[0].constant is None


def _pairs(one: Value, other: Value, skip: int = 0) -> Iterator[tuple[Dim, Dim]]:
    if len(one.shape) - skip == len(other.shape):
        yield from (((one, dim + skip), (other, dim)) for dim in range(len(other.shape)))


def _across_bodies(node: Node) -> Iterator[tuple[Dim, Dim | None]]:
    for first, *others in node.carried():
        for other in others:
            yield from _pairs(first, other)
    for stack, piece in node.sliced() + node.stacked():
        yield from _pairs(stack, piece, 1)
    for result, options in node.chosen():
        for option in options:
            yield from _pairs(result, option)


def _through(node: Node) -> Iterator[tuple[Dim, Dim | None]]:
    """Pairs of dimensions that line up. A dimension paired with None is summed away."""
    if node.name in BARRIERS or node.name in ELEMENTWISE:
        outputs = node.outputs if node.name in BARRIERS else node.outputs * len(node.inputs)
        for value, output in zip(node.inputs, outputs, strict=False):
            yield from _pairs(value, output)
        return
    for position, value in enumerate(node.inputs if node.outputs else ()):
        for dim in range(len(value.shape)):
            if _can_split((value, dim)):
                yield from (((value, dim), other) for other in _partners(node, position, dim))


def _partners(node: Node, position: int, dim: int) -> Iterator[Dim | None]:
    shape, output = node.inputs[position].shape, node.outputs[0]
    if node.name == "reshape":
        # Only the leading part of a dimension stays split: the heads, but not a head's features.
        ahead = math.prod(shape[:dim])
        yield from ((output, d) for d in range(len(output.shape)) if math.prod(output.shape[:d]) == ahead)
    elif node.name == "gather" and not position and dim in node.params["dimension_numbers"].collapsed_slice_dims:
        yield None
    elif not (node.name == "unstack" and dim == node.params["axis"]):
        result = follow(node, [dim if i == position else None for i in range(len(node.inputs))])
        if isinstance(result, Sum):
            yield None
            yield from ((v, d) for v, d in zip(node.inputs, result.dims, strict=True) if d is not None)
            return
        for made, at in zip(node.outputs, result, strict=True):
            if at is not None and (node.name in _RESIZING or made.shape[at] == shape[dim]):
                yield made, at
