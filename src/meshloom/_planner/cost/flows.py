"""What the values of a device's program are: weights, activations or gradients."""

from collections.abc import Iterable, Iterator

from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.kernels import KERNEL
from meshloom._graph.rules.products import PRODUCTS


def find_activations(graph: Graph, batch: Iterable[Value]) -> set[Value]:
    """The values that come from the batch and go into a product. Weights do not do the one, nor gradients the other."""
    edges = list(_edges(graph))
    operands = [value for node in graph.walk() if node.name in (*PRODUCTS, KERNEL) for value in node.inputs]
    return _reached(batch, edges) & _reached(operands, [(new, old) for old, new in edges])


def _edges(graph: Graph) -> Iterator[tuple[Value | Node, Value | Node]]:
    for node in graph.walk():
        if node.is_barrier:
            yield from zip(node.inputs, node.outputs, strict=True)
        elif not node.bodies:
            yield from ((value, node) for value in node.inputs)
            yield from ((node, value) for value in node.outputs)
        for first, top, end, last in node.carried():
            yield from ((first, top), (end, top), (end, last))
        yield from node.sliced()
        yield from ((piece, stack) for stack, piece in node.stacked())
        yield from ((option, result) for result, options in node.chosen() for option in options)


def _reached(starts: Iterable[Value], edges: list[tuple[Value | Node, Value | Node]]) -> set[Value]:
    following: dict[Value | Node, list[Value | Node]] = {}
    for old, new in edges:
        following.setdefault(old, []).append(new)
    seen: set[Value | Node] = set()
    pending: list[Value | Node] = list(starts)
    while pending:
        if (item := pending.pop()) not in seen:
            seen.add(item)
            pending += following.get(item, ())
    return {item for item in seen if isinstance(item, Value)}
