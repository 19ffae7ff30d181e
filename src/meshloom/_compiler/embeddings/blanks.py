"""Make the zeros that a table's gradient starts from in one step, which `vmap` does in two."""

from meshloom._compiler.embeddings.flow import LARGE_TABLE
from meshloom._graph.binding import with_params
from meshloom._graph.graph import Graph, Value


def broadcast_once(graph: Graph, scalars: dict[Value, Value] | None = None) -> None:
    """`scalars` has the number that each array is filled with, as far as that is known."""
    scalars = {} if scalars is None else scalars
    for position, node in enumerate(graph.nodes):
        for body in node.bodies:
            broadcast_once(body, scalars)
        if node.name == "broadcast_in_dim" and not (source := scalars.get(node.inputs[0], node.inputs[0])).shape:
            scalars[node.outputs[0]] = source
            if node.inputs[0].size >= LARGE_TABLE:
                graph.nodes[position] = with_params(node, broadcast_dimensions=())
                graph.nodes[position].inputs = [source]
