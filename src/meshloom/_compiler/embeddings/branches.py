"""Turn a branch round an update into selects, which can be followed row by row. `optax.apply_if_finite` has one."""

from meshloom._compiler.embeddings.flow import POINTWISE, RESHAPING, Wiring, find_flows
from meshloom._compiler.prepare.selects import as_selects
from meshloom._graph.graph import Graph, Node, Value
from meshloom._graph.rules.pointwise import REDUCTIONS

_CHEAP = POINTWISE.union(RESHAPING, REDUCTIONS)


def without_branches(graph: Graph) -> Graph:
    """Another graph with the same results. `graph` stays as it is."""
    gradients = {value for flow in find_flows(Wiring(graph)) for value in flow.values}
    return Graph(graph.inputs, [new for node in graph.nodes for new in _opened(node, gradients)], graph.outputs)


def _opened(node: Node, gradients: set[Value]) -> list[Node]:
    inner = [each for body in node.bodies for each in body.nodes]
    is_cheap = node.name == "cond" and not node.has_effects and all(each.name in _CHEAP for each in inner)
    return as_selects(node) if is_cheap and not gradients.isdisjoint(node.reads()) else [node]
