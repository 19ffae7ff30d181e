"""Keep stages that would take different branches in the same collectives."""

from meshloom._compiler.prepare.selects import as_selects
from meshloom._compiler.schedule.pipeline.timing import sends_along
from meshloom._graph.graph import Graph, Node
from meshloom._graph.rules.manual import USER_COLLECTIVES


def run_every_branch(graph: Graph) -> None:
    """Where a branch has a collective, run them all and select. An exchange on any axis waits for every device."""
    nodes: list[Node] = []
    for node in graph.nodes:
        for body in node.bodies:
            run_every_branch(body)
        if node.name == "cond" and any(_is_collective(each) for body in node.bodies for each in body.walk()):
            nodes += as_selects(node)
        else:
            nodes.append(node)
    graph.nodes = nodes


def _is_collective(node: Node) -> bool:
    return bool(sends_along(node)) or node.name in USER_COLLECTIVES
