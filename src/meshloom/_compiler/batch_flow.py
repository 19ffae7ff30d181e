"""Follow the batch dimension through a graph."""

from dataclasses import dataclass, field

from meshloom._compiler.batch_rules import Sum, follow, has_rule
from meshloom._compiler.specs import split_dim
from meshloom._graph.graph import Graph, Node, Value
from meshloom._layout.formats import to_spec


@dataclass
class BatchFlow:
    dims: dict[Value, int]
    """The values that have a batch dimension."""
    sums: dict[Node, Sum] = field(default_factory=dict)
    """The nodes that sum it away."""
    recut: set[Value] = field(default_factory=set)
    """Pieces of the batch, such as microbatches, that have to be spread over the replicas again."""
    unknown: set[str] = field(default_factory=set)
    """The primitives without a rule that met the batch."""


def follow_batch(graph: Graph, dims: dict[Value, int], axis: str) -> BatchFlow:
    """`dims` gives the batch dimension of the inputs that have one."""
    flow = BatchFlow(dict(dims))
    learned = {value for value in graph.inputs if value.is_float and value.shape} | set(dims)
    for node in graph.walk():
        if node.bodies or not learned.isdisjoint(node.inputs):
            learned.update(node.outputs, *(body.inputs for body in node.bodies))
        elif node.name == "sharding_constraint":
            # Data that the step makes for itself is a batch once the step splits it over the replicas.
            spec = to_spec(getattr(node.params["sharding"], "spec", ()), 0)
            if (dim := split_dim(spec, axis)) is not None:
                flow.dims[node.outputs[0]] = dim
    _visit(graph, flow)
    return flow


def _visit(graph: Graph, flow: BatchFlow) -> None:
    for node in graph.nodes:
        if node.bodies:
            _visit_bodies(node, flow)
            continue
        dims = [flow.dims.get(value) for value in node.inputs]
        if all(dim is None for dim in dims):
            continue
        if not has_rule(node.name) and node.outputs:
            flow.unknown.add(node.name)
        result = follow(node, dims)
        flow.sums.pop(node, None)
        if isinstance(result, Sum):
            if node.outputs[0] not in flow.dims:
                flow.sums[node] = result
            continue
        for output, dim in zip(node.outputs, result, strict=True):
            if dim is not None and output.dtype is not None:
                flow.dims[output] = dim
                if _takes_piece(node, dims[0], output, dim):
                    flow.recut.add(output)


def _takes_piece(node: Node, old: int | None, output: Value, new: int) -> bool:
    cuts = node.name in ("slice", "dynamic_slice", "split", "squeeze", "unstack")
    return cuts and old is not None and node.inputs[0].shape[old] != output.shape[new] > 1


def _visit_bodies(node: Node, flow: BatchFlow) -> None:
    dims = flow.dims
    for stack, piece in node.sliced():
        if stack in dims and piece.shape:
            dims[piece] = max(dims[stack] - 1, 0)
    changed = True
    while changed:
        for first, top, end, last in node.carried():
            if top not in dims and (first in dims or end in dims):
                dims[top] = dims[last] = dims[first if first in dims else end]
        for body in node.bodies:
            _visit(body, flow)
        changed = any(end in dims and top not in dims for _, top, end, _ in node.carried())
    for stack, piece in node.stacked():
        if piece in dims:
            dims[stack] = dims[piece] + 1
    for result, options in node.chosen():
        for option in options:
            if option in dims:
                dims[result] = dims[option]
