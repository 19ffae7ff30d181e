"""Join small collectives that do not depend on each other."""

from collections.abc import Hashable
from dataclasses import replace

from meshloom._compiler.lower.collectives import Transfer
from meshloom._compiler.schedule.ordering import dependencies, in_order
from meshloom._graph.graph import Graph, Node

# Joining costs a copy, which for a large array takes longer than the message that it saves.
_SMALL_BYTES = 2**18
_SMALL_WHOLE_BYTES = 2**21
_BUCKET_BYTES = 2**22
_JOINABLE = ("all_gather", "reduce_scatter", "all_reduce")


def bucket(graph: Graph) -> None:
    needs = dependencies(graph.nodes)
    depths: dict[Node, int] = {}
    buckets: list[list[Node]] = []
    open_buckets: dict[Hashable, tuple[list[Node], int]] = {}
    for node in graph.nodes:
        for body in node.bodies:
            bucket(body)
        # Collectives with equally many others before them cannot depend on each other.
        joins = isinstance(node.run, Transfer) and node.name in _JOINABLE
        depths[node] = max((depths[other] for other in needs[node]), default=0) + joins
        if not isinstance(node.run, Transfer) or not joins or node.outputs[0].nbytes > _SMALL_BYTES:
            continue
        if node.inputs[0].nbytes > _SMALL_WHOLE_BYTES:
            continue
        (move,), (result,) = node.run.moves, node.outputs
        key = move.kind, move.axes, move.combiner, depths[node], result.dtype
        members, size = open_buckets.pop(key, ([], 0))
        if not members:
            buckets.append(members)
        members.append(node)
        if size + result.nbytes < _BUCKET_BYTES:
            open_buckets[key] = members, size + result.nbytes
    joined = {members[0]: _joined(members) for members in buckets if members[1:]}
    if joined:
        gone = {node for members in buckets for node in members[1:]}
        graph.nodes = in_order([joined.get(node, node) for node in graph.nodes if node not in gone])


def _joined(nodes: list[Node]) -> Node:
    transfers = [node.run for node in nodes if isinstance(node.run, Transfer)]
    moves, causes = (tuple(each) for each in zip(*((*t.moves, *t.causes) for t in transfers), strict=True))
    inputs, outputs = [node.inputs[0] for node in nodes], [node.outputs[0] for node in nodes]
    return Node(nodes[0].name, inputs, outputs, replace(transfers[0], moves=moves, causes=causes))
